"""The calls that DeepSpeed scripts make, and what is refused."""

import gc
import json
import logging
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from ranks import on_ranks
from torch import nn
from twins import (
    ADAMW,
    SGD,
    assert_same_bits,
    build,
    config,
    from_all_ranks,
    mlp,
    mlp_loss,
    pair,
    rank,
    train_both,
)

import zeroshard


def plain_loop(engine, loss, last):
    loss.backward()
    engine.optimizer.step()
    engine.optimizer.zero_grad()


def optimizer_loop(engine, loss, last):
    engine.optimizer.zero_grad()
    engine.optimizer.backward(loss)
    engine.optimizer.step()


def accelerate_loop(engine, loss, last):
    engine.set_gradient_accumulation_boundary(is_boundary=last)
    engine.backward(loss / 2, scale_wrt_gas=False)
    if last:
        engine.step()
    engine.zero_grad()


@pytest.mark.parametrize("stage", [0, 1, 3])
@on_ranks(2)
def test_every_style_of_loop_gives_the_same_step(transport, stage):
    for loop in (plain_loop, optimizer_loop, accelerate_loop):
        engine, twin = pair(mlp, config(transport, stage, gradient_accumulation_steps=2))
        for micro in range(4):
            loop(engine, mlp_loss(engine.module, 2 * micro + rank()), micro % 2 == 1)
        twin.step(mlp_loss, range(4))
        twin.step(mlp_loss, range(4, 8))
        twin.check(engine)
        assert engine.global_steps == 2


@on_ranks(2)
def test_zero_grad_drops_an_unwanted_backward(transport):
    engine, twin = pair(mlp, config(transport, 2))
    for owner in (engine, engine.optimizer, engine.module):
        mlp_loss(engine, 99).backward()
        owner.zero_grad()
        train_both(engine, twin, mlp_loss, steps=1)


@on_ranks(2)
def test_gradients_may_be_assigned(transport):
    engine, twin = pair(mlp, config(transport))
    params = list(engine.parameters())
    for param, grad in zip(
        params, torch.autograd.grad(mlp_loss(engine, rank()), params), strict=True
    ):
        param.grad = grad
    engine.optimizer.step()
    twin.step(mlp_loss, [0, 1])
    twin.check(engine)


@on_ranks(2)
def test_getters_follow_the_config_and_the_window(transport):
    sizes = {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2}
    settings = config(transport, 2, optimizer=SGD, **sizes)
    model = build(mlp)
    model.note = "mine"
    engine = zeroshard.initialize(model=model, config_params=settings)[0]
    assert (engine.module, engine.note, engine.config) == (model, "mine", settings)
    assert engine.device == model[0].weight.device
    local_rank = rank() % (torch.cuda.device_count() or 2)  # ranks may share a GPU
    assert (engine.global_rank, engine.local_rank, engine.world_size) == (rank(), local_rank, 2)
    assert (engine.train_batch_size(), engine.gradient_accumulation_steps()) == (12, 3)
    assert (engine.train_micro_batch_size_per_gpu(), engine.zero_optimization_stage()) == (2, 2)
    boundaries = []
    for batch in range(4):
        loss = mlp_loss(engine, batch)
        assert engine.backward(loss) == loss / 3
        boundaries.append(engine.is_gradient_accumulation_boundary())
        engine.step()
    assert boundaries == [False, False, True, False]
    assert (engine.global_steps, engine.global_samples, engine.micro_steps) == (1, 12, 4)


@on_ranks(2)
def test_the_loader_deals_each_epoch_to_the_ranks(transport):
    settings = config(transport, train_micro_batch_size_per_gpu=2)
    loader = zeroshard.initialize(
        model=build(mlp), training_data=list(range(9)), collate_fn=tuple, config=settings
    )[2]
    epochs = [list(loader), list(loader)]
    assert len(loader) == 3 and [len(batch) for batch in epochs[0]] == [2, 2, 1]
    assert list(sum(epochs[0], ())) == list(torch.utils.data.DistributedSampler(range(9)))
    assert epochs[0] != epochs[1]
    assert {i for own in from_all_ranks(epochs[1]) for batch in own for i in batch} == set(range(9))


@on_ranks(2)
def test_weights_may_start_at_any_byte_as_they_do_in_a_mapped_file(transport):
    model, want = mlp(), build(mlp).cpu().state_dict()
    odd = torch.frombuffer(bytearray(1 + 4 * 13), dtype=torch.float32, offset=1)
    model[0].bias.data = odd
    model.load_state_dict(want)
    engine = zeroshard.initialize(model=model, config=config(transport))[0]
    assert_same_bits(engine.state_dict(), want)


def logged(**arguments):
    with mock.patch.object(logging.getLogger("zeroshard"), "_log") as log:
        logging.getLogger("zeroshard").setLevel(logging.INFO)
        zeroshard.initialize(model=build(mlp), **arguments)
        logging.getLogger("zeroshard").setLevel(logging.ERROR)
    return [call.args[1] for call in log.call_args_list]


@on_ranks(2)
def test_rank_0_says_once_what_is_in_effect_and_names_typos():
    settings = {
        "optimizer": ADAMW,
        "scheduler": {"type": "WarmupLR"},
        "gradient_cliping": 1,
        "zero_optimization": {"stgae": 2, "reduce_bucket_size": 15099494.4},
    }
    lines = logged(config=settings, lr_scheduler=lambda o: torch.optim.lr_scheduler.StepLR(o, 1))
    if rank() > 0:
        assert lines == []
        return
    first, second, summary = lines
    assert "gradient_cliping" in first and "gradient_clipping" in first
    assert "zero_optimization.stgae" in second and "zero_optimization.stage" in second
    assert "stage 0 on 2 rank(s)" in summary and "clipping   off" in summary
    assert "StepLR, from the script (not the config's)" in summary


@on_ranks(1)
def test_a_config_file_reads_the_same_however_it_was_saved():
    text = '{\r\n // note\r\n "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8,},\r\n}'
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_bytes(text.encode("utf-16"))
        assert zeroshard.initialize(model=build(mlp), config=path)[0].zero_optimization_stage() == 2
        sizes = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 4}
        path.write_text(json.dumps(sizes | {"gradient_accumulation_steps": 8}, indent=1))
        with pytest.raises(ValueError, match=r"config.json.*2.*train_batch_size.*64.*32"):
            zeroshard.initialize(model=build(mlp), config=str(path))


@on_ranks(1)
def test_bad_input_is_refused_and_leaves_the_model_as_it_was(transport):
    model, settings = build(mlp), config(transport, optimizer=SGD)
    stepped = torch.optim.Adam(model.parameters())
    mlp_loss(model, 0).backward()
    stepped.step()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    for changes, message in [
        ({"config": None}, "needs a config"),
        ({"config": "no-such-file.json"}, "no-such-file.json"),
        ({"config": settings | {"optimizer": {"type": "Adamm"}}}, "Adamm"),
        ({"config": settings | {"tensor_parallel": {"autotp_size": 2}}}, "tensor_parallel"),
        ({"mpu": object()}, "model parallelism"),
        ({"model": nn.ReLU(), "config": {}}, "no parameters"),
        ({"model": build(mlp).double()}, "0.weight is torch.float64"),
        ({"model_parameters": mlp().parameters()}, "not in the model"),
        ({"optimizer": stepped}, "already taken steps"),
        ({"training_data": [1, 2]}, "train_micro_batch_size_per_gpu"),
    ]:
        with pytest.raises(ValueError, match=message):
            zeroshard.initialize(**{"model": model, "config": settings} | changes)
    assert_same_bits(model.state_dict(), before)

    engine = zeroshard.initialize(model=model, config=settings)[0]
    for call, message in [
        (lambda: zeroshard.initialize(model=model, config=settings), "already belongs"),
        (lambda: engine.backward(torch.ones(2)), "one element"),
        (lambda: engine.load_state_dict({}), "lacks 0.weight and 3 more"),
        (lambda: engine.load_state_dict(before | {"2.bias": torch.ones(2)}), r"2.bias as \[2\]"),
        (zeroshard.initialize(model=build(mlp), config=config(transport))[0].step, "no optimizer"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
    assert_same_bits(engine.state_dict(), before)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_an_engine_can_be_destroyed_or_dropped(transport, stage):
    engine, twin = pair(mlp, config(transport, stage))
    train_both(engine, twin, mlp_loss)
    model, state = engine.module, engine.state_dict()
    engine.destroy()
    assert type(model[0].weight) is nn.Parameter
    assert_same_bits(model.state_dict(), state)
    engine = zeroshard.initialize(model=model, config=config(transport, stage, optimizer=SGD))[0]
    train_both(engine, twin, mlp_loss)
    weights = weakref.ref(engine._parts.weights)
    del engine, model
    gc.collect()
    assert weights() is None

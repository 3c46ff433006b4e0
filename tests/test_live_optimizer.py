"""What a script does to its optimizer, loop and model gives PyTorch's result or an error."""

import copy
import io
from collections import defaultdict

import pytest
import torch
from ranks import on_ranks
from torch import optim
from torch.utils.data import IterableDataset
from twins import (
    BF16,
    FP16,
    adamw,
    assert_same_bits,
    build,
    config,
    from_all_ranks,
    mlp,
    mlp_loss,
    pair,
    rank,
    sgd,
    step,
    train_both,
)

import zeroshard


def momentum(params):
    return optim.SGD(params, lr=0.1, momentum=0.9, dampening=0.5)


def adagrad(params):
    return optim.Adagrad(params, lr=0.1, lr_decay=0.5, initial_accumulator_value=0.1)


def rmsprop(params):
    return optim.RMSprop(params, lr=0.01, eps=1e-3)


def clear_all(optimizer, model):
    optimizer.state.clear()


def replace_all(optimizer, model):
    optimizer.state = defaultdict(dict)


def clear_some(optimizer, model):
    del optimizer.state[model[0].weight]
    optimizer.state[model[2].bias].clear()


def write_moments(optimizer, model):
    for state in optimizer.state.values():
        state["exp_avg"].zero_()
    state = optimizer.state[model[0].weight]
    state["exp_avg_sq"][::2] *= 9
    state["exp_avg"] = torch.ones_like(state["exp_avg"]) / 99
    optimizer.state[model[2].weight]["step"].zero_()


def restart_count(optimizer, model):
    optimizer.state[model[0].weight]["step"].zero_()


CLEARS = [(make, clear) for make in (adamw, momentum, rmsprop) for clear in (clear_all, clear_some)]


@pytest.mark.parametrize("stage, offload", [(0, False), (2, True), (3, False)])
@on_ranks(2)
def test_state_may_be_cleared_and_written(transport, stage, offload):
    for make, change in [
        *CLEARS,
        (adamw, replace_all),
        (adamw, write_moments),
        (adagrad, restart_count),
    ]:
        engine, twin = pair(mlp, config(transport, stage, offload=offload), make)
        for _ in range(3):
            train_both(engine, twin, mlp_loss, steps=2)
            change(engine.optimizer, engine.module)
            change(twin.optimizer, twin.model)


@pytest.mark.parametrize("make", [adamw, momentum, adagrad, sgd], ids=lambda make: make.__name__)
@on_ranks(2)
def test_one_rank_may_take_a_state_dict_that_loads_here_and_in_pytorch(transport, make):
    engine, twin = pair(mlp, config(transport), make)
    train_both(engine, twin, mlp_loss)
    file, want = io.BytesIO(), io.BytesIO()
    if rank() == 0:
        torch.save(engine.optimizer.state_dict(), file)
    torch.save(twin.optimizer.state_dict(), want)
    train_both(engine, twin, mlp_loss)

    got, want = (torch.load(io.BytesIO(from_all_ranks(f.getvalue())[0])) for f in (file, want))
    torch.testing.assert_close(got["state"], want["state"], check_dtype=False, atol=1e-6, rtol=1e-4)
    engine.optimizer.load_state_dict(want)
    twin.optimizer.load_state_dict(got)
    train_both(engine, twin, mlp_loss)


@on_ranks(2)
def test_a_state_dict_keeps_the_moments_of_sixteen_bit_weights_in_fp32(transport):
    first, second = (pair(mlp, config(transport, bf16=BF16), adamw)[0] for _ in "ab")
    step(first, mlp_loss, range(4))
    second.load_state_dict(first.state_dict())
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    for engine in (first, second):
        step(engine, mlp_loss, range(4, 8))
    assert_same_bits(second.state_dict(), first.state_dict())


@on_ranks(2)
def test_changes_to_the_optimizer_that_cannot_take_effect_are_refused(transport):
    def start(make):
        engine, _ = pair(mlp, config(transport), lambda params: make(list(params)[1:]))
        step(engine, mlp_loss, [0, 1])
        return engine, engine.optimizer, engine.module[2].weight

    engine, optimizer, param = start(adamw)
    with pytest.raises(
        RuntimeError, match=r"changed the optimizer's exp_avg of 2\.weight differently"
    ):
        optimizer.state[param]["exp_avg"].fill_(rank())
    engine.destroy()
    with pytest.raises(ValueError, match="already taken steps"):
        zeroshard.initialize(model=engine.module, optimizer=optimizer, config=config(transport))


@pytest.mark.parametrize("make", [adamw, rmsprop], ids=lambda make: make.__name__)
@on_ranks(2)
def test_step_hooks_fire_once_for_each_update(transport, make):
    calls = []

    def hooked(params):
        optimizer = make(params)
        optimizer.register_step_pre_hook(lambda own, *_: calls.append(("before", own)))
        optimizer.register_step_post_hook(lambda own, *_: calls.append(("after", own)))
        return optimizer

    engine, _ = pair(mlp, config(transport, gradient_accumulation_steps=3), hooked)
    step(engine, mlp_loss, range(12))
    assert calls == [("before", engine.optimizer), ("after", engine.optimizer)] * 2


class Scaled(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= self.param_groups[0]["lr"] * p.lr_scale * p.grad


@on_ranks(2)
def test_an_optimizer_sees_the_attributes_of_its_parameters(transport):
    def make():
        model = mlp()
        for nth, param in enumerate(model.parameters()):
            param.lr_scale = 1 + nth
        return model

    train_both(*pair(make, config(transport), Scaled), mlp_loss)


@on_ranks(2)
def test_a_loop_that_accumulates_by_itself_works_or_names_the_setting(transport):
    for count in (1, 4):
        engine, twin = pair(mlp, config(transport, gradient_accumulation_steps=count))
        for micro in range(4):
            (mlp_loss(engine, 2 * micro + rank()) / 4).backward()
        if count == 4:
            with pytest.raises(RuntimeError, match="gradient_accumulation_steps 4"):
                engine.optimizer.step()
        else:
            engine.optimizer.step()
            twin.step(mlp_loss, range(8))
            twin.check(engine)


@on_ranks(2)
def test_the_script_steps_a_scheduler_that_needs_a_metric(transport):
    engine, _, _, scheduler = zeroshard.initialize(
        model=build(mlp),
        optimizer=sgd,
        lr_scheduler=lambda own: optim.lr_scheduler.ReduceLROnPlateau(own, factor=0.5, patience=0),
        config=config(transport, steps_per_print=float("inf")),
    )
    for metric in (1, 2, 3):
        step(engine, mlp_loss, [0, 1])
        scheduler.step(metric)
    assert engine.get_lr() == [0.025]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(rank(), 14, 2))


@on_ranks(2)
def test_iterable_data_is_batched_and_resumes(transport, tmp_path):
    def start():
        settings = config(transport, train_micro_batch_size_per_gpu=3)
        return zeroshard.initialize(
            model=build(mlp),
            optimizer=sgd,
            training_data=Stream(),
            collate_fn=list,
            config=settings,
        )[::2]

    own, (engine, loader), (resumed, rest) = list(Stream()), start(), start()
    assert list(loader) == [own[:3], own[3:6], own[6:]]
    next(iter(loader))
    engine.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    assert list(rest) == [own[3:6], own[6:]] and len(list(rest)) == 3


@on_ranks(2)
def test_resuming_with_the_groups_in_another_order_is_refused(transport, tmp_path):
    def start(order):
        model = build(mlp)
        groups = [{"params": model[at].parameters(), "lr": 0.1 + at} for at in order]
        return zeroshard.initialize(model=model, optimizer=sgd(groups), config=config(transport))[0]

    start([0, 2]).save_checkpoint(tmp_path)
    with pytest.raises(ValueError, match=r"group 0, with 2\.weight, is group 1 in the checkpoint"):
        start([2, 0]).load_checkpoint(tmp_path)


@on_ranks(2)
def test_modules_that_the_model_marks_stay_in_fp32(transport):
    def make():
        model = mlp(3, 3, 3, 3)
        model._keep_in_fp32_modules_strict, model._keep_in_fp32_modules = ["0"], {"2.bias"}
        return model

    for keys, kept in [({"bf16": BF16}, []), ({"fp16": FP16}, ["2.bias"])]:
        named = pair(make, config(transport, **keys))[0].module.named_parameters()
        assert [n for n, p in named if p.dtype == torch.float32] == ["0.weight", "0.bias", *kept]


@on_ranks(2)
def test_parameters_that_share_memory_are_refused_by_name(transport):
    model = build(lambda: mlp(3, 3, 3))
    model[2].weight.data = model[0].weight.data
    with pytest.raises(ValueError, match=r"0\.weight and 2\.weight share memory"):
        zeroshard.initialize(model=model, optimizer=sgd, config=config(transport))


@on_ranks(2)
def test_hooks_of_a_load_see_the_state_and_a_copy_is_a_plain_optimizer(transport):
    def halve(optimizer, packed):
        packed["state"][0]["exp_avg"] = packed["state"][0]["exp_avg"] / 2

    def zero(optimizer):
        optimizer.state[optimizer.param_groups[0]["params"][2]]["exp_avg"].zero_()

    engine, twin = pair(mlp, config(transport), adamw)
    train_both(engine, twin, mlp_loss)
    for optimizer in (engine.optimizer, twin.optimizer):
        optimizer.register_load_state_dict_pre_hook(halve)
        optimizer.register_load_state_dict_post_hook(zero)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train_both(engine, twin, mlp_loss)
    twin.model, twin.optimizer = copy.deepcopy((engine.module, engine.optimizer))
    assert type(twin.optimizer) is optim.AdamW
    train_both(engine, twin, mlp_loss)

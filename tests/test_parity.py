"""Sharded training equals unsharded training, on both executors."""

import argparse
import itertools
import json
import tempfile

import models
import pytest
import torch
from ranks import on_ranks
from torch import nn
from twins import (
    ADAMW,
    BF16,
    FP16,
    SGD,
    Twin,
    adamw,
    assert_follows,
    assert_same_bits,
    build,
    config,
    mlp,
    mlp_loss,
    pair,
    rank,
    sgd,
    step,
    train_both,
    world_size,
)

import zeroshard

MODELS = {
    "mlp": (models.Twice, mlp_loss),
    "resnet18": (models.resnet18, models.image_loss),
    "bert": (lambda: models.checkpointed(models.hugging_face("bert"), True), models.text_loss),
}


def padded_pieces(weights):
    def piece(weight):
        flat = nn.functional.pad(weight.flatten(), (0, -weight.numel() % world_size()))
        return flat.view(world_size(), -1)[rank()]

    return {name: piece(weight) for name, weight in weights.items()}


def ddp_history(make, loss_of, adam):
    """The pieces of a DDP twin's weights, at the start and after each of three steps."""
    twin = Twin(build(make), None)
    ddp = nn.parallel.DistributedDataParallel(twin.model)
    optimizer = torch.optim.Adam(ddp.parameters(), **adam)
    history = [padded_pieces(twin.start)]
    for at in range(3):
        loss_of(ddp, at * world_size() + rank()).backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(padded_pieces(twin.weights()))
    return history


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", MODELS)
@on_ranks()
def test_each_piece_follows_a_ddp_twin(transport, name, ranks):
    make, loss_of = MODELS[name]
    # With Adam's usual eps, the rounding of a gradient near zero moves its weight a whole step.
    adam = {"lr": 1e-4, "eps": 1e-2} if name == "resnet18" else {"lr": 1e-3, "eps": 1e-3}
    start, *history = ddp_history(make, loss_of, adam)
    cases = list(itertools.product(["tensor", "unpacked"], *[[False, True]] * 2))
    # The large model is slow, so it takes each setting once at each number of ranks.
    for layout, offload, half in [cases[ranks], cases[~ranks]] if name == "resnet18" else cases:
        optimizer = {"type": "Adam", "params": adam}
        settings = config(
            transport, 3, layout, offload, optimizer=optimizer, fp16=FP16 if half else {}
        )
        engine = zeroshard.initialize(model=build(make, rank()), config=settings)[0]
        for at, want in enumerate(history):
            step(engine, loss_of, range(at * ranks, (at + 1) * ranks))
            got = {name: state["weight"] for name, state in engine.local_state().items()}
            bounds = {"atol": 1e-2, "rtol": 1e-3} if half else {"atol": 1e-5, "rtol": 1e-5}
            torch.testing.assert_close(got, want, **bounds)
            assert_follows(
                got, want, start, (0.3 if name == "resnet18" else 0.03) if half else 1e-2
            )
        assert (engine.skipped_steps, engine.loss_scale) == (0, 32 if half else 1)
        engine.destroy()


@pytest.mark.parametrize("stage", range(4))
@on_ranks(2)
def test_a_state_dict_comes_back_with_the_same_keys_order_and_bits(transport, stage):
    plain = build(lambda: models.hugging_face("gpt2"), seed=5).state_dict()
    for precision in ({}, {"bf16": BF16}, {"fp16": FP16}):
        model = build(lambda: models.hugging_face("gpt2"))
        settings = config(transport, stage, optimizer=ADAMW, **precision)
        engine = zeroshard.initialize(model=model, config=settings)[0]

        def structure(model=model, engine=engine):
            pieces = {name: len(state["weight"]) for name, state in engine.local_state().items()}
            return [(id(p), p.shape) for p in model.parameters()], engine.process_group, pieces

        before = structure()
        engine.load_state_dict(plain)
        assert_same_bits(engine.state_dict(), plain)
        assert structure() == before
        assert len(engine.state_dict(rank0_only=True)) == (len(plain) if rank() == 0 else 0)
        seen = model.lm_head.weight
        assert torch.equal(seen, plain["lm_head.weight"].to(seen.dtype))


def held(engine, kind):
    return {name: len(state[kind]) for name, state in engine.local_state().items() if kind in state}


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_each_rank_holds_only_its_share(transport, stage):
    layout, threshold = ("tensor", 256) if stage == 3 else ("whole", 0)
    settings = config(
        transport, stage, layout, zero={"stage3_param_persistence_threshold": threshold}
    )
    engine, twin = pair(lambda: nn.Linear(16, 32), settings, adamw)
    own = {"weight": 256, "bias": 32} if stage == 3 else [{"weight": 512}, {"bias": 32}][rank()]
    for at in (0, 2, 4):
        loss = mlp_loss(engine, at + rank())
        assert abs(loss.item() - mlp_loss(twin.model, at + rank()).item()) < 1e-5
        assert held(engine, "grad") == {}
        engine.backward(loss)
        assert stage == 1 or held(engine, "grad") == own
        engine.step()
        twin.step(mlp_loss, [at, at + 1])
        assert held(engine, "exp_avg") == held(engine, "exp_avg_sq") == own


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_parameters_may_be_frozen_in_turn_at_every_micro_batch(transport, stage):
    def loss_of(model, batch):
        for index, param in enumerate(model.parameters()):
            param.requires_grad = (index + batch // 2) % 2 == 0
        return mlp_loss(model, batch)

    fp16 = {"enabled": True, "initial_scale_power": 8}
    settings = config(transport, stage, optimizer=ADAMW, fp16=fp16, gradient_accumulation_steps=2)
    model, plain = build(mlp), build(mlp)
    model[0].weight.requires_grad = False
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(settings, file)
        file.flush()
        parser = zeroshard.add_config_arguments(argparse.ArgumentParser())
        args = parser.parse_args(["--deepspeed", "--deepspeed_config", file.name])
        engine = zeroshard.initialize(args=args, model=model, model_parameters=model.parameters())[
            0
        ]
    train_both(engine, Twin(plain, adamw(plain.parameters())), loss_of, tolerance=1e-2)


def in_groups(kind):
    def make(params):
        params = list(params)
        groups = [[p for p in params if (p.dim() == 1) == flat] for flat in (True, False)]
        groups = [{"params": groups[0], "lr": 0.03, "weight_decay": 0}, {"params": groups[1]}]
        options = {"momentum": 0.9} if kind is torch.optim.SGD else {"eps": 1e-3}
        return kind(groups, lr=0.01, weight_decay=0.1, **options)

    return make


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("stage", range(4))
@on_ranks()
def test_stages_agree_with_plain_pytorch(transport, stage, ranks):
    layouts = itertools.cycle(["flat", "whole", "tensor"])
    kinds = [torch.optim.SGD, torch.optim.AdamW]
    for kind, offload, accumulation in itertools.product(kinds, [False, True], [1, 4]):
        keys = {"gradient_accumulation_steps": accumulation, "gradient_clipping": 0.4}
        settings = config(transport, stage, next(layouts), offload, **keys)
        train_both(*pair(lambda: mlp(7, 13, 5, 1), settings, in_groups(kind)), mlp_loss, steps=5)


@on_ranks(2)
def test_tuning_options_do_not_change_the_result(transport):
    import random
    import time

    def loss_of(model, batch):
        time.sleep(random.random() / 200)
        return mlp_loss(model, batch)

    results = []
    for size, overlap in itertools.product([10, 72, 10**6], [False, True]):
        zero = {"reduce_bucket_size": size, "prefetch_bucket_size": size, "overlap_comm": overlap}
        engine, twin = pair(lambda: mlp(*[8] * 9), config(transport, 3, "tensor", zero=zero))
        for param in engine.parameters():
            param.register_hook(lambda _: time.sleep(random.random() / 1000))
        train_both(engine, twin, loss_of)
        results.append(engine.state_dict())
        assert_same_bits(results[-1], results[0])


@on_ranks(2)
def test_offloading_parameters_does_not_change_the_result(transport):
    for precision in ({}, {"bf16": BF16}):
        results = []
        for device in ("none", "cpu"):
            settings = config(transport, zero={"offload_param": {"device": device}}, **precision)
            engine, twin = pair(mlp, settings, adamw)
            train_both(engine, twin, mlp_loss, tolerance=0.05)
            results.append(engine.state_dict())
        assert_follows(*results, twin.start, 1e-4)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@on_ranks()
def test_no_setting_or_world_size_changes_a_bit_over_shared_memory(ranks):
    alone = torch.distributed.new_subgroups(1)[0]

    def train(precision, stage=0, layout="flat", offload=False, group=None):
        size = 1 if group else ranks
        keys = {"gradient_accumulation_steps": 4 // size, "gradient_clipping": 0.1} | precision
        settings = config(
            "shm", stage, layout, offload, {"reproducible": True}, optimizer=ADAMW, **keys
        )
        model = build(models.Tied).cpu()
        engine = zeroshard.initialize(model=model, config=settings, process_group=group)[0]
        for batch in range(0 if group else rank(), 12, size):
            engine.backward(models.tied_loss(lambda ids: engine(ids.cpu()).to(ids.device), batch))
            engine.step()
        assert engine.get_global_grad_norm() > 0.1
        return engine.state_dict()

    for precision in ({}, {"bf16": BF16}):
        want = train(precision, group=alone)
        for stage, layout in itertools.product(range(4), ["flat", "tensor", "unpacked", "whole"]):
            assert_same_bits(train(precision, stage, layout, offload=layout == "flat"), want)


@on_ranks(2)
def test_token_counts_weigh_the_micro_batches(transport):
    counts = [1, 9, 0, 6]

    def loss_of(model, batch, reduction="sum"):
        ids = models.tokens(9, seed=batch, vocabulary=11)
        labels = ids.masked_fill(torch.arange(9, device=ids.device) >= counts[batch], -100)
        return nn.functional.cross_entropy(model(ids), labels, reduction=reduction)

    for stage in range(4):
        engine, twin = pair(models.Tied, config(transport, stage, gradient_accumulation_steps=2))
        for batch in (rank(), rank() + 2):
            engine.backward(loss_of(engine, batch, "mean"), weight=counts[batch])
            engine.step()
        twin.step(loss_of, range(4), divisor=16)
        twin.check(engine)


@pytest.mark.parametrize("precision", [{}, {"fp16": FP16}])
@on_ranks(2)
def test_clipping_sees_gradients_that_live_on_different_ranks(transport, precision):
    model = build(lambda: nn.ParameterList([torch.zeros(1), torch.zeros(1)]))
    optimizer = {"type": "SGD", "params": {"lr": 1}}
    settings = config(transport, 2, "whole", optimizer=optimizer, gradient_clipping=1, **precision)
    engine = zeroshard.initialize(model=model, config=settings)[0]
    engine.backward(3 * model[0] + 4 * model[1])
    engine.step()
    assert engine.get_global_grad_norm() == 5
    moved = torch.cat(list(engine.state_dict().values()))
    torch.testing.assert_close(moved, torch.tensor([-0.6, -0.8]))


@on_ranks(2)
def test_a_tied_weight_is_one_parameter(transport):
    engine, twin = pair(models.Tied, config(transport, layout="tensor"), sgd)
    train_both(engine, twin, models.tied_loss)
    state = engine.state_dict()
    assert state["head.weight"] is state["embed.weight"]
    assert engine.module.head.weight is engine.module.embed.weight
    assert held(engine, "weight")["embed.weight"] == 22 and "head.weight" not in held(
        engine, "weight"
    )
    fresh = zeroshard.initialize(
        model=build(models.Tied, 3), config=config(transport, optimizer=SGD)
    )[0]
    fresh.load_state_dict(state)
    train_both(fresh, twin, models.tied_loss, steps=1)

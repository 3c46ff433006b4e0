"""Hybrid sharding: state is cut within groups of ranks, and copied across them."""

from unittest import mock

import pytest
import torch
from ranks import on_ranks
from twins import (
    BF16,
    adamw,
    assert_same_bits,
    config,
    from_all_ranks,
    mlp,
    mlp_loss,
    pair,
    rank,
    sgd,
    shared_folder,
    step,
    train_both,
)


def in_groups(transport, stage=3, layout="flat", offload=False, size=2, **keys):
    return config(transport, stage, layout, offload, own={"shard_size": size}, **keys)


@on_ranks(4)
def test_groups_equal_the_twin(transport):
    small = {"stage3_param_persistence_threshold": 13}
    for settings, make in [
        (in_groups(transport, gradient_clipping=0.2), sgd),
        (in_groups(transport, zero=small, gradient_accumulation_steps=2), adamw),
        (in_groups(transport, 1, "tensor", gradient_accumulation_steps=2), sgd),
        (in_groups(transport, 2, "whole", True, gradient_accumulation_steps=2), sgd),
        (in_groups(transport, size=1), sgd),
        (
            config(transport, zero={"mics_shard_size": 2}),
            lambda p: torch.optim.RMSprop(p, eps=0.01),
        ),
    ]:
        engine, twin = pair(mlp, settings, make)
        train_both(engine, twin, mlp_loss)
        pieces = from_all_ranks({name: own["weight"] for name, own in engine.local_state().items()})
        assert_same_bits(pieces[rank()], pieces[rank() % 2])
    assert sum(piece.numel() for own in pieces[:2] for piece in own.values()) == 174


@pytest.mark.parametrize("offload", [False, True])
@on_ranks(4)
def test_gradients_may_be_read_and_written_inside_a_window(transport, offload):
    engine, twin = pair(mlp, in_groups(transport, offload=offload, gradient_accumulation_steps=3))
    for first in range(0, 24, 4):
        mlp_loss(engine, first + rank()).backward()
        for batch in range(first, first + 4):
            (mlp_loss(twin.model, batch) / 12).backward()
        if rank() == 3:
            torch.testing.assert_close(
                engine.module[0].weight.grad.clone(), twin.model[0].weight.grad
            )
        for model in (engine.module, twin.model) if first % 8 else ():
            model[2].weight.grad[1] *= 3
        engine.step()
        if first % 12 == 8:
            twin.optimizer.step(), twin.optimizer.zero_grad()
    twin.check(engine)


@on_ranks(4)
def test_gathers_stay_in_a_group_and_groups_exchange_once_a_step():
    engine, _ = pair(mlp, in_groups("torch", gradient_accumulation_steps=3))
    wire = engine._parts.executor._wire
    assert (wire._group.size(), wire._across.size()) == (2, 2)
    with mock.patch.object(wire, "sum_groups", wraps=wire.sum_groups) as across:
        step(engine, mlp_loss, range(12))
    assert sum(call.args[0].numel() for call in across.call_args_list) < 174 / 2 + 32
    assert across.call_count == 2


@on_ranks(4)
def test_a_checkpoint_loads_on_any_mesh(transport):
    engines = [pair(mlp, in_groups(transport, size=s, bf16=BF16), adamw)[0] for s in (2, 4, 1, 2)]
    step(engines[0], mlp_loss, range(8))
    with shared_folder() as folder:
        for saver, loader in zip(engines, engines[1:], strict=False):  # noqa: RUF007
            saver.save_checkpoint(folder)
            loader.load_checkpoint(folder)
    for engine in (engines[0], engines[-1]):
        step(engine, mlp_loss, range(8))
    assert_same_bits(engines[-1].state_dict(), engines[0].state_dict())


@on_ranks(4)
def test_over_shared_memory_groups_change_no_bit():
    engines = [pair(lambda: mlp().cpu(), in_groups("shm", size=size), adamw)[0] for size in (2, 4)]
    for engine in engines:
        for at in range(3):
            engine.backward(engine(torch.full((7,), at + rank() / 3, device="cpu")).square().mean())
            engine.step()
    assert_same_bits(*(engine.state_dict() for engine in engines))


@on_ranks(4)
def test_a_size_that_does_not_divide_the_ranks_is_refused_with_those_that_do(transport):
    with pytest.raises(ValueError, match=r"is 3, which doesn't divide the 4 rank.*\[1, 2, 4\]"):
        pair(mlp, in_groups(transport, size=3))

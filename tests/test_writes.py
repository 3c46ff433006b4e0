"""A write to a parameter takes effect, or is refused loudly."""

import pytest
import torch
from ranks import on_ranks
from torch import nn
from twins import BF16, assert_same_bits, build, config, mlp, mlp_loss, pair, rank, step

from zeroshard.zero import GatheredParameters


def idle(params):
    return torch.optim.SGD(params, lr=0)


def deep():
    return mlp(7, 6, 6, 6, 5)


def write_in_every_way(model):
    values = build(deep, 9).bfloat16().state_dict()
    model.load_state_dict(values)
    for param in model.parameters():
        param.data.mul_(2)
    with torch.no_grad():
        model[0].weight[1:3] = 0.25
        model[2].weight.T.clamp_(min=0)
    nn.init.constant_(model[4].bias, 0.5)
    model[6].bias.data = torch.full_like(model[6].bias, 3)


def swap_two_rows(model):
    model[2].weight.data[:2] = model[2].weight.data[:2].flip(0)


def write_unseen(model):
    torch.distributed.all_reduce(model[4].weight.data)


def swap_in_and_back(model):
    backup, model[0].bias.data = model[0].bias.data, torch.ones_like(model[0].bias)
    model[0].bias.data = backup


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(2)
def test_writes_take_effect_and_survive_a_step(transport, stage):
    for offload, precision in [(False, {}), (True, {}), (False, {"bf16": BF16})]:
        engine, twin = pair(deep, config(transport, stage, offload=offload, **precision), idle)
        for write in (write_in_every_way, swap_two_rows, write_unseen, swap_in_and_back):
            write(engine.module)
            write(twin.model)
            step(engine, mlp_loss, [0, 1])
            torch.testing.assert_close(engine.state_dict(), twin.weights(), rtol=0, atol=0)
        assert torch.equal(engine.module[0].weight.float(), twin.model[0].weight)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_one_rank_may_write_inside_gathered_parameters(transport, stage):
    engine, twin = pair(deep, config(transport, stage, bf16=BF16), idle)
    with GatheredParameters(engine.parameters(), modifier_rank=1):
        if rank() == 1:
            for layer in engine.module[::2]:
                layer.weight.data[0] = 0.5
    for layer in twin.model[::2]:
        layer.weight.data[0] = 0.5
    step(engine, mlp_loss, [0, 1])
    # The elements that were not written keep their masters' low bits.
    assert_same_bits(engine.state_dict(), twin.weights())


@on_ranks(2)
def test_writes_that_cannot_take_effect_are_refused(transport):
    engine, twin = pair(deep, config(transport), idle)
    model = engine.module

    model[0].bias.data.fill_(rank())
    with pytest.raises(RuntimeError, match=r"different values to the sharded parameter 0\.bias"):
        engine.state_dict()

    views = [param.data for param in model.parameters()]
    views[0].zero_()
    with pytest.raises(RuntimeError, match=r"0\.weight is sharded, and a write went to a copy"):
        engine.state_dict()

    for change in (model.half, lambda: model[0].weight.set_(torch.zeros(3))):
        with pytest.raises(RuntimeError, match=r"0\.weight is sharded"), torch.no_grad():
            change()
    model.to(engine.device)
    assert_same_bits(engine.state_dict(), twin.weights())


@on_ranks(2)
def test_a_write_that_keeps_every_sum_takes_effect(transport):
    engine, _ = pair(lambda: nn.Linear(2, 4), config(transport, 1, bf16=BF16), idle)
    values = torch.tensor([1.0, -1, -1, 1])
    engine.module.bias.data.copy_(values)
    assert torch.equal(engine.state_dict()["bias"], values)
    with torch.no_grad():
        engine.module.bias.neg_()
    assert torch.equal(engine.state_dict()["bias"], -values)

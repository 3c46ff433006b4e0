"""A write to a parameter takes effect, or is refused loudly."""

import copy
import io

import pytest
import torch
from ranks import on_ranks
from torch import nn
from twins import (
    BF16,
    assert_same_bits,
    build,
    config,
    mlp,
    mlp_loss,
    mse,
    noise,
    pair,
    rank,
    step,
    tokens,
    train_both,
)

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


@pytest.mark.parametrize("stage, offload", [(0, False), (2, True), (3, False), (3, True)])
@on_ranks(2)
def test_a_write_that_is_undone_before_the_step_keeps_the_low_bits(transport, stage, offload):
    def one():
        layer = nn.Linear(1, 2, bias=False)
        nn.init.ones_(layer.weight)
        return layer

    settings = config(transport, stage, offload=offload, bf16=BF16)
    engine, _ = pair(one, settings, lambda params: torch.optim.SGD(params, lr=0.001))
    weight, x = engine.module.weight, torch.ones(1, dtype=torch.bfloat16, device=engine.device)
    keeps_data = stage == 3 or hasattr(torch.UntypedStorage, "_swap_data_ptr_")
    for at in range(0, 50 * (2 - keeps_data), 2 - keeps_data):
        backup = weight.data if at % 2 else weight.detach().clone()
        if at % 2:
            weight.data = torch.full_like(weight, 3)
        else:
            weight.data.fill_(3)
        assert engine(x).tolist() == [3, 3] == engine.state_dict()["weight"].flatten().tolist()
        if at % 2:
            weight.data = backup
        else:
            weight.data.copy_(backup)
        engine.backward(engine(x).sum())
        engine.step()
    assert engine.state_dict()["weight"].flatten().tolist() == pytest.approx([0.95] * 2, abs=1e-5)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_an_embedding_may_limit_the_norm_of_rows_that_every_rank_reads(transport, stage):
    def make():
        return nn.Sequential(nn.Embedding(32, 4, max_norm=1), nn.Linear(4, 3))

    engine, twin = pair(make, config(transport, stage))
    train_both(engine, twin, lambda model, batch: mse(model(tokens(6, seed=batch // 2)), batch))
    with pytest.raises(RuntimeError, match=r"different values to .*0\.weight"):
        step(engine, lambda model, batch: mse(model(tokens(6, seed=50 + batch)), batch), [0, 1])


@pytest.mark.parametrize("keys", [{}, {"bf16": BF16}])
@on_ranks(2)
def test_whole_weights_may_differ_between_ranks_only_by_rounding(transport, keys):
    engine, twin = pair(mlp, config(transport, 2, **keys))
    weight = engine.module[0].weight
    own = noise(*weight.shape, seed=rank(), like=engine) / 20
    weight.data.add_(own).sub_(own)
    train_both(engine, twin, mlp_loss, tolerance=0.1 if keys else 1e-4)
    weight.data[0, 0] += rank()
    for call in (engine.state_dict, lambda: step(engine, mlp_loss, [0, 1])):
        with pytest.raises(RuntimeError, match=r"different values to 0\.weight.*modifier_rank"):
            call()


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_a_model_may_load_its_own_state_dict(transport, stage):
    engine, _ = pair(deep, config(transport, stage, bf16=BF16))
    step(engine, mlp_loss, range(4))
    before, state = engine.state_dict(), engine.module.state_dict()
    engine.module.load_state_dict(state)
    assert_same_bits(engine.state_dict(), before)
    step(engine, mlp_loss, range(4))
    if stage == 3:
        with pytest.raises(RuntimeError, match=r"view of \d\.\w+.* before the last step"):
            state["0.weight"].sum()
    else:
        assert torch.equal(state["0.weight"], engine.module[0].weight)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_copy_of_the_model_can_be_pickled_and_the_model_names_the_right_call(transport, stage):
    engine, twin = pair(mlp, config(transport, stage))
    with pytest.raises(RuntimeError, match=r"engine\.state_dict\(\)"):
        torch.save(engine.module, io.BytesIO())
    torch.save(copy.deepcopy(engine.module), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(mlp_loss(loaded, 0), mlp_loss(twin.model, 0))


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_data_may_be_swapped_but_not_tied_after_initialize(transport, stage):
    engine, twin = pair(lambda: mlp(7, 6, 6, 6, 5), config(transport, stage))
    for model in (engine.module, twin.model):
        first, second = model[2].weight, model[4].weight
        first.data, second.data = second.data, first.data
    step(engine, mlp_loss, [0, 1])
    twin.step(mlp_loss, [0, 1])
    twin.check(engine)
    engine.module[4].weight.data = engine.module[2].weight.data
    with pytest.raises(RuntimeError, match=r"2\.weight and 4\.weight now share memory"):
        step(engine, mlp_loss, [0, 1])

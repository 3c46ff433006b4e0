"""Parameters may join, leave and change the optimizer's groups after `initialize`."""

import pytest
import torch
from ranks import on_ranks
from torch import optim
from twins import (
    BF16,
    adamw,
    assert_same_bits,
    config,
    mlp,
    mlp_loss,
    pair,
    rank,
    shared_folder,
    step,
    train_both,
)


def frozen_first_layer():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def of_last_layer(make):
    return lambda params: make(list(params)[2:])


def add_group(optimizer, model):
    model[0].requires_grad_(True)
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.03})


def append(optimizer, model):
    optimizer.param_groups[0]["params"].append(model[0].weight.requires_grad_(True))


def remove(optimizer, model):
    optimizer.param_groups[0]["params"].pop(0).requires_grad_(False)


def rmsprop(params):
    return optim.RMSprop(params, lr=0.01, eps=1e-3)


def adagrad(params):
    return optim.Adagrad(params, lr=0.1, initial_accumulator_value=0.1, maximize=True)


@pytest.mark.parametrize("stage, keys", [(0, {}), (2, {"offload": True}), (3, {"bf16": BF16})])
@on_ranks(2)
def test_groups_may_change_between_steps(transport, stage, keys):
    tolerance = 0.05 if "bf16" in keys else 1e-4
    for make, changes in [
        (adamw, (add_group, remove)),
        (adamw, [append]),
        (rmsprop, [add_group]),
        # In older versions PyTorch's own can't step a group that was added.
        (adagrad, [add_group] if torch.__version__ >= (2, 16) else []),
    ]:
        engine, twin = pair(
            frozen_first_layer, config(transport, stage, **keys), of_last_layer(make)
        )
        train_both(engine, twin, mlp_loss, 2, tolerance)
        for change in changes:
            change(engine.optimizer, engine.module)
            change(twin.optimizer, twin.model)
            train_both(engine, twin, mlp_loss, 2, tolerance)


@on_ranks(2)
def test_an_added_group_resumes_if_it_is_added_before_the_load(transport):
    settings = config(transport, bf16=BF16, scheduler={"type": "WarmupLR", "params": {}})
    first, second, late = (
        pair(frozen_first_layer, settings, of_last_layer(adamw))[0] for _ in "abc"
    )
    step(first, mlp_loss, range(4))
    for engine in (first, second):
        add_group(engine.optimizer, engine.module)
    step(first, mlp_loss, range(4))
    with shared_folder() as folder:
        first.save_checkpoint(folder)
        second.load_checkpoint(folder)
        late.load_checkpoint(folder)
    for engine in (first, second):
        step(engine, mlp_loss, range(4))
    assert_same_bits(second.state_dict(), first.state_dict())
    add_group(late.optimizer, late.module)
    with pytest.raises(RuntimeError, match=r"state for 0\.weight.*before load_checkpoint"):
        step(late, mlp_loss, range(4))


@on_ranks(2)
def test_a_gradient_outside_the_optimizer_says_so_when_it_is_used(transport):
    engine, twin = pair(mlp, config(transport), of_last_layer(adamw))
    second = optim.SGD(engine.module[0].parameters(), lr=0.1)
    for at in range(2):
        step(engine, mlp_loss, [at, at + 1])
        twin.step(mlp_loss, [at, at + 1])
    twin.check(engine)
    with pytest.raises(RuntimeError, match=r"0\.weight is not in the engine's optimizer"):
        second.step()
    mlp_loss(engine, 0).backward()
    with pytest.raises(RuntimeError, match=r"0\.weight is not in the engine's optimizer"):
        torch.nn.utils.clip_grad_norm_(engine.parameters(), 1)
    add_group(engine.optimizer, engine.module)
    with pytest.raises(RuntimeError, match="add it before that backward"):
        engine.step()
    engine.destroy()
    assert all(param.grad is None for param in engine.module.parameters())


@on_ranks(2)
def test_groups_that_differ_between_ranks_are_refused(transport):
    engine, _ = pair(frozen_first_layer, config(transport), of_last_layer(adamw))
    if rank() == 1:
        append(engine.optimizer, engine.module)
    with pytest.raises(RuntimeError, match="rank 0 and rank 1 have different parameters"):
        step(engine, mlp_loss, [0, 1])
    engine.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
    with pytest.raises(ValueError, match="not in the model"):
        step(engine, mlp_loss, [0, 1])

"""``torch_autocast``: fp32 weights, and products in 16 bits."""

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from twins import DEVICE, config, mlp, mlp_loss, mse, noise, pair, step


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_it_trains_as_under_autocast(transport, stage, dtype):
    def by_hand(model, batch):
        with torch.autocast(DEVICE, dtype):
            return mlp_loss(model, batch)

    section = {
        "enabled": True,
        "dtype": str(dtype)[6:],
        "lower_precision_safe_modules": ["torch.nn.Linear"],
    }
    engine, twin = pair(mlp, config(transport, stage, torch_autocast=section))
    assert engine(noise(1, 7, seed=0)).dtype == dtype and not torch.is_autocast_enabled(DEVICE)
    assert {p.dtype for p in engine.parameters()} == {torch.float32}
    assert engine.loss_scale == (65536 if dtype == torch.float16 else 1)
    for at in range(0, 8, 2):
        step(engine, mlp_loss, [at, at + 1])
        if engine.was_step_applied():
            twin.step(by_hand, [at, at + 1])
    twin.check(engine, 1e-4 if dtype == torch.bfloat16 else 2e-3)


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten._to_copy.default and result.shape == (32, 32):
            self.made.append(StorageWeakRef(result.untyped_storage()))
        return result


class Mixed(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(32, 32) for _ in range(4)))
        self[1].requires_grad_(False)

    def forward(self, x):
        return self[3](self[1](self[0](x)) @ self[2].weight)


@on_ranks(2)
def test_its_casts_keep_no_weight_alive_at_stage_3(transport):
    def loss_of(model, batch):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=model is twin.model):
            return mse(model(noise(4, 32, seed=batch)), batch)

    engine, twin = pair(Mixed, config(transport, torch_autocast={"enabled": True}))
    with Casts() as casts:
        loss = loss_of(engine, engine.global_rank)
    assert len(casts.made) >= 4 and all(cast.expired() for cast in casts.made)
    engine.backward(loss)
    engine.step()
    twin.step(loss_of, range(2))
    twin.check(engine)


class Quantizing(nn.Linear):
    def forward(self, x):
        weight = self.weight.bfloat16()
        weight.data = weight.data.sign()
        return nn.functional.linear(x.bfloat16(), weight).float()


@on_ranks(2)
def test_a_scripts_own_cast_may_be_edited_and_a_part_of_the_model_is_not_cast(transport):
    def loss_of(model, batch):
        with torch.autocast(DEVICE, torch.bfloat16):
            return mse(model(noise(4, 8, seed=batch)), batch)

    def make():
        return nn.Sequential(Quantizing(8, 8, False), Quantizing(8, 8, False), nn.Linear(8, 8))

    engine, twin = pair(make, config(transport, torch_autocast={"enabled": True}))
    assert engine.module[2](noise(1, 8, seed=0)).dtype == torch.float32
    assert engine.module(noise(1, 8, seed=0)).dtype == torch.bfloat16
    step(engine, loss_of, range(2))
    twin.step(loss_of, range(2))
    twin.check(engine)

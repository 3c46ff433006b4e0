"""Sixteen-bit training: accumulation, loss scaling, skipped steps and buffers."""

from unittest import mock

import models
import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from twins import (
    BF16,
    DEVICE,
    FP16,
    adamw,
    assert_same_bits,
    config,
    from_all_ranks,
    mlp,
    mlp_loss,
    mse,
    noise,
    pair,
    rank,
    step,
    train_both,
)


def one_weight():
    return nn.ParameterList([torch.ones(1)])


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(1)
def test_bf16_gradients_accumulate_in_fp32(transport, stage):
    engine, _ = pair(
        one_weight, config(transport, stage, bf16=BF16, gradient_accumulation_steps=257)
    )
    for gradient in [1] + [1 / 512] * 256:
        engine.backward(engine.module[0] * gradient)
        engine.step()
    assert engine.get_global_grad_norm() == 1.5 / 257


def poison(engine, name, on_rank, value):
    """Makes one gradient of one rank ``value``, until the result's ``remove``."""
    hook = (lambda grad: torch.full_like(grad, value)) if rank() == on_rank else (lambda grad: grad)
    return engine.module.get_parameter(name).register_hook(hook)


@pytest.mark.parametrize("offload", [False, True])
@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all(transport, offload):
    engine, twin = pair(mlp, config(transport, offload=offload, fp16=FP16), adamw)
    train_both(engine, twin, mlp_loss, steps=1, tolerance=0.01)
    before, hook = engine.local_state(), poison(engine, "2.bias", 1, torch.inf)
    for scale in (32, 16, 8):  # the first overflow is forgiven
        step(engine, mlp_loss, [0, 1])
        assert engine.optimizer.overflow and not engine.was_step_applied()
        place = "" if scale == 32 and DEVICE != "cpu" else " on rank 1"  # see docs/gpu.md
        assert engine.skip_reason == f"the gradient of 2.bias is not finite{place}"
        assert engine.loss_scale == scale
    torch.testing.assert_close(engine.local_state(), before, rtol=0, atol=0)
    assert (engine.global_steps, engine.skipped_steps) == (4, 3)
    hook.remove()
    train_both(engine, twin, mlp_loss, steps=1, tolerance=0.01)


@on_ranks(2)
def test_a_loss_that_is_never_finite_stops_training_early(transport):
    engine, _ = pair(mlp, config(transport, fp16={"enabled": True}))

    def loss_of(model, batch):
        return (model(noise(4, 7, seed=0, like=model)) * [1, 1e9][batch]).square().mean()

    with pytest.raises(RuntimeError, match="the loss itself is not finite on rank 1"):
        for _ in range(11):
            step(engine, loss_of, [0, 1])
    assert engine.loss_scale > 1


@on_ranks(2)
def test_skipped_bf16_steps_are_reported_and_a_long_streak_is_an_error(transport):
    engine, _ = pair(mlp, config(transport, 2, bf16=BF16), adamw)
    reasons = []
    for at in range(1, 6):
        hook = poison(engine, "0.weight", 0 if 2 <= at <= 4 else None, torch.nan)
        step(engine, mlp_loss, [0, 1])
        reasons.append(engine.skip_reason)
        hook.remove()
    reason = "the gradient of 0.weight is not finite"
    first = f"{reason} on rank 0" if DEVICE == "cpu" else reason
    assert reasons == [None, first, *[f"{reason} on rank 0"] * 2, None]
    assert all(t.isfinite().all() for own in engine.local_state().values() for t in own.values())
    poison(engine, "0.weight", 0, torch.nan)
    with pytest.raises(RuntimeError, match=r"since step 6, where the gradient of 0\.weight"):
        for _ in range(10):
            step(engine, mlp_loss, [0, 1])


def with_batch_norm():
    return nn.Sequential(nn.Linear(7, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


@on_ranks(2)
def test_statistics_stay_fp32_and_are_each_ranks_own(transport):
    engine, _ = pair(with_batch_norm, config(transport, fp16=FP16 | {"auto_cast": True}))
    for at in (0, 2, 4):
        step(engine, lambda model, batch: mse(model(noise(4, 7, seed=batch)), batch), [at, at + 1])
    norm = engine.module[1]
    assert (norm.running_mean.dtype, engine.module[0].weight.dtype) == (torch.float32, torch.half)
    assert not torch.equal(*from_all_ranks(norm.running_mean.cpu()))
    before = from_all_ranks(engine.eval()(noise(4, 7, seed=9)).detach().cpu())
    fresh, _ = pair(with_batch_norm, config(transport, 1, fp16=FP16 | {"auto_cast": True}))
    fresh.load_state_dict(from_all_ranks(engine.state_dict())[0])
    assert torch.equal(fresh.eval()(noise(4, 7, seed=9)).cpu(), before[0])


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_plain_backward_gets_the_loss_scale(transport, stage):
    """The gradients are too small for fp16, and one path to the loss bypasses the output."""

    def loss_of(model, batch):
        penalty = sum(p.float().square().sum() for p in model.parameters())
        return (mlp_loss(model, batch) + 0.1 * penalty) * 1e-8

    settings = config(transport, stage, fp16={"enabled": True, "loss_scale": 2**26})
    engine, twin = pair(mlp, settings, lambda params: torch.optim.SGD(params, lr=1e7))
    loss_of(engine.module, rank()).backward()
    engine.optimizer.step()
    twin.step(loss_of, [0, 1])
    twin.check(engine, 0.01)


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(word in func.__name__ for word in ("mm.", "convolution", "attention")):
            self.dtypes.add(args[0].dtype)
        return func(*args, **kwargs or {})


@pytest.mark.skipif(DEVICE != "cpu", reason="only CPUs lack 16-bit products")
@pytest.mark.parametrize("precision", [{"bf16": BF16}, {"fp16": FP16}])
@on_ranks(1)
def test_products_run_in_fp32_where_the_processor_has_no_16_bit_ones(precision):
    for make, loss_of in [
        (lambda: models.checkpointed(models.hugging_face("llama"), False), models.text_loss),
        (lambda: models.hugging_face("vit"), models.vit_loss),
    ]:
        results = []
        for backward in (
            lambda engine, loss: engine.backward(loss),
            lambda _, loss: loss.backward(),
        ):
            with mock.patch("zeroshard._cpu.matmul.has_native_matmul", return_value=False):
                engine, twin = pair(make, config("shm", **precision))
            with Products() as seen:
                backward(engine, loss_of(engine, 0))
            assert seen.dtypes == {torch.float32}
            engine.step()
            twin.step(loss_of, [0])
            twin.check(engine, 0.05)
            results.append(engine.state_dict())
        assert_same_bits(*results)

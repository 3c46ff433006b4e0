"""FP8 layers, and scales that agree across ranks."""

import itertools
from unittest import mock

import models
import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import (
    BF16,
    DEVICE,
    FP16,
    adamw,
    assert_same_bits,
    build,
    config,
    from_all_ranks,
    mlp,
    mlp_loss,
    mse,
    noise,
    pair,
    rank,
    shared_folder,
    step,
    train_both,
)

from zeroshard import fp8
from zeroshard._executors import casts

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def settings(transport, stage=3, enabled=True, fp8=None, **keys):
    return config(transport, stage, own={"fp8": {"enabled": enabled} | (fp8 or {})}, **keys)


def layers(count=2):
    return lambda: nn.Sequential(*(fp8.Linear(16, 16) for _ in range(count)))


def state(model):
    """Every layer's last amaxes, scales and inverse scales, as [layer, those three, operand]."""

    def of(layer):
        parts = [layer.fp8_meta[direction] for direction in ("scaling_fwd", "scaling_bwd")]
        return torch.cat(
            [torch.stack([p.amax_history[-1], p.scale, p.scale_inv]) for p in parts], 1
        )

    return torch.stack([of(m) for m in model.modules() if isinstance(m, fp8.Linear)]).cpu()


def history(layer):
    return torch.cat([part.amax_history for part in layer.fp8_meta.values()], 1).cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("target", [E4M3, E5M2])
def test_casts_agree_with_pytorch_on_every_value_in_range(dtype, target):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    inside = values[values.float().abs() <= torch.finfo(target).max]
    ours, amax = casts.cast(inside, target, torch.tensor(1.0))
    assert torch.equal(ours.values.view(torch.uint8), inside.to(target).view(torch.uint8))
    assert amax == torch.finfo(target).max
    assert torch.equal(casts._widen(ours.values), inside.to(target).float())
    for tensor, scale in [(values, torch.tensor(0.37)), (inside / 3, None), (inside * 0, None)]:
        in_rust = casts.cast(tensor, target, scale)[0]
        on_device = casts.cast_with_torch(tensor.to(DEVICE), target, scale and scale.to(DEVICE))[0]
        ours, theirs = in_rust.values, on_device.values.cpu()
        both_nan = ours.float().isnan() & theirs.float().isnan()  # of either sign
        assert ((ours.view(torch.uint8) == theirs.view(torch.uint8)) | both_nan).all()
        assert in_rust.scale == on_device.scale.cpu()


def test_scaled_mm_gets_arguments_that_cublas_takes():
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    x, w, g = (
        casts.cast(noise(*shape, seed=seed), dtype, None)[0]
        for seed, (shape, dtype) in enumerate([((5, 32), E4M3), ((24, 32), E4M3), ((5, 24), E5M2)])
    )
    real = torch._scaled_mm

    def checked(a, b, scale_a, scale_b, **options):
        assert a.stride(1) == b.stride(0) == 1 and a.shape[1] % 16 == b.shape[1] % 16 == 0
        assert (scale_a.dtype, scale_a.dim(), b.dtype) == (torch.float32, 0, E4M3)
        try:
            return real(a, b, scale_a, scale_b, **options)
        except NotImplementedError:
            pytest.skip("this PyTorch has no _scaled_mm on the CPU")

    for a, b in [(x, w.t()), (g, w), (g.t(), x)]:
        with mock.patch("torch._scaled_mm", checked):
            got = casts.scaled_mm(a, b, torch.float32, forward=a is x)
        want = (a.values.float() / a.scale) @ (b.values.float() / b.scale)
        torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("recipe", ["delayed", "current"])
@on_ranks(1)
def test_all_three_tensors_are_really_cast(transport, recipe):
    engine, twin = pair(layers(1), settings(transport, fp8={"recipe": recipe}))
    x, grad = noise(5, 16, seed=0).requires_grad_(), noise(5, 16, seed=1)

    def rounded(tensor, dtype):
        scale = torch.finfo(dtype).max / tensor.abs().max().item() if recipe == "current" else 1
        return (tensor.detach() * scale).to(dtype).float() / scale

    plain = twin.model[0]
    qx, qw, qg = rounded(x, E4M3), rounded(plain.weight, E4M3), rounded(grad, E5M2)
    output = engine(x)
    engine.backward((output * grad).sum())
    own = engine.local_state()
    got = [output, x.grad, own["0.weight"]["grad"].view(16, 16), own["0.bias"]["grad"]]
    want = [qx @ qw.T + plain.bias, qg @ qw, qg.T @ qx, grad.sum(0)]
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3, check_device=False)
    assert (output - plain(x)).abs().max() > 1e-2


@pytest.mark.parametrize("reduce", [True, False])
@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_scales_agree_across_ranks_and_follow_both_ranks_tensors(transport, stage, reduce):
    keys = settings(transport, stage, False, {"reduce_amax": reduce}, bf16=BF16)
    engine, _ = pair(layers(), keys, lambda params: torch.optim.SGD(params, lr=10))
    own, largest = torch.zeros(2, 3), torch.zeros(2, 3)

    def watch(index, layer, inputs, output):
        own[index, :2] = torch.stack([inputs[0].abs().max(), layer.weight.abs().max()]).detach()
        output.register_hook(lambda grad: own[index].__setitem__(2, grad.abs().max()))

    for index, layer in enumerate(engine.module):
        layer.register_forward_hook(lambda *args, index=index: watch(index, *args))
    for at in range(5):
        with fp8.autocast():
            batch = 2 * at + rank()
            output = engine(noise(16, 16, seed=batch, like=engine) * (1 + rank()))
            engine.backward(mse(output.tanh(), batch))
            engine.step()
            states = from_all_ranks(state(engine))
        amax = torch.maximum(*from_all_ranks(own)) if reduce else own
        largest = torch.maximum(largest, amax)
        scale = torch.tensor([448.0, 448.0, 57344.0]) / largest
        assert torch.equal(states[rank()], torch.stack([amax, scale, 1 / scale], 1))
        differs = (states[0] != states[1]).any(1).any(0)
        assert differs.tolist() == [not reduce, False, not reduce]


@on_ranks(2)
def test_with_fp8_off_the_layer_is_a_plain_one(transport):
    plain = pair(lambda: mlp(16, 16, 16), config(transport))[0]
    engine, twin = pair(lambda: fp8.convert(mlp(16, 16, 16)), settings(transport))
    with fp8.autocast(enabled=False):
        train_both(engine, twin, mlp_loss, steps=1)
    step(plain, mlp_loss, [0, 1])
    assert_same_bits(engine.state_dict(), plain.state_dict())
    assert not history(engine.module[0]).any()


@on_ranks(2)
def test_the_config_converts_a_model_and_a_filter_chooses(transport):
    def converted(model):
        return [name for name, module in model.named_modules() if isinstance(module, fp8.Linear)]

    assert converted(fp8.convert(mlp(16, 32, 16, 5))) == ["0", "2"]
    chosen = pair(
        lambda: fp8.convert(mlp(16, 32, 16), lambda name, _: name == "2"), settings(transport)
    )
    assert converted(chosen[0].module) == ["2"]

    def tied():
        return models.hugging_face("llama", intermediate_size=32, tie_word_embeddings=True)

    engine, twin = pair(tied, settings(transport, fp8={"recipe": "current"}))
    assert "lm_head" in converted(engine.module) and len(converted(engine.module)) == 11
    train_both(engine, twin, models.text_loss, tolerance=0.15)
    with pytest.raises(ValueError, match="no layer for it"):
        pair(mlp, settings(transport))


def grow(engine, first, count, wrap=lambda function, x: function(x)):
    """Steps with growing inputs. Returns the outputs and the inputs' gradients."""
    results = []
    for at in range(first, first + count):
        x = (noise(16, 16, seed=2 * at + rank(), like=engine) * 3**at).requires_grad_()
        with fp8.autocast():
            output = wrap(engine.module, x)
        engine.backward(mse(output, at))
        engine.step()
        results += [output.detach(), x.grad]
    return torch.stack(results)


@on_ranks(2)
def test_recomputing_casts_as_the_first_pass_did(transport):
    results = []
    for reentrant in (None, False, True):
        engine, _ = pair(layers(), settings(transport, enabled=False), adamw)

        def wrap(model, x, reentrant=reentrant):
            return model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)

        results.append({"tensors": grow(engine, 0, 4, wrap), "history": history(engine.module[1])})
        assert_same_bits(results[-1], results[0])
    assert results[0]["history"].count_nonzero(0).tolist() == [4] * 3


def test_gradients_of_gradients_are_refused():
    layer, x = build(lambda: fp8.Linear(16, 16)), noise(2, 16, seed=0).requires_grad_()
    with fp8.autocast(), pytest.raises(RuntimeError, match="no gradients of gradients"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


def test_a_layer_needs_no_engine():
    layer = build(lambda: fp8.Linear(16, 16))
    for size in (1.0, 4.0, 2.0):
        with fp8.autocast():
            output = layer(layer(torch.full((3, 16), 100 * size, device=DEVICE)) * 0)
        output.sum().backward()
    assert history(layer)[-4:, 0].tolist() == [0, 100, 400, 200]
    assert layer.fp8_meta["scaling_fwd"].scale[0] == 448 / torch.tensor(400.0)


@on_ranks(2)
def test_skipped_and_repeated_layers_and_evaluation_do_not_skew_a_scale(transport):
    engine, _ = pair(layers(3), settings(transport, gradient_accumulation_steps=2))
    first, second, unused = engine.module

    def of(size):
        return torch.full((2, 16), float(size), device=DEVICE)

    with engine.join():
        for micro in range(3 - 2 * rank()):
            with torch.no_grad():
                engine(of(1000))
            if rank() == 0:
                engine.backward(first(of(1 + micro)).sum() + first(of(4 + micro)).sum())
            else:
                engine.backward(first(of(2)).sum() + second(of(7)).sum())
            engine.step()
    assert history(first)[-4:, 0].tolist() == [0, 4, 5, 6]
    assert history(second)[-2:, 0].tolist() == [0, 7]
    assert not history(unused).any() and state(unused)[0, 1].tolist() == [1, 1, 1]


@on_ranks(2)
def test_an_overflow_skips_the_step_and_does_not_poison_the_history(transport):
    engine, _ = pair(layers(1), settings(transport, fp16=FP16))
    step(engine, mlp_loss, [0, 1])
    before = state(engine)
    engine.backward(engine(noise(4, 16, seed=0, like=engine)).float().sum() * [1, 1e9][rank()])
    engine.step()
    assert engine.skipped_steps == 1 and history(engine.module[0]).isfinite().all()
    assert torch.equal(state(engine)[..., 2], before[..., 2])


@on_ranks(2)
def test_a_resumed_run_has_the_same_scales_and_weights(transport):
    straight, resumed = (pair(layers(), settings(transport), adamw)[0] for _ in range(2))
    with shared_folder() as folder:
        grow(straight, 3, 5)
        straight.save_checkpoint(folder)
        resumed.load_checkpoint(folder)
    assert torch.equal(grow(resumed, 0, 5), grow(straight, 0, 5))
    assert torch.equal(history(resumed.module[1]), history(straight.module[1]))
    assert_same_bits(resumed.state_dict(), straight.state_dict())
    assert list(resumed.state_dict()) == ["0.weight", "0.bias", "1.weight", "1.bias"]


@pytest.mark.parametrize("recipe", ["delayed", "current"])
@on_ranks(2)
def test_gathering_in_fp8_equals_casting_after_the_gather(transport, recipe):
    results = []
    for stage, layout in [(2, "flat"), *itertools.product([3], ["flat", "tensor", "whole"])]:
        keys = settings(transport, stage, fp8={"recipe": recipe}, layout=layout, bf16=BF16)
        engine, _ = pair(layers(4), keys)
        for param in engine.parameters():
            param.data.mul_(1.5)
        results.append(
            {"tensors": grow(engine, 0, 3), "scales": state(engine)} | engine.state_dict()
        )
        assert_same_bits(results[-1], results[0])


@on_ranks(2)
def test_fp8_gathers_half_the_bytes_and_holds_the_same(transport):
    reports = []
    for enabled in (False, True):
        zero = {"stage3_param_persistence_threshold": 64}
        engine, _ = pair(
            lambda: mlp(*[64] * 5), settings(transport, 3, enabled, zero=zero, bf16=BF16)
        )
        step(engine, mlp_loss, [0, 1])
        reports.append(engine.memory_report())
    assert reports[1]["bytes_gathered"] >= 4 * 64 * 64
    assert reports[0]["bytes_gathered"] == 2 * reports[1]["bytes_gathered"]
    assert reports[0]["weights"] == reports[1]["weights"]

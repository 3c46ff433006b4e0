"""``optimizer_state``: moments in bf16 and in 8 bits."""

import logging
from unittest import mock

import pytest
import torch
from ranks import TARGET, on_ranks
from torch import nn
from twins import (
    ADAMW,
    BF16,
    DEVICE,
    QUICK_INDUCTOR,
    assert_follows,
    assert_same_bits,
    build,
    config,
    mlp,
    mlp_loss,
    noise,
    shared_folder,
    step,
)

import zeroshard
from zeroshard._executors import codes, fusion

pytestmark = pytest.mark.parametrize("state", ["bf16", "8bit"])


def start(transport, state, make=lambda: mlp(7, 953, 5), optimizer=ADAMW, **keys):
    settings = config(transport, own={"optimizer_state": state}, optimizer=optimizer, **keys)
    return zeroshard.initialize(model=build(make), config=settings)[0]


def moments(engine):
    entries = [engine.optimizer.state[p] for p in engine.parameters()]
    return {f"{nth}.{key}": v.clone() for nth, e in enumerate(entries) for key, v in e.items()}


@on_ranks(2)
def test_every_rule_stays_near_its_fp32_run(transport, state):
    rules = [ADAMW, {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}]
    rules += [{"type": name, "params": {"lr": 0.01}} for name in ("Adagrad", "Lamb")]
    cases = [{"stage": 0}, {"layout": "tensor"}, {"layout": "whole"}, {"offload": True}]
    for optimizer, keys in zip([*rules, ADAMW], [*cases, {}], strict=True):
        engines = [start(transport, own, optimizer=optimizer, **keys) for own in (state, "fp32")]
        first = engines[0].state_dict()
        for engine in engines:
            step(engine, mlp_loss, range(8))
        assert_follows(*(e.state_dict() for e in engines), first, 0.06 if state == "8bit" else 0.01)


@on_ranks(1)
def test_small_changes_and_small_neighbours_are_not_rounded_away(transport, state):
    """Rounded to nearest, the second moment would never fall."""
    sizes = torch.logspace(-6, 0, 64, device=DEVICE).repeat(64)
    adam = {"type": "Adam", "params": {"lr": 0.01, "eps": 1e-12}}
    ends = []
    for own in (state, "fp32"):
        engine = start(transport, own, lambda: nn.ParameterList([torch.zeros(4096)]), adam, stage=1)
        for at in range(150):
            engine.backward((engine.module[0] * sizes).sum() * (1 if at < 10 else 0.01))
            engine.step()
        ends.append([moments(engine)["0.exp_avg_sq"], engine.state_dict()["0"]])
    for got, want in zip(*ends, strict=True):
        assert ((got / want).view(64, 64).mean(0) - 1).abs().max() < 0.08
        assert abs((got / want).mean() - 1) < 0.02


@on_ranks(2)
def test_a_checkpoint_is_smaller_and_resumes_to_the_same_bits(transport, state):
    def size(folder):
        return sum(path.stat().st_size for path in folder.glob("*.safetensors"))

    for keys in ({}, {"stage": 0}):
        engine, resumed, full = (start(transport, own, **keys) for own in (state, state, "fp32"))
        step(engine, mlp_loss, range(6))
        with shared_folder() as folder:
            engine.save_checkpoint(folder, "narrow")
            for other in (resumed, full, start("torch", state, layout="whole")):
                other.load_checkpoint(folder, "narrow")
                assert_same_bits(moments(other), moments(engine))
            step(full, mlp_loss, range(2))
            full.save_checkpoint(folder, "full")
            assert size(folder / "narrow") < 0.75 * size(folder / "full")

            logger, said = logging.getLogger("zeroshard"), []
            logger.setLevel(logging.WARNING)
            logger.addFilter(listen := said.append)
            (lossy := start(transport, state)).load_checkpoint(folder, "full")
            logger.removeFilter(listen)
            logger.setLevel(logging.ERROR)
            assert any("lost precision" in each.getMessage() for each in said) == (
                engine.global_rank == 0
            )
            for got, want in zip(moments(lossy).values(), moments(full).values(), strict=True):
                torch.testing.assert_close(got, want, rtol=0.13, atol=0)
        for each in (engine, resumed):
            step(each, mlp_loss, range(4))
        assert_same_bits(resumed.state_dict(), engine.state_dict())


@on_ranks(2)
def test_each_of_several_optimizers_keeps_small_moments(transport, state):
    def run(own):
        first, *rest = (model := build(lambda: mlp(7, 953, 5))).parameters()
        optimizers = [torch.optim.SGD([first], lr=0.1, momentum=0.9), torch.optim.AdamW(rest)]
        settings = config(transport, own={"optimizer_state": own})
        engine = zeroshard.initialize(model=model, optimizer=optimizers, config=settings)[0]
        start = engine.state_dict()
        step(engine, mlp_loss, range(8))
        return engine.state_dict(), start, engine.memory_report()["moments"]

    (got, first, small), (want, _, full) = run(state), run("fp32")
    assert_follows(got, want, first, 0.06 if state == "8bit" else 0.01)
    assert small / full == pytest.approx({"bf16": 0.5, "8bit": 0.27}[state], abs=0.02)


@on_ranks(2)
def test_bytes_a_parameter(transport, state):
    engine = start(transport, state, lambda: mlp(256, 256, 256), bf16=BF16, stage=0)
    report, count = engine.memory_report(), sum(p.numel() for p in engine.parameters())
    kinds = sum(report[kind] for kind in ("weights", "masters", "gradients", "moments"))
    assert kinds / count == {"bf16": 14, "8bit": 12.125}[state]
    with pytest.raises(ValueError, match="RMSprop, as configured, keeps its own state"):
        start(transport, state, optimizer={"type": "RMSprop"})


@pytest.mark.parametrize("signed", [False, True])
def test_what_was_decoded_encodes_without_loss(state, signed):
    values = noise(64, 64, seed=0) * noise(64, 64, seed=1).mul(noise(64, 1, seed=2) * 6).exp()
    values = (values if signed else values.abs()).flatten()
    values[::7], values[:64] = 0, 0
    stored = codes.encode(values, signed, state, codes.noise(values, 1))
    again = codes.encode(decoded := codes.decode(stored, signed), signed, state)
    assert torch.equal(codes.decode(again, signed), decoded)
    is_near = values.abs() > 1e-9 * values.view(-1, 64).abs().amax(1).repeat_interleave(64)
    assert ((decoded / values)[is_near] - 1).abs().max() <= 0.25


@pytest.mark.skipif(TARGET == "simulated", reason="Inductor has no kernels for it")
@on_ranks(1)
def test_a_gpus_compiled_passes_give_the_same_bits(state):
    def run(compiled_on):
        fusion._compiled.cache_clear()
        torch.compiler.reset()
        with mock.patch.object(fusion, "COMPILED_ON", compiled_on):
            engine = start("torch", state)
            step(engine, mlp_loss, range(3))
        return engine.state_dict() | moments(engine)

    want = run(set())
    with (
        mock.patch.object(fusion, "logger") as logger,
        torch._inductor.config.patch(QUICK_INDUCTOR),
    ):
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        assert_same_bits(run({DEVICE}), want)
        # One for the noise, and two for each moment, whatever the bucket and the step.
        assert 3 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs <= 5
        assert not logger.warning.called
        with mock.patch.object(torch, "compile", side_effect=RuntimeError("no compiler")):
            assert_same_bits(run({DEVICE}), want)
        assert logger.warning.call_count == 3

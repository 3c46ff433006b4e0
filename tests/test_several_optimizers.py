"""Several optimizers over disjoint parameters, stepped together or in turn."""

import pytest
import torch
from ranks import on_ranks
from torch import nn, optim
from twins import (
    FP16,
    assert_follows,
    assert_same_bits,
    build,
    config,
    mlp,
    mse,
    noise,
    rank,
    shared_folder,
    world_size,
)

import zeroshard


def gan():
    return nn.ModuleDict({"generator": mlp(4, 9, 7), "critic": mlp(7, 13, 5)})


def optimizers_of(model, critic=optim.SGD):
    return [
        optim.AdamW(model.generator.parameters(), 0.01, eps=1e-3),
        critic(model.critic.parameters(), 0.05),
    ]


def backward(model, batch, is_twin, detach=False, engine=None):
    for own in range(world_size()) if is_twin else [rank()]:
        fake = model.generator(noise(4, 4, seed=10 * batch + own, like=model))
        loss = mse(model.critic(fake.detach() if detach else fake), 10 * batch + own)
        engine.backward(loss) if engine else (loss / (world_size() if is_twin else 1)).backward()


def as_a_gan(model, generators, critics, is_twin, at):
    for turn in range(2):
        critics.zero_grad()
        backward(model, 3 * at + turn, is_twin, detach=True)
        critics.step()
    generators.zero_grad()
    backward(model, 3 * at + 2, is_twin)
    nn.utils.clip_grad_norm_(model.generator.parameters(), 0.1)
    generators.step()


def one_after_the_other(model, first, second, is_twin, at):
    backward(model, at, is_twin)
    nn.utils.clip_grad_norm_(model.parameters(), 0.2)
    first.step()
    first.zero_grad()
    nn.utils.clip_grad_norm_(model.critic.parameters(), 0.1)
    second.step()
    model.zero_grad()


def at_different_paces(model, first, second, is_twin, at):
    """The second's gradients add up over two of the first's steps, and are used again."""
    backward(model, at, is_twin)
    first.step()
    first.zero_grad(set_to_none=False)
    if at % 2:
        second.step()


def start(settings, critic=optim.SGD, **more):
    model = build(gan)
    given = optimizers_of(model, critic)
    engine, optimizers, _, schedulers = zeroshard.initialize(
        model=model, optimizer=given, config=settings, **more
    )
    assert optimizers is given
    return engine, given, schedulers


def weights(model):
    return {name: p.detach().cpu().clone() for name, p in model.named_parameters()}


@pytest.mark.parametrize("critic", [optim.SGD, optim.RMSprop])
@on_ranks(2)
def test_optimizers_that_step_by_themselves_do_as_in_pytorch(transport, critic):
    cases = [config(transport, stage) for stage in (0, 2, 3)]
    cases += [
        config(transport, 1, "tensor", offload=True),
        config(transport, own={"shard_size": 1}),
    ]
    for loop in (as_a_gan, one_after_the_other, at_different_paces):
        first = weights(twin := build(gan))
        plain = optimizers_of(twin, critic)
        for at in range(4):
            loop(twin, *plain, True, at)
        for settings in cases:
            engine, optimizers, _ = start(settings, critic)
            for at in range(4):
                loop(engine.module, *optimizers, False, at)
            assert_follows(engine.state_dict(), weights(twin), first, 2e-4)
            assert loop is not one_after_the_other or engine.global_steps == 4


def schedulers_of(optimizer):
    return optim.lr_scheduler.ExponentialLR(
        optimizer, 0.5 if isinstance(optimizer, optim.AdamW) else 0.9
    )


@pytest.mark.parametrize("in_turn", [False, True])
@on_ranks(2)
def test_each_has_its_schedule_through_a_window_and_a_checkpoint(transport, in_turn):
    def train(engine, optimizers, steps):
        for at in steps:
            for micro in range(2):
                backward(engine.module, 2 * at + micro, False, engine=engine)
                for each in optimizers if in_turn else [engine]:
                    each.step()
                for each in optimizers:
                    each.zero_grad()

    first = weights(twin := build(gan))
    plain = optimizers_of(twin, optim.RMSprop)
    schedulers = list(map(schedulers_of, plain))
    for at in range(4):
        for micro in range(2):
            backward(twin, 2 * at + micro, True)
        for param in twin.parameters():
            param.grad /= 2
        for each in plain + schedulers:
            each.step()
        twin.zero_grad()

    settings = config(transport, gradient_accumulation_steps=2)
    (engine, own, _), (resumed, others, _) = (
        start(settings, optim.RMSprop, lr_scheduler=schedulers_of) for _ in "ab"
    )
    train(engine, own, range(2))
    with shared_folder() as folder:
        engine.save_checkpoint(folder)
        resumed.load_checkpoint(folder)
    train(engine, own, range(2, 4))
    train(resumed, others, range(2, 4))
    assert_follows(engine.state_dict(), weights(twin), first, 2e-4)
    assert_same_bits(resumed.state_dict(), engine.state_dict())
    assert resumed.get_lr() == [each.param_groups[0]["lr"] for each in plain]
    assert (resumed.global_steps, resumed.micro_steps) == (4, 8)
    assert [len(each.state) for each in others] == [4, 4]
    assert sorted(others[1].state[resumed.critic[0].bias]) == ["square_avg", "step"]


@on_ranks(2)
def test_an_overflow_counts_once_for_optimizers_that_step_in_turn(transport):
    engine, optimizers, _ = start(config(transport, fp16=FP16 | {"hysteresis": 1}))
    for factor, applied in [(1e9, False), (1, True)]:
        before = engine.state_dict()
        engine.backward(
            factor * mse(engine.critic(engine.generator(noise(4, 4, seed=0, like=engine))), 0)
        )
        for each in optimizers:
            each.step()
            each.zero_grad()
        after = engine.state_dict()
        assert {torch.equal(before[key], after[key]) for key in before} == {not applied}
    assert (engine.global_steps, engine.skipped_steps, engine.loss_scale) == (2, 1, 16)


@on_ranks(2)
def test_what_several_optimizers_cannot_do_is_refused(transport):
    model = build(gan)
    both = [optim.SGD(model.parameters()), optim.SGD(model.critic[2].parameters())]
    with pytest.raises(ValueError, match=r"critic\.2\.weight is in optimizer 0 and in optimizer 1"):
        zeroshard.initialize(model=model, optimizer=both, config=config(transport))
    with pytest.raises(ValueError, match="2 optimizers, but 1 schedulers"):
        start(config(transport), lr_scheduler=[None])
    engine, optimizers, _ = start(config(transport, gradient_accumulation_steps=3))
    with pytest.raises(RuntimeError, match="taking turns"):
        as_a_gan(engine.module, *optimizers, False, 0)
    engine, optimizers, _ = start(config(transport))
    backward(engine.module, 0, False)
    with pytest.raises(RuntimeError, match="stepped different optimizers"):
        optimizers[rank()].step()


def step_both(engine, optimizers, factors, set_to_none=True):
    """Returns whether the second one's step was applied."""
    parts = zip(engine.module.values(), (4, 7), factors, strict=True)
    engine.backward(sum(k * mse(part(noise(4, n, seed=0, like=engine)), 0) for part, n, k in parts))
    for each in optimizers:
        each.step()
    for each in optimizers:
        each.zero_grad(set_to_none)
    return engine.was_step_applied()


@on_ranks(2)
def test_each_optimizers_skips_count_by_themselves(transport):
    engine, optimizers, _ = start(config(transport, own={"max_skipped_steps": 3}))
    with pytest.raises(RuntimeError, match="max_skipped_steps is 3"):
        for _ in range(3):
            step_both(engine, optimizers, [1, torch.nan])
    engine, optimizers, _ = start(config(transport, fp16=FP16 | {"hysteresis": 1}))
    applied = [step_both(engine, optimizers, [k, k], False) for k in (1, 1e9, 1, 1)]
    assert (applied, engine.loss_scale) == ([True, False, True, True], 16)


@on_ranks(2)
def test_one_optimizer_may_gain_a_group_as_another_changes_its_rule(transport):
    def run(model, is_twin):
        first, *rest = model.generator.parameters()
        both = [optim.Adam(rest, 0.01, eps=1e-3), optim.SGD(model.critic.parameters(), 0.05, 0.9)]
        if not is_twin:
            engine = zeroshard.initialize(model=model, optimizer=both, config=config(transport))[0]
        for at in range(4):
            if at == 2:
                first.grad = None
                both[0].add_param_group({"params": [first]})
                both[1].param_groups[0]["maximize"] = True
            backward(model, at, is_twin)
            for each in both:
                each.step()
            model.zero_grad()
        return weights(model) if is_twin else engine.state_dict()

    assert_follows(run(build(gan), False), run(build(gan), True), weights(build(gan)), 2e-4)

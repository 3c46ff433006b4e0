"""The user's own optimizers and schedulers, and the config's."""

import warnings

import pytest
import torch
from ranks import on_ranks
from torch import optim
from twins import (
    ADAMW,
    BF16,
    SGD,
    Twin,
    adamw,
    assert_follows,
    build,
    config,
    mlp,
    mlp_loss,
    pair,
    rank,
    step,
    train_both,
)

import zeroshard

WITH_KERNELS = [
    lambda p: optim.Adam(p, lr=0.01, eps=1e-3, weight_decay=0.1),
    lambda p: optim.AdamW(p, lr=torch.tensor(0.01), eps=1e-3, betas=(0.8, 0.9), foreach=False),
    lambda p: optim.SGD(p, lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
    lambda p: optim.SGD(p, lr=0.1, momentum=0.9, nesterov=True),
    lambda p: optim.Adagrad(p, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.1),
]
ELEMENTWISE = [
    lambda p: optim.RMSprop(p, lr=0.01, eps=1e-3, momentum=0.5, centered=True),
    lambda p: optim.AdamW(p, lr=0.01, eps=1e-3, amsgrad=True),
    lambda p: optim.NAdam(p, lr=0.01, eps=1e-3),
    lambda p: optim.Adagrad(p, lr=0.1, initial_accumulator_value=0.1, maximize=True),
]


@pytest.mark.parametrize("offload", [False, True])
@on_ranks(2)
def test_torch_optimizers_give_their_own_update(transport, offload):
    for make in WITH_KERNELS + ELEMENTWISE:
        engine, twin = pair(mlp, config(transport, offload=offload), make)
        train_both(engine, twin, mlp_loss)
        assert (not engine._parts.foreign) == (make in WITH_KERNELS)
    engine, twin = pair(mlp, config(transport, 2, offload=offload, bf16=BF16), ELEMENTWISE[0])
    train_both(engine, twin, mlp_loss, tolerance=0.05)
    assert all("square_avg" in state for state in engine.local_state().values())


@on_ranks(2)
def test_built_in_optimizers_are_the_same_on_both_executors():
    sections = [
        {"type": "Lion", "params": {"lr": 0.01, "weight_decay": 0.1}},
        {"type": "Lamb", "params": {"lr": 0.01, "weight_decay": 0.1}},
        {"type": "Lamb", "params": {"lr": 0.01, "eps": 1e-4, "eps_inside_sqrt": True}},
        {"type": "Adam", "params": {"lr": 0.01, "eps": 1e-3, "bias_correction": False}},
    ]
    for section in sections:
        results = []
        for transport, stage in [("shm", 3), ("torch", 3), ("torch", 0)]:
            settings = config(transport, stage, optimizer=section)
            model = build(mlp).to("cpu") if transport == "shm" else build(mlp)
            engine = zeroshard.initialize(model=model, config=settings)[0]
            start = engine.state_dict()

            def loss_of(engine, batch):
                x = torch.linspace(-1, batch, 28, device=engine.device).view(4, 7)
                return engine(x).square().mean()

            for at in (0, 2, 4):
                step(engine, loss_of, [at, at + 1])
            results.append(engine.state_dict())
            assert_follows(results[-1], results[0], start, 1e-4)


class Normalised(optim.Optimizer):
    """Divides by the norm of all gradients together."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        params = self.param_groups[0]["params"]
        norm = torch.cat([p.grad.flatten() for p in params]).norm()
        for p in params:
            p -= self.param_groups[0]["lr"] * p.grad / norm


@on_ranks(2)
def test_an_optimizer_gets_whole_matrices_or_is_refused(transport):
    def muon(params):
        return optim.Muon([p for p in params if p.dim() == 2], lr=0.02)

    cases = [(lambda p: optim.Adafactor(p, lr=0.01), 1e-4)]
    cases += [(muon, 0.02)] if hasattr(optim, "Muon") else []  # it computes in bf16
    for make, tolerance in cases:
        for stage, layout in [(3, "whole"), (3, "flat"), (2, "tensor"), (0, "flat")]:
            engine, twin = pair(mlp, config(transport, stage, layout), make)
            for at in (0, 2):
                step(engine, mlp_loss, [at, at + 1])
                twin.step(mlp_loss, [at, at + 1])
            twin.check(engine, tolerance)
    with pytest.raises(ValueError, match=r"set zero_optimization\.stage to 0"):
        pair(mlp, config(transport, 1, "whole"), Normalised)
    train_both(*pair(mlp, config(transport, 0), Normalised), mlp_loss)
    with pytest.raises(ValueError, match="closure"):
        pair(mlp, config(transport, 0), optim.LBFGS)


@on_ranks(2)
def test_the_users_optimizer_and_scheduler_stay_live(transport):
    def parts(model):
        groups = [{"params": model[2].parameters(), "lr": 0.02}, {"params": model[0].parameters()}]
        optimizer = optim.AdamW(groups, lr=0.01, eps=1e-3)
        return optimizer, optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.01], total_steps=9)

    model, plain = build(mlp), build(mlp)
    (optimizer, scheduler), (plain_optimizer, plain_scheduler) = parts(model), parts(plain)
    twin = Twin(plain, plain_optimizer)
    results = zeroshard.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config(transport)
    )
    assert results[1:] == (optimizer, None, scheduler) and isinstance(optimizer, optim.AdamW)
    assert optimizer.param_groups[0]["params"][0] is model[2].weight
    for at in range(4):
        for each in (optimizer, plain_optimizer):
            each.param_groups[1]["weight_decay"] = at / 2
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            step(results[0], mlp_loss, [2 * at, 2 * at + 1])
        twin.step(mlp_loss, [2 * at, 2 * at + 1])
        plain_scheduler.step()
        assert results[0].get_lr() == plain_scheduler.get_last_lr()
    twin.check(results[0])


@on_ranks(2)
def test_deepspeeds_adam_classes_work(transport):
    for kind in (zeroshard.ops.adam.FusedAdam, zeroshard.ops.adam.DeepSpeedCPUAdam):
        model, plain = build(mlp), build(mlp)
        optimizer = kind(model.parameters(), **ADAMW["params"])
        engine = zeroshard.initialize(model=model, optimizer=optimizer, config=config(transport))[0]
        train_both(engine, Twin(plain, adamw(plain.parameters())), mlp_loss)


@on_ranks(2)
def test_the_configs_schedule_peaks_at_the_optimizers_rate(transport):
    warmup = {"type": "WarmupLR", "params": {"warmup_num_steps": 2, "warmup_type": "linear"}}
    halving = {"type": "StepLR", "params": {"step_size": 2, "gamma": 0.5}}
    for section, rates in [(warmup, [0, 0, 0.05, 0.1, 0.1]), (halving, [0.1, 0.1, 0.05, 0.05])]:
        settings = config(transport, optimizer=SGD, scheduler=section)
        engine, _, _, scheduler = zeroshard.initialize(model=build(mlp), config=settings)
        plain = build(mlp)
        twin = Twin(plain, optim.SGD(plain.parameters()))
        for at, rate in enumerate(rates):
            assert engine.get_lr() == scheduler.get_last_lr() == [rate]
            twin.optimizer.param_groups[0]["lr"] = rate
            step(engine, mlp_loss, [2 * at, 2 * at + 1])
            twin.step(mlp_loss, [2 * at, 2 * at + 1])
        twin.check(engine)


@on_ranks(2)
def test_ranks_with_different_rates_are_stopped(transport):
    engine, _ = pair(mlp, config(transport))
    engine.optimizer.param_groups[0]["lr"] = 0.1 * (rank() + 1)
    with pytest.raises(RuntimeError, match=r"rank 0 has .*lr: 0.1,.* rank 1 has .*lr: 0.2,"):
        step(engine, mlp_loss, [0, 1])


@on_ranks(2)
def test_a_rank_out_of_batches_follows_the_rate_that_the_script_sets(transport):
    for make in (WITH_KERNELS[0], ELEMENTWISE[0]):
        engine, twin = pair(mlp, config(transport), make)
        with engine.join():
            for at, batch in enumerate([[0, 2, 3], [1]][rank()]):
                engine.optimizer.param_groups[0]["lr"] = 0.01 * (at + 1)
                engine.backward(mlp_loss(engine, batch))
                engine.step()
        for at, batches in enumerate([[0, 1], [2], [3]]):
            twin.optimizer.param_groups[0]["lr"] = 0.01 * (at + 1)
            twin.step(mlp_loss, batches)
        twin.check(engine)


class Wrapper(optim.Optimizer):
    def __init__(self, params):
        self.base = optim.SGD(params, lr=0.1)
        super().__init__(self.base.param_groups, {})

    def step(self):
        self.base.step()


@on_ranks(1)
def test_an_optimizer_that_wraps_another_is_refused():
    with pytest.raises(ValueError, match="wraps another optimizer"):
        pair(mlp, config("auto"), Wrapper)

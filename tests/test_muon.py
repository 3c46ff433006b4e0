"""Muon: PyTorch's, the config's, and a script's own class."""

from unittest import mock

import pytest
import torch
from ranks import on_ranks
from torch import nn, optim
from twins import (
    BF16,
    DEVICE,
    Twin,
    assert_follows,
    assert_same_bits,
    build,
    config,
    from_all_ranks,
    mse,
    noise,
    pair,
    rank,
    shared_folder,
    step,
    tokens,
    train_both,
)

import zeroshard
from zeroshard._executors import base, muon

MUON = {
    "type": "Muon",
    "params": {"muon_lr": 0.05, "adam_lr": 0.01, "eps": 1e-3, "weight_decay": 0.1},
}
# A GPU iterates in fp16.
TOLERANCE = 1e-3 if DEVICE == "cpu" else 3e-2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up, self.conv = nn.Embedding(32, 6), nn.Linear(6, 17), nn.Conv2d(1, 3, 2)
        self.experts, self.square = nn.Parameter(torch.randn(3, 17, 6) / 4), nn.Linear(6, 6)
        self.lm_head = nn.Linear(6, 5)

    def forward(self, ids):
        hidden = self.up(self.embed(ids)).tanh()
        mixed = torch.einsum("bi,eio->beo", hidden, self.experts).tanh()
        return self.lm_head(self.square(mixed)).mean(1) + self.conv(mixed[:, None]).tanh().mean(
            (1, 2)
        )


def loss_of(model, batch):
    return mse(model(tokens(40, seed=batch)), batch)


def newton_schulz(x):
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


class OwnMuon(optim.Optimizer):
    """By DeepSpeed's rules."""

    calls = 0

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                x = p.grad.lerp(momentum.lerp_(p.grad, 0.05), 0.95)
                x = x.flatten(1) if p.dim() == 4 else x
                OwnMuon.calls += p.numel() > 1
                update = newton_schulz(x) * max(1, x.shape[-2] / x.shape[-1]) ** 0.5
                p.mul_(1 - 0.1 * group["lr"]).sub_(update.view_as(p), alpha=group["lr"])


class Both(list):
    def step(self):
        for optimizer in self:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self:
            optimizer.zero_grad()


def halves(model):
    named = dict(model.named_parameters())
    own = [named.pop(name) for name in ("experts", "up.weight", "conv.weight", "square.weight")]
    return Both([OwnMuon(own), optim.AdamW(named.values(), 0.01, (0.9, 0.95), 1e-3, 0.1)])


def twin():
    return Twin(plain := build(Net), halves(plain))


@pytest.mark.parametrize("ranks", [2, 3])
@on_ranks()
def test_the_configs_muon_follows_deepspeeds_rules(transport, ranks):
    cases = [config(transport, stage) for stage in range(4)]
    cases += [config(transport, 3, "tensor", offload=True), config(transport, 2, "whole")]
    cases += [config(transport, own={"shard_size": 1}, gradient_accumulation_steps=2)]
    for settings in cases:
        engine = zeroshard.initialize(model=build(Net), config=settings | {"optimizer": MUON})[0]
        train_both(engine, twin(), loss_of, tolerance=TOLERANCE)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_each_matrix_is_orthogonalised_once_and_momentum_stays_sharded(transport, stage):
    engine = zeroshard.initialize(
        model=build(Net), config=config(transport, stage, optimizer=MUON)
    )[0]
    spy = mock.Mock(wraps=muon.orthogonalize)
    with (
        mock.patch.object(muon, "orthogonalize", spy),
        mock.patch.object(base, "orthogonalize", spy),
    ):
        step(engine, loss_of, range(2))
    assert from_all_ranks(spy.call_count) == [2, 4] or from_all_ranks(spy.call_count) == [3, 3]
    own = len(engine.local_state()["experts"]["momentum_buffer"])
    assert abs(own - (153 if stage else 306)) <= 1


@pytest.mark.skipif(DEVICE != "cpu", reason="it is a promise of shared memory")
@on_ranks(2)
def test_no_stage_or_layout_changes_a_bit_of_muon():
    states = []
    for stage, layout in [(0, "flat"), (3, "flat"), (2, "tensor"), (1, "whole")]:
        settings = config(
            "shm", stage, layout, own={"optimizer_state": "8bit"}, optimizer=MUON, bf16=BF16
        )
        engine = zeroshard.initialize(model=build(Net), config=settings)[0]
        step(engine, loss_of, range(6))
        states.append(engine.state_dict())
        assert_same_bits(states[-1], states[0])


@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="this PyTorch has no Muon")
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
@on_ranks(2)
def test_pytorchs_muon_trains_as_it_does_alone(transport, options):
    def make(params):
        params = list(params)
        first = optim.Muon([p for p in params if p.dim() == 2], 0.02, **options)
        return Both([first, optim.AdamW([p for p in params if p.dim() != 2], 0.01, eps=1e-3)])

    engine, plain = pair(Net, config(transport), make)
    assert not engine._parts.foreign
    train_both(engine, plain, loss_of, tolerance=0.02)


@pytest.mark.parametrize("own", [None, halves])
@on_ranks(3)
def test_it_resumes_at_another_world_size(transport, own):
    def start(group, seed):
        model, ranks = build(Net, seed), torch.distributed.get_world_size(group)
        settings = config(transport, ranks, gradient_accumulation_steps=6 // ranks)
        given = {"optimizer": own(model)} if own else {}
        settings |= {} if own else {"optimizer": MUON}
        return zeroshard.initialize(model=model, config=settings, process_group=group, **given)[0]

    def train(engine, first):
        for batch in range(first + engine.global_rank, first + 12, engine.world_size):
            engine.backward(loss_of(engine, batch))
            engine.step()
        return engine.state_dict()

    two = torch.distributed.new_group([0, 1])
    with shared_folder() as folder:
        states = None
        if rank() < 2:
            middle = train(engine := start(two, 0), 0)
            engine.save_checkpoint(folder)
            states = train(engine, 12), middle
        end, middle = from_all_ranks(states)[0]
        (resumed := start(None, 1)).load_checkpoint(folder)
    assert_follows(train(resumed, 12), end, middle, TOLERANCE)


@pytest.mark.parametrize("layout", ["flat", "tensor"])
@on_ranks(2)
def test_a_scripts_own_muon_gets_whole_matrices_in_any_layout(transport, layout):
    model = build(Net)
    engine = zeroshard.initialize(
        model=model, optimizer=halves(model), config=config(transport, 3, layout)
    )[0]
    train_both(engine, twin(), loss_of, tolerance=1e-3)
    OwnMuon.calls = 0
    step(engine, loss_of, range(2))
    assert sum(counts := from_all_ranks(OwnMuon.calls)) == 4 and 0 not in counts
    assert len(engine.local_state()["embed.weight"]["exp_avg"]) == 96


@pytest.mark.parametrize("shape", [(300, 700), (700, 300), (256, 256)])
def test_a_large_matrix_comes_out_as_in_fp64(shape):
    x = noise(*shape, seed=0)
    rule = {
        "ns_steps": 5,
        "ns_method": "gram",
        "ns_coefficients": (3.4445, -4.775, 2.0315),
        "eps": 1e-7,
    }
    got = muon.orthogonalize(x.flatten(), {"rule": {"Muon": rule}, "shape": shape}).view(shape)
    want = newton_schulz(x.double())
    assert (got - want).norm() < 0.03 * want.norm()


@on_ranks(1)
def test_a_group_may_choose_its_half_and_take_a_schedule_of_momentum(transport):
    model = build(Net)
    groups = [{"params": [model.up.weight]}, {"params": [model.square.weight], "use_muon": False}]
    settings = config(transport, optimizer=MUON)
    optimizer = zeroshard.initialize(model=model, model_parameters=groups, config=settings)[1]
    assert [(g["use_muon"], g["lr"]) for g in optimizer.param_groups] == [
        (True, 0.05),
        (False, 0.01),
    ]
    optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10, max_momentum=0.9)
    assert optimizer.param_groups[0]["momentum"] == 0.9

"""Seeded scripts that mix what PyTorch allows. Each equals DDP, or raises an error of ours.

ZEROSHARD_TEST_SCRIPTS=1000 runs more of them, and `pytest -s` shows the counts.
"""

import copy
import os
import random
import traceback
from collections import Counter
from functools import partial

import pytest
import torch
from ranks import on_ranks
from torch import nn, optim
from twins import (
    DEVICE,
    adamw,
    assert_follows,
    build,
    config,
    from_all_ranks,
    mlp,
    mlp_loss,
    noise,
    rank,
    sgd,
)

import zeroshard

SCRIPTS, CHUNK = int(os.environ.get("ZEROSHARD_TEST_SCRIPTS", 50)), 50
OPTIMIZERS = [
    adamw,
    adamw,
    sgd,
    partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.1),
    partial(optim.RMSprop, lr=0.01, eps=1e-2),
]


class Script:
    """Makes the same random choices for an engine as for DDP, and on every rank."""

    def __init__(self, seed, model, optimizer):
        self.dice, self.model, self.optimizer = random.Random(seed), model, optimizer
        self.params, self.seen, self.saved = list(model.parameters()), [], None
        self.refusals = []

    def pick(self):
        return self.dice.choice(self.params)

    def like(self, param):
        return noise(*param.shape, seed=self.dice.randrange(999))

    def clip(self):
        order = self.dice.choice([2, 2, 1, float("inf")])
        some = self.params[self.dice.choice([0, 0, 2]) :]
        foreach = self.dice.choice([None, False])
        self.seen.append(nn.utils.clip_grad_norm_(some, 0.2, order, foreach=foreach))

    def clip_values(self):
        if any(param.grad is not None for param in self.params):
            nn.utils.clip_grad_value_(self.params, 0.03)

    def change_gradient(self):
        param = self.pick()
        other, kind = self.like(param), self.dice.randrange(9)
        if param.grad is None:
            return
        if kind == 0:
            param.grad = None
        elif kind == 1:
            param.grad = param.grad.tanh() + other / 50
        elif kind == 2:
            param.grad[0] = 0
        elif kind == 3:
            param.grad.data.mul_(other > 0)
        elif kind == 4:
            param.grad /= 3
        elif kind == 5:
            param.grad.view(-1)[1::2].neg_()
        elif kind == 6:
            param.grad.add_(param.detach(), alpha=0.1)
        elif kind == 7:
            param.grad.detach().zero_()
        else:
            torch._foreach_mul_([p.grad for p in self.params if p.grad is not None], 0.5)

    def clear_a_layer(self):
        self.model[0].zero_grad(set_to_none=self.dice.random() < 0.5)

    def log_gradient(self):
        param, reader, read = self.pick(), self.dice.choice([0, 1, rank()]), self.dice.random()
        if rank() == reader and param.grad is not None:
            try:
                self.seen.append(param.grad.norm() if read < 0.5 else param.grad.abs().mean())
            except RuntimeError as error:  # this rank's alone, so it must go on with the other
                self.refusals.append(error)

    def change_state(self):
        param, kind = self.pick(), self.dice.randrange(3)
        if kind == 0:
            self.optimizer.state.clear()
        elif kind == 1:
            self.optimizer.state.pop(param, None)
        else:
            for name, value in self.optimizer.state[param].items():
                if name != "step":
                    value.mul_(0.5)

    def save_or_load_state(self):
        if self.saved is None:
            self.saved = copy.deepcopy(self.optimizer.state_dict())
        else:
            self.optimizer.load_state_dict(copy.deepcopy(self.saved))

    def change_rate(self):
        self.optimizer.param_groups[0]["lr"] *= self.dice.choice([0.5, 1.5])

    @torch.no_grad()
    def write_weight(self):
        param = self.pick()
        self.dice.choice([param, param.data]).add_(self.like(param), alpha=0.01)

    def evaluate(self):
        with self.dice.choice([torch.no_grad, torch.inference_mode])():
            self.seen.append(mlp_loss(self.model, 77))

    def do_some(self, *actions):
        for action in self.dice.choices(actions, k=self.dice.randrange(4)):
            action()

    def run(self, backward, count, ends_micro_batch):
        on_gradients = [self.clip, self.clip_values, self.clear_a_layer, self.log_gradient]
        on_gradients += [self.change_gradient] * 3
        for at in range(4):
            for micro in range(count):
                backward(2 * (at * count + micro) + rank())
                if micro == count - 1 or self.dice.random() < 0.3:
                    self.do_some(*on_gradients)
                if micro < count - 1:
                    ends_micro_batch()
            self.optimizer.step()
            self.dice.choice([self.optimizer, self.model]).zero_grad()
            rare = [self.change_state, self.save_or_load_state] * (self.dice.random() < 0.5)
            self.do_some(self.change_rate, self.write_weight, self.evaluate, *rare)
        return torch.stack([torch.zeros(()), *(value.cpu() for value in self.seen)])


def is_ours(error):
    return "zeroshard" in traceback.extract_tb(error.__traceback__)[-1].filename.split(os.sep)[-3:]


def compare(seed):
    dice = random.Random(-seed)
    transport = "torch" if DEVICE != "cpu" else dice.choice(["shm", "torch"])
    stage, layout = dice.randrange(4), dice.choice(["flat", "tensor", "whole"])
    make, count, is_ours_to_sum = (
        dice.choice(OPTIMIZERS),
        dice.choice([1, 2, 3]),
        dice.random() < 0.5,
    )
    accumulation = count if is_ours_to_sum else 1
    settings = config(transport, stage, layout, stage > 0 and dice.random() < 0.3)
    settings["gradient_accumulation_steps"] = accumulation

    model, plain = build(lambda: mlp(7, 6, 9, 5)), build(lambda: mlp(7, 6, 9, 5))
    start = {name: value.cpu().clone() for name, value in plain.state_dict().items()}
    ddp = nn.parallel.DistributedDataParallel(plain)
    twin = Script(seed, plain, make(plain.parameters()))
    want = twin.run(lambda batch: (mlp_loss(ddp, batch) / count).backward(), count, lambda: None)

    engine, optimizer, *_ = zeroshard.initialize(model=model, optimizer=make, config=settings)
    script = Script(seed, model, optimizer)
    try:
        got = script.run(
            lambda batch: (mlp_loss(model, batch) * accumulation / count).backward(),
            count,
            engine.step if is_ours_to_sum else lambda: None,
        )
        weights = engine.state_dict()
    except (RuntimeError, ValueError) as error:
        script.refusals.append(error)
    assert all(map(is_ours, script.refusals)), f"script {seed}: {script.refusals}"
    if reasons := [r for own in from_all_ranks(list(map(str, script.refusals))) for r in own]:
        return f"refused: {reasons[0].rpartition('; ')[2]}"
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5, msg=lambda m: f"script {seed}: {m}")
    assert_follows(weights, {k: v.cpu() for k, v in plain.state_dict().items()}, start, 1e-3)
    return "matched"


@pytest.mark.parametrize("first", range(0, SCRIPTS, CHUNK))
@on_ranks(2)
def test_random_scripts_equal_ddp_or_are_refused(first):
    counts = Counter(compare(seed) for seed in range(first, first + CHUNK))
    if rank() == 0:
        print(dict(counts))
    assert counts["matched"] >= CHUNK // 2

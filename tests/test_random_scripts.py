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
import torch.distributed as dist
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
    # In older versions PyTorch's own can't step a group that was added.
    partial(optim.Adagrad, lr=0.05, eps=1e-2, weight_decay=0.1)
    if torch.__version__ >= (2, 16)
    else sgd,
    partial(optim.NAdam, lr=0.01, eps=1e-2),
]


class Script:
    """Makes the same random choices for an engine as for DDP, and on every rank."""

    def __init__(self, seed, model, optimizer, read_weights, rewrap=lambda: None):
        self.dice, self.model, self.optimizer = random.Random(seed), model, optimizer
        self.params, self.seen, self.saved = list(model.parameters()), [], None
        self.read_weights, self.rewrap = read_weights, rewrap
        self.refusals, self.hooks = [], []
        # The first layer starts frozen, and outside the optimizer.
        self.outside = [param for param in self.params if not param.requires_grad]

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
            for name, value in self.optimizer.state.get(param, {}).items():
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

    @torch.no_grad()
    def swap_weights(self):
        param = self.pick()
        is_kept = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # or else refused
        backup = param.data if is_kept else param.data.clone()
        param.data = self.like(param)
        self.evaluate()
        self.seen.append(self.read_weights()["2.bias"].sum())
        param.data = backup

    def reload_weights(self):
        self.model.load_state_dict(self.model.state_dict())

    def unfreeze(self):
        if self.outside:
            param, groups = self.outside.pop().requires_grad_(True), self.optimizer.param_groups
            self.saved = None
            if self.dice.random() < 0.5:
                self.optimizer.add_param_group({"params": [param], "lr": 0.02})
            else:
                groups[0]["params"].append(param)
            self.rewrap()

    def freeze_or_thaw(self):
        param = self.params[2]
        param.requires_grad_(not param.requires_grad)
        self.rewrap()

    def change_setting(self):
        key, value = self.dice.choice([("maximize", True), ("weight_decay", 0.3)])
        self.dice.choice(self.optimizer.param_groups)[key] = value

    def add_or_remove_hook(self):
        def hook(param):
            param.grad.clamp_(-0.05, 0.05)[0] = 0

        if self.hooks:
            self.hooks.pop().remove()
        else:
            self.hooks.append(self.params[-2].register_post_accumulate_grad_hook(hook))

    def log_state(self):
        param, reader = self.pick(), self.dice.randrange(2)
        if rank() == reader:
            values = self.optimizer.state.get(param, {}).values()
            self.seen.append(sum((value.sum().float().cpu() for value in values), torch.zeros(())))

    def barrier(self):
        if hasattr(dist.ProcessGroup, "register_pre_hook"):
            dist.barrier()

    def clear_gradients(self):
        kind = self.dice.randrange(5)
        if kind == 0:
            for param in self.params:
                param.grad = None
        else:
            self.dice.choice([self.optimizer, self.model]).zero_grad(set_to_none=kind > 1)

    def evaluate(self):
        with self.dice.choice([torch.no_grad, torch.inference_mode])():
            self.seen.append(mlp_loss(self.model, 77))

    def do_some(self, *actions):
        for action in self.dice.choices(actions, k=self.dice.randrange(4)):
            action()

    def run(self, backward, count, ends_micro_batch):
        on_gradients = [self.clip, self.clip_values, self.clear_a_layer, self.log_gradient]
        on_gradients += [self.change_gradient] * 3 + [self.barrier]
        between = [self.change_rate, self.write_weight, self.evaluate, self.swap_weights]
        between += [self.change_state, self.save_or_load_state, self.log_state, self.barrier]
        between += [self.reload_weights, self.unfreeze, self.freeze_or_thaw, self.change_setting]
        between += [self.add_or_remove_hook]
        for at in range(4):
            for micro in range(count):
                backward(2 * (at * count + micro) + rank())
                if micro == count - 1 or self.dice.random() < 0.3:
                    self.do_some(*on_gradients)
                if micro < count - 1:
                    ends_micro_batch()
            self.optimizer.step()
            self.do_some(self.log_gradient, self.log_state)
            self.clear_gradients()
            self.do_some(*between)
            self.do_some(*between)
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

    frozen = dice.random() < 0.5

    def network():
        model = mlp(7, 6, 9, 5)
        model[0].requires_grad_(not frozen)
        return model

    def optimizer_of(params):
        return make([param for param in params if param.requires_grad])

    def wrap():
        """DDP fixes its parameters when it is made."""
        if wrapped:
            wrapped.pop()._remove_autograd_hooks()
        wrapped.append(nn.parallel.DistributedDataParallel(plain))

    model, plain, wrapped = build(network), build(network), []
    start = {name: value.cpu().clone() for name, value in plain.state_dict().items()}
    wrap()
    twin = Script(seed, plain, optimizer_of(plain.parameters()), plain.state_dict, wrap)
    want = twin.run(lambda at: (mlp_loss(wrapped[0], at) / count).backward(), count, lambda: None)

    engine, optimizer, *_ = zeroshard.initialize(
        model=model, optimizer=optimizer_of, config=settings
    )
    script = Script(seed, model, optimizer, engine.state_dict)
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

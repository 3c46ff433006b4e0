"""Sharded engines, their plain twins, and comparing the two."""

import copy
import logging
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import zeroshard

DEVICE = os.environ.get("ZEROSHARD_TEST_DEVICE", "cpu").replace("simulated", "cuda")
FP16 = {"enabled": True, "initial_scale_power": 5}
BF16 = {"enabled": True}
# Trying out vector instructions and precompiling headers would take most of the time.
QUICK_INDUCTOR = {"cpp.simdlen": 1, "cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False}
SGD = {"type": "SGD", "params": {"lr": 0.1}}
ADAMW = {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}}

logging.getLogger("zeroshard").setLevel(logging.ERROR)
rank, world_size = dist.get_rank, dist.get_world_size


def config(transport, stage=3, layout="flat", offload=False, own=None, **keys):
    """``layout`` may also be ``unpacked``. ``own`` is more keys of our own section."""
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0} | keys.pop("zero", {})
    if offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    layouts = {"layout": "tensor", "pack": False} if layout == "unpacked" else {"layout": layout}
    section = {"transport": transport, "timeout_s": 120} | layouts | (own or {})
    return {"zero_optimization": zero, "zeroshard": section} | keys


def sgd(params):
    return torch.optim.SGD(params, lr=0.1)


def adamw(params):
    return torch.optim.AdamW(params, **ADAMW["params"])


def build(make, seed=0):
    torch.manual_seed(seed)
    return make().to(DEVICE)


def pair(make, settings, optimizer=sgd):
    """An engine and its twin. The ranks start differently, and only rank 0's start must count."""
    model, plain = build(make, rank()), build(make)
    engine = zeroshard.initialize(model=model, optimizer=optimizer, config=settings)[0]
    return engine, Twin(plain, optimizer(plain.parameters()))


class Twin:
    """One unsharded process that sees every rank's batches."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer
        self.start = self.weights()

    def weights(self):
        return {name: p.detach().cpu().clone() for name, p in self.model.named_parameters()}

    def step(self, loss_of, batches, divisor=None, clip=float("inf")):
        """Returns the gradient's norm."""
        for batch in batches:
            (loss_of(self.model, batch) / (divisor or len(batches))).backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def check(self, engine, tolerance=1e-4):
        assert_follows(engine.state_dict(), self.weights(), self.start, tolerance)


def assert_follows(got, want, start, tolerance):
    """``got`` is off ``want`` by at most ``tolerance`` of how far ``want`` moved from ``start``.

    An optimizer that does nothing is off by 1, and one that is off by a factor of 2 by a half.
    """
    error, moved = (
        torch.cat([(other[name] - want[name]).flatten() for name in want]).norm().item()
        for other in (got, start)
    )
    assert moved > 0 and error <= tolerance * moved, f"off by {error} after moving {moved}"


def step(engine, loss_of, batches):
    """One step on ``batches``, dealt to the ranks in turn."""
    for batch in batches[rank() :: world_size()]:
        engine.backward(loss_of(engine, batch))
        engine.step()


def train_both(engine, twin, loss_of, steps=3, tolerance=1e-4):
    """Trains both on the same global batches, and compares norms and weights."""
    count = world_size() * engine.gradient_accumulation_steps()
    for at in range(steps):
        batches = range(at * count, (at + 1) * count)
        step(engine, loss_of, batches)
        norm = twin.step(loss_of, batches, clip=engine.gradient_clipping() or float("inf"))
        assert abs(engine.get_global_grad_norm() - norm) <= tolerance * norm
    twin.check(engine, tolerance)


def noise(*shape, seed, like=None):
    """Values that depend only on ``seed``, in the dtype of the model ``like``."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(DEVICE, next(like.parameters()).dtype if like is not None else None)


def tokens(*shape, seed, vocabulary=32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, vocabulary, shape, generator=generator).to(DEVICE)


def mse(output, seed):
    return (output.float() - noise(*output.shape, seed=seed + 9000)).square().mean()


def mlp(*widths):
    """7-13-5 by default: sizes that divide by nothing."""
    widths = widths or (7, 13, 5)
    layers = [(nn.Linear(a, b), nn.Tanh()) for a, b in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


def mlp_loss(model, batch):
    width = next(model.parameters()).shape[-1]
    return mse(model(noise(4, width, seed=batch, like=model)), batch)


def assert_same_bits(got, want):
    assert list(got) == list(want)
    for key in want:
        assert got[key].dtype == want[key].dtype, key
        assert torch.equal(got[key].cpu(), want[key].cpu()), key


def from_all_ranks(value):
    values = [None] * world_size()
    dist.all_gather_object(values, copy.deepcopy(value))
    return values


@contextmanager
def shared_folder():
    """A temporary folder that is the same on every rank."""
    with tempfile.TemporaryDirectory() as own:
        yield Path(from_all_ranks(own)[0])
        dist.barrier()

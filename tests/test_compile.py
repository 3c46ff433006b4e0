"""torch.compile: one graph for like blocks, none after the first step, and the twin's results."""

import copy
import itertools
from collections import Counter
from functools import partial
from unittest import mock

import models
import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from twins import (
    BF16,
    DEVICE,
    QUICK_INDUCTOR,
    Twin,
    assert_same_bits,
    build,
    config,
    mse,
    noise,
    pair,
    rank,
    sgd,
    shared_folder,
    step,
    train_both,
)

import zeroshard
from zeroshard._cpu import matmul
from zeroshard._params.handle import EngineHandle
from zeroshard._passes.blocks import blocks

DEPTH = 3
TRANSPORTS = ["torch"] if DEVICE != "cpu" else ["shm", "torch"]


class Counting:
    """A backend that counts its graphs, and their runs."""

    def __init__(self, inner="aot_eager"):
        torch.compiler.reset()
        self.inner, self.graphs, self.runs = torch._dynamo.lookup_backend(inner), [], Counter()

    def __call__(self, graph, inputs):
        compiled, number = self.inner(graph, inputs), len(self.graphs)
        self.graphs.append(graph)

        def run(*args):
            self.runs[number] += 1
            return compiled(*args)

        return run


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh().to(self.down.weight.dtype))


class Stack(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.first, self.head = nn.Linear(7, 16), nn.Linear(16, 5)
        self.layers = nn.ModuleList(block() for _ in range(DEPTH))
        self.reentrant = None

    def forward(self, x):
        x = self.first(x)
        if self.reentrant is None:
            return self.head(self.body(x))
        return self.head(checkpoint(self.body, x, use_reentrant=self.reentrant))

    def body(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def loss_of(model, batch):
    return mse(model(noise(4, 7, seed=batch, like=model)), batch)


def llama(**extra):
    return models.hugging_face("llama", num_hidden_layers=DEPTH, use_cache=False, **extra)


def layers_of(model):
    return getattr(model, "model", model).layers


def in_place(model, backend):
    for layer in layers_of(model):
        layer.compile(backend=backend, fullgraph=True)
    return model


def wrapped(model, backend):
    layers = layers_of(model)
    for index, layer in enumerate(layers):
        layers[index] = torch.compile(layer, backend=backend, fullgraph=True)
    return model


def plain_names(state):
    return {name.replace("_orig_mod.", ""): value for name, value in state.items()}


def start(make, settings, before=lambda model: model):
    """An engine whose model went through ``before``, and a plain twin."""
    model, plain = before(build(make, rank())), build(make)
    engine = zeroshard.initialize(model=model, optimizer=sgd, config=settings)[0]
    return engine, Twin(plain, sgd(plain.parameters()))


def follow(engine, twin, loss=loss_of, tolerance=1e-4):
    """``train_both``, whatever wrappers do to the names."""
    state = engine.state_dict
    with mock.patch.dict(vars(engine), state_dict=lambda: plain_names(state())):
        train_both(engine, twin, loss, steps=2, tolerance=tolerance)


def held_after_forward(engine, loss):
    """The share of the blocks' matrices whose gathered copies outlive a forward."""
    copies, real = {}, EngineHandle.__setattr__

    def note(handle, name, value):
        is_copy = name in ("gathered", "fp8_bytes") and value is not None
        if is_copy and value.dim() == 2 and "layers" in handle.name:
            copies[handle.name] = StorageWeakRef(value.untyped_storage())
        real(handle, name, value)

    with mock.patch.object(EngineHandle, "__setattr__", note):
        result = loss(engine, 0)
    held = sum(not copy.expired() for copy in copies.values())
    engine.backward(result)
    engine.zero_grad()
    return held / len(copies)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("make", "loss"), [(Stack, loss_of), (llama, models.text_loss)])
@on_ranks(2)
def test_blocks_share_one_graph_at_every_stage(make, loss, bf16):
    backend, keys = Counting(), {"bf16": BF16} if bf16 else {}
    ways = [(how, early) for how in (in_place, wrapped) for early in (True, False)]
    for nth, transport in enumerate(TRANSPORTS):
        for stage in range(4):
            how, early = ways[(stage + nth + 2 * bf16) % 4]  # each stage meets each way
            before = partial(how, backend=backend) if early else lambda model: model
            engine, twin = start(make, config(transport, stage, **keys), before)
            if not early:
                how(engine.module, backend)
            backend.runs.clear()
            follow(engine, twin, loss, 0.05 if bf16 else 1e-4)
            assert backend.runs.total() == 2 * DEPTH and len(backend.runs) == 1
            assert stage < 3 or held_after_forward(engine, loss) <= 1 / DEPTH
    # Nothing of an engine is in a graph. One takes parameters, and one what stage 3 lends.
    # Older versions enter a layer of transformers by another function in each of the two ways.
    assert len(backend.graphs) in (
        (2,) if torch.__version__ >= (2, 16) or make is Stack else (2, 4)
    )


@on_ranks(2)
def test_checkpointing_accumulation_frozen_blocks_and_evaluation():
    def make(reentrant):
        model = Stack()
        model.reentrant = reentrant
        model.layers[1].requires_grad_(False)
        return model

    backend, counts = Counting(), []
    for transport in TRANSPORTS:
        for stage, reentrant in [(1, False), (3, None), (3, False), (3, True)]:
            settings = config(transport, stage, gradient_accumulation_steps=2)
            engine, twin = pair(partial(make, reentrant), settings)
            engine.compile(backend, {"fullgraph": True})
            follow(engine, twin)
            for mode in (torch.no_grad, torch.inference_mode) if reentrant is None else ():
                with mode():
                    torch.testing.assert_close(loss_of(engine, 9), loss_of(twin.model, 9))
        counts.append(len(backend.graphs))
    # Trained and frozen at either stage, and three ways to have no gradients.
    assert set(counts) == {7}


@on_ranks(2)
def test_checkpointing_inside_a_compiled_block():
    backend = Counting()
    for transport in TRANSPORTS:
        engine, twin = pair(lambda: models.checkpointed(llama(), False), config(transport))
        engine.compile(backend=backend, fullgraph=True)
        # With the package `kernels` installed, transformers' attention sets a global.
        with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
            follow(engine, twin, models.text_loss)
            assert held_after_forward(engine, models.text_loss) <= 1 / DEPTH
    assert len(backend.graphs) == 1


@pytest.mark.parametrize(
    ("way", "stage", "bf16"),
    [
        ("before", 3, False),
        ("in place", 3, False),
        ("model", 3, False),
        ("engine", 3, True),
        ("model", 1, True),
    ],
)
@on_ranks(2)
def test_a_whole_model_compiles(way, stage, bf16):
    backend = Counting()
    compiled = partial(torch.compile, backend=backend)
    for transport in TRANSPORTS:
        settings = config(transport, stage, **{"bf16": BF16} if bf16 else {})
        engine, twin = start(Stack, settings, compiled if way == "before" else lambda m: m)
        if way == "in place":
            engine.module.compile(backend=backend)
        called = {"model": engine.module, "engine": engine}.get(way)
        called = engine if called is None else compiled(called)

        def loss(model, batch, called=called, engine=engine):
            return loss_of(called if model is engine else model, batch)

        follow(engine, twin, loss, 0.05 if bf16 else 1e-4)
        count = len(backend.graphs)
        backend.runs.clear()
        step(engine, loss, [0, 1])
        assert len(backend.graphs) == count
        [whole] = [n for n in backend.runs if "tanh" in backend.graphs[n].code]
        assert "layer_norm" in backend.graphs[whole].code
        assert backend.runs[whole] == (DEPTH if stage == 3 else 1)
        assert stage < 3 or held_after_forward(engine, loss) <= 1 / DEPTH


@on_ranks(2)
def test_state_dicts_and_checkpoints_keep_working():
    backend = Counting()

    def made(transport, how, early):
        engine, _ = start(Stack, config(transport), lambda m: how(m, backend) if early else m)
        if not early:
            how(engine.module, backend)
        return engine

    for case in itertools.product(
        TRANSPORTS, [(wrapped, True), (wrapped, False), (in_place, True)]
    ):
        first, resumed, loaded = (made(case[0], *case[1]) for _ in range(3))
        step(first, loss_of, [0, 1])
        with shared_folder() as folder:
            first.save_checkpoint(folder)
            resumed.load_checkpoint(folder)
        loaded.load_state_dict(first.state_dict())
        for engine in (first, resumed, loaded):
            step(engine, loss_of, [2, 3])
            assert_same_bits(engine.state_dict(), first.state_dict())
    assert list(first.state_dict()) == list(Stack().state_dict())
    want, clone = loss_of(first, 0), copy.deepcopy(first.module)
    first.destroy()
    backend.runs.clear()
    torch.testing.assert_close([loss_of(first.module, 0), loss_of(clone, 0)], [want, want])
    assert backend.runs.total() == DEPTH


def test_the_blocks_are_the_outermost_list_entries():
    def sequence(*parts):
        return nn.Sequential(*(part() for part in parts))

    lone, two = partial(nn.Linear, 1, 1), partial(sequence, Block, Block)
    for model, want in [
        (Stack(Stack), [f"layers.{index}" for index in range(DEPTH)]),
        (sequence(lone, two, nn.Tanh, Block), ["1.0", "1.1", "3"]),
        (sequence(*[partial(sequence, lone, nn.Tanh)] * 2), ["0", "1"]),
        (sequence(lone, nn.Tanh, lone), ["0", "2"]),
        (Block(), []),
    ]:
        assert blocks(model) == [model.get_submodule(name) for name in want]


@on_ranks(2)
def test_a_failure_in_a_compiled_block_leaves_the_model_as_it_was():
    engine, twin = pair(Stack, config("torch"))
    engine.compile(backend=Counting())
    params = list(engine.parameters())
    engine.module.layers[0].forward = torch.compiler.disable(lambda x: x @ x)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        loss_of(engine, 0)
    del engine.module.layers[0].forward
    assert all(now is old for now, old in zip(engine.parameters(), params, strict=True))
    follow(engine, twin)


def under_no_grad(weight):
    with torch.no_grad():
        weight.mul_(0.9)


def through_data(weight):
    weight.data.mul_(0.9)


def now_and_then(weight, calls=itertools.count()):  # noqa: B008
    """Spares the first step of the engine and of its twin."""
    if next(calls) % (6 * DEPTH) >= 2 * DEPTH:
        weight.data.mul_(0.9)


def replacing(weight):
    weight.data = weight.data * 0.9


class Writing(Block):
    def __init__(self, write):
        super().__init__()
        self.write = write

    def forward(self, x):
        self.write(self.up.bias)
        return super().forward(x)


@pytest.mark.parametrize(
    ("write", "is_traced"),
    [(under_no_grad, True), (through_data, True), (replacing, True), (now_and_then, False)],
)
@on_ranks(2)
def test_a_write_in_a_compiled_block_takes_effect_or_raises(write, is_traced):
    backend = Counting()
    own_class = type("Own", (Writing,), {})  # the engine remembers which classes had breaks
    block = partial(own_class, write if is_traced else torch.compiler.disable(write))
    for transport in TRANSPORTS:
        engine, twin = pair(partial(Stack, block), config(transport))
        engine.compile(backend=backend)
        if write is replacing:
            with pytest.raises(RuntimeError, match="write in place"):
                loss_of(engine, 0)
            continue
        for at in range(3):
            step(engine, loss_of, [at, at])
            twin.step(loss_of, [at])
        twin.check(engine)


@on_ranks(2)
def test_inductor_on_a_processor_with_no_16_bit_products():
    def block():  # of one kernel each way, because each takes seconds to compile
        return nn.Sequential(nn.Linear(16, 16, bias=False), nn.Tanh())

    backend = Counting("inductor")
    for transport in TRANSPORTS:
        with mock.patch.object(matmul, "has_native_matmul", lambda _: False):
            engine, twin = pair(partial(Stack, block), config(transport, bf16=BF16))
        engine.compile(backend=backend, fullgraph=True)
        with torch._inductor.config.patch(QUICK_INDUCTOR):
            follow(engine, twin, tolerance=0.05)
        assert held_after_forward(engine, loss_of) <= 1 / DEPTH
    assert len(backend.graphs) == 1 or torch.__version__ < (2, 16)

"""FP8 layers under torch.compile, and the operations that they take without it."""

from functools import partial
from unittest import mock

import pytest
import torch
from ranks import on_ranks
from test_compile import (
    DEPTH,
    TRANSPORTS,
    Block,
    Counting,
    Stack,
    follow,
    held_after_forward,
    loss_of,
    start,
)
from test_fp8 import history
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from twins import (
    DEVICE,
    config,
    mlp,
    noise,
    pair,
    rank,
    step,
)

from zeroshard import fp8
from zeroshard._executors import casts
from zeroshard._fp8 import traced


def fp8_settings(transport, stage=3, recipe="delayed", **keys):
    return config(transport, stage, own={"fp8": {"enabled": True, "recipe": recipe}}, **keys)


def fp8_run(engine, called=None):
    losses = []
    for at in range(3):
        losses.append(loss_of(engine if called is None else called, 2 * at + rank()))
        engine.backward(losses[-1])
        engine.step()
    layers = [module for module in engine.modules() if isinstance(module, fp8.Linear)]
    state = {"losses": torch.stack(losses), "amaxes": torch.stack([*map(history, layers)])}
    return state | engine.state_dict()


def compiled_fp8_equals_eager(make, settings, backend, fullgraph=True):
    eager, engine = (start(make, settings)[0] for _ in range(2))
    engine.compile(backend=backend, fullgraph=fullgraph)
    got = fp8_run(engine)
    torch.testing.assert_close(got, fp8_run(eager))
    assert got["amaxes"][:, -3:].any()
    return engine


@pytest.mark.parametrize("recipe", ["delayed", "current"])
@on_ranks(2)
def test_fp8_blocks_compile_to_the_scales_and_losses_of_eager(recipe):
    backend = Counting()
    for transport in TRANSPORTS:
        for stage in range(4) if recipe == "delayed" else [3]:
            settings = fp8_settings(transport, stage, recipe)
            engine = compiled_fp8_equals_eager(Stack, settings, backend)
        assert held_after_forward(engine, loss_of) <= 1 / DEPTH
    # One that casts its weights, and one for stage 3, which gets them cast.
    assert len(backend.graphs) == (2 if recipe == "delayed" else 1)


class Recomputing(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize(("block", "reentrant"), [(Block, False), (Recomputing, None)])
@on_ranks(2)
def test_compiled_fp8_with_checkpointing_and_a_frozen_layer(block, reentrant):
    def make():
        model = Stack(block)
        model.reentrant = reentrant
        for layer in model.layers:
            layer.up.requires_grad_(False)
        return model

    backend = Counting()
    for transport in TRANSPORTS:
        compiled_fp8_equals_eager(make, fp8_settings(transport), backend)


@on_ranks(2)
def test_compiled_fp8_follows_its_switch_and_evaluation_leaves_the_scales():
    engine, twin = pair(Stack, fp8_settings("torch"))
    engine.compile(backend=Counting(), fullgraph=True)
    with torch.no_grad():
        assert not torch.allclose(loss_of(engine, 0), loss_of(twin.model, 0))
    with fp8.autocast(enabled=False):
        follow(engine, twin)
    assert not history(engine.module.layers[0].up).any()


@on_ranks(2)
def test_fp8_layers_do_not_break_a_compiled_model():
    backend = Counting()
    for transport, stage in zip(TRANSPORTS * 2, (1, 3), strict=False):
        eager, engine = (start(Stack, fp8_settings(transport, stage))[0] for _ in range(2))
        backend.runs.clear()
        got = fp8_run(engine, torch.compile(engine.module, backend=backend))
        torch.testing.assert_close(got, fp8_run(eager))
        [whole] = [n for n in backend.runs if "tanh" in backend.graphs[n].code]
        assert "layer_norm" in backend.graphs[whole].code and backend.runs[whole] == 3 * DEPTH


@on_ranks(2)
def test_fp8_can_be_turned_off_inside_a_compiled_block():
    class Mixed(Block):
        def forward(self, x):
            with fp8.autocast(enabled=False):
                hidden = self.up(x)
            return self.down(hidden)

    engine = compiled_fp8_equals_eager(
        partial(Stack, Mixed), fp8_settings("torch"), Counting(), False
    )
    assert not history(engine.module.layers[0].up).any()


@on_ranks(2)
def test_a_compiled_block_cannot_read_a_weight_that_came_in_fp8():
    class Peeking(Block):
        def forward(self, x):
            return x + self.up.weight[0]

    engine, _ = pair(partial(Stack, Peeking), fp8_settings("torch"))
    engine.compile(backend=Counting(), fullgraph=True)
    with pytest.raises(RuntimeError, match="leave that layer out"):
        loss_of(engine, 0)


@on_ranks(2)
def test_the_graph_for_fp8_hardware_saves_no_copy_of_a_weight():
    """It transposes a weight for backward, which the compiler must not do in forward."""
    shapes = []

    def backend(graph, inputs):
        def forward(graph, inputs):
            outputs = graph.graph.output_node().args[0]
            copies = [n for n in outputs if n.op != "placeholder" and "val" in n.meta]
            shapes.extend(n.meta["val"].shape for n in copies)
            return make_boxed_func(graph)

        return aot_autograd(
            fw_compiler=forward,
            bw_compiler=lambda graph, _: make_boxed_func(graph),
            partition_fn=min_cut_rematerialization_partition,
        )(graph, inputs)

    torch.compiler.reset()
    engine, _ = pair(Stack, fp8_settings(TRANSPORTS[0]))
    engine.compile(backend=backend, fullgraph=True)
    with mock.patch.object(traced, "product", casts.scaled_mm):
        step(engine, loss_of, [0, 1])
    assert shapes and not [shape for shape in shapes if shape.numel() == 16 * 32]


class CountingOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **kwargs or {})


@on_ranks(2)
def test_fp8_takes_few_operations_to_cast_and_to_update_its_scales():
    counts = []
    for depth in (1, 8):
        table = pair(partial(mlp, *[16] * (depth + 1)), fp8_settings("torch"))[0]._parts.fp8
        with CountingOperations() as operations:
            table.push()
            table.pull()
        counts.append(operations.count)
    assert counts[0] == counts[1] <= 3
    values, scale = noise(4, 4, seed=0).bfloat16(), torch.ones((), device=DEVICE)
    with CountingOperations() as operations:
        casts.cast_with_torch(values, casts.E4M3, scale)
    assert operations.count == 6  # five passes, and widening the amax

"""Over torch.distributed, ranks agree once on a pass's collectives, and may still stray."""

import gc
import sys
import weakref
from contextlib import contextmanager
from unittest import mock

import models
import pytest
import torch
from ranks import on_ranks
from torch import nn
from twins import adamw, config, mlp, mlp_loss, mse, noise, pair, rank, step, train_both


@contextmanager
def counted_rounds(engine):
    """Every round that blocks a rank is one call of the link."""
    link = engine._parts.world.link
    with mock.patch.object(link, "all_gather", wraps=link.all_gather) as rounds:
        yield rounds


@pytest.mark.parametrize(
    "depth, stage, variant",
    [
        (4, 3, "plain"),
        (32, 3, "plain"),
        (80, 3, "plain"),
        (4, 3, "tied"),
        (4, 3, "checkpointed"),
        (4, 3, "foreign"),
        (4, 2, "plain"),
        (4, 1, "plain"),
    ],
)
@on_ranks(2)
def test_a_learnt_llama_takes_four_rounds_a_micro_step_and_two_a_step(depth, stage, variant):
    def make():
        options = {"num_hidden_layers": depth, "tie_word_embeddings": variant == "tied"}
        model = models.hugging_face("llama", use_cache=False, **options)
        return models.checkpointed(model, True) if variant == "checkpointed" else model

    optimizer = (lambda p: torch.optim.RMSprop(p, eps=1e-2)) if variant == "foreign" else adamw
    engine, twin = pair(make, config("torch", stage, gradient_accumulation_steps=2), optimizer)
    step(engine, models.text_loss, range(4))
    for batch in (4 + rank(), 6 + rank()):
        with counted_rounds(engine) as in_passes:
            engine.backward(models.text_loss(engine, batch))
        with counted_rounds(engine) as in_step:
            engine.step()
        assert 0 < in_passes.call_count <= {1: 3, 2: 2, 3: 4}[stage]
        assert in_step.call_count == (2 if batch >= 6 else 0)
    for batches in (range(4), range(4, 8)):
        twin.step(models.text_loss, batches)
    twin.check(engine, 1e-3)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(8))

    def forward(self, batch, route):
        x = noise(4, 3, seed=batch)
        for index in route:
            x = self.layers[index](x).tanh()
        return mse(x, batch)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("prefetch", [0, 1, 1000])
@on_ranks(2)
def test_a_rank_that_strays_from_a_learnt_script_equals_one_process(stage, prefetch):
    """With AdamW, a layer that no rank ran must not even decay, though the script sums it."""
    usual = list(range(7))
    strays = [[0, 1, 2, 5, 6], [0, 1, 7, 2, 3, 4, 5, 6], [0, 1, 2, 1, 2, 6], usual[::-1], [0]]
    routes = [usual] * 4 + [route for odd in strays for route in (usual, odd, odd, odd, odd, usual)]
    engine, twin = pair(
        Routed, config("torch", stage, zero={"prefetch_bucket_size": prefetch}), adamw
    )
    train_both(engine, twin, lambda model, batch: model(batch, routes[batch]), len(routes) // 2)


@on_ranks(2)
def test_ranks_that_skip_different_layers_come_to_four_rounds():
    engine, twin = pair(Routed, config("torch"), adamw)

    def loss_of(model, batch):
        return model(batch, [index for index in range(8) if index != 1 + batch % 4])

    train_both(engine, twin, loss_of, steps=4)
    with counted_rounds(engine) as rounds:
        step(engine, loss_of, range(4))
    assert rounds.call_count == 2 * (4 + 2)


@on_ranks(2)
def test_an_engine_may_be_dropped_in_the_middle_of_its_script():
    engine, _ = pair(lambda: mlp(*[6] * 8), config("torch", zero={"prefetch_bucket_size": 1}))
    step(engine, mlp_loss, range(4))
    engine.module[4].weight.register_hook(lambda _: sys.exit())
    with pytest.raises(SystemExit):  # after an `Exception`, the rank would finish the pass
        step(engine, mlp_loss, range(2))
    handlers = engine._parts.world._handlers
    number = max(handlers)
    gone = weakref.ref(engine._parts.core)
    del engine
    torch.ones(1, requires_grad=True).sum().backward()  # autograd still has the failed graph
    gc.collect()
    assert gone() is None and number in handlers
    train_both(*pair(mlp, config("torch")), mlp_loss)
    assert number not in handlers


@on_ranks(2)
def test_a_long_pass_reuses_its_scripts_at_new_positions():
    engine, _ = pair(Routed, config("torch"))
    with torch.no_grad():
        engine(0, list(range(8)) * 20)
        with counted_rounds(engine) as rounds:
            engine(0, list(range(8)) * 80)
    assert rounds.call_count <= 80 // 4 + 2


@on_ranks(2)
def test_passes_that_are_long_and_short_in_turn_come_to_four_rounds():
    engine, twin = pair(Routed, config("torch"), adamw)

    def loss_of(model, batch):
        return model(batch, range(8 if batch % 4 < 2 else 2))

    train_both(engine, twin, loss_of, steps=6)
    with counted_rounds(engine) as rounds:
        step(engine, loss_of, range(4))
    assert rounds.call_count == 2 * (4 + 2)


@on_ranks(2)
def test_a_later_engine_s_timeout_holds_for_its_tensors():
    engine, twin = pair(mlp, config("torch", own={"timeout_s": 3600}))
    train_both(engine, twin, mlp_loss)
    group = engine._parts.world.link.tensor_group(engine.device)
    assert group._get_backend(engine.device).options._timeout.total_seconds() > 3600

"""Ranks that take different paths finish and equal one process, or fail together and say why."""

import models
import pytest
import torch
from ranks import on_ranks
from torch import nn
from twins import (
    SGD,
    adamw,
    build,
    config,
    from_all_ranks,
    mlp,
    mlp_loss,
    mse,
    noise,
    pair,
    rank,
    step,
    tokens,
    train_both,
)

import zeroshard


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.unused = mlp(), nn.Linear(5, 5)
        self.heads = nn.ModuleList(nn.Linear(5, 2) for _ in range(2))

    def forward(self, batch):
        head = self.heads[(batch + batch // 2) % 2]
        return mse(head(self.trunk(noise(4, 7, seed=batch))), batch)


class Experts(nn.Module):
    """Even batches go to experts 0 and 1, odd ones to expert 2, and none to expert 3."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(3, 4)
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))

    def forward(self, batch):
        x = noise(4, 3, seed=batch)
        gates, routes = self.router(x).softmax(1), [[0, 1, 0, 1], [2] * 4][batch % 2]
        rows = [self.experts[to](x[row]) * gates[row, to] for row, to in enumerate(routes)]
        return mse(torch.stack(rows), batch)


class Wandering(nn.Module):
    """Each batch runs its own number of layers, in its own order."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(7))

    def forward(self, batch):
        x = noise(4, 3, seed=batch)
        for index in tokens(1 + batch * 3 % 8, seed=batch, vocabulary=9).tolist():
            x = self.layers[index - 3](x).tanh()
        return mse(x, batch)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("stage", range(4))
@on_ranks()
def test_ranks_that_use_different_layers_equal_one_process(transport, stage, ranks):
    for make, unused in [(Heads, "unused"), (Experts, "experts.3"), (Wandering, "layers.6")]:
        settings = config(transport, stage, gradient_accumulation_steps=ranks - 1)
        engine, twin = pair(make, settings, adamw)
        train_both(engine, twin, lambda model, batch: model(batch), steps=4)
        name = f"{unused}.weight"
        assert torch.equal(engine.state_dict()[name], twin.start[name]), "it must not even decay"


@pytest.mark.parametrize("stage", range(4))
@on_ranks(2)
def test_uneven_batch_counts_each_count_once(transport, stage):
    engine, twin = pair(mlp, config(transport, stage, gradient_accumulation_steps=2))
    schedulers = [
        torch.optim.lr_scheduler.StepLR(o, 1, 0.5) for o in (engine.optimizer, twin.optimizer)
    ]
    engine.lr_scheduler = schedulers[0]
    with engine.join():
        for batch in [range(5), range(10, 13)][rank()]:
            engine.backward(mlp_loss(engine, batch))
            engine.step()
    for batches, divisor in [([0, 1, 10, 11], 4), ([2, 3, 12], 4), ([4], 2)]:
        twin.step(mlp_loss, batches, divisor)
        schedulers[1].step()
    assert engine.global_steps == 3
    train_both(engine, twin, mlp_loss, steps=1)


@on_ranks(2)
def test_generation_of_unequal_length_with_two_engines(transport):
    engine, twin = pair(lambda: models.hugging_face("llama"), config(transport))
    judges = [build(lambda: models.hugging_face("gpt2"), 1).eval() for _ in range(2)]
    judge = zeroshard.initialize(model=judges[0], config=config(transport))[0]

    def rollout(model, batch):
        count = [2, 9][batch]
        options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        return model.generate(tokens(1, 3, seed=batch), do_sample=False, **options)

    def loss_of(model, batch):
        ids = rollout(getattr(model, "module", model), batch)
        with torch.no_grad():
            reward = (judge if model is engine else judges[1])(ids, labels=ids).loss
        return model(ids, labels=ids).loss * reward

    # The collective is the user's own, which a rank enters only when all have finished.
    decoded = from_all_ranks(rollout(engine, rank()).tolist())
    assert decoded == [rollout(twin.model, batch).tolist() for batch in (0, 1)]
    train_both(engine, twin, loss_of, steps=1)


@on_ranks(2)
def test_divergence_does_not_make_memory_grow_with_depth(transport):
    """Every other layer is skipped, by each rank in turn, and no layer uses its spare weight."""
    from torch.multiprocessing.reductions import StorageWeakRef

    def peak(depth):
        def make():
            layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(depth))
            for layer in layers:
                layer.spare = nn.Parameter(torch.ones(4))
            return layers

        engine, _ = pair(make, config(transport, zero={"prefetch_bucket_size": 1}))
        alive, most = [], [0]

        def look(grad):
            shown = engine._parts.weights.sharded.exposed.values()
            alive.extend(
                StorageWeakRef(t.untyped_storage()) for t in [grad, *(s.gathered for s in shown)]
            )
            most[0] = max(most[0], len({ref.cdata for ref in alive if not ref.expired()}))

        for layer in engine.module:
            layer.weight.register_hook(look)

        def run(layers, x):
            for layer in layers[rank() :: 2]:
                x = layer(x)
            return x

        engine.module.forward = lambda x: run(engine.module, x)
        for at in (0, 2):
            step(engine, lambda model, batch: mse(model(noise(2, 4, seed=batch)), 0), [at, at + 1])
        return most[0]

    assert 0 < peak(40) == peak(10)


@on_ranks(2)
def test_calls_that_do_not_match_fail_on_every_rank(transport):
    engine, _ = pair(mlp, config(transport))
    with pytest.raises(RuntimeError, match="rank 0 called state_dict, while rank 1 called step"):
        engine.state_dict() if rank() == 0 else step(engine, mlp_loss, [0, 1])


@on_ranks(2)
def test_different_models_or_configs_fail_on_every_rank(transport):
    def buffered():
        model = mlp()
        model.register_buffer("extra", torch.zeros(rank() + 1))
        return model

    same = config(transport, optimizer=SGD)
    other = "torch" if rank() == 1 else "shm"
    for make, settings, message in [
        (lambda: mlp(7, 13 + rank(), 5), same, r"rank 0 has .*\[13, 7\].* rank 1 has .*\[14, 7\]"),
        (mlp, config(transport, rank()), "rank 0 has the setting stage = 0, but rank 1"),
        (buffered, same, "different buffers"),
        (mlp, config(other), "rank 0 .*shm.* rank 1 .*torch"),
        (lambda: mlp().double() if rank() == 1 else mlp(), same, "float64"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            zeroshard.initialize(model=build(make).cpu(), config=settings)

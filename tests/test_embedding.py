"""Embeddings that are large enough to get their gradient in untouched pages."""

import pytest
import torch
from ranks import on_ranks
from torch import nn
from twins import BF16, SGD, assert_same_bits, build, config, noise, pair, step, tokens, train_both

import zeroshard
from zeroshard._cpu.embedding import LARGE_BYTES

WIDTH = 64
ROWS = LARGE_BYTES // 2 // WIDTH


class Model(nn.Module):
    def __init__(self, tied=True, **options):
        super().__init__()
        self.embed, self.tied = nn.Embedding(ROWS, WIDTH, **options), tied

    def forward(self, ids):
        x = self.embed(ids).mul_(0.5).tanh() + self.embed(ids.flip(0).int())
        return nn.functional.linear(x[0], self.embed.weight) if self.tied else x


def loss_of(model, batch):
    """With repeated rows, and the last one."""
    ids = tokens(3, 2, seed=batch, vocabulary=6)
    output = model(ids.where(ids > 3, ROWS - 1)).float()
    return (output * noise(output.shape[-1], seed=batch)).square().mean()


@pytest.mark.parametrize(
    "options", [{"padding_idx": -1}, {"tied": False}, {"tied": False, "scale_grad_by_freq": True}]
)
@on_ranks(2)
def test_it_follows_the_twin(transport, options):
    train_both(*pair(lambda: Model(**options), config(transport)), loss_of, steps=2, tolerance=1e-3)


@pytest.mark.parametrize("precision", [{}, {"bf16": BF16}])
@on_ranks(1)
def test_its_gradient_has_the_bits_of_pytorchs(precision):
    gradients = []
    for stage in (2, 3):
        settings = config("auto", stage, optimizer=SGD, gradient_accumulation_steps=2, **precision)
        engine = zeroshard.initialize(model=build(Model), config=settings)[0]
        step(engine, loss_of, [0])
        gradients.append(engine.local_state()["embed.weight"])
    assert gradients[0]["grad"].any()
    assert_same_bits(*gradients)


@on_ranks(1)
def test_autograd_sees_a_dense_gradient_that_it_can_differentiate():
    engine, twin = pair(lambda: Model(tied=False), config("auto"))
    results = []
    for model in (engine.module, twin.model):
        weight = model.embed.weight
        [plain] = torch.autograd.grad(loss_of(model, 0), weight)
        [first] = torch.autograd.grad(loss_of(model, 0), weight, create_graph=True)
        [second] = torch.autograd.grad(first.square().sum(), weight)
        results.append({"plain": plain, "second": second})
    assert results[0]["second"].any()
    torch.testing.assert_close(*results)

"""What trains in plain PyTorch trains at stage 3, to the same result, with no annotation."""

import copy
import io

import models
import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from twins import (
    adamw,
    assert_same_bits,
    build,
    config,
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


@pytest.mark.parametrize("kind", ["llama", "t5", "vit", "mixtral"])
@on_ranks(2)
def test_hugging_face_models_match_their_twins(transport, kind):
    loss_of = models.vit_loss if kind == "vit" else models.text_loss
    train_both(*pair(lambda: models.hugging_face(kind), config(transport), adamw), loss_of)
    for reentrant in (False, True):

        def make(reentrant=reentrant):
            return models.checkpointed(models.hugging_face(kind), reentrant)

        train_both(*pair(make, config(transport)), loss_of, steps=2)


@on_ranks(2)
def test_peft_trains_only_its_adapters(transport):
    import peft

    def make():
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(models.checkpointed(models.hugging_face("llama"), False), lora)

    engine, twin = pair(make, config(transport), adamw)
    train_both(engine, twin, models.text_loss)
    assert all(
        ("exp_avg" in own) == ("lora_" in name) for name, own in engine.local_state().items()
    )
    file = io.BytesIO()
    torch.save(peft.get_peft_model_state_dict(engine.module), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(twin.model))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.base = nn.LayerNorm(6), nn.Linear(6, 6)
        nn.init.normal_(self.norm.weight)
        self.requires_grad_(False)
        self.down, self.up = nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False)

    def forward(self, x):
        return x + self.base(self.norm(x)) + self.up(self.down(x))


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_frozen_weights_survive_checkpointing(transport, reentrant):
    engine, twin = pair(
        lambda: nn.ModuleList(Adapted() for _ in range(4)), config(transport), adamw
    )

    def loss_of(model, batch):
        x = noise(3, 6, seed=batch).requires_grad_()
        for block in getattr(model, "module", model):
            x = checkpoint(block, x, use_reentrant=reentrant) if model is engine else block(x)
        return mse(x, batch)

    train_both(engine, twin, loss_of)
    for name, value in engine.state_dict().items():
        assert torch.equal(value, twin.start[name]) == ("norm" in name or "base" in name)


@on_ranks(2)
def test_selective_checkpointing_keeps_its_products(transport):
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    class Selective(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False, context_fn=contexts)
            return x

    engine, twin = pair(lambda: Selective(Adapted() for _ in range(4)), config(transport), adamw)
    train_both(engine, twin, lambda model, batch: mse(model(noise(3, 6, seed=batch)), batch))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


class Odd(nn.Module):
    """Uses its weights in every way but the usual one."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(3, 6))
        self.scalar, self.empty = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.zeros(0))
        self.count = nn.Parameter(torch.tensor([2]), requires_grad=False)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(5))
        self.lstm, self.attention = nn.LSTM(6, 6), nn.MultiheadAttention(6, 2)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
        self.table = nn.Embedding(4, 6, sparse=True)
        # Newer versions of PyTorch have no TorchScript.
        trace = getattr(torch.jit, "trace", lambda layer, _: layer)
        self.traced = trace(nn.Linear(6, 6), torch.zeros(1, 6))

    def forward(self, x):
        a, b, c, d, e = self.layers
        x = e(x @ self.first).tanh() * self.scalar * self.count + self.empty.sum()
        x = x @ torch.cat([layer.weight[:2] for layer in (d, a, c)]).T
        x = Scale.apply(b.forward(x), a.bias)
        x = self.lstm(x)[0] + self.attention(x, x, x)[0]
        x = self.normed(x) + self.table(torch.arange(4, device=x.device))
        return e(self.traced(x))


@on_ranks(2)
def test_weights_may_be_read_anywhere(transport):
    def loss_of(model, batch):
        hidden = model(noise(4, 3, seed=batch))
        return mse(hidden @ model.layers[3].weight.T, batch) + model.layers[2].bias.square().sum()

    engine, twin = pair(Odd, config(transport))
    twin.model.table.sparse = False
    assert [p.shape for p in engine.parameters()] == [p.shape for p in twin.model.parameters()]
    train_both(engine, twin, loss_of)


def two_backwards(model, backward):
    for loss in [mlp_loss(model, rank()), mlp_loss(model, rank() + 2)]:
        backward(loss)


def joint_loss(model, backward):
    backward(mlp_loss(model, rank()) + mlp_loss(model, rank() + 2))


def kept_graph(model, backward):
    loss = mlp_loss(model, rank())
    backward(loss, retain_graph=True)
    backward(loss)


def passes_between(model, backward):
    loss = mlp_loss(model, rank())
    with torch.no_grad():
        mlp_loss(model, 7)
    with torch.inference_mode():
        mlp_loss(model, 8)
    backward(loss)


def gradient_penalty(model, backward):
    x = noise(4, 7, seed=rank()).requires_grad_()
    [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    backward(slope.square().mean() + mlp_loss(model, rank()))


def own_gradients(model, backward):
    slopes = torch.autograd.grad(mlp_loss(model, rank()), list(model.parameters()))
    backward(mlp_loss(model, rank()) * sum(slope.norm() for slope in slopes))


def offloaded_activations(model, backward):
    with torch.autograd.graph.save_on_cpu():
        loss = mlp_loss(model, rank())
    backward(loss)


def under_autocast(model, backward):
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
        loss = mlp_loss(model, rank())
    backward(loss)


@on_ranks(2)
def test_any_order_of_passes_gives_the_plain_gradient(transport):
    programs = [two_backwards, joint_loss, kept_graph, passes_between, gradient_penalty]
    for program in [*programs, own_gradients, offloaded_activations, under_autocast]:
        for through_engine in (True, False):
            engine, twin = pair(lambda: mlp(7, 6, 6, 6, 5), config(transport))
            program(engine, engine.backward if through_engine else torch.Tensor.backward)
            engine.step()
            program(twin.model, torch.Tensor.backward)
            for param in twin.model.parameters():
                torch.distributed.all_reduce(param.grad.div_(2))
            twin.optimizer.step()
            twin.check(engine)


def gathered(engine):
    """The units that have gathered weights."""
    return {handle.gather for handle in engine._parts.weights.sharded.exposed.values()}


@on_ranks(2)
def test_decoding_between_steps_changes_nothing_and_keeps_nothing(transport):
    engine, twin = pair(models.Tied, config(transport), adamw)
    train_both(engine, twin, models.tied_loss, steps=1)
    prompt = tokens(2, seed=rank(), vocabulary=11)
    with torch.inference_mode():
        assert torch.equal(engine.decode(prompt, 5), twin.model.decode(prompt, 5))
    assert gathered(engine) == set()
    train_both(engine, twin, models.tied_loss, steps=1)


@on_ranks(2)
def test_the_graph_keeps_no_gathered_weights_alive(transport):
    from torch.multiprocessing.reductions import StorageWeakRef

    engine, _ = pair(lambda: mlp(*[16] * 13), config(transport, zero={"prefetch_bucket_size": 1}))
    copies, peak = [], [0]

    def look(*_):
        shown = engine._parts.weights.sharded.exposed.values()
        copies.extend(
            StorageWeakRef(s.gathered.untyped_storage()) for s in shown if s.versioned.dim() > 1
        )
        peak[0] = max(peak[0], len({copy.cdata for copy in copies if not copy.expired()}))

    for layer in engine.module[::2]:
        layer.register_forward_hook(look)
        layer.weight.register_hook(look)
    for at in (0, 2):
        step(engine, mlp_loss, [at, at + 1])
    assert peak == [2]
    assert all(copy.expired() for copy in copies)


@on_ranks(2)
def test_no_placeholder_reaches_a_copy_or_a_file(transport):
    engine, twin = pair(models.Tied, config(transport))
    train_both(engine, twin, models.tied_loss, steps=1)
    want, file = engine.state_dict(), io.BytesIO()
    torch.save([engine.module.state_dict(), dict(engine.module.named_parameters())], file)
    state, params = torch.load(io.BytesIO(file.getvalue()))
    assert_same_bits(state, want)
    assert torch.equal(params["embed.weight"].cpu(), want["embed.weight"])
    clone = copy.deepcopy(engine.module)
    assert_same_bits(clone.state_dict(), want)
    assert type(clone.head.weight) is nn.Parameter and clone.head.weight is clone.embed.weight
    assert models.tied_loss(clone, 0) == models.tied_loss(engine, 0)
    weight = engine.module.body[0].weight
    assert weight.tolist() == want["body.0.weight"].tolist() and "nan" not in repr(weight)
    assert weight.is_contiguous() and weight.stride() == (4, 1)


@on_ranks(2)
def test_a_read_behind_pythons_back_is_an_error_and_not_a_nan(transport):
    engine, twin = pair(mlp, config(transport))
    weight = engine.module[0].weight
    for read in (torch.tensor, lambda p: torch.asarray(p, copy=True), torch.vmap(torch.sum)):
        with pytest.raises(RuntimeError, match=r"0\.weight is sharded"):
            read(weight)
    assert torch.equal(weight.as_subclass(torch.Tensor), twin.model[0].weight)


@on_ranks(2)
def test_function_transforms_work(transport):
    engine, twin = pair(mlp, config(transport))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        got, want = (transform(model)(noise(7, seed=0)) for model in (engine.module, twin.model))
        assert torch.equal(got, want)
    train_both(engine, twin, mlp_loss)


@on_ranks(2)
def test_one_rank_may_take_input_gradients_by_itself(transport):
    engine, twin = pair(mlp, config(transport, 3 if transport == "shm" else 2))
    if rank() == 0:
        x = noise(7, seed=0).requires_grad_()
        got, want = (torch.autograd.grad(model(x).sum(), x)[0] for model in (engine, twin.model))
        assert torch.equal(got, want)
    torch.distributed.barrier()
    train_both(engine, twin, mlp_loss)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_graph_from_before_a_step_is_refused(transport, stage):
    engine, _ = pair(mlp, config(transport, stage))
    stale = mlp_loss(engine, 0)
    step(engine, mlp_loss, [0, 1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(stale)


@on_ranks(2)
def test_a_policy_trains_through_a_frozen_engine(transport):
    critic = build(lambda: mlp(5, 6, 6, 1), 4).requires_grad_(False)
    sharded = zeroshard.initialize(model=copy.deepcopy(critic), config=config(transport))[0]
    engine, twin = pair(mlp, config(transport))

    def loss_of(model, batch):
        return (sharded if model is engine else critic)(model(noise(4, 7, seed=batch))).mean()

    train_both(engine, twin, loss_of)
    assert gathered(sharded) == set()
    assert all(list(own) == ["weight"] for own in sharded.local_state().values())


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_compiled_model_trains(transport, stage):
    engine, twin = pair(mlp, config(transport, stage))
    engine.module.compile(backend="aot_eager")
    train_both(engine, twin, mlp_loss)


@on_ranks(2)
def test_a_gradient_with_no_storage_counts_as_zeros(transport):
    def loss_of(model, batch):
        first, _, last = getattr(model, "module", model)
        # PyTorch itself can't add to such a gradient, so the twin gets plain zeros.
        flat = last.weight.sgn() if hasattr(model, "module") else 0 * last.weight
        return first(noise(4, 7, seed=batch)).square().mean() + flat.sum()

    train_both(*pair(mlp, config(transport, 2), adamw), loss_of)


@on_ranks(1)
def test_a_plain_backward_counts_after_one_that_raised(transport):
    engine, twin = pair(mlp, config(transport))
    for model in (engine, twin.model):
        first, hidden = mlp_loss(model, 0), noise(4, 13, seed=1).requires_grad_()
        doomed = hidden * 1
        doomed.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            (0 * getattr(model, "module", model)[2](doomed)).sum().backward()
        first.backward()
    engine.step(), twin.optimizer.step()
    twin.check(engine)


@on_ranks(2)
def test_gradients_of_inputs_do_not_prevent_a_save(transport, tmp_path):
    engine, _ = pair(mlp, config(transport))
    x = noise(4, 7, seed=0).requires_grad_()
    torch.autograd.grad(engine(x).sum(), x)
    engine.save_checkpoint(tmp_path)
    assert engine.load_checkpoint(tmp_path)[0] is not None

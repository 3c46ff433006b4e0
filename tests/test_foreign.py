"""Optimizers that we have no kernel for give their unsharded result, or are refused by name."""

import copy
import io

import pytest
import torch
from ranks import on_ranks
from torch import optim
from twins import (
    BF16,
    assert_same_bits,
    config,
    from_all_ranks,
    mlp,
    mlp_loss,
    pair,
    rank,
    shared_folder,
    step,
    train_both,
)


def rmsprop(params):
    return optim.RMSprop(params, lr=0.01, eps=1e-3, momentum=0.5)


@pytest.mark.parametrize("stage, layout", [(0, "flat"), (2, "whole"), (3, "flat")])
@on_ranks(2)
def test_foreign_state_may_be_read_written_and_loaded(transport, stage, layout):
    engine, twin = pair(mlp, config(transport, stage, layout), rmsprop)
    train_both(engine, twin, mlp_loss)
    held = [
        engine.optimizer.state[engine.module[0].weight],
        twin.optimizer.state[twin.model[0].weight],
    ]
    file = io.BytesIO()
    if rank() == 1:
        torch.save(engine.optimizer.state_dict(), file)
    engine.state_dict()  # in which rank 0 serves that, with any version of PyTorch
    saved, want = (
        torch.load(io.BytesIO(from_all_ranks(file.getvalue())[1])),
        twin.optimizer.state_dict(),
    )
    torch.testing.assert_close(saved["state"], want["state"], atol=1e-6, rtol=1e-4)
    want = copy.deepcopy(want)

    for optimizer, model in [(engine.optimizer, engine.module), (twin.optimizer, twin.model)]:
        for state in optimizer.state.values():
            state["square_avg"].mul_(4)
        state = optimizer.state[model[2].weight]
        state["momentum_buffer"] = torch.ones_like(model[2].weight) / 9
        state["step"] += 5
    train_both(engine, twin, mlp_loss)
    torch.testing.assert_close({k: v.clone() for k, v in held[0].items()}, held[1])
    assert engine.optimizer.state[engine.module[2].weight]["step"] == 11

    engine.optimizer.load_state_dict(want)
    twin.optimizer.load_state_dict(saved)
    train_both(engine, twin, mlp_loss)
    engine.optimizer.state[engine.module[0].bias]["step"] += rank() + 1
    with pytest.raises(RuntimeError, match=r"optimizer's state of 0\.bias differently"):
        step(engine, mlp_loss, [0, 1])


@pytest.mark.parametrize("stage, offload", [(1, True), (3, False)])
@on_ranks(2)
def test_settings_that_our_kernels_lack_may_be_turned_on_later(transport, stage, offload):
    for kind, flag, before in [
        (optim.AdamW, "amsgrad", 0),
        (optim.AdamW, "maximize", 2),
        (optim.Adagrad, "maximize", 2),
        (lambda groups, lr, eps: optim.SGD(groups, lr, momentum=0.9), "maximize", 2),
    ]:

        def make(params, kind=kind):
            first, *rest = params
            return kind([{"params": [first]}, {"params": rest}], lr=0.01, eps=1e-3)

        engine, twin = pair(mlp, config(transport, stage, offload=offload), make)
        for at in range(before):
            step(engine, mlp_loss, [at, at + 1])
            twin.step(mlp_loss, [at, at + 1])
        for optimizer in (engine.optimizer, twin.optimizer):
            optimizer.param_groups[1][flag] = True
        train_both(engine, twin, mlp_loss)


@pytest.mark.parametrize("keys, tolerance", [({}, 1e-4), ({"bf16": BF16}, 0.05)])
@on_ranks(2)
def test_a_schedule_free_optimizer_evaluates_its_averaged_weights(transport, keys, tolerance):
    AdamWScheduleFree = pytest.importorskip("schedulefree").AdamWScheduleFree

    for stage in (1, 3):
        settings = config(transport, stage, **keys)
        engine, twin = pair(mlp, settings, lambda p: AdamWScheduleFree(p, lr=0.05, eps=1e-3))
        for mode in ("train", "eval", "eval", "train", "eval"):
            for optimizer in (engine.optimizer, twin.optimizer):
                getattr(optimizer, mode)()
            if mode == "train":
                train_both(engine, twin, mlp_loss, tolerance=tolerance)
            twin.check(engine, tolerance)
            got, want = mlp_loss(engine, 99), mlp_loss(twin.model, 99)
            torch.testing.assert_close(got, want, rtol=tolerance, atol=0)


class Late(optim.Optimizer):
    """Limits each tensor's step by its norm, but only after a long warm-up."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["count"] = count = self.state[p].get("count", 0) + 1
            norm = p.grad.norm().item()
            p -= self.param_groups[0]["lr"] * p.grad / (norm if count > 500 else 1)


class CentresMatrices(optim.Optimizer):
    """Treats only the weights of convolutions as a whole."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= 0.1 * (p.grad - p.grad.mean((1, 2, 3), keepdim=True) if p.dim() > 3 else p.grad)


def is_whole(engine):
    sizes = {name: param.numel() for name, param in engine.module.named_parameters()}
    return all(len(own["weight"]) == sizes[name] for name, own in engine.local_state().items())


@on_ranks(2)
def test_statistics_that_show_late_are_found(transport):
    Prodigy = pytest.importorskip("prodigyopt").Prodigy

    for layout in ("flat", "whole"):
        with pytest.raises(ValueError, match=r"Prodigy may need all parameters.*stage to 0"):
            pair(mlp, config(transport, 1, layout), Prodigy)
    train_both(*pair(mlp, config(transport, 0), Prodigy), mlp_loss, steps=20, tolerance=0.02)
    for layout in ("flat", "whole"):
        engine, twin = pair(mlp, config(transport, 3, layout), Late)
        train_both(engine, twin, mlp_loss)
        assert is_whole(engine)
    engine, twin = pair(mlp, config(transport), CentresMatrices)
    train_both(engine, twin, mlp_loss)
    assert not is_whole(engine)
    assert is_whole(pair(lambda: torch.nn.Conv2d(2, 2, 3), config(transport), CentresMatrices)[0])


def assert_resumes(make_model, settings, make, other_settings=None):
    first, second = (
        pair(make_model, settings, make)[0],
        pair(make_model, other_settings or settings, make)[0],
    )
    step(first, mlp_loss, range(4))
    with shared_folder() as folder:
        first.save_checkpoint(folder)
        second.load_checkpoint(folder)
    for engine in (first, second):
        step(engine, mlp_loss, range(4, 8))
    assert_same_bits(second.state_dict(), first.state_dict())


@on_ranks(2)
def test_torchaos_optimizers_take_a_tensor_for_a_rate_and_quantise_whole_matrices(transport):
    pytest.importorskip("torchao")
    from torchao.optim import AdamW8bit, _AdamW

    def wide():
        return mlp(64, 64, 5)

    with torch.compiler.set_stance("force_eager"):
        assert is_whole(pair(wide, config(transport), AdamW8bit)[0])
        for kind, layout in [(_AdamW, "flat"), (AdamW8bit, "whole")]:
            settings = config(transport, 3, layout)
            engine, twin = pair(wide, settings, lambda p, kind=kind: kind(p, lr=0.01, eps=1e-3))
            for _ in range(2):
                train_both(engine, twin, mlp_loss, steps=2, tolerance=2e-3)
                for optimizer in (engine.optimizer, twin.optimizer):
                    optimizer.param_groups[0]["lr"].mul_(0.3)
            engine.optimizer.load_state_dict(engine.optimizer.state_dict())
            train_both(engine, twin, mlp_loss, steps=1, tolerance=2e-3)
            assert_resumes(wide, settings, kind)


class Mixed(optim.Optimizer):
    """Keeps state of several dtypes, a copy of its first weights, a count and a list of its own."""

    def __init__(self, params):
        params = list(params)
        super().__init__(
            [{"params": params, "scales": [1 + n for n in range(len(params))]}], {"lr": 0.02}
        )
        self.state.update({p: {"step": 0, "start": p.detach().clone()} for p in params})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        self.state["count"] = count = self.state.get("count", 0) + 1
        for p, scale in zip(group["params"], group["scales"], strict=True):
            state = self.state[p]
            state["half"] = (state.get("half", 0) / 2 + p.grad).bfloat16()
            state["double"] = state.get("double", 0) + p.grad.double() / 3
            state["rose"] = p.grad > 0 if "rose" not in state else state["rose"] ^ (p.grad > 0)
            update = (
                state["half"] + state["double"].float() + state["rose"] / 99 + p - state["start"]
            )
            p -= group["lr"] * scale / count * update


@on_ranks(2)
def test_state_of_any_dtype_and_place_trains_and_resumes_exactly(transport):
    train_both(*pair(mlp, config(transport), Mixed), mlp_loss, tolerance=2e-3)
    assert_resumes(mlp, config(transport), Mixed)
    assert_resumes(mlp, config(transport, 1, "tensor"), Mixed, config(transport, 2, "whole"))


@on_ranks(2)
def test_a_rank_out_of_batches_follows_any_setting_of_a_foreign_optimizer(transport):
    engine, twin = pair(mlp, config(transport), rmsprop)
    with engine.join():
        for at, batch in enumerate([[0, 2, 3], [1]][rank()]):
            engine.optimizer.param_groups[0]["weight_decay"] = at
            step(engine, mlp_loss, [batch, batch])
    for at, batches in enumerate([[0, 1], [2], [3]]):
        twin.optimizer.param_groups[0]["weight_decay"] = at
        twin.step(mlp_loss, batches)
    twin.check(engine)


class Peculiar(optim.Optimizer):
    """Assigns `data`, knows its parameters by identity and by position, and counts in its group."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "count": 0, "slope": 0, "normalise": False})
        self.biases = {p for p in self.param_groups[0]["params"] if p.dim() == 1}

    @torch.no_grad()
    def step(self, scale=1):
        [group] = self.param_groups
        group["count"] += any(p.grad is not None for p in group["params"])
        for nth, p in enumerate(group["params"]):
            if p.grad is not None:
                assert p.grad.isfinite().all()
                update = p.grad / (p.grad.norm() if group["normalise"] else 1)
                update = update + (0 if p in self.biases else p / 9)
                rate = group["lr"] * (1 + group["slope"] * nth) / group["count"]
                p.data = p.data - scale * rate * update

    def zero_grad(self):
        self.cleared = True
        super().zero_grad()


@pytest.mark.parametrize("stage, layout", [(0, "flat"), (2, "whole"), (3, "flat")])
@on_ranks(2)
def test_an_optimizer_sees_the_same_parameters_on_every_rank(transport, stage, layout):
    engine, twin = pair(mlp, config(transport, stage, layout), Peculiar)
    for at in range(6):
        for model, optimizer, ranks in [
            (engine.module, engine.optimizer, [rank()]),
            (twin.model, twin.optimizer, [0, 1]),
        ]:
            for param in list(model.parameters())[:3]:  # one rank then owns nothing that is stepped
                param.requires_grad_(at > 2)
            optimizer.param_groups[0]["slope"] = 1
            for own in ranks:
                (mlp_loss(model, 2 * at + own) / len(ranks)).backward()
            optimizer.step(scale=at / 3)
            optimizer.zero_grad()
    twin.check(engine)
    assert engine.optimizer.cleared
    engine.optimizer.param_groups[0]["normalise"] = True
    if stage == 3:
        with pytest.raises(RuntimeError, match=r'Peculiar has begun to call .*norm.*"whole"'):
            step(engine, mlp_loss, [0, 1])


class BySize(Late):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= p.grad * (0.1 if p.numel() < 32 else 0.2)


@on_ranks(2)
def test_an_optimizer_that_goes_by_size_trains_and_one_for_sparse_gradients_is_refused(transport):
    train_both(*pair(mlp, config(transport), BySize), mlp_loss)
    with pytest.raises(ValueError, match="SparseAdam needs sparse gradients"):
        pair(mlp, config(transport, 0), optim.SparseAdam)

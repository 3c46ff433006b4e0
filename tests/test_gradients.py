"""What a script does to `param.grad` gives the result of one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from twins import (
    BF16,
    DEVICE,
    FP16,
    adamw,
    build,
    config,
    mlp,
    mlp_loss,
    mse,
    noise,
    pair,
    rank,
    sgd,
    world_size,
)

import zeroshard


def clip(model, at):
    return clip_grad_norm_(model.parameters(), 0.3)


def clip_other_norms(model, at):
    return clip_grad_norm_(model.parameters(), 0.1, [1, float("inf"), 3][at], foreach=False)


def clip_each_by_hand(model, at):
    for param in model.parameters():
        param.grad.data.div_(param.grad.detach().norm(2) + 1)
    return model[0].weight.grad.norm()


def clip_values(model, at):
    clip_grad_value_(model.parameters(), 0.02)
    return clip(model, at)


def read(model, at):
    assert [p.grad.shape for p in model.parameters()] == [p.shape for p in model.parameters()]
    copies = [copy.deepcopy(model[2].weight.grad), model[0].bias.grad.cpu().to(DEVICE) * 2]
    return torch.cat([*(g.flatten() for g in copies), model[0].weight.grad.norm(dim=1)])


def mask(model, at):
    model[0].weight.grad.mul_(noise(13, 7, seed=at) > 0)
    model[2].weight.grad[[1, 3]] = 0
    model[0].bias.grad += model[0].weight.grad[:, 0]
    model[2].bias.grad.zero_()


def write_through_a_view(model, at):
    flat = model[0].weight.grad.view(-1)
    norm = clip(model, at)
    flat[::2] *= -3
    return norm + flat.sum() + model[0].weight.grad.norm()


def clear(model, at):
    if at == 1:
        model[0].weight.grad = None
        model[2].zero_grad()
    return clip(model, at)


def replace(model, at):
    model[0].weight.grad = model[0].weight.grad.sign() / 50
    model[0].bias.grad = torch.ones_like(model[0].bias) / 9
    model[2].weight.grad.data = model[2].weight.grad.data.flip(0)
    model[2].bias.grad = model[2].bias.grad.detach()
    return clip(model, at)


SCRIPTS = [
    *(clip, clip_other_norms, clip_each_by_hand, clip_values, read),
    *(mask, write_through_a_view, clear, replace),
]


def run_both(engine, twin, script, tolerance=1e-4, each_micro_step=False):
    """Runs `script` between backward and step."""
    count = engine.gradient_accumulation_steps()
    for at in range(3):
        for micro in range(count):
            first = (at * count + micro) * world_size()
            mlp_loss(engine, first + rank()).backward()
            for batch in range(first, first + world_size()):
                (mlp_loss(twin.model, batch) / (count * world_size())).backward()
            if each_micro_step or micro == count - 1:
                got, want = script(engine.module, at), script(twin.model, at)
                if want is not None:
                    torch.testing.assert_close(got.float(), want, rtol=tolerance, atol=1e-6)
            engine.optimizer.step()
            engine.module.zero_grad()
        twin.optimizer.step()
        twin.optimizer.zero_grad()
    twin.check(engine, tolerance)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
@on_ranks(2)
def test_a_script_between_backward_and_step_equals_one_process(transport, script):
    for stage, keys in [
        (0, {}),
        (1, {}),
        (2, {"offload": True}),
        (3, {"layout": "whole"}),
        (3, {}),
    ]:
        for count, each in [(1, False), (3, False), (2, True)]:
            settings = config(transport, stage, gradient_accumulation_steps=count, **keys)
            optimizer = adamw if script is clear else sgd
            run_both(*pair(mlp, settings, optimizer), script, each_micro_step=each)


@pytest.mark.parametrize("keys", [{"bf16": BF16}, {"fp16": FP16}], ids=["bf16", "fp16"])
@on_ranks(2)
def test_gradients_in_sixteen_bits_are_free_of_the_loss_scale(transport, keys):
    for script in (clip, clip_values, mask):
        run_both(*pair(mlp, config(transport, **keys)), script, 3e-2)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(2)
def test_one_rank_may_read_by_itself(transport, stage):
    engine, twin = pair(mlp, config(transport, stage))
    for at in range(0, 24, 4):
        for batch in (at, at + 2):  # the other rank goes on to its next backward
            mlp_loss(engine, batch + rank()).backward()
            (mlp_loss(twin.model, batch) / 2 + mlp_loss(twin.model, batch + 1) / 2).backward()
            if rank() == at % 8 // 4:
                for own, plain in zip(engine.parameters(), twin.model.parameters(), strict=True):
                    torch.testing.assert_close(own.grad.norm(), plain.grad.norm())
                    torch.testing.assert_close(own.grad.clone(), plain.grad)
        clip(engine, at), clip(twin.model, at)
        engine.step(), twin.optimizer.step(), twin.optimizer.zero_grad()
    twin.check(engine)


@on_ranks(2)
def test_one_rank_may_read_sums_that_another_holds_back():
    def read_alone(model, at):
        return model[0].weight.grad.norm() if rank() == 0 else None

    settings = config("torch", 1, gradient_accumulation_steps=3)
    run_both(*pair(mlp, settings), read_alone, each_micro_step=True)

    engine, twin = pair(mlp, settings)
    for at in (0, 6):  # the other rank goes on to the next window
        for batch in range(at + rank(), at + 6, 2):
            mlp_loss(engine, batch).backward()
            engine.optimizer.step()
        norm = twin.step(mlp_loss, range(at, at + 6))
        if rank() == 0:
            norms = torch.stack([param.grad.norm() for param in engine.parameters()])
            assert norms.norm().item() == pytest.approx(norm, 1e-4)
        engine.zero_grad()
    twin.check(engine)


@on_ranks(2)
def test_clipping_takes_as_many_rounds_at_any_depth_and_gathers_no_gradient():
    for depth in (2, 40):
        engine, _ = pair(lambda depth=depth: mlp(*[32] * depth), config("torch"))
        mlp_loss(engine, rank()).backward()
        link = engine._parts.world.link
        with mock.patch.object(link, "all_gather", wraps=link.all_gather) as rounds:
            clip(engine, 0)
        assert [len(call.args[0]) for call in rounds.call_args_list] == [512, 512]
        engine.step()


@on_ranks(2)
def test_changes_that_differ_between_ranks_are_refused(transport):
    engine, twin = pair(mlp, config(transport))
    mlp_loss(engine, rank()).backward()
    with pytest.raises(RuntimeError, match=r"changed the gradient of 0\.bias differently"):
        engine.module[0].bias.grad[rank()] = 5
    engine.module[2].weight.grad.mul_(1 + rank())
    with pytest.raises(RuntimeError, match=r"changed the gradient of 2\.weight differently"):
        engine.step()
    run_both(engine, twin, clip)


@on_ranks(2)
def test_a_rank_out_of_batches_follows_the_clipping(transport):
    engine, twin = pair(mlp, config(transport))
    with engine.join():
        for at in range(3 - 2 * rank()):
            mlp_loss(engine, 2 * at + rank()).backward()
            clip(engine, at)
            engine.step()
    for batches in ([0, 1], [2], [4]):
        twin.step(mlp_loss, batches, clip=0.3)
    twin.check(engine)


@on_ranks(1)
def test_a_gradient_kept_past_its_step_says_so(transport):
    engine, _ = pair(mlp, config(transport))
    mlp_loss(engine, 0).backward()
    kept = engine.module[0].weight.grad
    engine.step()
    with pytest.raises(RuntimeError, match=r"0\.weight is gone.*clone it"):
        kept.norm()


@on_ranks(2)
def test_hooks_may_mask_a_gradient(transport):
    def hook(param):
        param.grad[0] = 0

    def make():
        model = mlp()
        model[0].weight.register_post_accumulate_grad_hook(hook)
        return model

    engine, twin = pair(make, config(transport))
    for model in (engine.module, twin.model):
        model[2].weight.register_post_accumulate_grad_hook(hook)
    run_both(engine, twin, read)


@pytest.mark.parametrize("keys, tolerance", [({}, 1e-4), ({"fp16": FP16}, 1e-2)])
@on_ranks(2)
def test_hooks_see_the_windows_gradient_so_far_without_the_loss_scale(transport, keys, tolerance):
    def hooked():
        def hook(param):
            param.grad.clamp_(-0.02, 0.02)[0] *= 0.5

        model = mlp()
        model[2].weight.register_post_accumulate_grad_hook(hook)
        return model

    for stage in (1, 3):
        engine, twin = pair(hooked, config(transport, stage, gradient_accumulation_steps=3, **keys))
        ddp = nn.parallel.DistributedDataParallel(twin.model)
        for batch in range(rank(), 12, 2):
            engine.backward(mlp_loss(engine, batch))
            engine.step()
            (mlp_loss(ddp, batch) / 3).backward()
            if batch % 6 >= 4:
                twin.optimizer.step()
                twin.optimizer.zero_grad()
        twin.check(engine, tolerance)


@pytest.mark.parametrize("stage, offload", [(1, True), (3, False)])
@on_ranks(2)
def test_gradients_stay_after_the_optimizers_step_until_they_are_cleared(transport, stage, offload):
    def nesterov(params):
        return torch.optim.SGD(params, 0.1, 0.9, weight_decay=0.1, nesterov=True, foreach=False)

    def zero_each(optimizer, model):
        for param in model.parameters():
            param.grad.zero_()

    def decay(optimizer, model):
        for param in model.parameters():
            param.grad.mul_(0.5)

    def zero(optimizer, model):
        optimizer.zero_grad(set_to_none=False)

    def script(model, optimizer, clear, ranks):
        seen = []
        for at in range(4):
            # Zeros, unlike `None`, still move a layer that the next step doesn't use.
            used = model[:2] if at == 2 else model
            for own in ranks:
                (mlp_loss(used, 2 * at + own) / len(ranks)).backward()
            seen.append(clip_grad_norm_(model.parameters(), 0.3))
            optimizer.step()
            seen += [model[0].weight.grad.norm(), model[2].bias.grad[1].clone()]
            clear(optimizer, model)
        return torch.stack(seen)

    for make in (adamw, nesterov, lambda params: torch.optim.RMSprop(params, eps=1e-3)):
        for clear in (zero_each, decay, zero):
            engine, twin = pair(mlp, config(transport, stage, offload=offload), make)
            got = script(engine.module, engine.optimizer, clear, [rank()])
            torch.testing.assert_close(got, script(twin.model, twin.optimizer, clear, [0, 1]))
            twin.check(engine)


@pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "register_pre_hook"), reason="PyTorch is too old"
)
@on_ranks(2)
def test_one_rank_may_read_while_the_other_waits_in_a_collective(transport):
    engine, twin = pair(mlp, config(transport), adamw)
    for at in range(3):
        mlp_loss(engine, 2 * at + rank()).backward()
        norm = twin.step(mlp_loss, [2 * at, 2 * at + 1])
        if rank() == 0:
            norms = torch.stack([param.grad.norm() for param in engine.parameters()])
            assert norms.norm().item() == pytest.approx(norm, 1e-4)
        dist.all_reduce(torch.ones(1, device=DEVICE))
        engine.step()
        if rank() == 1:
            assert len(engine.optimizer.state_dict()["state"]) == 4
            with torch.no_grad():
                torch.testing.assert_close(mlp_loss(engine, 9), mlp_loss(twin.model, 9))
        dist.barrier()
    twin.check(engine)


@pytest.mark.parametrize("unscale", [False, True])
@on_ranks(2)
def test_grad_scaler_skips_on_all_ranks(transport, unscale):
    engine, twin = pair(mlp, config(transport), lambda p: torch.optim.SGD(p, lr=0.1, fused=True))
    scaler = torch.amp.GradScaler(DEVICE, init_scale=64)
    for at in range(3):
        loss = mlp_loss(engine, 2 * at + rank())
        scaler.scale(loss * float("inf") if (at, rank()) == (1, 1) else loss).backward()
        if unscale:
            scaler.unscale_(engine.optimizer)
            clip(engine, at)
        scaler.step(engine.optimizer)
        scaler.update()
        engine.optimizer.zero_grad()
        if at != 1:
            twin.step(mlp_loss, [2 * at, 2 * at + 1], clip=0.3 if unscale else float("inf"))
    assert scaler.get_scale() == 32
    twin.check(engine)


@on_ranks(2)
def test_every_engine_that_a_backward_passes_through_gets_its_weight(transport):
    def loss_of(model, batch):
        return mse(model[1](model[0](noise(4, 7, seed=batch))), batch)

    plain = build(lambda: nn.Sequential(mlp(), mlp(5, 3)))
    engines = [
        zeroshard.initialize(model=copy.deepcopy(part), optimizer=sgd, config=config(transport))[0]
        for part in plain
    ]
    engines[1].backward(loss_of(engines, rank()), weight=[1, 9][rank()])
    (0.1 * loss_of(plain, 0) + 0.9 * loss_of(plain, 1)).backward()
    sgd(plain.parameters()).step()
    for engine, part in zip(engines, plain, strict=True):
        engine.step()
        want = {name: value.cpu() for name, value in part.state_dict().items()}
        torch.testing.assert_close(dict(engine.state_dict()), want)


@on_ranks(2)
def test_a_write_does_not_hide_an_overflow_from_the_loss_scale(transport):
    engine, _ = pair(mlp, config(transport, fp16={"enabled": True, "initial_scale_power": 15}))
    engine.backward(1000 * mlp_loss(engine, rank()))
    clip_grad_value_(engine.parameters(), 100)
    engine.step()
    assert engine.skipped_steps == 1


@on_ranks(2)
def test_a_layer_that_one_rank_ran_early_in_the_window_is_clipped(transport):
    def loss_of(model, batch):
        hidden = model[0](noise(4, 7, seed=batch))
        return mse(model[2](hidden) if batch == 0 else hidden, batch)

    engine, twin = pair(mlp, config(transport, 1, gradient_accumulation_steps=2))
    loss_of(engine.module, rank()).backward()
    engine.step()
    loss_of(engine.module, 2 + rank()).backward()
    norm = clip(engine, 0).item()
    engine.step()
    assert norm == pytest.approx(twin.step(loss_of, range(4), clip=0.3))
    twin.check(engine)


@on_ranks(2)
def test_a_script_may_average_the_gradients_again(transport):
    def average(model, at):
        for param in model.parameters() if hasattr(model[0].weight, "_zeroshard") else ():
            torch.distributed.all_reduce(param.grad, async_op=True).wait()
            param.grad /= world_size()

    run_both(*pair(mlp, config(transport)), average)


@on_ranks(1)
def test_uses_that_would_differ_from_pytorch_are_refused(transport):
    engine, _ = pair(mlp, config(transport, gradient_accumulation_steps=2))
    weight, bias = engine.module[0].weight, engine.module[0].bias
    mlp_loss(engine, 0).backward()
    scaler = torch.amp.GradScaler(DEVICE)
    scaler.scale(torch.ones((), device=DEVICE))
    with pytest.raises(RuntimeError, match="only after a window's last backward"):
        scaler.unscale_(engine.optimizer)

    flat, old = weight.grad.view(-1), bias.grad
    array = engine.module[2].bias.grad.numpy()
    bias.grad = torch.zeros_like(bias)
    mlp_loss(engine, 1).backward()
    with pytest.raises(RuntimeError, match="cleared or replaced"):
        old.norm()
    with pytest.raises(RuntimeError, match="take the view anew"):
        flat.sum()
    array[0] = 0
    with pytest.raises(RuntimeError, match="take the view anew"):
        weight.grad.norm()

    mlp_loss(engine, 2).backward(create_graph=True)
    with pytest.raises(RuntimeError, match=r"torch\.autograd\.grad"):
        weight.grad.square()
    assert weight.grad.detach().norm() > 0

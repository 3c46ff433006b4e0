"""Saving and loading from PyTorch. The format's own tests are in Rust."""

import argparse
import itertools
import json
import random
import subprocess
import sys
from functools import partial

import models
import numpy
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from safetensors.torch import load_file
from torch import nn, optim
from twins import (
    ADAMW,
    BF16,
    DEVICE,
    FP16,
    SGD,
    adamw,
    assert_follows,
    assert_same_bits,
    build,
    config,
    from_all_ranks,
    mlp,
    mlp_loss,
    mse,
    noise,
    pair,
    rank,
    shared_folder,
    step,
    train_both,
)

import zeroshard


def whole_state(engine):
    """Weights and moments, joined from the pieces of the flat layout."""
    own = [None] * engine.world_size
    dist.all_gather_object(own, engine.local_state(), engine.process_group)
    own = own[:1] if engine.zero_optimization_stage() == 0 else own
    kinds = sorted({(name, kind) for state in own for name in state for kind in state[name]})
    return {
        (name, kind): torch.cat([state[name][kind] for state in own if name in state])
        for name, kind in kinds
        if kind != "step"
    }


@pytest.mark.skipif(DEVICE != "cpu", reason="it crosses both executors")
@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
@on_ranks(4)
def test_a_checkpoint_loads_at_any_world_size_stage_and_executor(kind):
    def start(settings, group=None, seed=0):
        model = build(lambda: mlp(7, 13, 5, 3), seed)
        model[2].requires_grad_(False)
        groups = [{"params": model[:3].parameters()}, {"params": model[4].parameters(), "lr": 0.03}]
        optimizer = kind(groups, lr=0.01, eps=1e-3)
        settings["gradient_accumulation_steps"] = 12 // dist.get_world_size(group)
        arguments = {"optimizer": optimizer, "config": settings, "process_group": group}
        return zeroshard.initialize(model=model, **arguments)[0]

    def train(engine, first):
        for batch in range(first + engine.global_rank, first + 36, engine.world_size):
            engine.backward(mlp_loss(engine, batch))
            engine.step()

    with shared_folder() as folder:
        engine = start(config("shm"))
        train(engine, 0)
        engine.save_checkpoint(folder)
        saved, middle = whole_state(engine), engine.state_dict()
        train(engine, 36)
        end = engine.state_dict()
        for size, settings in [
            (1, config("shm", 0)),
            (2, config("torch", 1)),
            (2, config("shm", 3, bf16=BF16)),
            (3, config("torch", 2, offload=True)),
        ]:
            group = dist.new_group(range(size))
            if rank() < size:
                other = start(settings, group, seed=1)
                assert other.load_checkpoint(folder) == (str(folder / "global_step3"), {})
                # A frozen weight has no master, so it takes the precision that it is loaded in.
                dtype = other.module[2].weight.dtype
                frozen = {key: v.to(dtype).float() for key, v in saved.items() if key[0][0] == "2"}
                assert_same_bits(whole_state(other), saved | frozen)
                assert other.global_steps == 3
                train(other, 36)
                assert_follows(other.state_dict(), end, middle, 0.1 if "bf16" in settings else 1e-4)


def noisy():
    return nn.Sequential(nn.Linear(7, 9), nn.BatchNorm1d(9), nn.Dropout(0.5), nn.Linear(9, 2))


WARM_UP = {"type": "WarmupLR", "params": {"warmup_num_steps": 7}}
MILESTONES = {"type": "MultiStepLR", "params": {"milestones": [2, 6]}}


@pytest.mark.parametrize(("schedule", "async_save"), [(WARM_UP, False), (MILESTONES, True)])
@on_ranks(2)
def test_a_resumed_run_equals_the_uninterrupted_one(transport, schedule, async_save):
    def start(seed):
        fp16 = FP16 | {"auto_cast": True, "loss_scale_window": 3}
        keys = {"gradient_accumulation_steps": 2, "train_micro_batch_size_per_gpu": 3}
        settings = config(transport, optimizer=ADAMW, scheduler=schedule, fp16=fp16, **keys)
        model, data = build(noisy, seed), list(noise(36, 7, seed=0))
        for seed_it in (torch.manual_seed, random.seed, numpy.random.seed):
            seed_it(seed + rank())
        return zeroshard.initialize(model=model, training_data=data, config=settings)[0]

    def train(engine, until, after_step=lambda: None):
        while engine.global_steps < until:
            for x in engine.training_dataloader:
                engine.backward(mse(engine(x * random.random() + numpy.random.rand()), 0))
                engine.step()
                after_step()
                if engine.global_steps == until:
                    break
        # Running statistics are each rank's own, and a checkpoint has rank 0's.
        return from_all_ranks(engine.state_dict())[0], engine.get_lr(), engine.loss_scale

    with shared_folder() as folder:
        straight = start(0)

        def save():
            if straight.micro_steps == 8:
                straight.save_checkpoint(folder, async_save=async_save)

        want = train(straight, 8, save)
        straight.wait_for_checkpoint()
        resumed = start(50)
        resumed.load_checkpoint(folder)
        assert (resumed.global_steps, resumed.loss_scale) == (4, 64)
        got = train(resumed, 8)
        assert_same_bits(got[0], want[0])
        assert got[1:] == want[1:] and want[2] == 128


@on_ranks(2)
def test_whole_matrix_optimizers_resume(transport):
    def make(params):
        return optim.Adafactor(params, lr=0.01)

    with shared_folder() as folder:
        engine, twin = pair(mlp, config(transport, 3, "whole"), make)
        train_both(engine, twin, mlp_loss)
        engine.save_checkpoint(folder)
        other, _ = pair(mlp, config(transport, 0), make)
        other.load_checkpoint(folder)
        train_both(other, twin, mlp_loss)


@on_ranks(2)
def test_client_state_comes_back_and_nothing_is_pickled(transport):
    state = {
        "epoch": 3,
        "best": (float("inf"), {1: None, "$": [True, 0.1]}, 2**70),
        "args": argparse.Namespace(name="run", raw=b"\xff"),
    }
    arrays = {"tensor": torch.arange(6).view(2, 3).T, "array": numpy.ones(2, "float32")}
    with shared_folder() as folder:
        engine, _ = pair(mlp, config(transport, fp16=FP16), adamw)
        engine.save_checkpoint(folder, 7, state | arrays)
        path, loaded = engine.load_checkpoint(folder, "7")
        assert torch.equal(loaded.pop("tensor"), arrays["tensor"])
        assert numpy.array_equal(loaded.pop("array"), arrays["array"])
        assert (path, loaded) == (str(folder / "7"), state)
        for file in (folder / "7").iterdir():
            assert json.loads(file.read_text()) if file.suffix == ".json" else load_file(file)
        with pytest.raises(RuntimeError, match=r"on rank 1, client_state\['f'\] is a module"):
            engine.save_checkpoint(folder, client_state={"f": sys if rank() else 0})


@on_ranks(2)
def test_load_flags_choose_what_comes_back(transport):
    def start():
        settings = config(transport, optimizer=ADAMW, scheduler=WARM_UP)
        return zeroshard.initialize(model=build(mlp, 1), config=settings)[0]

    with shared_folder() as folder:
        engine = start()
        assert engine.load_checkpoint(folder) == (None, None)
        for at in range(4):
            step(engine, mlp_loss, [2 * at, 2 * at + 1])
            engine.save_checkpoint(folder, keep=2)
        assert sorted(p.name for p in folder.iterdir() if p.is_dir()) == [
            "global_step3",
            "global_step4",
        ]
        for flags, (has_moments, has_rate, steps) in [
            ({}, (True, True, 4)),
            ({"load_optimizer_states": False}, (False, True, 4)),
            ({"load_lr_scheduler_states": False}, (True, False, 4)),
            ({"load_module_only": True}, (False, False, 0)),
        ]:
            other = start()
            other.load_checkpoint(folder, **flags)
            assert_same_bits(other.state_dict(), engine.state_dict())
            assert bool(other.local_state()["0.weight"]["exp_avg"].any()) == has_moments
            assert (other.get_lr() == engine.get_lr(), other.global_steps) == (has_rate, steps)

        longer, _ = pair(lambda: mlp(7, 13, 5, 2), config(transport), adamw)
        with pytest.raises(RuntimeError, match=r"4\.weight"):
            longer.load_checkpoint(folder)
        longer.load_checkpoint(folder, load_module_strict=False)
        assert torch.equal(longer.state_dict()["0.weight"], engine.state_dict()["0.weight"])


@on_ranks(2)
def test_a_damaged_file_is_named_before_anything_changes(transport):
    with shared_folder() as folder:
        engine, _ = pair(mlp, config(transport), adamw)
        step(engine, mlp_loss, [0, 1])
        engine.save_checkpoint(folder, "a")
        step(engine, mlp_loss, [2, 3])
        before, [file] = engine.local_state(), (folder / "a").glob("rank1*")
        data = file.read_bytes()
        for damaged in (data[:-9], data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]):
            dist.barrier()
            if rank() == 0:
                file.write_bytes(damaged)
            with pytest.raises(RuntimeError, match=file.name):
                engine.load_checkpoint(folder)
            torch.testing.assert_close(engine.local_state(), before, rtol=0, atol=0)


@on_ranks(2)
def test_a_save_on_one_rank_fails_on_both(transport):
    with shared_folder() as folder:
        engine, _ = pair(mlp, config(transport))
        with pytest.raises(RuntimeError, match="rank 0 called save_checkpoint, while rank 1"):
            engine.save_checkpoint(folder) if rank() == 0 else step(engine, mlp_loss, [0, 1])


@on_ranks(3)
def test_an_export_loads_strictly_into_the_plain_model(transport):
    def make():
        model = models.Tied()
        model.body[0].requires_grad_(False)
        model.register_buffer("seen", torch.tensor([4, 2]))
        return model

    with shared_folder() as folder:
        engine, twin = pair(make, config(transport), adamw)
        train_both(engine, twin, models.tied_loss)
        engine.save_checkpoint(folder / "saved")
        want = engine.state_dict()
        if rank() == 0:
            command = [sys.executable, "-m", "zeroshard"]
            subprocess.run([*command, "inspect", folder / "saved"], check=True)
            subprocess.run([*command, "export", folder / "saved", folder / "out"], check=True)
            plain = build(make, 8)
            plain.load_state_dict(load_file(folder / "out" / "model.safetensors"))
            assert_same_bits(plain.state_dict(), want)


@on_ranks(3)
def test_an_export_needs_memory_for_about_one_tensor():
    program = """if True:
        import re, sys
        from zeroshard import _core
        def peak():
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        before = peak()
        assert _core.main(["zeroshard", "export", *sys.argv[1:]]) == 0
        print(peak() - before)
    """
    tensor = 4 * 1024 * 1024
    with shared_folder() as folder:
        engine, _ = pair(lambda: mlp(*[1024] * 21), config("auto"), adamw)
        step(engine, mlp_loss, range(3))
        engine.save_checkpoint(folder)
        if rank() == 0:
            output = subprocess.check_output(
                [sys.executable, "-c", program, folder, folder / "out"]
            )
            assert (folder / "out" / "model.safetensors").stat().st_size > 20 * tensor
            assert int(output.split()[-1]) < 3 * tensor


@on_ranks(2)
def test_transformers_opens_a_saved_model(transport):
    import transformers

    for kind, dtype in zip(["gpt2", "llama"], itertools.cycle([None, torch.float32]), strict=False):
        with shared_folder() as folder:
            engine, _ = pair(
                lambda kind=kind: models.hugging_face(kind), config(transport, bf16=BF16)
            )
            step(engine, models.text_loss, [0, 1])
            engine.save_16bit_model(folder, dtype=dtype)
            opened = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
            want = {k: v.to(dtype or torch.bfloat16) for k, v in engine.state_dict().items()}
            assert_same_bits(opened.state_dict(), want)


@on_ranks(2)
def test_a_run_resumes_with_wrappers_added_and_buffers_that_had_no_shape(transport):
    from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def make(wraps):
        model = mlp()
        model[1] = FakeQuantize(MovingAveragePerChannelMinMaxObserver, ch_axis=1)
        if wraps:
            model[0], model[2] = (
                checkpoint_wrapper(model[0]),
                torch.compile(model[2], backend="eager"),
            )
        return model

    plain, wrapped = (pair(partial(make, w), config(transport), adamw)[0] for w in (False, True))
    step(plain, mlp_loss, [0, 0])
    with shared_folder() as folder:
        plain.save_checkpoint(folder)
        wrapped.load_checkpoint(folder)
    for engine in (plain, wrapped):
        step(engine, mlp_loss, [1, 1])
    state = {key.replace("_orig_mod.", ""): value for key, value in wrapped.state_dict().items()}
    assert_same_bits(state, plain.state_dict())


@pytest.mark.parametrize("stage, offload", [(1, False), (3, False), (3, True)])
@on_ranks(2)
def test_a_save_anywhere_in_a_window_resumes_to_the_same_bits(transport, stage, offload):
    settings = config(transport, stage, offload=offload, fp16=FP16, gradient_accumulation_steps=3)

    def events(engine, weighted):
        """Each backward and each step of two windows."""
        for at in range(6):
            options = {"weight": 1 + at + rank()} if weighted else {}
            yield lambda: engine.backward(mlp_loss(engine, 2 * at + rank()), **options)  # noqa: B023
            yield engine.step

    for done, weighted in [(1, False), (2, False), (4, True), (5, False), (9, True)]:
        first, second = (pair(mlp, settings, adamw)[0] for _ in range(2))
        with shared_folder() as folder:
            for at, event in enumerate(events(first, weighted)):
                if at == done:
                    first.save_checkpoint(folder)
                event()
            second.load_checkpoint(folder)
        for event in itertools.islice(events(second, weighted), done, None):
            event()
        assert_same_bits(second.state_dict(), first.state_dict())
        assert second.get_global_grad_norm() == first.get_global_grad_norm()


@on_ranks(4)
def test_a_window_goes_on_at_another_world_size_and_mesh(transport):
    half = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank() // 2]
    hybrid = config(transport, own={"shard_size": 2}, gradient_accumulation_steps=2)
    first, twin = pair(mlp, hybrid, adamw)
    step(first, mlp_loss, range(4))
    twin.step(mlp_loss, range(8))
    with shared_folder() as folder:
        first.save_checkpoint(folder)
        settings = config(transport, 2, gradient_accumulation_steps=4)
        second = zeroshard.initialize(None, mlp(), adamw, config=settings, process_group=half)[0]
        second.load_checkpoint(folder)
        (again := pair(mlp, hybrid, adamw)[0]).load_checkpoint(folder)
    for batch in range(4 + rank() % 2, 8, 2):
        second.backward(mlp_loss(second, batch))
        second.step()
    twin.check(second)
    for engine in (first, again):
        step(engine, mlp_loss, range(4, 8))
        twin.check(engine)


@on_ranks(2)
def test_a_loaded_window_is_as_live_and_as_safe_as_the_saved_one(transport):
    def clip(engine):
        assert nn.utils.clip_grad_norm_(engine.parameters(), 0.01) > 0.01

    def last_pass(engine):
        engine.module.zero_grad()
        engine.set_gradient_accumulation_boundary(True)
        engine.backward(mlp_loss(engine, 2 + rank()))

    for accumulation, go_on in [(1, clip), (2, last_pass)]:
        settings = config(transport, gradient_accumulation_steps=accumulation)
        first, second = (pair(mlp, settings)[0] for _ in range(2))
        if go_on is last_pass:
            first.set_gradient_accumulation_boundary(False)
        first.backward(mlp_loss(first, rank()))
        with shared_folder() as folder:
            first.save_checkpoint(folder)
            second.load_checkpoint(folder)
        for engine in (first, second):
            go_on(engine)
            engine.step()
        assert_same_bits(second.state_dict(), first.state_dict())


@on_ranks(2)
def test_a_micro_step_that_awaits_its_step_counts_at_another_world_size():
    alone = [dist.new_group([0]), dist.new_group([1])][rank()]
    first, twin = pair(mlp, config("auto", gradient_accumulation_steps=2))
    first.backward(mlp_loss(first, rank()))
    settings = config("auto", gradient_accumulation_steps=4, optimizer=SGD)
    second = zeroshard.initialize(model=mlp(), config=settings, process_group=alone)[0]
    with shared_folder() as folder:
        first.save_checkpoint(folder)
        second.load_checkpoint(folder)
    second.step()
    for batch in (2, 3):
        second.backward(mlp_loss(second, batch))
        second.step()
    twin.step(mlp_loss, range(4))
    twin.check(second)

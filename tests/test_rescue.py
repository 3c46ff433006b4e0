"""A job that fails leaves its last finished step, and goes on from there to the same bits."""

import os
import random
import re
import signal
import sys
import threading
import time
from collections import Counter

import pytest
import torch
import twins
from torch import nn
from twins import ADAMW, BF16, DEVICE, FP16, config
from zeroshard.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read

import zeroshard

STEPS = 6
SCHEDULE = {"type": "WarmupLR", "params": {"warmup_num_steps": 50, "warmup_max_lr": 0.01}}
KINDS = {
    "plain": {},
    "stage 1 in bf16": {"stage": 1, "bf16": BF16, "gradient_accumulation_steps": 2},
    "stage 0": {"stage": 0},
    "no schedule": {"scheduler": None},
    "whole in fp16": {"stage": 2, "layout": "whole", "fp16": FP16},
    "nvme": {"bf16": BF16, "own": {"optimizer_state": "8bit"}},
    "foreign": {"optimizer": {"type": "NAdam"}},
}


def strike(fault):
    if fault == "raise":
        raise ZeroDivisionError("the mishap")
    os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGTERM)


def start(transport, kind, folder):
    """Its steps depend on all that a checkpoint holds."""
    zeroshard.init_distributed()
    keys = {"optimizer": ADAMW, "scheduler": SCHEDULE, "train_micro_batch_size_per_gpu": 4}
    if kind == "nvme":
        disk = {"device": "nvme", "nvme_path": f"{folder}-disk"}
        keys["zero"] = {"offload_optimizer": disk, "offload_param": disk}
    settings = config(transport, **keys | KINDS[kind])
    settings["zeroshard"]["rescue"] = str(folder)
    layers = [nn.Linear(7, 13), nn.BatchNorm1d(13), nn.Dropout(), nn.Linear(13, 5)]
    model = nn.Sequential(*layers)
    for seed, param in enumerate(model.parameters()):
        param.data = twins.noise(*param.shape, seed=seed) / 3
    model[0].bias.requires_grad_(False)
    data = twins.noise(40, 7, seed=1).cpu()
    engine, _, loader, _ = zeroshard.initialize(model=model, config=settings, training_data=data)
    torch.manual_seed(engine.global_rank)
    random.seed(engine.global_rank)
    engine.load_checkpoint(folder)
    print(f"from step {engine.global_steps}", flush=True)
    return engine, loader


def train(engine, loader, steps=STEPS, before=lambda loss: None, after=lambda: None):
    dtype = next(engine.parameters()).dtype
    while engine.global_steps < steps:
        for batch in loader:
            loss = engine(batch.to(DEVICE, dtype)).float().square().mean() * random.random()
            before(loss)
            engine.backward(loss)
            engine.step()
            after()
            if engine.global_steps == steps:
                break


def job(transport, kind, folder, fault=None, victim=1, where="backward"):
    engine, loader = start(transport, kind, folder)

    def maybe(*_):
        if (
            fault
            and engine.global_steps == 3 + (where == "update")
            and engine.global_rank == victim
        ):
            strike(fault)

    def before(loss):
        if where == "perturbed" and engine.global_steps == 3:
            engine.module[3].weight.data += 0.1
            engine(torch.ones(2, 7, device=DEVICE))
            twins.dist.barrier()
            maybe()

    def after():
        if where == "saved" and engine.global_steps == 3:
            engine.save_checkpoint(folder, "own", {"note": 1})
            maybe()

    if where == "backward":
        engine.module[1].register_full_backward_hook(maybe)
    elif where == "update":
        engine.optimizer.register_step_post_hook(maybe)
    train(engine, loader, before=before, after=after)
    engine.save_checkpoint(folder, "end")


@pytest.fixture(scope="module")
def calm(forks, tmp_path_factory):
    known = {}

    def state(transport, kind):
        if (transport, kind) not in known:
            codes, said = forks.run(
                3, job, transport, kind, folder := tmp_path_factory.mktemp("calm")
            )
            assert codes == [0] * 3 and len(list(folder.iterdir())) == 2, said
            known[transport, kind] = read(folder)
        return known[transport, kind]

    return state


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    "kind, fault, victim",
    [
        ("plain", "kill", 0),
        ("plain", "raise", 1),
        ("plain", "term", 2),
        ("stage 1 in bf16", "kill", 1),
        ("stage 1 in bf16", "raise", 0),
        ("stage 0", "kill", 2),
        ("whole in fp16", "kill", 0),
        ("nvme", "kill", 1),
        ("foreign", "raise", 2),
    ],
)
def test_a_failure_costs_only_the_step_under_way(
    forks, calm, transport, kind, fault, victim, tmp_path
):
    if transport == "torch" and fault == "kill":
        fault = "term"
    codes, said = forks.run(3, job, transport, kind, folder := tmp_path / "saves", fault, victim)
    assert 0 not in codes and any("step 3 was rescued to" in text for text in said), said
    assert names(folder) == ["global_step3", "latest"] and len(names(folder / "global_step3")) == 4
    codes, said = forks.run(3, job, transport, kind, folder)
    assert codes == [0] * 3 and "from step 3" in said[0], said
    twins.assert_same_bits(read(folder), calm(transport, kind))


@pytest.mark.parametrize(
    "transport, kind, fault, where, cause",
    [
        ("shm", "plain", "kill", "update", "half applied on rank 1"),
        ("torch", "plain", "raise", "update", "half applied on rank 1"),
        ("torch", "plain", "kill", "backward", "rank 1 left no part"),
        ("shm", "foreign", "kill", "backward", "rank 1 left no part"),
        ("shm", "stage 0", "kill", "perturbed", "written to the weights"),
    ],
)
def test_what_is_not_a_whole_step_is_not_saved(
    forks, transport, kind, fault, where, cause, tmp_path
):
    codes, said = forks.run(2, job, transport, kind, tmp_path, fault, 1, where)
    assert 0 not in codes and cause in "".join(said) and "previous checkpoint" in "".join(said), (
        said
    )
    assert not list(tmp_path.glob("*/*.json"))


def test_sigterm_waits_for_the_update(forks, transport, tmp_path):
    _, said = forks.run(2, job, transport, "plain", tmp_path, "term", 1, "update")
    assert names(tmp_path) == ["global_step4", "latest"], said


def test_the_scripts_own_save_of_that_step_stays_the_latest(forks, transport, tmp_path):
    _, said = forks.run(2, job, transport, "plain", tmp_path, "raise", 1, "saved")
    assert names(tmp_path) == ["latest", "own"], said


def steps_its_scheduler(transport, folder, how):
    engine, loader = start(transport, "no schedule", folder)
    [group] = engine.optimizer.param_groups

    def after():
        group["lr"] /= 2
        if how == "async" and engine.global_steps == 3:
            engine.save_checkpoint(folder, client_state={"own": 1}, async_save=True)

    def before(_):
        if how and engine.global_steps == 3 and (engine.global_rank == 1 or how != "async"):
            strike("raise")

    try:
        train(engine, loader, before=before, after=after)
        engine.save_checkpoint(folder, "end")
    except ZeroDivisionError:
        if how == "exit":
            sys.exit(1)
        raise
    finally:
        if how == "destroy":
            engine.destroy()


def test_what_a_script_does_around_the_engine_loses_nothing(forks, transport, tmp_path):
    forks.run(2, steps_its_scheduler, transport, tmp_path / "calm", None)
    for how in ("exit", "destroy", "async"):
        _, said = forks.run(2, steps_its_scheduler, transport, tmp_path / how, how)
        assert names(tmp_path / how) == ["global_step3", "latest"], said
        manifest = (tmp_path / how / "global_step3/zeroshard-checkpoint.json").read_text()
        assert ('"own"' in manifest) == (how == "async")
    forks.run(2, steps_its_scheduler, transport, tmp_path / "exit", None)
    twins.assert_same_bits(read(tmp_path / "exit"), read(tmp_path / "calm"))


def has_workers(transport, folder):
    engine, _ = start(transport, "plain", folder)
    loader = torch.utils.data.DataLoader(torch.ones(999, 7), 4, num_workers=1)
    engine.optimizer.register_step_post_hook(
        lambda *_: engine.global_steps == 2 and (os.killpg(0, signal.SIGTERM), time.sleep(0.3))
    )
    train(engine, loader)


def test_sigterm_may_end_a_loaders_workers_too(forks, transport, tmp_path):
    codes, said = forks.run(2, has_workers, transport, tmp_path)
    assert codes == [143, 143] and names(tmp_path) == ["global_step2", "latest"], said


def has_a_handler(folder):
    signal.signal(signal.SIGTERM, lambda *_: print("noted"))
    engine, loader = start("auto", "plain", folder)
    train(engine, loader, 2, after=lambda: strike("term"))


def test_a_scripts_own_handler_decides_when_to_stop(forks, tmp_path):
    codes, said = forks.run(2, has_a_handler, tmp_path)
    assert codes == [0, 0] and "noted" in said[0], said
    assert names(tmp_path) == ["global_step2", "latest"]


def shares_a_folder(folder):
    first, second = (start("auto", "plain", folder) for _ in "ab")
    train(*second, 1)
    with pytest.raises(ValueError, match="its own folder"):
        train(*first, 1)


def test_two_engines_cannot_share_a_folder(forks, tmp_path):
    codes, said = forks.run(1, shares_a_folder, tmp_path)
    assert codes == [0], said


def is_struck_at_random(transport, folder, steps, fault, victim, seconds):
    engine, loader = start(transport, "plain", folder)

    def after():
        print(f"finished step {engine.global_steps}", flush=True)
        if engine.global_steps % 4 == 0:
            engine.save_checkpoint(folder, async_save=engine.global_steps % 8 == 0, keep=2)

    if fault and engine.global_rank == victim:
        # A signal's handler can raise between any two lines of Python.
        signal.signal(signal.SIGUSR1, lambda *_: strike("raise"))
        number = {"raise": signal.SIGUSR1, "kill": signal.SIGKILL, "term": signal.SIGTERM}[fault]

        def arm(*_):
            timer = threading.Timer(seconds, os.kill, (os.getpid(), number))
            timer.daemon = True
            timer.start()

        sys.unraisablehook = arm  # Python drops what is raised in a finalizer
        arm()
    train(engine, loader, 10**6 if fault else steps, after=after)
    engine.save_checkpoint(folder, "end", keep=1)


def test_random_faults_change_no_bit(forks, transport, tmp_path):
    """``ZEROSHARD_TEST_FAULTS`` sets how many."""
    count, dice = int(os.environ.get("ZEROSHARD_TEST_FAULTS", 4)), random.Random(transport)
    kinds, faults, lost = ["raise", "term", "kill"], Counter(), Counter()
    for number in range(0, count, 20):
        folder, finished = tmp_path / str(number), 0
        for _ in range(min(20, count - number)):
            fault = dice.choice(kinds), dice.randrange(2), dice.uniform(0.02, 0.12)
            _, said = forks.run(2, is_struck_at_random, transport, folder, 0, *fault)
            done = list(map(int, re.findall(r"(?m)^(?:from|finished) step (\d+)", "\n".join(said))))
            finished = max(finished, *done)
            faults[fault[0]] += 1
            saves = folder.glob("global_step*/zeroshard-checkpoint.json")
            saved = max((int(path.parent.name[11:]) for path in saves), default=0)
            if saved < max(done):
                lost[fault[0]] += 1
                # Over gloo, a step's last round may end on one rank only.
                is_split = [step for step in done if step > saved] == [saved + 1]
                is_beyond_rescue = transport == "torch" and (fault[0] == "kill" or is_split)
                assert is_beyond_rescue or "half applied" in "".join(said), (fault, *said)
        for place in (folder, calm := tmp_path / "calm"):
            codes, said = forks.run(
                2, is_struck_at_random, transport, place, finished + 2, None, 0, 0
            )
            assert codes == [0, 0] and names(place) == ["end", "latest"], said
        twins.assert_same_bits(read(folder), read(calm))
        calm.rename(tmp_path / f"calm{number}")
    print(f"{transport}: of {dict(faults)}, these lost finished steps: {dict(lost)}")

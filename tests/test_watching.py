"""Log lines, curves, the breakdown of a step, and the labels in a profiler's trace."""

import logging
import re
import time
from contextlib import contextmanager

import pytest
import torch
from ranks import on_ranks
from twins import (
    FP16,
    SGD,
    build,
    config,
    from_all_ranks,
    mlp,
    mlp_loss,
    rank,
    shared_folder,
    step,
)

import zeroshard


@contextmanager
def logged():
    lines, logger = [], logging.getLogger("zeroshard")
    handler, level = logging.Handler(), logger.level
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def start(transport, **keys):
    settings = config(transport, optimizer=SGD, **keys)
    return zeroshard.initialize(model=build(mlp), config=settings)[0]


def read_csv(path):
    header, *rows = (line.split(",") for line in path.read_text().splitlines())
    return header, [(int(x), float(y)) for x, y in rows]


@on_ranks(2)
def test_curves_and_lines_show_each_steps_weighted_loss(transport):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with shared_folder() as folder, logged() as lines:
        files = {"enabled": True, "output_path": folder, "job_name": "MY_JOB"}
        batch = {"train_micro_batch_size_per_gpu": 40, "gradient_accumulation_steps": 2}
        keys = {"steps_per_print": 2, "tensorboard": files, "csv_monitor": files, "fp16": FP16}
        want = {"train_loss": [], "lr": [], "grad_norm": [], "loss_scale": []}
        for resumed in (False, True):
            engine = start(transport, **batch | keys)
            if resumed:
                engine.load_checkpoint(folder / "saves")
            for _ in range(2):
                total = 0
                for weight in (1 + rank(), 3 + rank()):
                    loss = mlp_loss(engine, weight)
                    engine.backward(loss, weight=weight)
                    engine.step()
                    total += weight * loss.item()
                loss, norm = sum(from_all_ranks(total)) / 10, engine.get_global_grad_norm()
                for curve, value in zip(want.values(), [loss, 0.1, norm, 32], strict=True):
                    curve.append((160 * engine.global_steps, pytest.approx(value)))
            engine.save_checkpoint(folder / "saves")

        events = EventAccumulator(str(folder / "MY_JOB")).Reload()
        for name, points in want.items():
            assert [(e.step, e.value) for e in events.Scalars(f"Train/Samples/{name}")] == points
            assert read_csv(folder / f"MY_JOB/Train_Samples_{name}.csv") == (["step", name], points)
    steps = [line for line in lines if line.startswith("step")]
    last = f"step 4: loss {loss:.4f}, rate 1.000e-1, gradient norm {norm:.4f}, loss scale 32"
    assert steps[1:] == [last] if rank() == 0 else not lines


@on_ranks(2)
def test_the_breakdown_puts_time_where_it_was_spent(transport):
    engine = start(transport, wall_clock_breakdown=True)
    step(engine, mlp_loss, range(2))
    engine.module[1].register_forward_hook(lambda *_: time.sleep(0.05))
    engine.module[1].register_full_backward_hook(lambda *_: time.sleep(0.1))
    with logged() as lines:
        time.sleep(0.15)
        step(engine, mlp_loss, range(2))
    if rank() == 0:
        times = {name: float(ms) for name, ms in re.findall(r"[:,] ([a-z]+) ([\d.]+)", lines[1])}
        assert list(times) == ["forward", "backward", "gather", "reduce", "update", "wait", "other"]
        assert times["forward"] >= 50 and times["backward"] >= 100 and times["other"] >= 150
        total = float(re.search(r"([\d.]+) ms a step", lines[1])[1])
        assert sum(times.values()) == pytest.approx(total, abs=0.5)


@on_ranks(2)
def test_a_folder_that_cant_be_written_is_refused_on_every_rank():
    with shared_folder() as folder:
        (folder / "file").touch()
        with pytest.raises(ValueError, match=r"can't write to .*file.*change tensorboard\.output"):
            start("auto", tensorboard={"enabled": True, "output_path": folder / "file"})


@on_ranks(2)
def test_a_full_disk_ends_a_curve_but_not_the_run():
    with shared_folder() as folder, logged() as lines:
        if rank() == 0:
            (folder / "Train_Samples_train_loss.csv").symlink_to("/dev/full")
        engine = start("auto", csv_monitor={"enabled": True, "output_path": folder, "job_name": ""})
        step(engine, mlp_loss, range(4))
    assert engine.global_steps == 2
    assert sum("No space left" in line for line in lines) == (rank() == 0)


@on_ranks(2)
def test_the_profiler_shows_our_phases(transport):
    engine = start(transport)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        step(engine, mlp_loss, range(2))
    phases = {e.name.split("::")[1] for e in trace.events() if e.name.startswith("zeroshard::")}
    assert phases == {"forward", "backward", "gather", "reduce", "norm", "update", "publish"}

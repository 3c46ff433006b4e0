"""Offload to files, the summary's word on offload, and the memory budget."""

import gc
import json
import logging
import os
import subprocess
import sys
from logging.handlers import BufferingHandler

import pytest
import torch
from ranks import on_ranks
from twins import ADAMW, BF16, assert_same_bits, build, config, mlp, mlp_loss, rank, step

import zeroshard


def offloaded(transport, stage, devices, folder, **keys):
    sections = zip(("offload_optimizer", "offload_param"), devices, strict=True)
    zero = {name: {"device": device, "nvme_path": str(folder)} for name, device in sections}
    return config(transport, stage, zero=zero, **{"optimizer": ADAMW} | keys)


def start(settings, **arguments):
    return zeroshard.initialize(model=build(mlp), config=settings, **arguments)[0]


def trained(engine, steps=range(3)):
    for at in steps:
        step(engine, mlp_loss, range(4 * at, 4 * at + 4))
    return engine.state_dict()


@pytest.mark.parametrize("keys", [{}, {"bf16": BF16, "layout": "whole"}], ids=["fp32", "bf16"])
@on_ranks(2)
def test_nvme_gives_the_bits_of_cpu_offload(transport, keys, tmp_path):
    keys = keys | {"gradient_accumulation_steps": 2, "gradient_clipping": 0.1}
    modes = [("nvme", "none"), ("none", "nvme"), ("nvme", "cpu"), ("nvme", "nvme")]
    for stage, some in [(1, modes[:1]), (2, modes[:1]), (3, modes)]:
        want = trained(start(offloaded(transport, stage, ("cpu", "none"), tmp_path, **keys)))
        for devices in some:
            engine = start(offloaded(transport, stage, devices, tmp_path, **keys))
            assert_same_bits(trained(engine), want)
            assert engine.memory_report()["disk"] > 0 and not os.listdir(tmp_path)


@on_ranks(2)
def test_a_run_on_nvme_resumes(transport, tmp_path):
    keys = {"bf16": BF16, "gradient_accumulation_steps": 2}
    first, second = (start(offloaded(transport, 3, ["nvme"] * 2, tmp_path, **keys)) for _ in "ab")
    trained(first, range(2))
    first.save_checkpoint(tmp_path / "saves")
    second.load_checkpoint(tmp_path / "saves")
    assert_same_bits(trained(second, range(2, 4)), trained(first, range(2, 4)))


@on_ranks(2)
def test_fp8_weights_are_gathered_from_files(transport, tmp_path):
    def run(device):
        own = {"fp8": {"enabled": True}}
        settings = offloaded(transport, 3, [device] * 2, tmp_path, bf16=BF16, own=own)
        model = build(lambda: mlp(16, 48, 32))
        return trained(zeroshard.initialize(model=model, config=settings)[0])

    assert_same_bits(run("nvme"), run("cpu"))


@on_ranks(2)
def test_what_nvme_cannot_do_is_refused_at_the_start(tmp_path):
    with pytest.raises(ValueError, match=r"RMSprop.*can't be offloaded to nvme"):
        start(offloaded("shm", 1, ("nvme", "none"), tmp_path), optimizer=torch.optim.RMSprop)
    (tmp_path / "file").touch()
    settings = offloaded("torch", 3, ("none", "nvme"), tmp_path / "file")
    with pytest.raises(OSError, match=r"rank 0 could not create a file in .*writable folder"):
        start(settings)
    with pytest.raises(OSError, match=r"rank 0 could not create a file in .*writable folder"):
        zeroshard.zero.Init(config_dict_or_path=settings)


@on_ranks(1)
def test_the_summary_says_what_offload_does(tmp_path):
    logger, handler = logging.getLogger("zeroshard"), BufferingHandler(100)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        start(offloaded("shm", 3, ("cpu", "nvme"), tmp_path))
        start(offloaded("torch", 3, ("none", "cpu"), tmp_path))
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.ERROR)
    text = "\n".join(record.getMessage() for record in handler.buffer)
    assert f"cpu (no effect: the model is on the CPU), parameters in {tmp_path}" in text
    assert "optimizer on cpu (because the parameters are offloaded), parameters on cpu" in text


@on_ranks(2)
def test_a_budget_below_the_plan_is_refused_and_leaves_the_model_alone(transport):
    model, want = build(lambda: mlp(100, 100, 100, 100)), build(lambda: mlp(100, 100, 100, 100))
    settings = config(transport, 0, own={"memory_limit": 9e5}, optimizer=ADAMW)
    with pytest.raises(OSError, match=r"needs [\d.]+ [kM]B .* only 900.00 kB are allowed by"):
        zeroshard.initialize(model=model, config=settings)
    assert_same_bits(model.state_dict(), want.state_dict())


@on_ranks(2)
def test_the_report_agrees_with_the_plan(transport, tmp_path):
    from safetensors.torch import save_file

    model = build(lambda: mlp(*[64] * 6))
    settings = offloaded(transport, 3, ("nvme", "cpu"), tmp_path, bf16=BF16)
    folder = tmp_path / str(rank())
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "ds.json").write_text(json.dumps(settings))
    line = "-m zeroshard plan --config ds.json --ranks 2 --model . --json"
    plan = json.loads(subprocess.check_output([sys.executable, *line.split()], cwd=folder))

    engine = zeroshard.initialize(model=model, config=settings)[0]
    trained(engine)
    report, kinds = engine.memory_report(), plan["bytes_by_kind"]
    assert [report["host"], report["disk"]] == [plan["host_bytes"], plan["disk_bytes"]]
    assert all(report[kind] == kinds[kind] for kind in ("weights", "masters", "moments"))
    assert (report["gathered"], report["peak_gathered"]) == (0, kinds["gathered"])


@on_ranks(1)
def test_a_forked_child_leaves_the_files_alone(tmp_path):
    engine, other = (start(offloaded("torch", 2, ("nvme", "none"), tmp_path)) for _ in "ab")
    trained(engine, range(1)), trained(other, range(1))
    if (child := os.fork()) == 0:
        del engine
        gc.collect()
        os._exit(0)
    os.waitpid(child, 0)
    assert_same_bits(trained(engine), trained(other))

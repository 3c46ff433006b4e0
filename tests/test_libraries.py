"""Unchanged jobs of the real libraries under `as-deepspeed`, each beside itself in one process."""

import importlib
import os

import pytest
import torch
from library_jobs import common
from ranks import TARGET, on_ranks
from safetensors.torch import load_file
from twins import assert_follows, rank

JOBS = [
    "accelerate.train",
    "accelerate.train_from_config",
    "transformers.train",
    "transformers.train_lora",
    "transformers.train_from_config",
    "trl.sft",
    "trl.dpo",
    "lightning.with_fabric",
    "lightning.with_trainer",
]
_twins = {}


def settings(transport, stage, **zero):
    """As Hugging Face's manual has it."""
    sizes = ["reduce_bucket_size", "stage3_prefetch_bucket_size"]
    zero |= dict.fromkeys([*sizes, "stage3_param_persistence_threshold"], "auto")
    zero |= {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    autos = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    return dict.fromkeys([*autos, "gradient_clipping"], "auto") | {
        "zero_optimization": zero,
        "zeroshard": {"transport": transport, "timeout_s": 60},
    }


def find(job):
    library, name = job.split(".")
    pytest.importorskip(library)
    if (library, TARGET) == ("trl", "simulated"):
        pytest.skip("TRL has Triton kernels, which the simulated GPU lacks")
    return getattr(importlib.import_module(f"library_jobs.with_{library}"), name)


@on_ranks(2, standing_in=True)
def run(job, models, folder, ds, options):
    os.environ["ACCELERATE_DEEPSPEED_ZERO3_INIT"] = "true"
    try:
        result = find(job)(models, folder, ds, **options)
    finally:
        common.start_accelerate(None)
    if rank() == 0:
        torch.save(result, folder / "result.pt")


def sharded(job, models, folder, ds, **options):
    run(job=job, models=models, folder=folder, ds=ds, options=options)
    return torch.load(folder / "result.pt")


def check(job, models, tmp_path, ds):
    if job not in _twins:
        _twins[job] = find(job)(models, tmp_path / "twin", None)
    got, want = sharded(job, models, tmp_path, ds), _twins[job]
    base = load_file(models / "base/model.safetensors")
    assert got.keys() == want.keys()
    for key, values in want.items():
        if isinstance(values, list):
            assert values and got[key] == pytest.approx(values, rel=1e-4), key
            continue
        assert got[key].keys() == values.keys(), key
        if "lora" in job:  # the adapters move by about the rate
            torch.testing.assert_close(got[key], values, rtol=0, atol=common.LR / 1e4)
        else:
            start = {name: base.get(name, values[name]) for name in values}
            assert_follows(got[key], values, start, 1e-3)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("job", JOBS)
def test_a_job_equals_its_twin(job, stage, transport, models, tmp_path):
    check(job, models, tmp_path, settings(transport, stage))


def test_the_trainer_evaluates_without_training(transport, models, tmp_path):
    check("transformers.evaluate", models, tmp_path, settings(transport, 3))


def test_accelerate_may_swap_the_optimizer_for_offload(transport, models, tmp_path):
    ds = settings(transport, 3, offload_optimizer={"device": "cpu"})
    check("accelerate.train", models, tmp_path, ds)


@pytest.mark.parametrize("stage, gathers", [(2, True), (3, True), (3, False)])
def test_grpo_trains_and_ends_though_ranks_generate_unequally(
    stage, gathers, transport, models, tmp_path
):
    find("trl.grpo")
    got = sharded("trl.grpo", models, tmp_path, settings(transport, stage), gathers=gathers)
    base = load_file(models / "base/model.safetensors")
    assert all(0 < norm < 100 for norm in got["grad_norm"])
    for name, start in base.items():
        assert torch.equal(got["saved"][name], got["weights"][name])
        assert not torch.equal(got["saved"][name], start)

"""What Linux counts for whole jobs: against the plan, and while a model is built."""

import json
import os
import subprocess
import sys

import footprint
import pytest
from ranks import DEADLINE, LAUNCH
from safetensors.torch import save_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LAYER = 4 * footprint.WIDTH**2
MODEL = footprint.LAYERS * LAYER


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file(footprint.model().state_dict(), path)
    return path


def run(ranks, how, weights, config, steps):
    command = [*LAUNCH, str(ranks), "--", sys.executable, footprint.__file__, how, weights, config]
    env = os.environ | {"DS_ACCELERATOR": "cpu"}
    output = subprocess.check_output([*command, str(steps)], timeout=DEADLINE, env=env)
    print(output.decode())
    return [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]


def test_an_offloaded_job_stays_within_a_tenth_of_its_plan(weights, tmp_path):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    config = tmp_path / "ds.json"
    config.write_text(json.dumps({"zero_optimization": zero, "optimizer": {"type": "AdamW"}}))
    command = [sys.executable, "-m", "zeroshard", "plan", "--ranks", "2", "--json"]
    plan = json.loads(subprocess.check_output([*command, "--config", config, "--model", weights]))
    print(plan["device_bytes"] + plan["host_bytes"])
    for figures in run(2, "init", weights, config, 3):
        assert figures["late"] == pytest.approx(plan["device_bytes"] + plan["host_bytes"], rel=0.1)
        assert figures["late"] <= figures["early"] + 2**20


@pytest.mark.parametrize("how, layers", [("meta", 2.5), ("init", 4.5)])
def test_no_rank_ever_holds_much_more_than_its_share(how, layers, weights):
    """With ``init``, two of the layers are the script's: it maps a tensor, and copies it."""
    for figures in run(4, how, weights, json.dumps({"zero_optimization": {"stage": 3}}), 0):
        assert MODEL / 4 <= figures["peak_at_start"] <= MODEL / 4 + layers * LAYER

"""Whole commands under `zeroshard as-deepspeed`, and the `deepspeed` launcher."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ON_GPU
from ranks import AS_DEEPSPEED, DEADLINE
from torch import nn
from twins import assert_follows

pytestmark = pytest.mark.skipif(ON_GPU, reason="these jobs use more ranks than there may be GPUs")
TUTORIAL = Path(__file__).parent.parent / "examples/deepspeed_tutorial.py"


def run(*command, **options):
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(list(map(str, command)), timeout=DEADLINE, check=False, **options)


def output_of(*command, **options):
    result = run(*AS_DEEPSPEED, *command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def tutorial_twin():
    """Its loader has DistributedSampler's order."""
    torch.manual_seed(0)
    layers = {"hidden": nn.Sequential(nn.Linear(8, 32), nn.Tanh()), "out": nn.Linear(32, 1)}
    net, inputs = nn.ModuleDict(layers), torch.randn(256, 8)
    start = {name: value.clone() for name, value in net.state_dict().items()}
    optimizer, figures = torch.optim.SGD(net.parameters(), lr=0.05), []
    for x in inputs[list(torch.utils.data.DistributedSampler(inputs, 1, 0))].split(64):
        loss = nn.functional.mse_loss(net.out(net.hidden(x)), x.sum(1, keepdim=True))
        loss.backward()
        figures += [loss.item(), net.out.weight.grad.norm().item()]
        optimizer.step(), optimizer.zero_grad()
    return figures, net.state_dict(), start


@pytest.mark.parametrize(
    "stage, flags", [(2, ["--include", "localhost:0,1"]), (3, ["--num_gpus=2"])]
)
def test_a_tutorials_script_equals_its_twin(stage, flags, transport, tmp_path):
    config = {
        "train_batch_size": 64,
        "optimizer": {"type": "SGD", "params": {"lr": 0.05}},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
        "zeroshard": {"transport": transport},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    script = [TUTORIAL, "out", "--deepspeed", "--deepspeed_config", "ds.json"]
    env = os.environ | {"DS_ACCELERATOR": "cpu"}
    output = output_of("deepspeed", *flags, *script, cwd=tmp_path, env=env)
    figures, weights, start = tutorial_twin()
    assert "zeroshard is standing in for DeepSpeed" in output
    printed = re.findall(r"^loss (\S+) gradient (\S+)$", output, re.M)
    assert [float(n) for pair in printed for n in pair] == pytest.approx(figures, rel=1e-4)
    assert_follows(torch.load(tmp_path / "out/fp32.pt"), weights, start, 1e-4)
    if (stage, transport) == (3, "shm"):
        converted = run(sys.executable, "zero_to_fp32.py", ".", "plain", cwd=tmp_path / "out")
        assert converted.returncode == 0, converted.stdout
        assert_follows(torch.load(tmp_path / "out/plain/pytorch_model.bin"), weights, start, 1e-4)


def test_accelerate_launch_reads_its_yaml_and_the_trainer_equals_its_twin(models, tmp_path):
    from library_jobs import common, launched

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "zero3.yaml").write_text(f"""
compute_environment: LOCAL_MACHINE
deepspeed_config:
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: 2
  offload_optimizer_device: none
  offload_param_device: none
  zero3_init_flag: true
  zero3_save_16bit_model: true
  zero_stage: 3
distributed_type: DEEPSPEED
machine_rank: 0
main_process_port: {port}
mixed_precision: 'no'
num_machines: 1
num_processes: 2
rdzv_backend: static
""")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", "zero3.yaml"]
    script = Path(__file__).parent / "library_jobs/launched.py"
    output = output_of(*launch, script, models / "base", "sharded", cwd=tmp_path)
    assert re.search(r"zeroshard: stage 3 on 2 rank", output)
    common.start_accelerate(None)
    launched.main(models / "base", tmp_path / "twin")
    folders = (tmp_path / "sharded", tmp_path / "twin", models / "base")
    assert_follows(*(common.load_file(folder / "model.safetensors") for folder in folders), 1e-3)


SHOW = """
import os, sys
names = "RANK WORLD_SIZE LOCAL_SIZE CUDA_VISIBLE_DEVICES MASTER_PORT".split()
sys.stdout.write(" ".join([*(os.environ[name] for name in names), *sys.argv[1:]]) + "\\n")
"""


def test_the_launcher_passes_what_deepspeeds_does(tmp_path):
    (tmp_path / "show.py").write_text(SHOW)

    def shown(*words):
        return sorted(output_of("deepspeed", "--master_port", 7, *words, cwd=tmp_path).splitlines())

    assert shown("--include=localhost:3,1", "show.py", "--module", "-x") == [
        f"{rank} 2 2 1,3 7 --local_rank={rank} --module -x" for rank in range(2)
    ]
    flags = ["--num_gpus", 1, "--num_nodes", 1, "--hostfile", "", "--no_local_rank", "--module"]
    assert shown(*flags, "show", "a") == ["0 1 1  7 a"]
    # The launcher asks PyTorch how many GPUs there are.
    (tmp_path / "torch.py").write_text("class cuda:\n    device_count = lambda: 3\n")
    flags = ["--exclude", "localhost:1", "--no_python", "--no_local_rank"]
    assert shown(*flags, "printenv", "CUDA_VISIBLE_DEVICES") == ["0,2", "0,2"]


def test_bad_commands_are_refused_with_a_remedy(tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# ours\r\nfirst slots=4\r\nsecond slots=4 #\r\n")
    torchrun = "torchrun --nnodes 2 --node-rank I --nproc-per-node 4 --master-addr first job.py -a"
    for words, message in [
        ("deepspeed --hostfile hosts job.py -a", f"zeroshard as-deepspeed -- {torchrun}"),
        ("deepspeed --hostfile absent job.py", "torchrun --nnodes N"),
        ("deepspeed --num_nodes 3 job.py", "torchrun --nnodes 3"),
        ("deepspeed --include localhost:a job.py", "as localhost:0,1"),
        ("deepspeed --num_gpus 1 --include localhost:0 job.py", "cannot be used with"),
        ("deepspeed --autotuning run job.py", "--autotuning"),
        ("no-such-program", "could not start no-such-program"),
    ]:
        result = run(*AS_DEEPSPEED, *words.split(), cwd=tmp_path)
        assert result.returncode and message in result.stdout, result.stdout
        assert len(result.stdout.splitlines()) == 1


def test_it_stands_in_only_when_asked_and_ahead_of_a_real_deepspeed(tmp_path):
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed/__init__.py").write_text("__version__ = 'real'")
    env = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}
    show = "import deepspeed; print(deepspeed.__version__)"
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {show!r}])"

    def python(code):
        return run(sys.executable, "-c", f"import zeroshard; {code}", env=env).stdout

    assert python(show) == "real\n"
    assert python(f"zeroshard.as_deepspeed(); {show}; {child}") == "0.20.3+zeroshard\n" * 2
    assert "deepspeed is already imported" in python(f"{show}; zeroshard.as_deepspeed()")


def test_a_library_that_is_too_old_is_named(tmp_path):
    (tmp_path / "trl-0.9.dist-info").mkdir()
    (tmp_path / "trl-0.9.dist-info/METADATA").write_text("Name: trl\nVersion: 0.9\n")
    (tmp_path / "trl.py").touch()
    result = run(*AS_DEEPSPEED, sys.executable, "-c", "import trl, deepspeed", cwd=tmp_path)
    assert re.search(r"trl 0\.9 is too old for zeroshard; install trl>=", result.stdout)

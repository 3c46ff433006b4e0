"""Whole jobs: the ways to start one, and what happens when a rank fails."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ON_GPU
from ranks import DEADLINE, LAUNCH
from twins import assert_same_bits

pytestmark = pytest.mark.skipif(ON_GPU, reason="these jobs use more ranks than there may be GPUs")

JOB = str(Path(__file__).with_name("job.py"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def run(*command):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(list(map(str, command)), timeout=DEADLINE, check=False, **options)


def launch(ranks, *arguments):
    return run(*LAUNCH, ranks, "--", sys.executable, JOB, *arguments)


def losses(output):
    return re.findall(r"of (\d) ended with loss (\d\.\d+)", output)


def is_running(pid_file):
    try:
        return "zombie" not in Path("/proc", pid_file.read_text(), "status").read_text()
    except OSError:
        return False


def test_every_way_to_start_gives_the_same_loss(tmp_path):
    alone = run(sys.executable, JOB, "auto", "none", tmp_path)
    [(size, loss)] = losses(alone.stdout)
    assert (alone.returncode, size) == (0, "1")
    torchrun = [*TORCHRUN, "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1"]
    for result, link in [
        (run(*torchrun, JOB, "auto", "none", tmp_path), "shm"),
        (launch(2, "torch", "slow", tmp_path), "torch"),
    ]:
        assert (result.returncode, losses(result.stdout)) == (0, [("2", loss)] * 2), result.stdout
        assert result.stdout.count(f"stage 3 on 2 rank(s) over {link}") == 1


@pytest.mark.parametrize("mishap", ["raise", "kill"])
def test_the_others_name_a_rank_that_fails_and_exit(transport, mishap, tmp_path):
    result = launch(3, transport, mishap, tmp_path)
    assert result.returncode != 0
    # They say so themselves, so they ended before the launcher stopped them.
    for rank in (0, 2):
        assert re.search(f"error on rank {rank}: rank 1 (exited|raised)", result.stdout), (
            result.stdout
        )
    assert (
        result.stdout.count("Traceback")
        == result.stdout.count("Error: the mishap")
        == (mishap == "raise")
    )
    assert [is_running(tmp_path / f"pid{rank}") for rank in range(3)] == [False] * 3


@pytest.mark.parametrize("launcher, transport", [("ours", "shm"), ("torchrun", "torch")])
def test_a_job_that_loses_ranks_starts_again_and_ends_alike(launcher, transport, tmp_path):
    from zeroshard.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read

    start = [*TORCHRUN, "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1"]
    start = [*start, "--max-restarts", 2]
    if launcher == "ours":
        start = [*LAUNCH, 2, "--max-restarts", 2, "--", sys.executable]
    result = run(*start, JOB, transport, "restart", tmp_path)
    assert result.returncode == 0 and result.stdout.count("stage 3 on 2") == 3, result.stdout
    (tmp_path / "calm").mkdir()
    launch(2, transport, "saving", tmp_path / "calm")
    assert_same_bits(read(tmp_path / "saves"), read(tmp_path / "calm/saves"))


@pytest.mark.parametrize("code", [0, 1])
def test_a_rank_that_exits_before_the_ranks_meet_is_named(code, tmp_path):
    script = f'[ $RANK = 1 ] && exit {code}; exec "$@"'
    result = run(
        *LAUNCH, 2, "--", "sh", "-c", script, "sh", sys.executable, JOB, "auto", "none", tmp_path
    )
    assert result.returncode != 0 and re.search("rank 1 (exited|failed)", result.stdout)


def test_slurms_tasks_do_not_each_train_alone(tmp_path):
    result = run("env", "SLURM_STEP_NUM_TASKS=2", sys.executable, JOB, "auto", "none", tmp_path)
    assert result.returncode != 0 and "Slurm started 2 tasks" in result.stdout


def test_a_rank_that_stalls_is_named_with_the_call_it_misses(transport, tmp_path):
    result = launch(2, transport, "stall", tmp_path)
    assert result.returncode != 0
    assert "rank 1 did not arrive within 3 s while rank 0 was in " in result.stdout, result.stdout


def test_a_failed_background_save_fails_the_job_at_exit(tmp_path):
    result = launch(2, "shm", "full-disk", tmp_path)
    assert result.returncode != 0 and "the last save failed" in result.stdout, result.stdout
    assert "good" in run(sys.executable, "-m", "zeroshard", "inspect", tmp_path).stdout
    assert not list((tmp_path / "bad").glob("*.json"))


def test_importing_starts_no_thread():
    count = "len(os.listdir('/proc/self/task'))"
    program = f"import os, torch; n = {count}; from zeroshard import *; print({count} - n)"
    assert run(sys.executable, "-c", program).stdout.split()[-1] == "0"


@pytest.fixture
def hosts():
    """Two network namespaces with one link between them."""
    names = [f"zeroshard-py-{os.getpid()}-{side}" for side in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
    for side, name in enumerate(names):
        commands.append(f"-n {name} address add 10.77.0.{side + 1}/24 dev wire")
        commands += [f"-n {name} link set {device} up" for device in ("wire", "lo")]
    try:
        for command in commands:
            if (result := run("sh", "-c", f"ip {command}")).returncode != 0:
                pytest.skip(f"network namespaces can't be made here: {result.stdout.strip()}")
        yield names
    finally:
        for name in names:
            run("sh", "-c", f"ip netns pids {name} | xargs -r kill -KILL; ip netns delete {name}")


def start_on_hosts(hosts, *arguments):
    def start(side):
        node = (
            f"--nnodes 2 --node-rank {side} --master-addr 10.77.0.1 --local-addr 10.77.0.{side + 1}"
        )
        command = ["ip", "netns", "exec", hosts[side], *TORCHRUN, *node.split(), JOB, *arguments]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"}, **options)

    return [start(0), start(1)]


def test_two_hosts_train_like_one(hosts, tmp_path):
    [(_, loss)] = losses(run(sys.executable, JOB, "auto", "none", tmp_path).stdout)
    nodes = start_on_hosts(hosts, "auto", "none", tmp_path)
    outputs = [node.communicate(timeout=DEADLINE)[0] for node in nodes]
    assert [losses(output) for output in outputs] == [[("2", loss)]] * 2, outputs
    assert "over torch" in outputs[0] and [node.returncode for node in nodes] == [0, 0]


def test_a_cut_link_ends_the_job_on_both_hosts(hosts, tmp_path):
    nodes = start_on_hosts(hosts, "auto", "cut", tmp_path)
    waiting = "until [ -e under-way ]; do sleep 0.1; done"
    subprocess.run(["sh", "-c", waiting], cwd=tmp_path, timeout=DEADLINE, check=True)
    assert run("ip", "-n", hosts[0], "link", "set", "wire", "down").returncode == 0
    for side, node in enumerate(nodes):
        output = node.communicate(timeout=DEADLINE)[0]
        assert node.returncode != 0
        assert f"error on rank {side}: rank {1 - side} did not arrive" in output, output


def test_an_offloaded_step_needs_no_compiler_and_no_writable_home(tmp_path):
    """Also after ranks were killed while they started: there is no build cache and no lock file."""
    home = tmp_path / "home"
    home.mkdir(mode=0o555)
    program = """if True:
        import copy, torch, zeroshard
        model = torch.nn.Linear(3, 2)
        config = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
                  "zeroshard": {"transport": "torch"}}
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        engine = zeroshard.initialize(model=model, optimizer=optimizer, config=config)[0]
        twin = copy.deepcopy(model)
        plain = torch.optim.AdamW(twin.parameters(), lr=0.1)
        for each, optimizer in [(model, optimizer), (twin, plain)]:
            each(torch.ones(3)).square().sum().backward()
            optimizer.step()
        torch.testing.assert_close(engine.state_dict(), twin.state_dict())
    """
    command = [*LAUNCH, "2", "--", sys.executable, "-c", program]
    env = {"HOME": str(home), "PATH": "", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    with pytest.raises(subprocess.TimeoutExpired):
        subprocess.run(command, env=env, timeout=0.7, check=False)
    subprocess.run(command, env=env, timeout=DEADLINE, check=True)
    assert list(home.iterdir()) == []

"""Runs a test's body on several ranks. Starting a rank costs seconds, so they are reused.

As a program, this file is one rank: it runs the functions that pytest names.
"""

import functools
import gc
import importlib
import inspect
import os
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Listener, wait

import pytest

DEADLINE = 240  # seconds; only a hang takes this long
LAUNCH = [sys.executable, "-m", "zeroshard", "launch", "--ranks"]
TARGET = os.environ.get("ZEROSHARD_TEST_DEVICE", "cpu")  # or "cuda", or "simulated"
SKIPPED = "skipped: "
AS_DEEPSPEED = [sys.executable, "-m", "zeroshard", "as-deepspeed", "--"]
_pools = {}


class Pool:
    def __init__(self, size, target, standing_in):
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/ranks") as listener:
            command = [*LAUNCH, str(size), "--", sys.executable, __file__, listener.address]
            self.launcher = subprocess.Popen(
                AS_DEEPSPEED * standing_in + command,
                env=os.environ | {"ZEROSHARD_TEST_DEVICE": target},
            )
            listener._listener._socket.settimeout(DEADLINE)
            self.ranks = [listener.accept() for _ in range(size)]

    def run(self, *call):
        """Returns each rank's traceback, if any. After one failure the others get little time."""
        for rank in self.ranks:
            rank.send(call)
        running, failures = list(self.ranks), []
        while running and (ready := wait(running, 3 if failures else DEADLINE)):
            for rank in ready:
                running.remove(rank)
                try:
                    failures += filter(None, [rank.recv()])
                except (EOFError, ConnectionError):
                    failures.append("a rank died")
        return failures + ["a rank hung"] * len(running)

    def close(self):
        self.launcher.kill()
        self.launcher.wait()


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def skip_without_simulation():
    from simulated_gpu import obstacle

    if reason := "it is for the simulated GPU" if TARGET == "cuda" else obstacle():
        pytest.skip(reason)


def on_ranks(size=None, simulated=False, standing_in=False):
    """Makes a test run on ``size`` ranks, or on as many as its ``ranks`` parameter says.

    A ``simulated`` test always runs on the simulated GPU, and is skipped in a run on real ones.
    With ``standing_in``, the ranks run under ``zeroshard as-deepspeed``.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            count = size or arguments["ranks"]
            if simulated:
                skip_without_simulation()
            key = count, "simulated" if simulated else TARGET, standing_in
            if key not in _pools:
                _pools[key] = Pool(*key)
            if failures := _pools[key].run(body.__module__, body.__name__, arguments):
                if all(failure.startswith(SKIPPED) for failure in failures):
                    pytest.skip(failures[0].removeprefix(SKIPPED))
                # Ranks that have all failed alike are still in step.
                if len({failure.rsplit("line", 1)[-1][:4] for failure in failures}) > 1 or (
                    len(failures) < count or not failures[0].startswith("Traceback")
                ):
                    _pools.pop(key).close()
                pytest.fail("\n".join(dict.fromkeys(failures)), pytrace=False)

        return test

    return decorate


def share_gpus(gpus):
    """NCCL lets ranks share a GPU only if it takes them for different machines."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if 0 < gpus < size:
        os.environ.update(LOCAL_RANK=str(rank % gpus), NCCL_HOSTID=f"rank{rank}")


def serve(address):
    pytest_side = Client(address)
    import torch

    import zeroshard

    if TARGET == "simulated":
        import simulated_gpu

        simulated_gpu.install()
        importlib.import_module("zeroshard._executors.fusion").COMPILED_ON.clear()  # no Triton here
    share_gpus(torch.cuda.device_count())
    zeroshard.init_distributed()
    torch.backends.cudnn.allow_tf32 = False
    while True:
        try:
            module, name, arguments = pytest_side.recv()
        except EOFError:
            return
        try:
            body = inspect.unwrap(getattr(importlib.import_module(module), name))
            gc.freeze()  # so that collecting a test's engines doesn't scan PyTorch
            try:
                body(**arguments)
            finally:
                if TARGET == "simulated":
                    simulated_gpu.settle()
            pytest_side.send(None)
        except pytest.skip.Exception as skip:
            pytest_side.send(f"{SKIPPED}{skip}")
        except BaseException:
            pytest_side.send(traceback.format_exc())
        gc.collect()


if __name__ == "__main__":
    serve(sys.argv[1])

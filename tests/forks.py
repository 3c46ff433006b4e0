"""Starts jobs whose ranks may die, quickly: they are forked from a process that has PyTorch.

As a program, this file is that process. There is no launcher, so nothing stops the ranks for us.
"""

import faulthandler
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ranks import DEADLINE, TARGET


class Forks:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        self.server = subprocess.Popen([sys.executable, __file__], env=env, **pipes)

    def run(self, size, body, *arguments):
        """Runs ``body`` as each rank's program. Returns their exit codes and their outputs."""
        with tempfile.TemporaryDirectory() as folder:
            job = [size, body.__module__, body.__name__, arguments, folder]
            print(json.dumps(job, default=str), file=self.server.stdin, flush=True)
            codes = json.loads(self.server.stdout.readline())
            texts = [Path(folder, str(rank)).read_text() for rank in range(size)]
        outputs = [text.partition("nanobind: leaked")[0] for text in texts]  # as all was frozen
        assert None not in codes, f"a rank hung: {outputs}"
        return codes, outputs

    def close(self):
        self.server.communicate()


def become_rank(rank, size, port, log):
    os.setsid()
    faulthandler.enable()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({k: str(v) for k, v in (place | {"MASTER_PORT": port}).items()})
    if TARGET == "simulated":
        importlib.import_module("simulated_gpu").install()


def wait_for(pids):
    codes, deadline = dict.fromkeys(pids), time.monotonic() + DEADLINE / 4
    while None in codes.values() and time.monotonic() < deadline:
        time.sleep(0.01)
        for pid in (pid for pid in pids if codes[pid] is None):
            done, status = os.waitpid(pid, os.WNOHANG)
            codes[pid] = os.waitstatus_to_exitcode(status) if done else None
    for pid in (pid for pid in pids if codes[pid] is None):
        os.killpg(pid, signal.SIGKILL)
    return list(codes.values())


def serve():
    """Returns only in a rank."""
    import gc

    for name in ("zeroshard", "torch._dynamo"):
        importlib.import_module(name)
    while line := sys.stdin.readline():
        size, module, name, arguments, folder = json.loads(line)
        body, pids = getattr(importlib.import_module(module), name), []
        gc.freeze()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        for rank in range(size):
            if (pid := os.fork()) == 0:
                become_rank(rank, size, port, f"{folder}/{rank}")
                return body, arguments
            pids.append(pid)
        print(json.dumps(wait_for(pids)), flush=True)
    sys.exit()


if __name__ == "__main__":
    body, arguments = serve()
    body(*arguments)

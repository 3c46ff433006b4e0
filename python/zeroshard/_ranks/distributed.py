"""Brings up torch.distributed, which scripts expect and the ranks meet through."""

import os
import socket
import sys
import time
import uuid
from datetime import timedelta
from functools import cache, partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from .presence import Presence

_LOOPBACK = ("127.0.0.1", "localhost")
# For gloo, whose own clock runs on while a job is suspended. We end its waits ourselves.
FOREVER = timedelta(days=365)
_starts = count()
_OPEN_MPI = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta = timedelta(minutes=30),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts torch.distributed from the launcher's variables, unless it is already up.

    Without a launcher there is one rank. The arguments are DeepSpeed's; ``verbose``, ``config``
    and ``dist_init_required`` have no effect.
    """
    if dist.is_initialized():
        return
    env = os.environ
    if auto_mpi_discovery and "RANK" not in env:
        env.update({ours: env[theirs] for ours, theirs in _OPEN_MPI.items() if theirs in env})
    if "RANK" not in env and rank < 0 and int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise RuntimeError(
            f"Slurm started {env['SLURM_STEP_NUM_TASKS']} tasks, and each would train by itself; "
            "have srun start one torchrun on each machine, or set RANK, LOCAL_RANK, WORLD_SIZE "
            "and MASTER_ADDR from Slurm's variables"
        )
    size = world_size if world_size > 0 else int(env.setdefault("WORLD_SIZE", "1"))
    if size == 1:
        env.setdefault("RANK", "0")
        env.setdefault("LOCAL_RANK", "0")
    if rank < 0 and "RANK" not in env:
        raise RuntimeError("WORLD_SIZE is set but RANK is not; start with `zeroshard launch`")
    rank = rank if rank >= 0 else int(env["RANK"])
    on_one_machine = size == 1 or env.get("LOCAL_WORLD_SIZE") == str(size)
    if on_one_machine and init_method is None:
        env.setdefault("MASTER_ADDR", _LOOPBACK[0])
    if on_one_machine or env.get("MASTER_ADDR") in _LOOPBACK:
        for library in ("GLOO", "NCCL"):
            env.setdefault(f"{library}_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    env.setdefault("MASTER_PORT", str(distributed_port))

    store: Store | None = None
    presence, seconds = Presence(list(range(size)), rank), timeout.total_seconds()
    address = env.get("MASTER_ADDR", ""), int(env["MASTER_PORT"])
    if size == 1:
        store, init_method = HashStore(), None
    elif init_method is None and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        agents = partial(TCPStore, *address, size, False, timeout)
        store = presence.watch(lambda: _fresh_part(agents(), rank, size, timeout), seconds)
    elif init_method is None and address[0] in _LOOPBACK:
        whole = presence.watch(lambda: _loopback_store(address[1], rank, size, timeout), seconds)
        store = PrefixStore(f"start{next(_starts)}", whole)
    if store is not None:
        presence.meet(PrefixStore("zeroshard/start", store), seconds)
    if (device := default_device()).type == "cuda":
        torch.cuda.set_device(device)
    backend = dist_backend or ("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    bound = device if device.type == "cuda" and "nccl" in backend else None
    dist.init_process_group(backend, init_method, timeout, size, rank, store, device_id=bound)
    presence.remember()


@cache
def _loopback_store(port: int, rank: int, size: int, timeout: timedelta) -> Store:
    """PyTorch's own would listen on every interface, whatever the address says.

    It outlasts the default group, or a rank that starts that again could find the old one.
    """
    address = (_LOOPBACK[0], port)
    listener = socket.create_server(address).detach() if rank == 0 else None
    start = partial(TCPStore, *address, size, rank == 0, timeout, False, master_listen_fd=listener)
    try:
        return start()
    except NotImplementedError:  # older versions take a socket only without libuv
        return start(use_libuv=False)


def _fresh_part(store: Store, rank: int, size: int, timeout: timedelta) -> Store:
    """A part of torchrun's store that has no keys from before a restart.

    Machines count restarts differently. So rank 0 makes up a name, and sends it to the address that
    each rank has made up, until that rank answers: the first that it reads may be an old one.
    """
    store, own = PrefixStore("zeroshard/attempts", store), uuid.uuid4().hex
    if rank > 0:
        store.set(f"address/{rank}", own)
        name = store.get(f"letter/{own}").decode()
        store.set(f"answer/{name}/{rank}", "")
        return PrefixStore(name, store)
    deadline = time.monotonic() + timeout.total_seconds()
    for other in range(1, size):
        while not store.check([f"answer/{own}/{other}"]):
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {other} did not start within {timeout}; see its log")
            store.set(f"letter/{store.get(f'address/{other}').decode()}", own)
            time.sleep(0.001)
    return PrefixStore(own, store)


def default_device(group: dist.ProcessGroup | None = None) -> torch.device:
    """This rank's GPU if there is one: the one ``group`` is bound to, or as DeepSpeed chooses."""
    if os.environ.get("DS_ACCELERATOR") == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if (bound := getattr(group, "bound_device_id", None)) is not None and bound.type == "cuda":
        return torch.device(bound)
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    # A launcher may show each rank only its own GPU.
    if (count := torch.cuda.device_count()) == 1:
        return torch.device("cuda", 0)
    if index >= count:
        raise RuntimeError(
            f"LOCAL_RANK is {index}, but this machine shows {count} GPUs; start one rank for each "
            "GPU, or set DS_ACCELERATOR=cpu"
        )
    return torch.device("cuda", index)


def private_store(group: dist.ProcessGroup, name: str) -> Store:
    store = dist.distributed_c10d._get_process_group_store(group)
    return PrefixStore(f"zeroshard/{name}", store)


def private_group(
    like: dist.ProcessGroup,
    name: str,
    timeout: timedelta,
    device: torch.device,
    parts: list[list[int]] | None = None,
) -> dist.ProcessGroup:
    """A group for tensors on ``device``: gloo on the CPU, or else as ``like``. It has the ranks of
    ``like``, or those of this rank's list among ``parts``.

    ``new_group`` needs all ranks of the job, so the other groups are unknown to torch.distributed.
    """
    on_cpu = device.type == "cpu"
    parts = parts or [list(range(like.size()))]
    [(number, own)] = [(n, part) for n, part in enumerate(parts) if like.rank() in part]
    if not on_cpu and like.size() == dist.get_world_size():
        group = [dist.new_group(part, timeout, dist.get_backend(like)) for part in parts][number]
        assert isinstance(group, dist.ProcessGroup)
        return group
    store, types = private_store(like, f"{name}/{number}"), dist.ProcessGroup.BackendType
    rank, size = own.index(like.rank()), len(own)
    kind: Any = dist.ProcessGroupGloo if on_cpu else type(like._get_backend(device))
    options, label = timeout, types.GLOO
    if kind is not dist.ProcessGroupGloo:
        options, label = kind.Options(), types.CUSTOM
        options._timeout = timeout
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(label)
    group._register_backend(device, label, kind(store, rank, size, options))
    return group


def set_timeout(group: dist.ProcessGroup, device: torch.device, seconds: float) -> None:
    backend: Any = group._get_backend(device)
    setter = getattr(backend, "set_timeout", None) or backend._set_default_timeout  # its older name
    setter(timedelta(seconds=seconds))

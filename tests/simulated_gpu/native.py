"""Compiles driver.cpp against the installed PyTorch, once for each version of either."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch

COMPILER = os.environ.get("CXX", "c++")
_HERE, _TORCH = Path(__file__).parent, Path(torch.__file__).parent


def _compiled():
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "zeroshard"
    folder = Path(os.environ.get("ZEROSHARD_CACHE", cache)) / "simulated_gpu"
    folder.mkdir(parents=True, exist_ok=True)
    sources = [path.read_text() for path in [Path(__file__), *sorted(_HERE.glob("*.[ch]*"))]]
    version = hashlib.sha256(repr([torch.__version__, sources]).encode()).hexdigest()[:16]
    target = folder / f"{version}.so"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            command = [
                COMPILER,
                "-std=c++20",
                "-O1",
                "-shared",
                "-fPIC",
                "-DNDEBUG",
            ]
            command += [f"-I{_TORCH}/include", _HERE / "driver.cpp", "-o", folder / "partial"]
            subprocess.run([*command, f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu"], check=True)
            (folder / "partial").rename(target)
    return target


@functools.cache
def library():
    loaded = ctypes.PyDLL(_compiled())
    loaded.next_dropped.restype = ctypes.c_int64
    loaded.release.argtypes = [ctypes.c_void_p]
    loaded.resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    return loaded

"""Points the parts of ``torch.cuda`` that would call the real driver at the simulated one."""

import ctypes
import types

import torch

from . import driver
from .memory import device as memory
from .native import library
from .pinned import pinned

_TOTAL_MEMORY = 80 << 30
_ALREADY_REGISTERED, _NOT_REGISTERED = 712, 713


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **ids):
        if ids:
            return super().__new__(cls, **ids)
        return super().__new__(cls, torch.device("cuda", _index(device)), priority=priority)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)


class _Runtime:
    """``torch.cuda.cudart()``."""

    cudaError = types.SimpleNamespace(success=0)

    def cudaHostRegister(self, start, size, flags):
        with driver.entered():
            if any(block.start < start + size and start < block.end for block in pinned.blocks):
                return _ALREADY_REGISTERED
            pinned.add(start, size)
        return 0

    def cudaHostUnregister(self, start):
        with driver.lock:
            return 0 if pinned.remove(start) else _NOT_REGISTERED


def _index(device):
    return torch.cuda._get_device_index(device, optional=True)


def _check_error(code):
    if code:
        raise RuntimeError(f"CUDA error {code}")


def _exchange_device(index):
    return -1 if index < 0 else torch._C._accelerator_exchangeDevice(index)


def _ids(stream):
    return stream.stream_id, stream.device_index, stream.device_type


def _set_stream(**ids):
    torch.accelerator.set_stream(torch.Stream(**ids))


def _allocated(device=None):
    driver.collect()
    return memory.allocated


def _reset_peak(device=None):
    memory.peak = _allocated()


def _properties(device=None):
    facts = {"name": "Simulated GPU", "major": 9, "minor": 0, "multi_processor_count": 132}
    facts |= {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
    return types.SimpleNamespace(total_memory=_TOTAL_MEMORY, **facts)


def _patch_storages():
    """Their constructor and ``resize_`` go straight to CUDA's allocator."""
    base = torch._C.StorageBase

    def new(cls, *args, **kwargs):
        device = kwargs.get("device")
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(cls, *args, **kwargs)
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(self, size):
        if self.device.type != "cuda" or not self.resizable():
            return base.resize_(self, size)
        library().resize_storage(ctypes.c_void_p(self._cdata), size)
        return self

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = new, resize_


def patch(devices):
    c, cuda = torch._C, torch.cuda
    cuda._initialized = True
    kind = torch.Stream("cuda").device_type
    native = {
        "getDeviceCount": lambda: devices,
        "getDevice": c._accelerator_getDeviceIndex,
        "setDevice": c._accelerator_setDeviceIndex,
        "getCurrentStream": lambda index: _ids(c._accelerator_getStream(index)),
        "getDefaultStream": lambda index: (0, index, kind),
        "setStream": _set_stream,
        "synchronize": lambda: c._accelerator_synchronizeDevice(c._accelerator_getDeviceIndex()),
        "isCurrentStreamCapturing": lambda: False,
        "emptyCache": lambda: None,
    }
    for name, function in native.items():
        setattr(c, f"_cuda_{name}", function)
    public = {
        "Stream": Stream,
        "Event": Event,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "is_available": lambda: True,
        "device_count": lambda: devices,
        "default_generators": tuple(map(c._accelerator_getDefaultGenerator, range(devices))),
        "is_current_stream_capturing": lambda: False,
        "cudart": _Runtime,
        "check_error": _check_error,
        "get_device_properties": _properties,
        "mem_get_info": lambda device=None: (_TOTAL_MEMORY - _allocated(), _TOTAL_MEMORY),
        "memory_allocated": _allocated,
        "memory_reserved": _allocated,
        "max_memory_allocated": lambda device=None: memory.peak,
        "max_memory_reserved": lambda device=None: memory.peak,
        "reset_peak_memory_stats": _reset_peak,
    }
    vars(cuda).update(public)
    torch.backends.cudnn.enabled = False
    _patch_storages()

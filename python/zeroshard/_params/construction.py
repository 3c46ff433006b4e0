"""Keeps a model sharded from its constructor until an engine takes it over.

A parameter is whole while it is in use. When the next one is needed, rank 0's values are sharded,
so the model comes out as rank 0 would have built it alone. This file only decides when: each
sharded parameter is a frozen stage-3 engine of its own, which ends when the parameter is next used.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _core
from .._bridge.config import read_config
from .._bridge.layout import Bucket
from .._bridge.tensors import DTYPE_NAMES, freed
from .._executors.torch_executor import TorchExecutor
from .._ranks.world import World
from . import marks
from .parameter import Handle, ShardedParameter, no_override, placeholder

_CALL = "a use of a parameter from zero.Init, which every rank must make"


class NewParameter(ShardedParameter):
    """A parameter that no engine has yet."""

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        # Some constructors make their layers as copies of the first.
        copy = super().__deepcopy__(memo)
        if (handle := new_handle(self)) is not None:
            handle.owner.adopt(copy, handle.name)
        return copy

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Parametrizations replace a weight this way."""
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            return super().set_(*args, **kwargs)
        self.data = args[0]
        return self


def new_handle(param: object) -> NewHandle | None:
    handle = getattr(param, "_zeroshard", None)
    return handle if isinstance(handle, NewHandle) and handle.param() is param else None


class NewHandle(Handle):
    """The state of one new parameter. It doesn't keep the parameter alive."""

    owner: Construction

    def __init__(self, owner: Construction, number: int, name: str, param: nn.Parameter) -> None:
        self.owner, self.number, self.name = owner, number, name
        self.param = weakref.ref(param)
        self.pins = 0
        self.engine: _core.Engine | None = None  # while it is sharded

    @property
    def data(self) -> Tensor:
        with no_override():
            return self.parameter().data

    @data.setter
    def data(self, value: Tensor) -> None:
        with no_override():
            self.parameter().data = value

    def parameter(self) -> nn.Parameter:
        param = self.param()
        assert param is not None
        return param

    def expose(self, bucket: Bucket, in_fp8: bool, tensors: list[Tensor] | None) -> None:
        if tensors is not None:
            self.data = tensors[0].to(self.data.device)

    def assign(self, value: Tensor) -> None:
        """It may change the shape, the dtype or the device."""
        value = value.detach()
        self.owner.use([self], gather=False)
        self.data = value
        vars(self.parameter()).update(ds_numel=value.numel(), ds_shape=value.shape)

    def refuse(self, reason: str) -> NoReturn:
        raise RuntimeError(
            f"the parameter {self.name} was built under zero.Init, and {reason}; assign a new "
            "tensor to its .data instead"
        )

    def is_idle(self) -> bool:
        """Whether nothing could still write to its whole values, through a view or otherwise."""
        storage = self.data.untyped_storage()
        # One reference is the parameter's, and one is ours.
        return self.pins == 0 and torch._C._storage_Use_Count(storage._cdata) <= 2

    def host_bytes(self) -> int:
        if self.engine is None:
            return self.data.nbytes if self.data.is_cpu else 0
        report = self.engine.memory_report()
        return report["weights"] - report["disk"]

    def restore(self) -> None:
        """Makes it a plain, whole parameter. Every rank must call it."""
        self.owner.use([self])
        self.owner.whole.pop(self.number, None)
        param = self.parameter()
        param.__class__ = nn.Parameter
        del param._zeroshard  # type: ignore[attr-defined]
        marks.unmark(param)


class Construction:
    """The parameters of one ``zero.Init``."""

    device = torch.device("cpu")

    def __init__(
        self, group: dist.ProcessGroup, settings: dict[str, Any], dtype: torch.dtype | None
    ) -> None:
        # Shared memory would take a mapping for each parameter and rank, and those are limited.
        self._world = World.join(group, "torch", settings["timeout"], {"call": "zero.Init"})
        self._group, self._dtype = group, dtype
        self._small = settings["param_persistence_threshold"]
        zero: dict[str, Any] = {"stage": 3, "stage3_param_persistence_threshold": 0}
        if "nvme" in (offload := settings["offload_param"]):
            zero["offload_param"] = {"device": "nvme", "nvme_path": offload["nvme"]["path"]}
        own = {"memory_limit": 0, "timeout_s": settings["timeout"]}
        self._config = read_config({"zero_optimization": zero, "zeroshard": own})
        self._count = 0
        # By number: those that are whole, but too large to stay so.
        self.whole: dict[int, NewHandle] = {}
        self._engine(torch.empty(0, device="cpu"))  # so that a bad folder is refused at once

    def adopt(self, param: nn.Parameter | None, name: str) -> None:
        """Takes a plain float parameter. Lazy, meta and quantized ones stay as they are."""
        if type(param) is not nn.Parameter or param.is_meta or param.layout != torch.strided:
            return
        if not param.is_floating_point() or new_handle(param) is not None:
            return
        if self._dtype is not None:
            param.data = param.data.to(self._dtype)
        handle = NewHandle(self, self._count, name, param)
        self._count += 1
        if param.numel() > self._small:
            self._shard_idle([handle], [])
            self.whole[handle.number] = handle
        marks.mark(param, self._world.size, stays_whole=handle.number not in self.whole)
        param._zeroshard = handle  # type: ignore[attr-defined]
        param.__class__ = NewParameter

    def use(self, handles: list[Any], in_fp8: bool = False, gather: bool = True) -> None:
        """Makes sure that ``handles`` are whole. Without ``gather``, the caller fills them."""
        if sharded := [handle for handle in dict.fromkeys(handles) if handle.engine is not None]:
            self._shard_idle(sharded, handles)
        for handle in sharded:
            if gather:
                self._world.run(handle.engine.use([0]))
            handle.engine, self.whole[handle.number] = None, handle

    @contextmanager
    def gathered(self, handles: list[NewHandle], source: int | None) -> Iterator[None]:
        """Keeps ``handles`` whole and plain for the block, then takes rank ``source``'s values."""
        self._world.check_rank("modifier_rank", source)
        self.use(handles)
        params = [handle.parameter() for handle in handles]
        for handle, param in zip(handles, params, strict=True):
            handle.pins += 1
            param.__class__ = nn.Parameter
        try:
            yield
            if source is not None:
                World.current(self._group).share("GatheredParameters", "")
                for handle in handles:
                    self._world.broadcast(handle.data, source)
        finally:
            for handle, param in zip(handles, params, strict=True):
                handle.pins -= 1
                if handle.pins == 0 and new_handle(param) is handle:
                    param.__class__ = NewParameter

    def _shard_idle(self, needed: list[NewHandle], kept: list[NewHandle]) -> None:
        """Checks that all ranks need the same, and shards what is idle on all of them."""
        # Held, so that the garbage collector takes none between the agreement and the sharding.
        alive = {number: handle.param() for number, handle in self.whole.items()}
        self.whole = {n: handle for n, handle in self.whole.items() if alive[n] is not None}
        idle = [n for n, handle in self.whole.items() if handle not in kept and handle.is_idle()]
        need = ", ".join(f"{h.name} {list(h.data.shape)} (number {h.number})" for h in needed)
        own = json.dumps([need, [[n, self.whole[n].data.nbytes] for n in idle]])
        notes = [json.loads(note) for note in World.current(self._group).share(_CALL, own)]
        if other := next((rank for rank, note in enumerate(notes) if note[0] != notes[0][0]), 0):
            raise _core.RanksError(
                f"under zero.Init, rank 0 came to the parameter {notes[0][0]}, but rank {other} "
                f"to {notes[other][0]}; build and initialise the model alike on every rank"
            )
        for offer in notes[0][1]:
            if all(offer in note[1] for note in notes):
                self._shard(self.whole.pop(offer[0]))
                freed(offer[1])

    def _shard(self, handle: NewHandle) -> None:
        like = handle.data
        if like.dtype in DTYPE_NAMES:  # an engine takes no other, so they stay whole
            whole = like.cpu().contiguous()
            handle.engine, executor = self._engine(whole)
            executor.consumer = weakref.ref(handle)
            self._world.broadcast(whole, 0)
            executor.write(0, whole)
            handle.data = placeholder(handle.name, list(like.shape), like.dtype, like.device)

    def _engine(self, like: Tensor) -> tuple[_core.Engine, TorchExecutor]:
        spec = {"name": "weight", "shape": list(like.shape), "frozen": True}
        spec["dtype"] = DTYPE_NAMES[like.dtype]
        core = self._world.run(self._world.core.engine(self._config, [spec], [], (None, 0)))
        return core, TorchExecutor(self._world, core, self.device, self._config.settings(), {})

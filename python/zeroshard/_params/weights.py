"""Moves a model's weights into the engine, and whole weights in and out again."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .. import _core
from .._bridge.layout import Bucket
from .._bridge.tensors import checksum, export, forbid, freed, view, with_own_storage
from .._executors.base import Executor
from .._ranks.world import World
from .construction import new_handle
from .model import buffers, move_buffers
from .sharded import ShardedParams
from .stored import Stored


class Weights:
    """The parameters of one engine. Those that stay whole are plain views of its buffers."""

    # By a parameter's id. An owner keeps its parameters alive, so an id here is never stale.
    owners: ClassVar[WeakValueDictionary[int, "Weights"]] = WeakValueDictionary()

    def __init__(
        self,
        world: World,
        core: _core.Engine,
        executor: Executor,
        named: dict[str, nn.Parameter],
        device: torch.device,
    ) -> None:
        self._world, self._core, self._executor = world, core, executor
        self._layout, self._device = executor.layout, device
        self.names, self.params = list(named), list(named.values())
        self.index_of = {id(param): index for index, param in enumerate(self.params)}
        self.sharded = ShardedParams(world, core, executor, device)
        self._kept = {b: executor.kept(b) for b in self._layout.buckets if b.kept}
        self._buffers = {
            place.index: tensor
            for bucket, (_, tensors) in self._kept.items()
            for place, tensor in zip(bucket.params, tensors, strict=True)
        }
        # The model's aliases of those.
        self._views = {index: with_own_storage(tensor) for index, tensor in self._buffers.items()}
        self._checksums: dict[Bucket, Tensor] = {}

    @classmethod
    def check_unowned(cls, named: dict[str, nn.Parameter]) -> None:
        if name := next((name for name, p in named.items() if id(p) in cls.owners), None):
            raise ValueError(
                f"the parameter {name} already belongs to an engine; build a new model, or call "
                "engine.destroy() first"
            )

    def take_over(self, model: nn.Module, stored: Stored | None) -> None:
        """Starts from rank 0's values, and frees each original as it goes."""
        total = sum(4 * place.numel for place in self._layout.params)
        meter = _core.Meter("sharding the model", self._world.rank, total)
        for place, name, param in zip(self._layout.params, self.names, self.params, strict=True):
            self._world.run(self._core.meet("initialize", None))
            if (handle := new_handle(param)) is not None:
                handle.restore()
            if stored is not None:
                stored.fill(param, read=self._world.rank == 0)
            value = param.data.to(self._device).contiguous()
            # Ranks agree on the dtype that they compute in, not on the one that they loaded.
            value = value.float() if self._world.size > 1 else value
            self._world.broadcast(value, 0)
            self._executor.write(place.index, value)
            del value
            param.grad, self.owners[id(param)] = None, self
            if place.index in self._views:
                param.data = self._views[place.index]
            else:
                self.sharded.add(name, param, place)
            freed(4 * place.numel)
            meter.add(4 * place.numel)
        self._publish("initialize", range(len(self.params)))

        if stored is not None:
            stored.fill_buffers(model)
        move_buffers(model, self._device)
        for buffer in buffers(model).values():
            self._world.broadcast(buffer, 0)

    def _publish(self, call: str, params: Iterable[int]) -> None:
        params = list(params)
        self._world.run(self._core.publish(call, params))
        self.changed(params)

    def changed(self, params: list[int]) -> None:
        """The engine has written ``params``."""
        self.sharded.changed(params)
        torch.autograd.graph.increment_version([self.params[i] for i in params if i in self._views])
        for index in {self._layout.params[param].bucket for param in params}:
            bucket = self._layout.buckets[index]
            # Elsewhere the model's weights are the masters, and a write needs no noticing.
            if bucket.kept and (bucket.dtype != torch.float32 or self._executor.offloaded):
                self._checksums[bucket] = checksum(self._kept[bucket][0])

    def sync_writes(self, for_step: bool = False) -> None:
        """Takes over what the user has written to the model since the engine last did."""
        self.sharded.sync_writes(self.sharded.handles.values())
        for index, own in self._views.items():
            if self.params[index].data_ptr() != own.data_ptr():
                self._take_assigned(index)

        def is_compared(bucket: Bucket) -> bool:
            """Whether differences between the ranks' copies would be lost."""
            is_used = not for_step or any(self.params[p.index].requires_grad for p in bucket.params)
            return is_used and bucket.cut is not None and self._world.size > 1

        buckets = [b for b in self._kept if b in self._checksums or is_compared(b)]
        sums = [checksum(self._kept[bucket][0]) for bucket in buckets]
        values = torch.stack([*sums, *self._checksums.values()]).tolist() if sums else []
        now = dict(zip(buckets, values, strict=False))
        before = dict(zip(self._checksums, values[len(sums) :], strict=True))
        self._checksums = {b: s for b, s in zip(buckets, sums, strict=True) if b in before}
        for bucket in before:
            for place in bucket.params if now[bucket] != before[bucket] else ():
                self._world.run(self._core.adopt(place.index, export(self._views[place.index])))
        self._core.set_fingerprints([(b.index, now[b]) for b in buckets if is_compared(b)])

    def _take_assigned(self, index: int) -> None:
        """After ``param.data = value``. The script may still have the old ``data`` as a backup."""
        param, old = self.params[index], self._views[index]
        if (param.shape, param.dtype, param.device) != (old.shape, old.dtype, old.device):
            raise RuntimeError(
                f"the parameter {self.names[index]} changed its shape, dtype or device after "
                "initialize; change the model before initialize"
            )
        storage, value = old.untyped_storage(), param.data.clone()
        if hasattr(storage, "_swap_data_ptr_"):
            storage._swap_data_ptr_(storage.clone())
        else:
            forbid(storage, f"this data of {self.names[index]} was overwritten; clone it before")
        param.data = self._views[index] = with_own_storage(self._buffers[index]).copy_(value)

    def sync_for(self, call: str) -> None:
        """The same before the weights are read from their owners. Every rank must call it."""
        self.sync_writes()
        self._world.run(self._core.check_replicas(call))

    def read(self, call: str, index: int) -> Tensor:
        """A parameter's whole master, on the CPU. Every rank must call it."""
        flat = view(self._world.run(self._core.read(call, index)), torch.float32)
        return flat.view(self._layout.params[index].shape)

    def load(self, call: str, values: Mapping[int, Tensor], problem: str | None) -> None:
        """Overwrites weights on every rank, unless one of them has a ``problem``."""
        self.sync_writes()
        self._world.run(self._core.meet(call, problem))
        for index, value in values.items():
            self._executor.write(index, value)
        self._publish(call, values)

    def publish_masters(self, call: str, pieces: Mapping[int, Tensor]) -> None:
        """Publishes the ``pieces`` of masters that each rank has changed in place."""
        for index, piece in pieces.items():
            self._world.run(self._core.write_piece(index, export(piece.detach().clone())))
        written = self._world.share(call, " ".join(map(str, pieces)))
        if params := sorted({int(index) for own in written for index in own.split()}):
            self._publish(call, params)

    @contextmanager
    def gathered(self, indices: list[int], source: int | None) -> Iterator[None]:
        """Keeps parameters whole for the block, then takes rank ``source``'s values, if any."""
        self._world.check_rank("modifier_rank", source)
        self.sharded.sync_writes(self.sharded.handles.values())
        handles = [self.sharded.handles[i] for i in indices if i in self.sharded.handles]
        gathers = [handle.gather for handle in handles]
        deferred = set(indices) - self.sharded.deferred if source is not None else set()
        self._world.run(self._core.pin(gathers, True))
        self.sharded.deferred |= deferred
        try:
            if handles:
                self.sharded.use(handles)
            yield
            if source is not None:
                self._world.run(self._core.meet("GatheredParameters", None))
                if handles:
                    self.sharded.use(handles)
                for index in indices:
                    self._world.broadcast(self.params[index].detach(), source)
                self.sharded.adopt(handles)
        finally:
            self.sharded.deferred -= deferred
            try:
                self.sharded.before_release()
            finally:
                self._world.run(self._core.pin(gathers, False))

    def give_back(self, dtypes: Mapping[str, torch.dtype]) -> None:
        """Turns the parameters into plain ones again. Every rank must call it."""
        self.sync_for("destroy")
        self.sharded.release_all()
        for index, param in enumerate(self.params):
            dtype = dtypes.get(self.names[index], param.dtype)
            value = self.read("destroy", index).to(self._device, dtype, copy=True)
            if (handle := self.sharded.handles.pop(index, None)) is not None:
                handle.restore()
            param.data = value
            del self.owners[id(param)]

"""Moves a model's weights into the engine, and whole weights in and out again."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .. import _core
from .._bridge.fetch import Fetch
from .._bridge.tensors import DTYPE_NAMES, checksum, export, freed, view
from .._executors.base import Executor
from .._ranks.world import World
from . import marks, quantized
from .construction import Construction, new_handle
from .kept import KeptParams
from .model import buffers, move_buffers
from .sharded import ShardedParams
from .stored import Stored


class Weights:
    """The parameters of one engine."""

    # By a parameter's id. An owner keeps its parameters alive, so an id here is never stale.
    owners: ClassVar[WeakValueDictionary[int, "Weights"]] = WeakValueDictionary()
    engine: Any = None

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
        # The frozen ones that the engine doesn't cast, with their dtypes.
        self._as_given = {
            place.index: param.dtype
            for place, param in zip(self._layout.params, self.params, strict=True)
            if (bucket := self._layout.buckets[place.bucket]).frozen
            and (place.raw or bucket.dtype == param.dtype)
        }
        self.sharded = ShardedParams(world, core, executor, device)
        self._kept = KeptParams(world, core, executor, self.names, self.params)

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
            if (bucket := self._layout.buckets[place.bucket]).frozen:
                value = value if place.raw else value.to(bucket.dtype)
            elif self._world.size > 1:
                value = value.float()
            self._world.broadcast(value, 0)
            self._executor.write(place.index, value)
            del value
            param.grad, self.owners[id(param)] = None, self
            if place.index in self._kept.views:
                param.data = self._kept.views[place.index]
            else:
                self.sharded.add(name, param, place)
            freed(4 * place.numel)
            meter.add(4 * place.numel)
        self._publish("initialize", range(len(self.params)))

        if stored is not None:
            stored.fill_buffers(model)
        quantized.take_over(model, self._world, self._device)
        move_buffers(model, self._device)
        for buffer in buffers(model).values():
            self._world.broadcast(buffer, 0)

    def mark(self) -> None:
        for index, param in enumerate(self.params):
            marks.mark(param, self._world.size, stays_whole=index not in self.sharded.handles)

    def _publish(self, call: str, params: Iterable[int]) -> None:
        params = list(params)
        self._world.run(self._core.publish(call, params))
        self.changed(params)

    def changed(self, params: list[int]) -> None:
        """The engine has written ``params``."""
        self.sharded.changed(params)
        self._kept.changed(params)

    def sync_writes(self, for_step: bool = False, fetch: Fetch | None = None) -> None:
        """Takes over what the user has written to the model since the engine last did."""
        self.sharded.check_untied()
        self.sharded.sync_writes(self.sharded.handles.values())
        self._kept.sync_writes(for_step, fetch or Fetch())

    def samples(self) -> list[Tensor]:
        return self._kept.samples()

    def sync_for(self, call: str) -> None:
        """The same before the weights are read from their owners. Every rank must call it."""
        self.sync_writes()
        self._world.run(self._core.check_replicas(call))

    def untouched(self) -> dict[int, torch.dtype]:
        """The parameters that have had no cast and no update, with their dtypes."""
        counts = self._core.moments()
        return {index: dtype for index, dtype in self._as_given.items() if not counts[index][0]}

    def read(
        self, call: str, wanted: Mapping[int, torch.dtype], keep: bool = True
    ) -> dict[int, Tensor]:
        """Whole masters on the CPU, for a rank that is to ``keep`` them. All must call it.

        One of bytes comes in its own dtype. Another travels in the ``wanted`` one, if it can.
        """
        places, wholes = self._layout.params, {}
        sent = {i: d if d in DTYPE_NAMES else torch.float32 for i, d in wanted.items()}
        sent |= {index: torch.bfloat16 for index in wanted if places[index].raw}  # exact for a byte
        for dtype in dict.fromkeys(sent.values()):
            own = [index for index in wanted if sent[index] == dtype]
            read = self._world.run(self._core.read_masters(call, own, DTYPE_NAMES[dtype], keep))
            for index, whole in read.items():
                typed = places[index].typed(view(whole, dtype))
                wholes[index] = typed if places[index].raw else typed.to(wanted[index])
        return wholes

    def load(self, call: str, values: Mapping[int, Tensor], problem: str | None) -> None:
        """Overwrites weights on every rank, unless one of them has a ``problem``."""
        self.sync_writes()
        self._world.run(self._core.meet(call, problem))
        self._world.run(self._core.open_masters(call))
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
            before = None if source is None else self._checksums(indices)
            yield
            if source is not None and not self._world.run(self._core.end_gathered(indices)):
                after = self._checksums(indices)
                for handle in handles:
                    handle.note_taken()
                if any(a != b for a, b in zip(before or (), after, strict=True)):
                    self.sharded.release_all()
                    raise _core.RanksError(
                        f"rank {self._world.rank} wrote inside GatheredParameters, but not every "
                        "rank entered that block; enter it on all ranks, with the same parameters"
                    )
            elif source is not None:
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

    def _checksums(self, indices: list[int]) -> list[Tensor]:
        return [checksum(self.params[index].detach()) for index in indices]

    def give_back(self, dtypes: Mapping[str, torch.dtype], to: Construction | None) -> None:
        """Makes the parameters plain again, or as under ``zero.Init``. All ranks must call it."""
        self.sync_for("destroy")
        self.sharded.release_all()
        for bucket in self._layout.buckets:
            own = {p.index: self.params[p.index].dtype for p in bucket.params}
            wanted = {index: dtypes.get(self.names[index], dtype) for index, dtype in own.items()}
            for index, value in self.read("destroy", wanted).items():
                param, value = self.params[index], value.to(self._device, copy=True)
                if (handle := self.sharded.handles.pop(index, None)) is not None:
                    handle.restore()
                param.data = value
                del self.owners[id(param)], value
                marks.unmark(param)
                if to is not None:
                    to.adopt(param, self.names[index])

"""Moves a model's weights into the engine, and whole weights in and out again."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from . import _core, _model
from ._construction import slot_of
from ._executor import Executor
from ._plan import Bucket, Plan
from ._sharded import ShardedStore
from ._stored import Stored
from ._tensors import checksum, freed, on_host, pointer, view
from ._world import World


class Weights:
    """The parameters of one engine. Those that stay whole are plain views of its buffers."""

    # By a parameter's id. An owner keeps its parameters alive, so an id here is never stale.
    owners: ClassVar[WeakValueDictionary[int, "Weights"]] = WeakValueDictionary()

    def __init__(
        self,
        world: World,
        core: _core.Engine,
        executor: Executor,
        plan: Plan,
        named: dict[str, nn.Parameter],
        device: torch.device,
    ) -> None:
        self._world, self._core, self._executor, self._plan = world, core, executor, plan
        self._device = device
        self.names, self.params = list(named), list(named.values())
        self.index_of = {id(param): index for index, param in enumerate(self.params)}
        self.store = ShardedStore(world, core, executor, plan)
        self._kept = {b: executor.kept(b) for b in plan.buckets if b.kept}
        self._views = {
            place.index: tensor
            for bucket, (_, tensors) in self._kept.items()
            for place, tensor in zip(bucket.params, tensors, strict=True)
        }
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
        total = sum(4 * place.numel for place in self._plan.params)
        meter = _core.Meter("sharding the model", self._world.rank, total)
        for place, name, param in zip(self._plan.params, self.names, self.params, strict=True):
            self._world.run(self._core.meet("initialize", None))
            if (slot := slot_of(param)) is not None:
                slot.restore()
            if stored is not None:
                stored.fill(param, read=self._world.rank == 0)
            value = param.data.to(self._device).contiguous()
            # Ranks agree on the dtype that they compute in, not on the one that they loaded.
            value = value.float() if self._world.size > 1 else value
            self._world.broadcast(value, 0)
            self._write(place.index, value)
            del value
            param.grad, self.owners[id(param)] = None, self
            if place.index in self._views:
                param.data = self._views[place.index]
            else:
                dtype = self._plan.buckets[place.bucket].dtype
                nan = torch.full((), torch.nan, dtype=dtype, device=self._device)
                self.store.add(name, param, place, nan)
            freed(4 * place.numel)
            meter.add(4 * place.numel)
        self._publish("initialize", range(len(self.params)))

        if stored is not None:
            stored.fill_buffers(model)
        _model.move_buffers(model, self._device)
        for buffer in _model.buffers(model).values():
            self._broadcast_in_place(buffer, 0)

    def _broadcast_in_place(self, tensor: Tensor, source: int) -> None:
        if tensor.layout == torch.strided:
            dense = tensor.detach().contiguous()
            self._world.broadcast(dense, source)
            if not tensor.is_contiguous() and self._world.rank != source:
                tensor.detach()[...] = dense

    def _write(self, index: int, whole: Tensor) -> None:
        place = self._plan.params[index]
        piece = on_host(whole.detach().reshape(-1)[place.start : place.stop])
        self._world.run(self._core.write_piece(index, pointer(piece)))

    def _publish(self, call: str, params: Iterable[int]) -> None:
        params = list(params)
        self._world.run(self._core.publish(call, params))
        self.changed(params)

    def changed(self, params: list[int]) -> None:
        """The engine has written ``params``."""
        self.store.changed(params)
        torch.autograd.graph.increment_version([self.params[i] for i in params if i in self._views])
        for index in {self._plan.params[param].bucket for param in params}:
            bucket = self._plan.buckets[index]
            # Elsewhere the model's weights are the masters, and a write needs no noticing.
            if bucket.kept and (bucket.dtype != torch.float32 or self._executor.offloaded):
                self._checksums[bucket] = checksum(self._kept[bucket][0])

    def settle(self) -> None:
        """Takes over what the user has written to the model since the engine last did."""
        self.store.settle(self.store.slots.values())
        for index, own in self._views.items():
            param = self.params[index]
            if param.data_ptr() != own.data_ptr():
                if (param.shape, param.dtype, param.device) != (own.shape, own.dtype, own.device):
                    raise RuntimeError(
                        f"the parameter {self.names[index]} changed its shape, dtype or device "
                        "after initialize; change the model before initialize"
                    )
                param.data = own.copy_(param.data)
        if not self._checksums:
            return
        before = torch.stack(list(self._checksums.values()))
        self._checksums = {bucket: checksum(self._kept[bucket][0]) for bucket in self._checksums}
        differs = (before != torch.stack(list(self._checksums.values()))).tolist()
        for bucket, written in zip(self._checksums, differs, strict=True):
            for place in bucket.params if written else ():
                whole = on_host(self._views[place.index])
                self._world.run(self._core.adopt(place.index, pointer(whole)))

    def read(self, call: str, index: int) -> Tensor:
        """A parameter's whole master, on the CPU. Every rank must call it."""
        flat = view(self._world.run(self._core.read(call, index)), torch.float32)
        return flat.view(self._plan.params[index].shape)

    def load(self, call: str, values: Mapping[int, Tensor], problem: str | None) -> None:
        """Overwrites weights on every rank, unless one of them has a ``problem``."""
        self.settle()
        self._world.run(self._core.meet(call, problem))
        for index, value in values.items():
            self._write(index, value)
        self._publish(call, values)

    @contextmanager
    def gathered(self, indices: list[int], source: int | None) -> Iterator[None]:
        """Keeps parameters whole for the block, then takes rank ``source``'s values, if any."""
        if source is not None and not 0 <= source < self._world.size:
            raise ValueError(f"modifier_rank is {source}, but there are {self._world.size} ranks")
        self.store.settle(self.store.slots.values())
        slots = [self.store.slots[i] for i in indices if i in self.store.slots]
        units = [slot.group for slot in slots]
        lent = set(indices) - self.store.lent if source is not None else set()
        self._core.pin(units, True)
        self.store.lent |= lent
        try:
            if slots:
                self.store.use(slots)
            yield
            if source is not None:
                self._world.run(self._core.meet("GatheredParameters", None))
                if slots:
                    self.store.use(slots)
                for index in indices:
                    self._broadcast_in_place(self.params[index].detach(), source)
                self.store.adopt(slots)
        finally:
            self.store.lent -= lent
            self._core.pin(units, False)
            self.store.release_idle()

    def give_back(self, dtypes: Mapping[str, torch.dtype]) -> None:
        """Turns the parameters into plain ones again. Every rank must call it."""
        self.settle()
        self.store.release_all()
        for index, param in enumerate(self.params):
            dtype = dtypes.get(self.names[index], param.dtype)
            value = self.read("destroy", index).to(self._device, dtype, copy=True)
            if (slot := self.store.slots.pop(index, None)) is not None:
                slot.restore()
            param.data = value
            del self.owners[id(param)]

"""What the front end needs of an executor."""

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _core
from .._bridge.fetch import Fetch
from .._bridge.layout import Bucket, Layout
from .._bridge.tensors import export, view
from .._core import Request
from .._ranks.world import World
from .muon import orthogonalize


class Consumer(Protocol):
    """Whatever uses gathered weights."""

    def expose(self, bucket: Bucket, in_fp8: bool, tensors: list[Tensor] | None) -> None:
        """Takes the parameters of a bucket, or drops them."""


class Executor(ABC):
    """Holds one engine's buffers on one rank, and does what the schedule has decided."""

    offloaded = False
    """Whether the masters are apart from the weights that the model sees, even in fp32."""

    device = torch.device("cpu")
    """Where the model computes."""

    state_device = torch.device("cpu")
    """Where the masters and the optimizer's state are."""

    def __init__(self, world: World, core: _core.Engine, raw: dict[int, Any]) -> None:
        """``raw`` has the dtype and shape of each parameter of bytes."""
        number, described = core.layout()
        self.layout = Layout(described, raw)
        self.consumer: Callable[[], Consumer | None] = lambda: None
        self.read_foreign: Callable[[], Callable[[int, str | None], Tensor | None] | None] = (
            lambda: None
        )
        self._world = world
        self._core: _core.Engine = weakref.proxy(core)
        # By gather: its buckets, each with a function that waits for it and gives its parameters.
        self._arriving = defaultdict[int, list[tuple[Bucket, Callable[[], list[Tensor]]]]](list)
        world.attach(core, number, self)

    @abstractmethod
    def kept(self, bucket: Bucket) -> list[Tensor]:
        """The parameters of a bucket that stays whole, as views of its buffer."""

    @abstractmethod
    def regions(self) -> list[tuple[Tensor, list[Bucket]]]:
        """The buffers that those buckets are in."""

    def park(self, is_chosen: Callable[[str], bool] | None) -> None:  # noqa: B027
        """Moves the state with the chosen names off the device, or with ``None`` brings it back."""

    def measure_early(self, fetch: Fetch) -> None:  # noqa: B027
        """A step is coming. What it will need from the device can go with ``fetch``."""

    @abstractmethod
    def submit(self, param: int, gradient: Tensor) -> None:
        """Tells the schedule that a gradient has arrived, and keeps it until that has used it."""

    def drop_unreported(self) -> None:  # noqa: B027
        """A backward has begun. A gradient that is still kept is from an interrupted ``submit``."""

    def write(self, param: int, whole: Tensor) -> None:
        """Takes this rank's piece of a weight. The engine must then publish it."""
        piece = self.layout.params[param].of_whole(whole)
        self._world.run(self._core.write_piece(param, export(piece)))

    def piece(self, param: int, name: str) -> Tensor:
        """This rank's flat piece of some fp32 state, for a foreign optimizer."""
        place = self.layout.params[param]
        return place.in_shard(self._stored(place.bucket, name))

    def _stored(self, bucket: int, name: str) -> Tensor:
        buffer = self._core.stored(bucket, name)
        assert isinstance(buffer, _core.Buffer), "a foreign optimizer's state is never on disk"
        return view(buffer, torch.float32)

    def carry_out(self, request: Request) -> Tensor | None:
        if isinstance(request, Request.ReadForeign):
            answer = self.read_foreign()
            return None if answer is None else answer(request.param, request.name)
        if isinstance(request, Request.Orthogonalize):
            values = view(request.values, torch.float32).to(self.device)
            return orthogonalize(values, request.matrix).float()
        if not isinstance(request, (Request.Expose, Request.Release)):
            raise NotImplementedError(f"{type(self).__name__} can't do {type(request).__name__}")
        # Even for a release: a collective can't be withdrawn, and it reads what a step will write.
        arrived = [(bucket, wait()) for bucket, wait in self._arriving.pop(request.gather, ())]
        buckets, in_fp8 = self.layout.gathers[request.gather]
        changes = arrived if isinstance(request, Request.Expose) else [(b, None) for b in buckets]
        if (consumer := self.consumer()) is not None:
            for bucket, tensors in changes:
                consumer.expose(bucket, in_fp8, tensors)
        return None

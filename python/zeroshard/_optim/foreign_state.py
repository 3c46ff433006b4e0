"""``optimizer.state`` of a foreign optimizer. Only a parameter's owners know its entry."""

import pickle
import weakref
from collections import UserDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from .. import _core
from .._bridge.tensors import PlainTensors, checksum, from_bytes
from .._params.live import LiveTensor
from .._params.weights import Weights
from .._ranks.world import World
from .foreign import Entry, Foreign, copy_to, is_elementwise
from .state import Moments, Shown, State


class _Lazy(UserDict[str, Any]):
    """An entry that asks the owners when it is looked into."""

    def __init__(self, ask: Callable[[], Entry]) -> None:
        self._ask, self.known = ask, dict[str, Entry]()

    @property
    def data(self) -> Entry:  # type: ignore[override]
        if "now" not in self.known:
            self.known["now"] = self._ask()
            self.known["digests"] = {k: _digest(value) for k, value in self.known["now"].items()}
        return self.known["now"]

    def clear(self) -> None:
        self.known = {"now": {}}

    def is_changed(self) -> bool:
        digests = {key: _digest(value) for key, value in self.known.get("now", {}).items()}
        return bool(self.known) and digests != self.known.get("digests")

    def copy(self) -> Any:
        return dict(self)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class ForeignState(State):
    def __init__(
        self,
        world: World,
        core: _core.Engine,
        weights: Weights,
        optimizer: Optimizer,
        moments: Moments,
        foreign: Foreign,
    ) -> None:
        super().__init__(world, core, weights, optimizer, moments)
        self._foreign, self._lazy = foreign, dict[int, _Lazy]()

    def refresh(self) -> None:
        if not self.is_open:
            return
        self.outdate_copies()
        for index, (count, _) in enumerate(self._moments()):
            if not count:
                self._hide(index)
                self._lazy.pop(index, None)
                continue
            self._shown.setdefault(index, Shown())
            ask = partial(ForeignState._outline, weakref.proxy(self), index)
            entry = self._lazy.setdefault(index, _Lazy(ask))
            entry.known, self._entries[self._weights.params[index]] = {}, entry

    def answer(self, index: int, name: str | None) -> Tensor:
        """For any rank that asks: a piece of some state, or an entry with dtypes for its pieces."""
        state, shape = self._foreign.states.get(index, {}), self._foreign.shape(index)
        outline = {k: v.dtype if is_elementwise(k, v, shape) else v for k, v in state.items()}
        answer = outline if name is None else state.get(name)
        return from_bytes(pickle.dumps(copy_to("cpu", answer)))

    def _ask(self, index: int, name: str | None) -> list[Any]:
        answers = self._world.run(self._core.read_foreign(index, name))
        device = self._weights.sharded.device
        with PlainTensors():
            return [copy_to(device, pickle.loads(answer)) for answer in answers]

    def _outline(self, index: int) -> Entry:
        return {
            name: self._moment(index, name, value) if isinstance(value, torch.dtype) else value
            for outline in self._ask(index, None)[:1]
            for name, value in outline.items()
        }

    def read(self, key: tuple[int, str]) -> Tensor:
        pieces = self._ask(*key)
        if any(piece is None for piece in pieces):
            raise RuntimeError(f"the optimizer has dropped this {key[1]}; clone it before the step")
        whole = torch.cat([piece.flatten() for piece in pieces])
        return whole.view(self._foreign.places[key[0]].shape).to(self._weights.sharded.device)

    def _write(self, key: tuple[int, str], value: Tensor) -> None:
        self._check_alike(key[0], {key[1]: value})
        if self._foreign.owns(key[0]):
            self._foreign.states[key[0]][key[1]].copy_(self._foreign.cut(*key, value, value.dtype))

    def _check_alike(self, index: int, values: Entry) -> None:
        digests = repr(sorted((name, _digest(value)) for name, value in values.items()))
        digest = checksum(from_bytes(digests.encode()))
        self._world.run(self._core.check_foreign_write(index, int(digest)))

    def take_changes(self) -> None:
        if not self.is_open:
            return
        self.take_writes()
        # All are read before any is written, since one may stand for another's state.
        changed: dict[int, Entry] = {}
        for index, param in enumerate(self._weights.params):
            entry, lazy = self._entries.get(param), self._lazy.get(index)
            is_changed = bool(entry) if lazy is None else (lazy.is_changed() or entry is not lazy)
            if is_changed:
                own = self._shown.get(index, Shown()).moments
                changed[index] = {
                    name: v.clone() if isinstance(v, LiveTensor) and v is not own.get(name) else v
                    for name, v in (entry or {}).items()
                }
        if not changed:
            return
        counts = self._moments()
        updates = [(i, max(counts[i][0], 1) if entry else None) for i, entry in changed.items()]
        self._world.run(self._core.set_counts(updates))
        for index, entry in changed.items():
            if entry:
                self._check_alike(index, entry)
            self._replace(index, entry)
        self.refresh()

    def _replace(self, index: int, entry: Entry) -> None:
        shown, old = self._shown.get(index, Shown()), self._foreign.states.pop(index, {})
        kept = [name for name, value in entry.items() if isinstance(value, LiveTensor)]
        shown.expire([name for name in shown.moments if name not in kept])
        if entry and self._foreign.owns(index):
            with PlainTensors():
                self._foreign.states[index] = {
                    name: old[name] if name in kept else self._foreign.cut(index, name, value)
                    for name, value in entry.items()
                }


def _digest(value: Any) -> str:
    """Equal for equal values, on any rank."""

    def of_tensor(tensor: Any) -> Any:
        if isinstance(tensor, LiveTensor):
            return tensor.live.key
        if hasattr(tensor, "__tensor_flatten__"):
            return [of_tensor(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        with PlainTensors():
            return int(checksum(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)))

    return repr(tree_map_only(Tensor, of_tensor, value))

"""``optimizer.state``: filled when a script first looks, and compared before each update."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._bridge.tensors import PlainTensors, export, view
from .._params.copies import Copies
from .._params.live import Live, LiveTensor
from .._params.parameter import no_override
from .._params.weights import Weights
from .._ranks.world import World
from .foreign import Foreign


@dataclass
class _Shown:
    """What a parameter's entry held when the engine last filled it."""

    count: int = 0
    moments: dict[str, LiveTensor] = field(default_factory=dict)

    def expire(self, names: list[str]) -> None:
        for name in names:
            if (moment := self.moments.pop(name, None)) is not None:
                moment.live.expire(f"this {name} was cleared or replaced; clone it before that")


class _Pieces(dict[str, Any]):
    """A foreign optimizer's entry. It can be dropped, but only its owners know what it holds."""

    def __init__(self) -> None:
        super().__init__(sharded=True)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "this optimizer runs on each rank's pieces, so its state can only be cleared; read it "
            "with engine.local_state(), and keep it with engine.save_checkpoint"
        )

    __getitem__ = __setitem__ = __delitem__ = __contains__ = __iter__ = _refuse
    get = items = keys = values = pop = setdefault = update = _refuse


class State(Copies[tuple[int, str]]):
    def __init__(
        self,
        world: World,
        core: _core.Engine,
        weights: Weights,
        optimizer: Optimizer,
        foreign: Foreign | None,
    ) -> None:
        super().__init__()
        self._world, self._core, self._weights = world, core, weights
        self._optimizer, self._foreign = optimizer, foreign
        self._shown: dict[int, _Shown] | None = None

    @property
    def _entries(self) -> dict[Tensor, Any]:
        return vars(self._optimizer)["state"]  # type: ignore[no-any-return]

    def open(self) -> None:
        if self._shown is None:
            self._shown = {}
            self.refresh()

    def refresh(self) -> None:
        """The engine has changed the state."""
        if self._shown is None:
            return
        self.drop_copies()
        for index, (count, names) in enumerate(self._core.moments()):
            param = self._weights.params[index]
            if not count or not (names or self._foreign):
                if (gone := self._shown.pop(index, None)) is not None:
                    gone.expire(list(gone.moments))
                    self._entries.pop(param, None)
                continue
            shown = self._shown.setdefault(index, _Shown())
            shown.count = count
            if self._foreign:
                self._entries[param] = _Pieces()
                continue
            with no_override(), PlainTensors():
                like = torch.empty((), dtype=torch.float32, device=param.device).expand(param.shape)
                for name in names:
                    if name not in shown.moments:
                        shown.moments[name] = LiveTensor(Live(self, (index, name)), like)
                step = torch.tensor(float(count), dtype=torch.float64, device="cpu")
            # As in PyTorch, SGD counts no steps.
            counted = {} if names == ["momentum_buffer"] else {"step": step}
            self._entries.setdefault(param, {}).update(counted | shown.moments)

    def take_changes(self) -> None:
        """Takes over what the script has cleared, replaced or written."""
        if self._shown is None:
            return
        self.take_writes()
        counts: list[tuple[int, int | None]] = []
        values: dict[tuple[int, str], Tensor] = {}
        for index, (_, names) in enumerate(self._core.moments()):
            entry, shown = self._entries.get(self._weights.params[index]), self._shown.get(index)
            if (count := self._count(index, entry, names)) != (shown and shown.count):
                counts.append((index, count))
            for name in names if count is not None else ():
                value = entry[name]  # type: ignore[index]
                if count == 0 and name == "sum":  # the kernel adds it on the first update
                    value = value - self._initial_sum(index)
                if not (shown and value is shown.moments.get(name)):
                    values[index, name] = value.detach().clone()
        if counts:
            self._world.run(self._core.set_counts(counts))
        for index, _ in counts if self._foreign else ():
            self._foreign.reset(index)  # type: ignore[union-attr]
        for (index, name), value in values.items():
            self._write((index, name), value)
            self._shown.get(index, _Shown()).expire([name])
        if counts or values:
            self.refresh()

    def _count(self, index: int, entry: Any, names: list[str]) -> int | None:
        """The updates that an entry says its parameter has had, or ``None`` if it has no state."""
        shown = (self._shown or {}).get(index, _Shown())
        if self._foreign and entry:
            if not isinstance(entry, _Pieces):
                _Pieces()._refuse()
            return shown.count
        lacking = [name for name in names if not entry or entry.get(name) is None]
        if lacking == names:
            return None
        if lacking:
            raise RuntimeError(
                f"the optimizer's state of {self._weights.names[index]} lacks {lacking[0]}; "
                "give it zeros, or clear all of that parameter's state"
            )
        return int(entry.get("step", max(shown.count, 1)))

    def _initial_sum(self, index: int) -> float:
        param, groups = self._weights.params[index], self._optimizer.param_groups
        group = next(group for group in groups if any(p is param for p in group["params"]))
        return float(group.get("initial_accumulator_value", group.get("initial_accumulator", 0)))

    def _read(self, key: tuple[int, str]) -> Tensor:
        param = self._weights.params[key[0]]
        flat = view(self._world.run(self._core.read_moment(*key)), torch.float32)
        return flat.view(param.shape).to(param.device, copy=True)

    def _write(self, key: tuple[int, str], value: Tensor) -> None:
        self._world.run(self._core.write_moment(*key, export(value)))

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's, with whole copies of the moments."""
        self.open()
        packed = Optimizer.state_dict(self._optimizer)
        packed["state"] = {
            number: {key: v.clone() if torch.is_tensor(v) else v for key, v in entry.items()}
            for number, entry in packed["state"].items()
        }
        return packed

    def load_state_dict(self, packed: dict[str, Any]) -> None:
        """PyTorch's own would round the moments to the dtype of the weights."""
        if self._foreign:
            _Pieces()._refuse()
        self.open()
        Optimizer.load_state_dict(self._optimizer, packed | {"state": {}})
        groups = zip(packed["param_groups"], self._optimizer.param_groups, strict=True)
        params = {n: p for a, b in groups for n, p in zip(a["params"], b["params"], strict=True)}
        entries = {params[number]: dict(entry) for number, entry in packed["state"].items()}
        vars(self._optimizer)["state"] = defaultdict(dict, entries)
        self.take_changes()

"""Runs an optimizer that we have no kernel for on this rank's pieces of the masters."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from .._executors.base import Executor
from .._params.weights import Weights
from .optimizer import Group, options, original_class

Entry = dict[str, Any]


class Foreign:
    def __init__(self, optimizer: Optimizer, weights: Weights, executor: Executor) -> None:
        self._outer, self._weights, self._executor = optimizer, weights, executor
        self.places = executor.layout.params
        self.pieces: dict[int, Tensor] = {}
        # By parameter: the state of this rank's piece.
        self.states: dict[int, Entry] = {}
        self._note_settings()

    def owns(self, index: int) -> bool:
        return self.places[index].stop > self.places[index].start

    def shape(self, index: int) -> list[int]:
        """A piece keeps the parameter's shape if it is all of it."""
        place = self.places[index]
        return (
            place.shape if place.stop - place.start == place.numel else [place.stop - place.start]
        )

    def piece(self, index: int) -> Tensor:
        """What the optimizer gets in place of a parameter: a view of the master."""
        if index not in self.pieces:
            master = self._executor.piece(index, "master")
            self.pieces[index] = master.view(self.shape(index)).requires_grad_()
        return self.pieces[index]

    def cut(self, index: int, name: str, whole: Any, dtype: torch.dtype | None = None) -> Any:
        """This rank's share of some state of a whole parameter."""
        place, param = self.places[index], self._weights.params[index]
        if not is_elementwise(name, whole, place.shape):
            return copy_to(self._executor.state_device, whole)
        dtype = dtype or (torch.float32 if whole.dtype == param.dtype else whole.dtype)
        device = self._executor.state_device
        return place.of_whole(whole).to(device, dtype, copy=True).view(self.shape(index))

    def changes(self) -> list[str]:
        """For each group, the settings that the script has changed since the last step."""
        groups = [_settings(group) for group in self._outer.param_groups]
        return [
            json.dumps({key: value for key, value in now.items() if was.get(key, value) != value})
            for now, was in zip(groups, self._settings + groups, strict=False)
        ]

    def _note_settings(self) -> None:
        self._settings = [_settings(group) for group in self._outer.param_groups]

    def step(self, params: list[int], grad_scale: float, updaters: list[dict[str, Any]]) -> None:
        # A rank that is out of batches no longer runs the script that changes the settings.
        for group, updater in zip(self._outer.param_groups, updaters, strict=True):
            rate, changes = updater["Foreign"]["lr"], json.loads(updater["Foreign"]["changes"])
            group.update({k: tuple(v) if isinstance(v, list) else v for k, v in changes.items()})
            if rate is not None and rate != float(group["lr"]):
                group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
        with torch.inference_mode(False), torch.no_grad():
            owned = [self.piece(index) for index in params if self.owns(index)]
            for index, piece in zip(filter(self.owns, params), owned, strict=True):
                piece.grad = self._executor.piece(index, "grad").mul_(grad_scale).view_as(piece)
            with self._on_pieces() as inner:
                if owned:
                    step(inner)
        for piece in owned:
            piece.grad = None

    def call(self, method: str, *args: Any, **kwargs: Any) -> tuple[Any, dict[int, Tensor]]:
        """Runs another method of the optimizer. Returns its result, and the pieces it wrote."""
        with torch.inference_mode(False), torch.no_grad(), self._on_pieces() as inner:
            versions = {index: piece._version for index, piece in self.pieces.items()}
            result = getattr(inner, method)(*args, **kwargs)
        return result, {
            i: piece for i, piece in self.pieces.items() if piece._version != versions[i]
        }

    @contextmanager
    def _on_pieces(self) -> Iterator[Optimizer]:
        """The script's optimizer with pieces for parameters. Its other changes are passed back."""
        outer, index_of = self._outer, self._weights.index_of
        inner, entries = blank_copy(outer), vars(outer)["state"]
        inner.state.update(shared_state(outer))
        for own, group in zip(inner.param_groups, outer.param_groups, strict=True):
            indices = [index_of.get(id(param), -1) for param in group["params"]]
            kept = [nth for nth, i in enumerate(indices) if i in self.pieces or i in self.states]
            own.update({key: [group[key][nth] for nth in kept] for key in lists(outer, group)})
            own["params"] = [self.piece(indices[nth]) for nth in kept]
            for nth, piece in zip(kept, own["params"], strict=True):
                vars(piece).update(attributes(group["params"][nth]))
                if indices[nth] in self.states:
                    inner.state[piece] = self.states[indices[nth]]
        yield inner
        self.states |= {i: inner.state[p] for i, p in self.pieces.items() if p in inner.state}
        entries.update(shared_state(inner))
        vars(outer).update(fields(inner))
        for own, group in zip(inner.param_groups, outer.param_groups, strict=True):
            cut = lists(outer, group)
            group.update({key: value for key, value in own.items() if key not in cut})
        self._note_settings()


def is_elementwise(name: str, value: Any, shape: list[int]) -> bool:
    """Whether some state has a number for each element of its parameter, or of its piece."""
    is_plain = isinstance(value, Tensor) and not hasattr(value, "__tensor_flatten__")
    return is_plain and name != "step" and list(value.shape) == shape


def copy_to(device: torch.device | str, value: Any) -> Any:
    """Counts stay where they are. A tensor subclass goes by its parts, so it needs no dispatch."""

    def of_tensor(tensor: Any) -> Any:
        if not hasattr(tensor, "__tensor_flatten__"):
            return tensor.to(device if tensor.dim() else tensor.device, copy=True)
        names, context = tensor.__tensor_flatten__()
        parts = {name: of_tensor(getattr(tensor, name)) for name in names}
        return tensor.__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())

    return tree_map_only(Tensor, of_tensor, value)


def shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    """What some optimizers keep in ``state`` under a name, and not under a parameter."""
    return {k: value for k, value in vars(optimizer)["state"].items() if not torch.is_tensor(k)}


def lists(optimizer: Optimizer, group: Group) -> list[str]:
    """The keys of a group that have an item for each parameter."""
    found = [key for key, value in group.items() if isinstance(value, list)]
    count = len(group["params"])
    return [key for key in found if key not in optimizer.defaults and len(group[key]) == count]


def _settings(group: Group) -> Group:
    def is_plain(value: Any) -> bool:
        if type(value) is tuple:
            return all(isinstance(item, int | float) for item in value)
        return value is None or isinstance(value, int | float | str)

    return {key: value for key, value in group.items() if key != "lr" and is_plain(value)}


def step(optimizer: Optimizer) -> None:
    """Without the step hooks, which are for the script's own optimizer."""
    method: Any = type(optimizer).step
    (method.__wrapped__ if getattr(method, "hooked", False) else method)(optimizer)


def attributes(param: Tensor) -> dict[str, Any]:
    """What a script has noted on a parameter for its optimizer, such as a factor for the rate."""
    return {key: value for key, value in vars(param).items() if key != "_zeroshard"}


def fields(optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer's attributes, apart from its groups, its state and what was attached to it."""
    apart = ("param_groups", "state", "step", "_engine")
    return {key: value for key, value in vars(optimizer).items() if key not in apart}


def blank_copy(optimizer: Optimizer) -> Optimizer:
    """The same optimizer with no parameters. Its constructor's arguments are unknown."""
    blank = object.__new__(original_class(optimizer))
    vars(blank).update(fields(optimizer))
    blank.param_groups = [options(group) | {"params": []} for group in optimizer.param_groups]
    blank.state = defaultdict(dict)
    return blank

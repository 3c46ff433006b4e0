"""Runs an optimizer that we have no kernel for on this rank's pieces of the masters."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from .. import _core
from .._executors.base import Executor
from .._params import marks
from .._params.weights import Weights
from .optimizer import Group, options, original_class
from .reductions import Reductions

Entry = dict[str, Any]
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class Foreign:
    def __init__(
        self, optimizer: Optimizer, core: _core.Engine, weights: Weights, executor: Executor
    ) -> None:
        self._outer, self._core, self._weights, self._executor = optimizer, core, weights, executor
        self.name = type(optimizer).__name__
        # For the optimizer's `step`, from the script's call.
        self.arguments: dict[str, Any] = {}
        self._stand_ins, self._idle_states = dict[int, Tensor](), dict[int, Entry]()
        # A trial can't tell what an unknown optimizer will do later, or under other settings.
        is_known = original_class(optimizer).__module__.startswith("torch.optim.")
        self._may_be_cut = executor.layout.group_size > 1 and not is_known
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
        if not params:
            return
        watch = Reductions()
        with torch.inference_mode(False), torch.no_grad():
            for index in params:
                if self.owns(index):
                    piece, grad = self.piece(index), self._executor.piece(index, "grad")
                    piece.grad = grad.mul_(grad_scale).view_as(piece)
                else:
                    stand_in = self._stand_in(index).fill_(1)
                    stand_in.grad = torch.ones_like(stand_in)
            cuts = {self._executor.layout.buckets[self.places[i].bucket].cut for i in params}
            is_watched = self._may_be_cut and cuts & {"flat", "tensor"}
            with self._on_pieces() as inner, watch if is_watched else nullcontext():
                step(inner, **self.arguments)
        for piece in (*self.pieces.values(), *self._stand_ins.values()):
            piece.grad = None
        if watch.found:
            raise RuntimeError(
                f"{type(inner).__name__} has begun to call {watch.found} on pieces of parameters, "
                'so this step is wrong; set zeroshard.layout to "whole", and resume'
            )

    def _stand_in(self, index: int) -> Tensor:
        """For a parameter that this rank has no master of. With it, the optimizer counts and
        numbers its parameters alike on every rank."""
        if index not in self._stand_ins:
            shape, device = [1] * len(self.places[index].shape), self._executor.state_device
            ones = torch.ones(shape, dtype=torch.float32, device=device)
            self._stand_ins[index] = ones.requires_grad_()
        return self._stand_ins[index]

    def start(self, index: int, entry: Entry) -> None:
        """Takes the state that the constructor gave a whole parameter."""
        if self.owns(index):
            self.states[index] = {name: self.cut(index, name, v) for name, v in entry.items()}
            return
        shape, ones = self.places[index].shape, self._stand_in(index).detach()
        self._idle_states[index] = {
            name: ones.to(v.dtype, copy=True) if is_elementwise(name, v, shape) else v
            for name, v in entry.items()
        }

    def call(self, method: str, *args: Any, **kwargs: Any) -> tuple[Any, dict[int, Tensor]]:
        """Runs another method of the optimizer. Returns its result, and the pieces it wrote."""
        with torch.inference_mode(False), torch.no_grad(), self._on_pieces() as inner:
            versions = {index: piece._version for index, piece in self.pieces.items()}
            result = getattr(inner, method)(*args, **kwargs)
        return result, {i: p for i, p in self.pieces.items() if p._version != versions[i]}

    @contextmanager
    def _on_pieces(self) -> Iterator[Optimizer]:
        """The script's optimizer with pieces for parameters. Its other changes are passed back."""
        outer, params, index_of = self._outer, self._weights.params, self._weights.index_of
        counts = self._core.moments()
        inner, pieces = blank_copy(outer), dict[int, Tensor]()
        inner.state.update(shared_state(outer))
        for own, group in zip(inner.param_groups, outer.param_groups, strict=True):
            for param in group["params"]:
                if (index := index_of.get(id(param))) is None or self.places[index].raw:
                    own["params"].append(param)
                    continue
                is_real = index in self.pieces or (index in self.states and counts[index][0] > 0)
                pieces[index] = piece = self.piece(index) if is_real else self._stand_in(index)
                own["params"].append(piece)
                vars(piece).update(attributes(param))
                if index in (states := self.states if is_real else self._idle_states):
                    inner.state[piece] = states[index]
        held = [(piece, piece.data) for piece in self.pieces.values()]
        swap_fields(inner, [(params[index], piece) for index, piece in pieces.items()])
        yield inner
        swap_fields(inner, [(piece, params[index]) for index, piece in pieces.items()])
        for piece, data in held:
            rebind(piece, data)
        for index, piece in pieces.items():
            if piece in inner.state:
                (self.states if index in self.pieces else self._idle_states)[index] = inner.state[
                    piece
                ]
        vars(outer)["state"].update(shared_state(inner))
        vars(outer).update(fields(inner))
        for own, group in zip(inner.param_groups, outer.param_groups, strict=True):
            group.update(options(own))
        self._note_settings()


def rebind(piece: Tensor, data: Tensor) -> None:
    """After ``piece.data = value``, which would part it from the master."""
    if piece.data_ptr() != data.data_ptr():
        piece.data = data.copy_(piece.data)
        torch.autograd.graph.increment_version(piece)


def swap_fields(optimizer: Optimizer, pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Some optimizers keep parameters, or their ids, in sets and dicts of their own."""
    tensors = {id(old): new for old, new in pairs}

    def swap(value: Any) -> Any:
        if isinstance(value, dict | list | tuple | set | frozenset):
            old = list(value.items()) if isinstance(value, dict) else list(value)
            new = [swap(item) for item in old]
            if all(a is b for a, b in zip(old, new, strict=True)):
                return value
            if not isinstance(value, dict):
                return type(value)(new)
            (swapped := copy.copy(value)).clear()
            swapped.update(new)
            return swapped
        if type(value) is int:
            return id(tensors[value]) if value in tensors else value
        return tensors.get(id(value), value)

    vars(optimizer).update({key: swap(value) for key, value in fields(optimizer).items()})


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


def _settings(group: Group) -> Group:
    def is_plain(value: Any) -> bool:
        if type(value) is tuple:
            return all(isinstance(item, int | float) for item in value)
        return value is None or isinstance(value, int | float | str)

    return {key: value for key, value in group.items() if key != "lr" and is_plain(value)}


def step(optimizer: Optimizer, **arguments: Any) -> None:
    """Without the step hooks, which are for the script's own optimizer."""
    if isinstance(optimizer, torch.optim.Adagrad):
        _start_adagrad(optimizer)
    method: Any = type(optimizer).step
    (method.__wrapped__ if getattr(method, "hooked", False) else method)(optimizer, **arguments)


def _start_adagrad(optimizer: Optimizer) -> None:
    """In older versions of PyTorch, only its constructor makes a parameter's state."""
    for group in optimizer.param_groups:
        for param in (p for p in group["params"] if p.grad is not None and not optimizer.state[p]):
            count = torch.zeros((), device=param.device if group.get("fused") else "cpu")
            start = torch.full_like(param, group["initial_accumulator_value"])
            optimizer.state[param].update(step=count, sum=start)


def attributes(param: Tensor) -> dict[str, Any]:
    """What a script has noted on a parameter for its optimizer, such as a factor for the rate."""
    ours = ("_zeroshard", *marks.NAMES)
    return {key: value for key, value in vars(param).items() if key not in ours}


def fields(optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer's attributes, apart from its groups, its state and what was attached to it."""
    apart = ("param_groups", "state", "step", "_engine", "_updating", *_HOOKS)
    return {key: value for key, value in vars(optimizer).items() if key not in apart}


def blank_copy(optimizer: Optimizer) -> Optimizer:
    """The same optimizer with no parameters. Its constructor's arguments are unknown."""
    blank = object.__new__(original_class(optimizer))
    vars(blank).update(fields(optimizer) | {name: {} for name in _HOOKS})
    blank.param_groups = [options(group) | {"params": []} for group in optimizer.param_groups]
    blank.state = defaultdict(dict)
    return blank

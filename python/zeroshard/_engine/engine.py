"""The engine that ``initialize`` returns: the calls of a DeepSpeed training loop."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils._pytree import tree_map_only

from .._bridge.libraries import standing_in
from .._bridge.tensors import DTYPES, view
from .._fp8.attach import detach
from .._optim import optimizer as _optimizer
from .._params import state_dict as _state_dict
from .._params.construction import Construction
from .._params.weights import Weights
from .._ranks.endings import say
from .compiling import Compiling
from .loader import Loader, StreamLoader
from .parking import Parking
from .parts import Parts
from .stepping import Stepping


class Engine(Stepping, Compiling, Parking, nn.Module):
    """A model whose training state is sharded over the ranks. ``initialize`` makes one.

    Attributes that it lacks are looked up on the model.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        scheduler: Any,
        loader: Loader | StreamLoader | None,
        group: dist.ProcessGroup,
        parts: Parts,
    ) -> None:
        nn.Module.__init__(self)
        self.module = model
        self.optimizer, self.lr_scheduler = optimizer, scheduler
        self.training_dataloader = loader
        self.process_group = group
        self.config: dict[str, Any] = parts.config.document()
        self.micro_steps = 0
        self.skip_reason: str | None = None
        """Why the last step left the weights as they were, if it did."""
        self._live: Parts | None = parts
        parts.weights.engine = self
        self._grad_norm: float | None = None
        self._step_applied = False
        self._steps_scheduler = True
        if optimizer is not None:
            for each in self._updating:
                _optimizer.attach(each, self, len(self._optimizers) > 1)
            vars(model)["zero_grad"] = _zero_grad_of(model, self)
        self._unmarked = set()
        self._has_rescue = optimizer is not None and "rescue" in parts.settings
        if self._has_rescue:
            parts.world.on_failure(self._rescue)
            parts.forward.on_begin = weakref.WeakMethod(self._before_forward)

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("_"):
            return super().__getattr__(name)
        if standing_in() and not hasattr(self.module, name):
            raise AttributeError(
                f"zeroshard is standing in for DeepSpeed, and its engine has no {name}; nor has "
                f"{type(self.module).__name__}"
            )
        value = getattr(self.module, name)
        # As one pass, so that a rank that is done serves those that are still decoding.
        return partial(self._call_whole, value) if name == "generate" else value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model. With ``fp16.auto_cast``, float inputs are cast first."""
        settings = self._parts.settings
        if settings["auto_cast"]:
            dtype = DTYPES[settings["precision"]]
            args, kwargs = tree_map_only(
                Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
            )
        return self._call_whole(self.module, *args, **kwargs)

    def _call_whole(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._parts.forward.autocast():
            return self._parts.forward.call(function, *args, **kwargs)

    def backward(
        self,
        loss: Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
        *,
        weight: float | Tensor | None = None,
    ) -> Tensor:
        """Adds the gradients of ``loss`` to the coming step, and returns the loss's share of it.

        A step is the mean over ranks and micro-batches. With ``weight``, such as the number of
        tokens that ``loss`` is the mean of, it is the weighted mean. ``scale_wrt_gas=False`` says
        that the caller has already divided by the accumulation.
        """
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"backward needs a loss of one element, but got {got}")
        _ = self._updating  # there must be an optimizer
        weight = None if weight is None else float(weight)
        self._parts.backward.run(loss, weight, not scale_wrt_gas, retain_graph=retain_graph)
        return loss / self.gradient_accumulation_steps() if scale_wrt_gas else loss

    def no_sync(self) -> AbstractContextManager[None]:
        """Changes nothing: the engine already reduces as seldom as the stage allows."""
        return nullcontext()

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """From now on the caller says whether a ``step`` ends the window."""
        self._parts.core.set_boundary(bool(is_boundary))

    def state_dict(self, *args: Any, rank0_only: bool = False, **kwargs: Any) -> Any:
        """The plain model's state dict on the CPU, with fp32 masters. Every rank must call it.

        With ``rank0_only``, the other ranks get an empty one and are spared the memory.
        """
        keep = not rank0_only or self._parts.world.rank == 0
        state = _state_dict.gather(self.module, self._parts.weights, keep)
        # As part of a larger module's.
        into = kwargs.get("destination", OrderedDict())
        into.update({kwargs.get("prefix", "") + key: value for key, value in state.items()})
        return into

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> _IncompatibleKeys:
        """Loads a plain model's state dict. Every rank must call it with the same values."""
        return _state_dict.load(self.module, self._parts.weights, state_dict, strict)

    def local_state(self) -> dict[str, dict[str, Tensor]]:
        """Copies of this rank's flat pieces: ``{name: {"weight", "grad", "exp_avg", ...}}``.

        What the rank doesn't hold is absent. It doesn't communicate.
        """
        parts, state = self._parts, {}
        for index, name in enumerate(parts.weights.names):
            buffers = parts.world.run(parts.core.local_state(index))
            if pieces := {kind: view(buffer, torch.float32) for kind, buffer in buffers.items()}:
                state[name] = pieces
            for foreign in parts.foreign:
                own = foreign.states.get(index, {}).items()
                pieces |= {k: v.flatten().cpu().clone() for k, v in own if torch.is_tensor(v)}
        return state

    def memory_report(self) -> dict[str, Any]:
        """The bytes that this rank holds by kind and by place, and their ``peak``."""
        parts = self._parts
        states = [state for foreign in parts.foreign for state in foreign.states.values()]
        own = sum(v.nbytes for state in states for v in state.values() if torch.is_tensor(v))
        report = parts.core.memory_report()
        for key in ("moments", "host" if parts.executor.offloaded else "device", "peak"):
            report[key] += own
        return report

    def destroy(self) -> None:
        """Frees the engine, and leaves a plain model with whole weights. All ranks must call it.

        A DeepSpeed job's model at stage 3 stays sharded, as under ``zero.Init``.
        """
        self._destroy({}, stays_sharded=standing_in())

    def _destroy(self, dtypes: Mapping[str, torch.dtype], stays_sharded: bool = False) -> None:
        """The weights stay in the compute dtype, unless ``dtypes`` has their name."""
        if self._live is None:
            return
        # As in a `finally` block.
        if self._has_rescue and sys.exc_info()[1] is not None and (outcome := self._rescue()):
            say(outcome)
        self.wait_for_checkpoint()
        self._live.backward.gradients.forget()
        holder = None
        if stays_sharded and self._live.weights.sharded.handles:
            holder = Construction(self.process_group, self._live.settings, None)
        self._live.weights.give_back(dtypes, holder)
        detach(self.module)
        for handle in self._live.hooks:
            handle.remove()
        if self.optimizer is not None:
            for each in self._updating:
                _optimizer.detach(each.optimizer, each.has_state())
            del vars(self.module)["zero_grad"]
        self._live = None


def engines_of(model: nn.Module) -> list[Engine]:
    """Those that have any of its parameters."""
    owners = (Weights.owners.get(id(param)) for param in model.parameters())
    return list({owner.engine: None for owner in owners if owner and owner.engine is not None})


def _zero_grad_of(model: nn.Module, engine: Engine) -> MethodType:
    """The model's ``zero_grad`` must spare the micro-batches that have had their ``step``."""

    def zero_grad(module: nn.Module, set_to_none: bool = True) -> None:
        if module is model:  # and not a deep copy of it
            engine.zero_grad(set_to_none)
            engine._parts.backward.gradients.hide()
        type(module).zero_grad(module, set_to_none)

    return MethodType(zero_grad, model)

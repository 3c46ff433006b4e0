"""The engine that ``initialize`` returns: the calls of a DeepSpeed training loop."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils._pytree import tree_map_only

from .._bridge.fetch import Fetch
from .._bridge.libraries import standing_in
from .._bridge.tensors import DTYPES, view
from .._fp8.attach import detach
from .._optim import optimizer as _optimizer
from .._optim.updating import Updating
from .._params import state_dict as _state_dict
from .._params.construction import Construction
from .._params.weights import Weights
from .._ranks import endings
from .compiling import Compiling
from .loader import Loader, StreamLoader
from .parking import Parking
from .parts import Parts
from .rescue import Rescuing


class Engine(Rescuing, Compiling, Parking, nn.Module):
    """A model whose training state is sharded over the ranks. ``initialize`` makes one.

    Attributes that it lacks are looked up on the model.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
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
        self._steps_scheduler, self._keeps_gradients = True, False
        if optimizer is not None:
            _optimizer.attach(optimizer, self)
            vars(model)["zero_grad"] = _zero_grad_of(model, self)
        self._has_rescue = optimizer is not None and "rescue" in parts.settings
        if self._has_rescue:
            parts.world.on_failure(self._rescue)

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
        return partial(self._parts.forward.call, value) if name == "generate" else value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model. With ``fp16.auto_cast``, float inputs are cast first."""
        settings = self._parts.settings
        if settings["auto_cast"]:
            dtype = DTYPES[settings["precision"]]
            args, kwargs = tree_map_only(
                Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
            )
        return self._parts.forward.call(self.module, *args, **kwargs)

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
        self._need_optimizer()
        weight = None if weight is None else float(weight)
        self._parts.backward.run(loss, weight, not scale_wrt_gas, retain_graph=retain_graph)
        return loss / self.gradient_accumulation_steps() if scale_wrt_gas else loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch, and at the end of an accumulation window updates the weights.

        The scheduler is then stepped, with ``lr_kwargs``, unless the update was skipped.
        """
        try:
            self._advance(False, lr_kwargs or {})
        finally:
            if self._live is not None and not self._keeps_gradients:
                self._parts.backward.gradients.drop_spent()

    def _step_optimizer(self) -> None:
        count = self.gradient_accumulation_steps()
        if (
            self._parts.backward.plain_passes == count > 1
            and not self.is_gradient_accumulation_boundary()
        ):
            raise RuntimeError(
                f"optimizer.step came after {count} backward passes, but with "
                f"gradient_accumulation_steps {count} it ends just one micro-batch; set that to 1 "
                "if the loop accumulates by itself, or else call engine.step"
            )
        self._keeps_gradients = True
        try:
            self.step()
        finally:
            self._keeps_gradients = False

    @property
    def _updating(self) -> Updating:
        assert self._parts.updating is not None
        return self._parts.updating

    @contextmanager
    def join(self) -> Iterator[None]:
        """Lets ranks run out of batches at different times.

        A rank that leaves the block takes part in the others' steps until all have left, and a
        last, partial window is then applied. A step divides by the accumulation times the ranks
        that contributed to it.
        """
        yield
        while self._advance(True, {}):
            pass
        self._parts.backward.gradients.drop_spent()

    def _advance(self, joined: bool, lr_kwargs: dict[str, Any]) -> bool:
        """Returns whether the ranks took a step."""
        with endings.in_one_piece() if self._has_rescue else nullcontext():
            has_stepped = self._take_step(joined, lr_kwargs)
            self.micro_steps += not joined
            if has_stepped and self._has_rescue:
                self._mark_step()
        return has_stepped

    def _take_step(self, joined: bool, lr_kwargs: dict[str, Any]) -> bool:
        self._need_optimizer()
        parts = self._parts
        run, timed, core = parts.world.run, parts.world.timed, parts.core
        parts.backward.abandon()
        ends = joined or self.is_gradient_accumulation_boundary()
        if ends and not joined:
            _optimizer.run_hooks(self.optimizer, before=True)
        parts.backward.take_assigned()
        losses, self._step_applied, parts.backward.plain_passes = [], False, 0
        if ends:
            self._updating.untrained()
            parts.backward.gradients.spend()
        if ends or parts.fp8 is not None:
            get_losses = parts.backward.take_losses(fetch := Fetch())
            if ends:
                parts.executor.measure_early(fetch)
            parts.sync(True, fetch)
            parts.weights.sharded.release_all()
            losses = get_losses()
        if parts.fp8 is not None:
            parts.fp8.push()
        with timed("norm"):
            update = run(core.begin_step(joined, losses))
        if parts.fp8 is not None:
            parts.weights.sharded.changed([])  # the scales have, and with them what was cast
        if update is None:
            return False
        with timed("update"):
            self._updating.step(*update)
            run(core.update())
        with timed("publish"):
            self._grad_norm, self.skip_reason = run(core.finish_step())
        parts.weights.changed(update[0])
        self._step_applied = self.skip_reason is None
        self._updating.state.refresh()
        parts.backward.gradients.show_spent()
        _optimizer.run_hooks(self.optimizer, before=False)
        # The script steps such a scheduler itself, unless it gives us the metric.
        lacks_metric = isinstance(self.lr_scheduler, ReduceLROnPlateau) and not lr_kwargs
        is_ours = self._steps_scheduler and self.lr_scheduler is not None and not lacks_metric
        if self._step_applied and is_ours:
            self.lr_scheduler.step(**lr_kwargs)
        return True

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients made since the last ``step``. A usual loop doesn't need it."""
        backward = self._parts.backward
        if self._parts.world.run(self._parts.core.zero_grad()):
            backward.take_losses(Fetch())
            backward.gradients.spend()
            backward.gradients.show_spent()
            backward.plain_passes = 0
        backward.gradients.zero(set_to_none)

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
            if parts.foreign is not None:
                own = parts.foreign.states.get(index, {}).items()
                pieces |= {k: v.flatten().cpu().clone() for k, v in own if torch.is_tensor(v)}
        return state

    def memory_report(self) -> dict[str, Any]:
        """The bytes that this rank holds by kind and by place, and their ``peak``."""
        parts, own = self._parts, 0
        if parts.foreign is not None:
            states = parts.foreign.states.values()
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
            _optimizer.detach(self.optimizer, self._updating.has_state())
            del vars(self.module)["zero_grad"]
        self._live = None

    def _need_optimizer(self) -> None:
        if self.optimizer is None:
            raise RuntimeError(
                "this engine has no optimizer; pass one to initialize, or name one in the config"
            )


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

"""Sees forward passes start and end, however the model or its parts are called."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from . import _core
from ._backward import Backward
from ._output import Output
from ._saved import saving_handles
from ._sharded import Slot, in_backward
from ._timing import labelled
from ._weights import Weights
from ._world import World


class Forward:
    def __init__(
        self, world: World, core: _core.Engine, weights: Weights, backward: Backward
    ) -> None:
        self._world, self._core, self._backward = world, core, backward
        self._store = weights.store
        self._entered: list[object] = []
        self._contexts = ExitStack()

    def hook(self, model: nn.Module) -> list[RemovableHandle]:
        """Hooks the model, and each part of it that has sharded parameters."""
        slots = {id(slot.param): slot for slot in self._store.slots.values()}
        handles = []
        for module in model.modules():
            has_slots = any(id(param) in slots for param in module.parameters())
            if (has_slots or module is model) and not isinstance(module, torch.jit.ScriptModule):
                own = [slots[id(p)] for p in module.parameters(recurse=False) if id(p) in slots]
                # An FP8 layer gathers its weight itself, as one byte an element.
                own = [slot for slot in own if slot.fp8_group is None]
                before, after = self._hooks(module, own)
                handles.append(module.register_forward_pre_hook(before, prepend=True))
                handles.append(module.register_forward_hook(after, always_call=True))
        return handles

    def _hooks(self, module: nn.Module, own: list[Slot]) -> tuple[Callable[..., None], ...]:
        """Plain functions, so that a deep copy of the model doesn't copy the engine with it."""

        @torch.compiler.disable
        def before(called: nn.Module, args: object) -> None:
            if called is module:
                self.enter(module)
                # Extensions get a module's own weights without passing through Python.
                if own:
                    self._store.use(own)

        @torch.compiler.disable
        def after(called: nn.Module, args: object, output: object) -> None:
            if called is module:
                self.leave(module, output)

        return before, after

    def enter(self, caller: object) -> None:
        if in_backward():  # a recomputation
            self._backward.notice()
            return
        if not self._entered:
            self._backward.abandon()
            self._world.switch("forward")
            self._contexts.enter_context(labelled("forward"))
            self._store.turn("forward")
            if self._store.slots:
                self._contexts.enter_context(saving_handles())
            if self._backward.context is not None:
                self._contexts.enter_context(self._backward.context())
        self._entered.append(caller)

    def leave(self, caller: object, output: object) -> None:
        if in_backward() or not self._entered or self._entered[-1] is not caller:
            return
        self._entered.pop()
        if self._entered:
            return
        self._contexts.close()
        tracked = [
            t for t in tree_leaves(output) if isinstance(t, Tensor) and t.grad_fn is not None
        ]
        self._store.turn("idle", keep=bool(tracked))
        for tensor in tracked:
            tensor.register_hook(self._backward.notice)
        if self._backward.must_run_it:
            Output.mark(tracked, self._backward.run_plain)
        self._world.switch("other")
        self._world.run(self._core.leave_forward())

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs ``function`` as one pass, however many modules it calls."""
        token, output = object(), None
        depth = len(self._entered)
        self.enter(token)
        try:
            output = function(*args, **kwargs)
            return output
        finally:
            # PyTorch calls no hook after Ctrl-C.
            del self._entered[depth + 1 :]
            self.leave(token, output)

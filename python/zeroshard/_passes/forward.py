"""Sees forward passes start and end, however the model or its parts are called."""

import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from .. import _core
from .._params.handle import EngineHandle
from .._params.saved import saving_by_reference
from .._params.sharded import in_backward
from .._params.weights import Weights
from .._ranks import ctrl_c
from .._ranks.world import World
from .autocast import PassAutocast
from .backward import Backward
from .compiled import Borders, compiler_is_on, untraced
from .output import Output


class _Hook(partial[None]):
    """A copy of the model has nothing to do with the engine."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        return _ignore

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "a model that belongs to an engine can't be pickled; save engine.state_dict(), or call "
            "engine.save_16bit_model or engine.save_checkpoint"
        )


def _ignore(*_: object) -> None:
    pass


def _module_call() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not nn.Module._call_impl.__code__:
        frame = frame.f_back
    return frame


def _is_running(frame: FrameType) -> bool:
    try:
        frame.clear()
    except RuntimeError:
        return True
    return False


class Forward:
    def __init__(
        self,
        world: World,
        core: _core.Engine,
        weights: Weights,
        backward: Backward,
        autocast: torch.dtype | None,
    ) -> None:
        kind = weights.sharded.device.type
        self._autocast = None if autocast is None else PassAutocast(kind, autocast)
        self._world, self._core, self._backward = world, core, backward
        self._sharded = weights.sharded
        self.on_begin: Callable[[], Callable[[], None] | None] = lambda: None
        self._entered: list[object] = []
        # A frame that runs at least as long as the pass.
        self._within: FrameType | None = None
        self._is_over = False
        self._contexts = ExitStack()
        self._borders: Borders | None = None
        world.pass_enders[self] = backward.forward_ender = weakref.WeakMethod(self.end_if_left)

    def hook(self, model: nn.Module) -> list[Any]:
        """Hooks the model, and each part of it that has sharded parameters.

        Returns what to ``remove()`` to undo that.
        """
        sharded = {id(handle.param): handle for handle in self._sharded.handles.values()}
        hooks: dict[nn.Module, tuple[RemovableHandle, RemovableHandle]] = {}
        for module in model.modules():
            has_sharded = any(id(param) in sharded for param in module.parameters())
            if (has_sharded or module is model) and not isinstance(module, torch.jit.ScriptModule):
                own = [sharded[id(p)] for p in module.parameters(recurse=False) if id(p) in sharded]
                # An FP8 layer gathers its weight itself, as one byte an element.
                own = [handle for handle in own if handle.fp8_gather is None]
                before, after = self._hooks(module, own, module is model)
                before = self._noticing_compiler(before) if module is model else before
                hooks[module] = (
                    module.register_forward_pre_hook(before, prepend=True),
                    module.register_forward_hook(after, always_call=True),
                )
        self._borders = Borders(model, hooks, self._sharded, self.call)
        return [self._borders, *(hook for pair in hooks.values() for hook in pair)]

    def _noticing_compiler(self, before: Callable[..., None]) -> Callable[..., None]:
        """``torch.compile`` around the whole model leaves no other trace on it."""

        @untraced
        def notice(called: nn.Module, args: object) -> None:
            if compiler_is_on() and self._borders is not None:
                self._borders.around_blocks()
            before(called, args)

        return _Hook(notice)

    def _hooks(
        self, module: nn.Module, own: list[EngineHandle], is_root: bool
    ) -> tuple[Callable[..., None], ...]:
        @torch.compiler.disable
        def before(called: nn.Module, args: object) -> None:
            if called is module:
                self.enter(module, is_root)
                # Extensions get a module's own weights without passing through Python.
                if own:
                    self._sharded.use(own)

        @torch.compiler.disable
        def after(called: nn.Module, args: object, output: object) -> None:
            if called is module:
                self.leave(module, output)

        return _Hook(before), _Hook(after)

    def autocast(self) -> AbstractContextManager[object]:
        """The config's, which is for calls of the whole model."""
        self._end_if_left()
        return nullcontext() if self._autocast is None else self._autocast.block()

    def enter(self, caller: object, casts: bool = False, within: FrameType | None = None) -> None:
        """``within`` lasts longer than the call. The default is the nearest call of a module."""
        if in_backward():  # a recomputation
            self._backward.notice()
            return
        self.end_if_left()
        if not self._entered:
            self._is_over, self._within = False, within or _module_call()
            ctrl_c.held_during(self._begin, caller, casts)
        else:
            self._entered.append(caller)

    def _begin(self, caller: object, casts: bool) -> None:
        self._entered.append(caller)
        if (begin := self.on_begin()) is not None:
            begin()
        if self._borders is not None:
            self._borders.around_compiled()
        self._sharded.before_release()
        self._world.run(self._core.begin_forward())
        self._contexts.enter_context(self._world.timed("forward"))
        if self._sharded.handles:
            self._contexts.enter_context(saving_by_reference())
        if casts and self._autocast is not None:
            self._contexts.callback(self._autocast.leave)
            self._autocast.enter()
        if self._backward.context is not None:
            self._contexts.enter_context(self._backward.context())

    def leave(self, caller: object, output: object) -> None:
        if in_backward() or not self._entered or self._entered[-1] is not caller:
            return
        if len(self._entered) > 1:
            self._entered.pop()
        else:
            ctrl_c.held_during(self._end, output)

    def _end(self, output: object) -> None:
        """If this is cut short, it may be called again."""
        self._is_over, self._within = True, None
        self._contexts.close()
        tracked = [
            t for t in tree_leaves(output) if isinstance(t, Tensor) and t.grad_fn is not None
        ]
        for tensor in tracked:
            tensor.register_hook(self._backward.notice)
        if self._backward.must_run_it:
            Output.mark(tracked, self._backward.run_plain)
        self._sharded.before_release()
        self._world.run(self._core.end_forward(keep=bool(tracked)))
        self._entered = []

    def end_if_left(self) -> None:
        """PyTorch calls no hook after Ctrl-C, so the end of that pass shows only later."""
        if in_backward():
            return
        if self._entered and (self._is_over or (self._within and not _is_running(self._within))):
            self._end(None)
        if not self._entered and self._autocast is not None:
            self._autocast.leave()

    _enter, _leave = torch.compiler.disable(enter), torch.compiler.disable(leave)
    _end_if_left = torch.compiler.disable(end_if_left)

    @untraced
    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs ``function`` as one pass, however many modules it calls."""
        self._end_if_left()
        token, depth = object(), len(self._entered)
        try:
            self._enter(token, within=sys._getframe())
            output = function(*args, **kwargs)
            del self._entered[depth + 1 :]
            self._leave(token, output)
        except BaseException:
            del self._entered[depth + 1 :]
            with suppress(_core.RanksError):
                self._leave(token, None)
            raise
        return output

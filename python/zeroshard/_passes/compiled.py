"""Keeps the engine out of compiled code, by putting a border around each compiled module.

Outside a border, the engine hears of the call and gathers the weights. Inside, the module has
plain tensors and none of our hooks, so the compiler sees what it would without an engine.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.utils import counters
from torch.utils.hooks import RemovableHandle

from .._params.loan import Borrower, Loan
from .._params.parameter import ShardedParameter
from .._params.sharded import ShardedParams
from .blocks import blocks, original
from .output import Output

_Function = TypeVar("_Function", bound=Callable[..., Any])
_IN_PLACE = "_compiled_call_impl"  # what `Module.compile` sets, and `Module.__call__` prefers

# The classes whose calls had a graph break. Code that isn't compiled can write without a trace.
_broken: WeakSet[type] = WeakSet()


def untraced(function: _Function) -> _Function:
    """The compiler leaves ``function`` alone, but not what it calls."""
    return torch.compiler.disable(function, recursive=False)  # type: ignore[no-any-return]


@untraced
def compiler_is_on() -> bool:
    """Whether the compiler would take up a Python function that is called now."""
    # Not `get_eval_frame_callback`, which in PyTorch 2.6 frees the callback.
    callback = set_eval_frame(None)
    set_eval_frame(callback)
    return callback is not None


class _Border(NamedTuple):
    attribute: str
    outer: Callable[..., Any]
    inner: Callable[..., Any] | None  # None if it is the caller that is compiled


class Borders:
    def __init__(
        self,
        model: nn.Module,
        hooks: dict[nn.Module, tuple[RemovableHandle, RemovableHandle]],
        sharded: ShardedParams,
        as_pass: Callable[..., Any],
    ) -> None:
        self._model, self._hooks, self._sharded, self._as_pass = model, hooks, sharded, as_pass
        self._modules = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
        self._borders: dict[nn.Module, _Border] = {}
        # The compiled function that each module had when it was last looked at.
        self._seen: dict[nn.Module, object] = {}
        self._marks: dict[nn.Module, RemovableHandle] = {}
        # The modules, each with a mode, whose first call wrote to no weight.
        self._trusted: set[tuple[nn.Module, bool]] = set()
        self._has_blocks = False
        self.around_compiled()

    def around_compiled(self) -> None:
        """Looks for modules that have been compiled since the last pass."""
        for module in self._modules:
            if module._compiled_call_impl is not None:
                self._look_at(module, _IN_PLACE)
            for child in module._modules.values():
                if type(child) is OptimizedModule:
                    self._look_at(child, "forward")
        if type(self._model) is OptimizedModule:
            self._look_at(self._model, "forward")

    def _look_at(self, module: nn.Module, attribute: str) -> None:
        compiled = vars(module)[attribute]
        if self._seen.get(module) is compiled or getattr(compiled, "_torchdynamo_disable", False):
            return
        inside = set(original(module).modules()) - {original(module)}
        if any(block in inside and _is_sharded(block) for block in blocks(self._model)):
            self.around_blocks()  # or they would all be gathered at once
        elif self._needs_border(module):
            self._put(module, attribute, compiled)
        self._seen[module] = vars(module)[attribute]

    @torch.compiler.disable
    def around_blocks(self) -> None:
        """Something that calls the blocks is compiled. Each becomes a graph of its own."""
        if self._has_blocks:
            return
        self._has_blocks = True
        for block in blocks(self._model):
            is_compiled = block._compiled_call_impl is not None or original(block) is not block
            if self._needs_border(block) and not isinstance(block, torch.jit.ScriptModule):
                # The compiler goes straight to the `forward` of a module that has no hook.
                if block not in self._hooks:
                    self._marks[block] = block.register_forward_pre_hook(_mark)
                if not is_compiled:
                    self._put(block, _IN_PLACE, None)

    def _needs_border(self, module: nn.Module) -> bool:
        return any(part in self._hooks or isinstance(part, Borrower) for part in module.modules())

    def _put(self, module: nn.Module, attribute: str, inner: Callable[..., Any] | None) -> None:
        @untraced
        def on_loan(*args: Any, **kwargs: Any) -> Any:
            loan, breaks = self._open(module, [*args, *kwargs.values()])
            try:
                result = _call(module, args, kwargs) if inner is None else inner(*args, **kwargs)
            except BaseException:
                _abandon(loan)
                raise
            self._close(loan, module, breaks)
            return result

        @untraced
        def outer(*args: Any, **kwargs: Any) -> Any:
            if inner is None and not compiler_is_on():
                return module._call_impl(*args, **kwargs)
            return self._as_pass(on_loan, *args, **kwargs)

        self._borders[module] = _Border(attribute, outer, inner)
        vars(module)[attribute] = self._seen[module] = outer

    @torch.compiler.disable
    def _open(self, module: nn.Module, inputs: list[object]) -> tuple[Loan, int]:
        loan, parts = Loan(), list(original(module).modules())
        try:
            loan.lend(self._sharded, parts)
            if (module, module.training) not in self._trusted or type(parts[0]) in _broken:
                loan.watch()
            for part in parts:
                self._hide(part, loan)
            for tensor in inputs:
                if type(tensor) is Output:
                    tensor.__class__ = Tensor  # type: ignore[assignment]
                    loan.callback(setattr, tensor, "__class__", Output)
        except BaseException:
            loan.close()
            raise
        return loan, _count_breaks()

    def _hide(self, module: nn.Module, loan: Loan) -> None:
        """Takes our hooks and our border off ``module`` for the length of ``loan``."""
        border = self._borders.get(module)
        if border is not None and vars(module)[border.attribute] is border.outer:
            loan.swap(vars(module), border.attribute, border.inner)
        before, after = self._hooks.get(module) or (self._marks.get(module), None)
        pre, post = module._forward_pre_hooks, module._forward_hooks
        if before is not None and before.id in pre:
            loan.callback(pre.move_to_end, before.id, last=False)  # type: ignore[attr-defined]
            loan.callback(pre.__setitem__, before.id, pre.pop(before.id))
        if after is not None and after.id in post:
            loan.callback(post.__setitem__, after.id, post.pop(after.id))

    @torch.compiler.disable
    def _close(self, loan: Loan, module: nn.Module, breaks: int) -> None:
        with loan:
            if _count_breaks() > breaks:
                _broken.add(type(original(module)))
            if not loan.has_writes():
                self._trusted.add((module, module.training))

    def remove(self) -> None:
        """Leaves the modules compiled as the script made them."""
        for module, (attribute, outer, inner) in self._borders.items():
            if vars(module)[attribute] is outer:
                vars(module)[attribute] = inner
        for mark in self._marks.values():
            mark.remove()


_abandon = torch.compiler.disable(Loan.close)


def _count_breaks() -> int:
    return sum(sum(counters[kind].values()) for kind in ("graph_break", "unimplemented"))


def _is_sharded(module: nn.Module) -> bool:
    return any(issubclass(type(param), ShardedParameter) for param in module.parameters())


def _mark(module: nn.Module, args: object) -> None:
    pass


def _call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function for the compiler to start from. It starts from none of PyTorch's own."""
    return module(*args, **kwargs)

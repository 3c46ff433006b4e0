"""Shows a script's post-accumulate hooks the gradient that they would see under DDP.

That is the window's gradient so far plus this rank's new one, free of the loss scale. The engine
then gets what the hooks have made of the new one.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._params.parameter import no_override

_FIRST = -1  # PyTorch numbers hooks from 0


class ScriptHooks:
    def __init__(self) -> None:
        # By parameter: all its post-accumulate hooks, and the number of the engine's.
        self._hooks: dict[int, tuple[dict[int, Any], int]] = {}
        self._before: dict[int, Tensor] = {}
        self._factor, self._is_scaled = 1.0, False
        # While its hooks run: a parameter's gradient from autograd, and the one they were given.
        self._running: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, index: int, hooks: dict[int, Any], own: int) -> None:
        self._hooks[index] = hooks, own

    def has_any(self, index: int) -> bool:
        return len(self._hooks[index][0]) > 1

    def hooked(self) -> set[int]:
        return set(filter(self.has_any, self._hooks))

    def begin(self, before: dict[int, Tensor], share: float, scale: float) -> None:
        """A pass begins that is ``share`` of its window, and whose loss has ``scale``."""
        self._before, self._factor, self._is_scaled = before, share / scale, scale != 1
        self._running.clear()

    def end(self) -> None:
        self._before = {}

    def arrange(self, index: int) -> None:
        """Puts the script's hooks between ours. Autograd doesn't heed ``move_to_end``."""
        hooks, own = self._hooks[index]
        if len(hooks) > 1 and own in hooks:
            theirs = {key: hook for key, hook in hooks.items() if key not in (_FIRST, own)}
            ordered = {_FIRST: partial(self._present, index), **theirs, own: hooks[own]}
            hooks.clear()
            hooks.update(ordered)

    def _present(self, index: int, param: nn.Parameter) -> None:
        with no_override():
            if param.grad is None or (self._factor == 1 and index not in self._before):
                return
            new = param.grad.detach().to_dense()
            shown = (new.float() * self._factor + self._before.get(index, 0)).to(new.dtype)
            self._running[index], param.grad = (new, shown), shown.clone()

    def result(self, index: int, after: Tensor | None, name: str) -> Tensor | None:
        """What this pass adds to the window, given what the hooks have left in ``grad``."""
        self._hooks[index][0].pop(_FIRST, None)
        running, before = self._running.pop(index, None), self._before.pop(index, None)
        if after is None:
            if running is not None and before is not None:
                raise RuntimeError(
                    f"a hook cleared the gradient of {name}, but earlier passes have already "
                    "added to it; clear it after backward, or zero it in the hook"
                )
            return None
        if running is None:
            return after
        new, shown = running
        added = (after.float() - (0 if before is None else before)) / self._factor
        # An element that they left alone keeps its precision, and one that overflowed its infinity.
        kept = (after == shown) | (~new.isfinite() & self._is_scaled)
        return torch.where(kept, new, added.to(new.dtype))

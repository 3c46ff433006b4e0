"""Takes each gradient from autograd as it arrives, and has the engine reduce it."""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from . import _core
from ._executor import Executor
from ._log import logger
from ._parameter import no_override
from ._sharded import in_backward
from ._timing import labelled
from ._weights import Weights
from ._world import World


class Backward:
    # The factor on the loss of the backward that is running. It may pass through several engines.
    _loss_factor: ClassVar[float] = 1.0

    def __init__(
        self,
        world: World,
        core: _core.Engine,
        executor: Executor,
        weights: Weights,
        context: Callable[[], AbstractContextManager[Any]] | None,
        scales_loss: bool,
        untrained: set[int],
    ) -> None:
        self._world, self._core, self._executor = world, core, executor
        self._weights, self._store = weights, weights.store
        self._store.on_backward = self.notice
        self.context = context
        # Whether a plain `loss.backward()` would lose something by running outside the engine.
        self.must_run_it = scales_loss or context is not None
        # Whether the caller of a plain `loss.backward()` has divided by the accumulation.
        self.plain_is_divided = False
        self._is_running = self._has_begun = False
        self._untrained, self._warned = untrained, set[str]()
        self._gradients: deque[Tensor] = deque()
        self._losses: list[tuple[Tensor, float | None, bool]] = []

    def hook(self) -> list[RemovableHandle]:
        """Hooks frozen parameters too, since they may be unfrozen at any time."""
        # The garbage collector can't see into these hooks, so they must not keep the engine.
        engine_side = weakref.WeakMethod(self._arrive)

        def arrive(index: int, param: nn.Parameter) -> None:
            if (method := engine_side()) is not None:
                method(index, param)

        handles = []
        for index, param in enumerate(self._weights.params):
            was_trained = param.requires_grad
            param.requires_grad_(True)
            handles.append(param.register_post_accumulate_grad_hook(partial(arrive, index)))
            param.requires_grad_(was_trained)
        return handles

    def run(self, loss: Tensor, weight: float | None, divided: bool, **options: Any) -> None:
        """Scales ``loss``, and runs its backward as one pass."""
        self.abandon()
        scale = self._core.progress()[2]
        self._core.begin_backward(weight, divided, scale)
        self._start()
        self._has_begun = True
        self.note_loss(loss, weight, divided)
        Backward._loss_factor = scale
        try:
            if loss.requires_grad:
                with labelled("backward"), (self.context or nullcontext)():
                    scaled = loss.float() * scale if scale != 1 else loss
                    torch.autograd.backward(scaled, options.pop("gradient", None), **options)
            else:
                # Not an error: another rank's loss may well need gradients.
                self._warn_once("constant", "backward was called on a constant loss")
            self._finish()
        finally:
            Backward._loss_factor = 1.0
            self.abandon()

    def run_plain(self, loss: Tensor, **options: Any) -> None:
        self.run(loss, None, self.plain_is_divided, **options)

    def notice(self, *_: object) -> None:
        """Called from inside autograd. Starts a pass that ``run`` has not, and arranges its end."""
        if not self._is_running:
            self._start()
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def _start(self) -> None:
        self._world.switch("backward")
        self._store.turn("backward", keep=True)
        self._is_running, self._has_begun = True, False

    def _arrive(self, index: int, param: nn.Parameter) -> None:
        with no_override():
            gradient, param.grad = param.grad, None
        if gradient is None:
            return
        self.notice()
        if not self._has_begun:
            self._has_begun = True
            self._core.begin_backward(None, self.plain_is_divided, Backward._loss_factor)
            if in_backward() and Backward._loss_factor == 1 < self._core.progress()[2]:
                advice = "so small fp16 gradients may be lost; call engine.backward(loss)"
                self._warn_once("unscaled", f"a backward ran without the loss scale, {advice}")
        if index in self._untrained:
            name, advice = self._weights.names[index], "add it to the optimizer, or freeze it"
            self._warn_once("untrained", f"{name} has a gradient but is not trained; {advice}")
        self._gradients.append(gradient.detach().to_dense())
        del gradient
        self._submit(index)

    def _submit(self, index: int | None) -> None:
        for batch in filter(None, self._core.arrive(index)):
            with labelled("reduce"):
                self._executor.submit({param: self._gradients.popleft() for param in batch})

    def _finish(self) -> None:
        self._submit(None)
        self._is_running = False
        self._store.turn("idle")
        self._world.switch("other")
        # A pass for the gradients of inputs alone concerns the others only if they need gathers.
        if self._has_begun or (self._store.slots and not self._world.shared):
            self._world.run(self._core.end_backward())

    def take_assigned(self) -> None:
        """Adds the gradients that the user has assigned to ``param.grad``, as one pass."""
        with no_override():
            assigned = [(i, p) for i, p in enumerate(self._weights.params) if p.grad is not None]
        if assigned:
            self._start()
            for index, param in reversed(assigned):
                self._arrive(index, param)
            self._finish()

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning(f"on rank {self._world.rank}, {message}")

    def abandon(self) -> None:
        """Forgets a pass that an exception has cut short."""
        if self._is_running:
            self._is_running = False
            self._gradients.clear()
            self._core.arrive(None)

    def note_loss(self, loss: Tensor, weight: float | None, divided: bool) -> None:
        self._losses.append((loss.detach(), weight, divided))

    def take_losses(self) -> list[tuple[float, float | None, bool]]:
        """Asked only at the step, because it waits for the device."""
        losses, self._losses = self._losses, []
        return [(loss.float().sum().item(), weight, divided) for loss, weight, divided in losses]

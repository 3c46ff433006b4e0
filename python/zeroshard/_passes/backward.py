"""Sees backward passes start and end, and takes each gradient from autograd as it arrives."""

import atexit
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .. import _core
from .._bridge.fetch import Fetch
from .._bridge.log import logger
from .._bridge.tensors import PlainTensors
from .._executors.base import Executor
from .._params.gradients import Gradients
from .._params.parameter import no_override
from .._params.sharded import in_backward
from .._params.weights import Weights
from .._ranks.world import World
from .hooks import ScriptHooks


class _Pass(NamedTuple):
    weight: float | None
    is_divided: bool  # whether its loss is already divided by the accumulation
    scale: float  # the factor on its loss


@cache
def _drain_autograd_at_exit() -> None:
    """A backward that raises leaves nodes in autograd's queue, until the next. Freeing their hooks
    on saved tensors after Python has ended would crash."""
    atexit.register(lambda: torch.zeros((), device="cpu", requires_grad=True).backward())


class Backward:
    # The backward that `run` has started, which may pass through several engines.
    _started: ClassVar[_Pass | None] = None

    def __init__(
        self,
        world: World,
        core: _core.Engine,
        executor: Executor,
        weights: Weights,
        context: Callable[[], AbstractContextManager[Any]] | None,
        scales_loss: bool,
        accumulation: int,
    ) -> None:
        self._world, self._core, self._executor = world, core, executor
        self._weights, self._sharded = weights, weights.sharded
        self._sharded.on_backward = self.notice
        world.pass_enders[self] = weakref.WeakMethod(self._end_if_failed)
        # Gives what ends a forward that an exception has cut short.
        self.forward_ender: Callable[[], Callable[[], None] | None] = lambda: None
        self.gradients = Gradients(world, core, weights.names, weights.params)
        self.context, self._scales_loss = context, scales_loss
        # Whether a plain `loss.backward()` would lose something by running outside the engine.
        self.must_run_it = scales_loss or context is not None
        # Whether the caller of a plain `loss.backward()` has divided by the accumulation.
        self.plain_is_divided = False
        # Those that gave gradients since the last step, and whether the one under way counts.
        self.plain_passes, self._is_uncounted = 0, False
        self._scale = 1.0  # the factor on the loss of the pass under way
        self._noticed = -1  # the last run of autograd that the schedule has heard of
        # The end of a pass that `notice` began. It dies with a run of autograd that has failed.
        self._ending: weakref.ref[Callable[[], None]] | None = None
        # Gives the parameters outside the optimizer, once the engine knows of any change to that.
        self.find_untrained: Callable[[], set[int]] = lambda: set(range(len(weights.params)))
        self._untrained, self._warned = set[int](), set[str]()
        self._script_hooks, self._accumulation = ScriptHooks(), accumulation
        self._losses: list[tuple[Tensor, float | None, bool]] = []

    def hook(self) -> list[RemovableHandle]:
        """Hooks frozen parameters too, since they may be unfrozen at any time."""
        # The garbage collector can't see into these hooks, so they must not keep the engine.
        engine_side = weakref.ref(self)

        def arrive(index: int, param: nn.Parameter) -> None:
            if (backward := engine_side()) is not None:
                backward._arrive(index, param)

        def expect(index: int, _: Tensor) -> None:
            """Autograd must find ``grad`` empty, and the script's hooks must see it before ours."""
            if (backward := engine_side()) is not None:
                backward.notice()
                backward._script_hooks.arrange(index)

        handles = []
        for index, param in enumerate(self._weights.params):
            if self._executor.layout.params[index].raw:
                continue
            was_trained = param.requires_grad
            param.requires_grad_(True)
            ours = param.register_post_accumulate_grad_hook(partial(arrive, index))
            self._script_hooks.add(index, param._post_accumulate_grad_hooks, ours.id)
            handles += [ours, param.register_hook(partial(expect, index))]
            param.requires_grad_(was_trained)
        return handles

    def run(self, loss: Tensor, weight: float | None, divided: bool, **options: Any) -> None:
        """Scales ``loss``, and runs its backward as one pass."""
        if (end_forward := self.forward_ender()) is not None:
            end_forward()
        scale = self._core.progress()[2]
        self._begin(started := _Pass(weight, divided, scale))
        self.note_loss(loss, weight, divided)
        Backward._started = started
        try:
            if loss.requires_grad:
                with self._world.timed("backward"), (self.context or nullcontext)():
                    scaled = loss.float() * scale if scale != 1 else loss
                    torch.autograd.backward(scaled, options.pop("gradient", None), **options)
            else:
                # Not an error: another rank's loss may well need gradients.
                self._warn_once("constant", "backward was called on a constant loss")
        except BaseException as error:
            self._core.note_failed_backward()
            # The other ranks are in this pass too, and the script may go on.
            if isinstance(error, Exception) and not isinstance(error, _core.RanksError):
                with suppress(_core.RanksError):
                    self._end()
            self.abandon()
            raise
        finally:
            Backward._started = None
        self._end()

    def run_plain(self, loss: Tensor, **options: Any) -> None:
        self.run(loss, None, self.plain_is_divided, **options)
        self.plain_passes += 1

    def notice(self, *_: object) -> None:
        """Called from inside autograd. Starts a pass that ``run`` has not, and arranges its end."""
        if (task := torch._C._current_graph_task_id()) in (self._noticed, -1):
            return
        self._noticed = task
        self._sharded.before_release()
        if self._ending is not None and self._ending() is None:
            self.abandon()
        if self._core.is_in_backward():
            return
        self._begin(self._started or _Pass(None, self.plain_is_divided, 1.0), noticed=True)
        self._is_uncounted = self._started is None
        self._ending = weakref.ref(end := partial(self._end))
        torch.autograd.Variable._execution_engine.queue_callback(end)

    def _begin(self, this: _Pass, noticed: bool = False) -> None:
        _drain_autograd_at_exit()
        self._ending, self._scale = None, this.scale
        self._sharded.before_release()
        self.gradients.hide()
        self._untrained = self.find_untrained()
        # What a weighted pass is worth beside the others is known only at the step.
        is_plain, hooked = this.weight is None, self._script_hooks.hooked()
        earlier = hooked.intersection(self._core.with_gradients()) if hooked and is_plain else ()
        with PlainTensors():
            before = {index: self.gradients.read(index) for index in sorted(earlier)}
        share = 1 / self._accumulation if is_plain and not this.is_divided else 1
        self._script_hooks.begin(before, share, this.scale)
        self._world.run(self._core.begin_backward(*this, noticed))
        self._executor.drop_unreported()

    def _arrive(self, index: int, param: nn.Parameter) -> None:
        with no_override():
            gradient, param.grad = param.grad, None
        gradient = self._script_hooks.result(index, gradient, self._weights.names[index])
        if gradient is None:
            return
        self.plain_passes += self._is_uncounted and self._ending is not None
        self._is_uncounted = False
        if self._scales_loss and in_backward() and self._scale == 1 < self._core.progress()[2]:
            advice = "so small fp16 gradients may be lost; call engine.backward(loss)"
            self._warn_once("unscaled", f"a backward ran without the loss scale, {advice}")
        if gradient.requires_grad:
            self.gradients.with_graph.add(index)
        if index in self._untrained:
            self.gradients.dropped.add(index)
            name, advice = self._weights.names[index], "add it to the optimizer, or freeze it"
            self._warn_once("untrained", f"{name} has a gradient but is not trained; {advice}")
        if self._script_hooks.has_any(index):  # they may have written the weight
            self._sharded.before_release()
        with self._world.timed("reduce", "reduce"):
            self._executor.submit(index, gradient.detach().to_dense())

    def _end(self) -> None:
        self._ending = None
        self._sharded.before_release()
        self._script_hooks.end()
        self._world.run(self._core.end_backward())
        self.gradients.show()

    def _end_if_failed(self) -> None:
        if self._ending is not None and self._ending() is None:
            self._core.note_failed_backward()
            self._end()

    def abandon(self) -> None:
        """Forgets a pass that an exception has cut short, if there is one."""
        self._ending = None
        self._world.run(self._core.abandon())

    def take_assigned(self) -> None:
        """Adds the gradients that the user has assigned to ``param.grad``, as one pass."""
        self.gradients.hide()
        self.gradients.assign_zeros()
        with no_override():
            assigned = [(i, p) for i, p in enumerate(self._weights.params) if p.grad is not None]
        if assigned:
            self._begin(_Pass(None, self.plain_is_divided, 1.0))
            for index, param in reversed(assigned):
                self._arrive(index, param)
            self._end()
            self.gradients.hide()

    def settle(self) -> None:
        """Gives the engine all that has gone into the window so far, for a save."""
        if self._core.with_gradients():
            self.take_assigned()
            self.gradients.show()
            self._world.run(self._core.note_losses(self.take_losses(Fetch())()))

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning(f"on rank {self._world.rank}, {message}")

    def note_loss(self, loss: Tensor, weight: float | None, divided: bool) -> None:
        self._losses.append((loss.detach(), weight, divided))

    def take_losses(self, fetch: Fetch) -> Callable[[], list[tuple[float, float | None, bool]]]:
        """Gives a function for their values, which waits for the device."""
        losses = [(fetch.add(loss), weight, divided) for loss, weight, divided in self._losses]
        self._losses = []
        return lambda: [(get().float().sum().item(), w, divided) for get, w, divided in losses]

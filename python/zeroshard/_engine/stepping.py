"""The engine's ``step``, ``join`` and ``zero_grad``."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._bridge.fetch import Fetch
from .._optim.optimizer import run_hooks
from .._optim.optimizers import Optimizers
from .._optim.updating import Updating
from .._ranks import ctrl_c, endings
from .getters import as_list
from .rescue import Rescuing


class Stepping(Rescuing):
    skip_reason: str | None
    _steps_scheduler: bool
    _has_rescue: bool
    # The optimizers that have stepped by themselves since the last mark for a rescue.
    _unmarked: set[Updating]

    @property
    def _updating(self) -> Optimizers:
        if (updating := self._parts.updating) is None:
            raise RuntimeError(
                "this engine has no optimizer; pass one to initialize, or name one in the config"
            )
        return updating

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch, and at the end of an accumulation window updates the weights.

        The scheduler is then stepped, with ``lr_kwargs``, unless the update was skipped.
        """
        try:
            self._advance(False, lr_kwargs or {})
        finally:
            if self._live is not None:
                self._parts.backward.gradients.drop_spent()

    def _step_optimizer(self, updating: Updating) -> None:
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
        self._advance(False, {}, updating if len(self._optimizers) > 1 else None)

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

    @ctrl_c.held
    def _advance(
        self, joined: bool, lr_kwargs: dict[str, Any], only: Updating | None = None
    ) -> bool:
        """Returns whether the ranks took a step, of all optimizers or ``only`` of one."""
        stepped = self._updating.each if only is None else [only]
        with endings.in_one_piece() if self._has_rescue else nullcontext():
            if not self._take_step(joined, stepped, only is not None):
                return False
            if self._step_applied and self._steps_scheduler:
                self._step_schedulers(stepped, lr_kwargs)
            self._unmarked.update(stepped)
            if len(self._unmarked) == len(self._optimizers):
                self._unmarked.clear()
                if self._has_rescue:
                    self._mark_step()
        return True

    def _take_step(self, joined: bool, stepped: list[Updating], is_partial: bool) -> bool:
        parts, updating = self._parts, self._updating
        run, timed, core = parts.world.run, parts.world.timed, parts.core
        gradients, span = parts.backward.gradients, None
        if is_partial:
            span = updating.span(stepped[0].optimizer)
        parts.backward.abandon()
        parts.forward.end_if_left()
        ends, is_own_turn = core.coming_step(span)
        if ends and not joined:
            for each in stepped:
                run_hooks(each.optimizer, before=True)
        ends |= joined
        parts.backward.take_assigned()
        losses, self._step_applied, parts.backward.plain_passes = [], False, 0
        if ends:
            updating.untrained()
        if ends and not is_partial:
            gradients.spend()
        if ends or parts.fp8 is not None:
            get_losses = parts.backward.take_losses(fetch := Fetch())
            if ends:
                parts.executor.measure_early(fetch)
            parts.sync(True, fetch)
            parts.weights.sharded.release_all()
            losses = get_losses()
        if parts.fp8 is not None:
            parts.fp8.push()
        update = None
        try:
            with timed("norm"):
                update = run(core.begin_step(joined, losses, span))
            endings.is_updating |= self._has_rescue and update is not None
            self.micro_steps += is_own_turn and not joined
            if parts.fp8 is not None:
                parts.weights.sharded.changed([])  # the scales have, and with them what was cast
            if update is None:
                return False
            with timed("update"):
                updating.step(stepped, *update)
                run(core.update())
            with timed("publish"):
                self._grad_norm, self.skip_reason = run(core.finish_step())
            parts.weights.changed(update[0])
            self._step_applied = self.skip_reason is None
            updating.refresh()
        except BaseException as failure:
            # A script that caught this would save, or train on, weights of two different steps.
            if (update is not None or core.is_updating()) and not parts.world.core.has_failed():
                parts.world.give_up(failure, "an update")
                parts.world.rescue()  # tells ranks that would wait for this one's mark
            raise
        gradients.show() if is_partial else gradients.show_spent()
        for each in stepped:
            run_hooks(each.optimizer, before=False)
        return True

    def _step_schedulers(self, stepped: list[Updating], lr_kwargs: dict[str, Any]) -> None:
        for each, scheduler in zip(self._updating, as_list(self.lr_scheduler), strict=False):
            # The script steps such a scheduler itself, unless it gives us the metric.
            lacks_metric = isinstance(scheduler, ReduceLROnPlateau) and not lr_kwargs
            if scheduler is not None and each in stepped and not lacks_metric:
                scheduler.step(**lr_kwargs)

    @ctrl_c.held
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients made since the last ``step``. A usual loop doesn't need it."""
        backward = self._parts.backward
        if self._parts.world.run(self._parts.core.zero_grad()):
            backward.take_losses(Fetch())
            backward.gradients.spend()
            backward.gradients.show_spent()
            backward.plain_passes = 0
        backward.gradients.zero(set_to_none)

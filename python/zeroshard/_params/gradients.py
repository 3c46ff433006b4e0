"""Keeps ``param.grad`` standing for the engine's gradient, from a backward until it is cleared."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .. import _core
from .._bridge.log import logger
from .._bridge.tensors import PlainTensors, export, view
from .._ranks.world import World
from .copies import Copies
from .live import Live, LiveTensor
from .parameter import no_override
from .spent import Spent


class Gradients(Copies[int]):
    def __init__(
        self, world: World, core: _core.Engine, names: list[str], params: list[nn.Parameter]
    ) -> None:
        super().__init__()
        self._world, self._core, self._names, self._params = world, core, names, params
        # By parameter: what stands for its gradient in this window, and whether `grad` has it now.
        self._tensors: dict[int, LiveTensor] = {}
        self._are_shown = False
        self.with_graph: set[int] = set()
        self._norms: dict[float, dict[int, float]] = {}
        self._spent: Spent | None = None
        # Parameters whose gradient was zeroed and not cleared. They step even if they get no other.
        self._zeroed: set[int] = set()
        # Those outside the optimizer that had a gradient in this window, and what says so if used.
        self.dropped: set[int] = set()
        self._refusals: dict[int, LiveTensor] = {}
        self._has_warned = False

    @property
    def are_shown(self) -> bool:
        """Whether some ``grad`` may hold a tensor of ours."""
        return self._are_shown or self._spent is not None or bool(self._refusals)

    def show(self) -> None:
        """A backward has ended."""
        self.outdate_copies()
        self._norms.clear()
        self._add_tensors()
        with no_override():
            for index, tensor in self._tensors.items():
                self._params[index].grad, tensor.has_graph = tensor, index in self.with_graph
        self._are_shown = bool(self._tensors)
        self.assign_zeros()
        self._show_refusals()

    def _add_tensors(self) -> None:
        with no_override(), PlainTensors():
            for index in self._core.with_gradients():
                if index not in self._tensors:
                    self._tensors[index] = LiveTensor(Live(self, index), self._params[index])

    def assign_zeros(self) -> None:
        if self._zeroed:
            with no_override(), PlainTensors():
                for param in (self._params[i] for i in self._zeroed - self._tensors.keys()):
                    if param.grad is None:
                        param.grad = torch.zeros(
                            param.shape, dtype=param.dtype, device=param.device
                        )
            self._zeroed.clear()

    def _show_refusals(self) -> None:
        with no_override(), PlainTensors():
            for index in self.dropped:
                tensor = LiveTensor(Live(self, index), self._params[index])
                tensor.live.expire(
                    f"{self._names[index]} is not in the engine's optimizer, so its gradient is "
                    "not kept; give it to that optimizer, or freeze it with requires_grad_(False)"
                )
                self._params[index].grad = self._refusals[index] = tensor

    def hide_refusals(self) -> None:
        self._take_back(self._refusals)
        self._refusals = {}

    def _take_back(self, tensors: dict[int, LiveTensor]) -> list[int]:
        """Empties each ``grad`` that still has its tensor, and returns those parameters."""
        with no_override():
            held = [i for i, tensor in tensors.items() if self._params[i].grad is tensor]
            for index in held:
                self._params[index].grad = None
        return held

    def hide(self) -> None:
        """Leaves ``grad`` to autograd, and takes over what the script has cleared or replaced."""
        self.hide_refusals()
        if self._hide_spent() and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "no zero_grad came after optimizer.step, so PyTorch would add to the old "
                "gradients; zeroshard starts each step's gradients from zero"
            )
        if not self._tensors:
            return
        shown, changed = self._tensors if self._are_shown else {}, {}
        self._are_shown = False
        with no_override():
            for index, tensor in shown.items():
                if (grad := self._params[index].grad) is not tensor:
                    changed[index] = grad
                self._params[index].grad = None
        self.take_writes()
        self._replace({index: grad for index, grad in changed.items() if grad is not None})
        if cleared := [index for index, grad in changed.items() if grad is None]:
            self._core.edit_grads(cleared, "Clear")
            self._retire(cleared)

    def _hide_spent(self) -> bool:
        """Returns whether the script has left some as they were."""
        if (spent := self._spent) is None:
            return False
        spent.take_writes()
        held = self._take_back(spent.tensors)
        with no_override():
            for index in spent.written.keys() & held:
                if (value := spent.written[index]) is None:
                    self._zeroed.add(index)
                self._params[index].grad = value
            # Such as `param.grad.detach()`, or another parameter's.
            for param in self._params:
                if isinstance(grad := param.grad, LiveTensor):
                    param.grad = grad.live.source.read(grad.live.key)
        self.drop_spent()
        return not spent.written.keys() >= set(held)

    def drop_spent(self) -> None:
        if self._spent is not None:
            self._take_back(self._spent.tensors)
            for index, tensor in self._spent.tensors.items():
                self._expire(index, tensor)
            self._core.clear_spent()
        self._spent = None

    def _replace(self, new: dict[int, Tensor]) -> None:
        # All are read before any is written, since one may stand for another's gradient.
        values = {
            index: grad.clone() if isinstance(grad, LiveTensor) else grad.to_dense()
            for index, grad in new.items()
            if getattr(grad, "live", None) is not self._tensors[index].live
        }
        for index, value in values.items():
            self._write(index, value)
        self._retire(values)

    def spend(self) -> None:
        """The window ends."""
        self.drop_spent()
        self._take_back(self._tensors)
        self._add_tensors()  # for those that the script has replaced
        self._spent, self._tensors, self._are_shown = Spent(self, self._tensors), {}, False
        # As in PyTorch after `zero_grad`, a view now has values of its own.
        for collection in (self._copies, self._outdated, self._norms, self.with_graph):
            collection.clear()
        self._show_refusals()
        self.dropped.clear()

    def show_spent(self) -> None:
        with no_override():
            for index, tensor in self._spent.tensors.items() if self._spent else ():
                self._params[index].grad = tensor

    def zero(self, set_to_none: bool) -> None:
        """Clears or zeroes the spent gradients, and those that the script has assigned."""
        if set_to_none:
            self.drop_spent()
            self._zeroed.clear()
        elif self._spent is not None:
            self._spent.scale(list(self._spent.tensors), None)
        with no_override():
            for param in self._params:
                if param.grad is not None and not isinstance(param.grad, LiveTensor):
                    param.grad = None if set_to_none else torch.zeros_like(param.grad)

    def forget(self) -> None:
        """Leaves no gradient at all."""
        self.spend()
        self.zero(set_to_none=True)
        self.hide_refusals()

    def _retire(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._copies.pop(index, None)
            self._expire(index, self._tensors.pop(index))

    def _expire(self, index: int, tensor: LiveTensor) -> None:
        tensor.live.expire(
            f"the gradient of {self._names[index]} is gone, because a step has used it or it "
            "was cleared or replaced; to keep a gradient, clone it before that"
        )

    def is_complete(self) -> bool:
        return self._core.progress()[3]

    def norm(self, key: int, order: float) -> float:
        """One exchange gives the norms of all gradients, for the calls that may follow."""
        self.take_writes()
        if key not in self._norms.get(order, ()):
            self._norms[order] = self._world.run(self._core.grad_norms(order))
        return self._norms[order][key]

    def scale(self, keys: list[int], factor: float | None) -> None:
        self.take_writes()
        self._core.edit_grads(keys, "Zero" if factor is None else {"Scale": factor})
        self._scale_copies(keys, factor)
        self._changed(keys)

    def read(self, key: int, dtype: torch.dtype | None = None) -> Tensor:
        like = self._params[key]
        flat = view(self._world.run(self._core.read_grad(key)), torch.float32)
        return flat.view(like.shape).to(like.device, dtype or like.dtype, copy=True)

    def _write(self, key: int, value: Tensor) -> None:
        self._changed([key])
        self._world.run(self._core.write_grad(key, export(value)))

    def _changed(self, keys: list[int]) -> None:
        for norms in self._norms.values():
            for key in keys:
                norms.pop(key, None)

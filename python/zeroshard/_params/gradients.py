"""Keeps ``param.grad`` standing for the engine's gradient, from a backward to the next ``step``."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .. import _core
from .._bridge.tensors import PlainTensors, export, view
from .._ranks.world import World
from .copies import Copies
from .live import Live, LiveTensor
from .parameter import no_override


class Gradients(Copies[int]):
    def __init__(
        self, world: World, core: _core.Engine, names: list[str], params: list[nn.Parameter]
    ) -> None:
        super().__init__()
        self._world, self._core, self._names, self._params = world, core, names, params
        # By parameter: what stands for its gradient in this window, and whether `grad` has it now.
        self._tensors: dict[int, LiveTensor] = {}
        self.are_shown = False
        self.with_graph: set[int] = set()
        self._norms: dict[float, dict[int, float]] = {}

    def show(self) -> None:
        with no_override(), PlainTensors():
            for index in self._core.with_gradients():
                if index not in self._tensors:
                    self._tensors[index] = LiveTensor(Live(self, index), self._params[index])
            for index, tensor in self._tensors.items():
                self._params[index].grad, tensor.has_graph = tensor, index in self.with_graph
        self.are_shown = bool(self._tensors)

    def hide(self) -> None:
        """Leaves ``grad`` to autograd, and takes over what the script has cleared or replaced."""
        if not self._tensors:
            return
        shown, changed = self._tensors if self.are_shown else {}, {}
        self.are_shown = False
        with no_override():
            for index, tensor in shown.items():
                if (grad := self._params[index].grad) is not tensor:
                    changed[index] = grad
                self._params[index].grad = None
        try:
            self.take_writes()
            self._replace({index: grad for index, grad in changed.items() if grad is not None})
        finally:
            self.drop_copies()
        if cleared := [index for index, grad in changed.items() if grad is None]:
            self._core.edit_grads(cleared, "Clear")
            self._retire(cleared)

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

    def forget(self) -> None:
        """The window has ended."""
        if self.are_shown:
            with no_override():
                for index in self._tensors:
                    self._params[index].grad = None
        self.are_shown = False
        self._retire(list(self._tensors))
        self.drop_copies()
        # As in PyTorch after `zero_grad`, a view now has values of its own.
        self._outdated.clear()
        self.with_graph.clear()

    def _retire(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._tensors.pop(index).live.expire(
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

    def _read(self, key: int) -> Tensor:
        like = self._params[key]
        flat = view(self._world.run(self._core.read_grad(key)), torch.float32)
        return flat.view(like.shape).to(like.device, like.dtype, copy=True)

    def _write(self, key: int, value: Tensor) -> None:
        self._changed([key])
        self._world.run(self._core.write_grad(key, export(value)))

    def _changed(self, keys: list[int]) -> None:
        for norms in self._norms.values():
            for key in keys:
                norms.pop(key, None)

    def drop_copies(self) -> None:
        super().drop_copies()
        self._norms.clear()

"""What libraries look for on the object that DeepSpeed wraps an optimizer in."""

from typing import Any

from torch import nn


class Inner:
    """``optimizer.optimizer``: the same optimizer, but with no ``optimizer`` of its own, since some
    code unwraps until there is none."""

    def __get__(self, outer: Any, kind: type) -> Any:
        if outer is None or outer is not outer._updating.optimizer:
            raise AttributeError("optimizer")
        inner: Any = object.__new__(kind)
        inner.__dict__ = vars(outer)
        return inner


class Hooks(nn.Module):
    """``optimizer.parameter_offload``, through which TRL takes DeepSpeed's hooks off a gathered
    model and puts them back. Ours can stay on, so this has none."""

    def __init__(self) -> None:
        super().__init__()
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []

    @property
    def module(self) -> nn.Module:
        return self

    def ds_external_parameters(self) -> list[Any]:
        return []

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        pass

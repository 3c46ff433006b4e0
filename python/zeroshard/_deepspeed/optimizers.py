"""The classes of ``deepspeed.ops`` other than Adam. All run the engine's kernels."""

from collections.abc import Iterable
from typing import Any

from .._bridge.config import read_config
from .._optim.optimizer import BuiltIn


class _Named(BuiltIn):
    """It takes the parameters that the config's optimizer of this type does."""

    _type: str

    def __init__(self, params: Iterable[Any], lr: float | None = None, **options: Any) -> None:
        config = read_config({"optimizer": {"type": self._type, "params": {"lr": lr, **options}}})
        if "BuiltIn" not in (choice := config.settings()["optimizer"]):
            raise ValueError(f"{options} has no kernel; pass torch.optim.{self._type} instead")
        super().__init__(params, choice["BuiltIn"])


class DeepSpeedCPUAdagrad(_Named):
    _type = "Adagrad"


class FusedLamb(_Named):
    _type = "Lamb"


class FusedLion(_Named):
    _type = "Lion"

"""Adam under DeepSpeed's names and defaults. Both run the engine's kernels, and compile nothing."""

from collections.abc import Iterable
from typing import Any

from .._optim.optimizer import BuiltIn

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]


class FusedAdam(BuiltIn):
    """Adam for ``zeroshard.initialize``, with decoupled weight decay unless told otherwise."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if amsgrad:
            raise ValueError("amsgrad has no kernel; pass torch.optim.AdamW(amsgrad=True) instead")
        rule = {"betas": betas, "eps": eps, "bias_correction": bias_correction}
        rule["decoupled"] = adam_w_mode
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "rule": {"Adam": rule}})


class DeepSpeedCPUAdam(FusedAdam):
    """The same optimizer. The config's ``offload_optimizer`` decides where it runs.

    The config's ``optimizer_state`` says how its moments are kept.
    """

    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        options = (lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)
        super().__init__(model_params, *options)

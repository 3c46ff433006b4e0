"""The scales that Rust decides, and the amaxes that it needs, as tensors on the model's device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _core
from .._bridge.config import read_config
from .._executors.casts import E4M3, E5M2, Cast, cast

INPUT, WEIGHT, GRAD, SHARDED = range(4)


class Scaling(NamedTuple):
    """One direction's state: of the input and the weight forward, and the gradient backward."""

    amax_history: Tensor
    """Of shape ``[amax_history_len, operands]``, with the newest amaxes in the last row."""
    scale: Tensor
    scale_inv: Tensor


class Table:
    """One row a layer. It crosses to and from Rust once a micro-step, whatever the layers."""

    def __init__(
        self,
        core: _core.Fp8Scales,
        params: list[int],
        settings: dict[str, Any],
        device: torch.device,
    ) -> None:
        self._core, self.device = core, device
        self.rows = {param: row for row, param in enumerate(params)}
        self.on_by_default: bool = settings["enabled"]
        self.delayed = settings["delayed"]
        self.dtypes = (E4M3, E4M3, E5M2 if settings["hybrid"] else E4M3)
        with torch.inference_mode(False):
            self._seen = torch.zeros(len(params), 3, dtype=torch.float32, device=device)
        self.pull()

    @classmethod
    def alone(cls, device: torch.device) -> "Table":
        """For a layer that has no engine, with the default recipe."""
        config = read_config({})
        return cls(_core.Fp8Scales.alone(config), [0], config.settings()["fp8"], device)

    def pull(self) -> None:
        # Rows of 32 bytes, because compiled code would copy an input that isn't aligned.
        rows = [[*row, 0.0, 0.0, 0.0] for row in self._core.table()]
        with torch.inference_mode(False):
            on_host = torch.tensor(rows, dtype=torch.float32, device="cpu")
            self._scales = on_host.to(self.device, non_blocking=True)

    def scales(self, param: int) -> Tensor:
        """A layer's row: a scale for each operand, then ``SHARDED``'s scale and amax."""
        return self._scales[self.rows[param]].detach()

    def push(self) -> None:
        self._core.observe(self._seen.tolist())
        self.forget()

    def forget(self) -> None:
        self._seen.zero_()

    def advance_alone(self) -> None:
        self.push()
        self._core.advance()
        self.pull()

    def cast(self, param: int, operand: int, tensor: Tensor) -> tuple[Cast, Tensor]:
        scale = self._scales[self.rows[param], operand] if self.delayed else None
        return cast(tensor, self.dtypes[operand], scale)

    def sharded_weight(self, param: int, raw: Tensor) -> tuple[Cast, Tensor]:
        """What ``cast`` would give, for a weight that its owners have cast."""
        scale, amax = self._scales[self.rows[param], SHARDED : SHARDED + 2]
        return Cast(raw.view(E4M3), scale), amax

    def observe(self, param: int, operand: int, amax: Tensor) -> None:
        seen = self._seen[self.rows[param], operand]
        torch.maximum(seen, amax, out=seen)

    def observe_first(self, param: int, amaxes: Tensor) -> None:
        """The same for as many operands as there are ``amaxes``."""
        seen = self._seen[self.rows[param], : len(amaxes)]
        torch.maximum(seen, amaxes, out=seen)

    def meta(self, param: int) -> dict[str, Scaling]:
        history = torch.tensor(self._core.history(param), dtype=torch.float32, device=self.device).T
        scales = self._scales[self.rows[param], :3].clone()
        directions = {"scaling_fwd": slice(0, GRAD), "scaling_bwd": slice(GRAD, None)}
        return {
            name: Scaling(history[:, operands].contiguous(), scales[operands], 1 / scales[operands])
            for name, operands in directions.items()
        }

"""Casts to FP8 and products of the results: in Rust on the CPU, and with torch calls elsewhere."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _core
from .._bridge.tensors import export, view

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Cast(NamedTuple):
    """``values`` stands for ``values / scale``."""

    values: Tensor
    scale: Tensor

    def t(self) -> "Cast":
        return Cast(self.values.t(), self.scale)


def cast(tensor: Tensor, dtype: torch.dtype, scale: Tensor | None) -> tuple[Cast, Tensor]:
    """Also returns the amax. With no ``scale``, that amax gives it."""
    if torch.compiler.is_compiling() or not tensor.is_cpu:
        return cast_with_torch(tensor, dtype, scale)
    fixed = None if scale is None else scale.item()
    buffer, *scalars = _core.fp8_cast(export(tensor), dtype == E5M2, fixed)
    used, amax = torch.tensor(scalars, dtype=torch.float32, device="cpu")
    return Cast(view(buffer, dtype).view(tensor.shape), used), amax


def cast_with_torch(
    tensor: Tensor, dtype: torch.dtype, scale: Tensor | None
) -> tuple[Cast, Tensor]:
    """The same values as the kernel in Rust gives, in five passes that the compiler can fuse."""
    tensor, top = tensor.detach(), torch.finfo(dtype).max
    if tensor.numel():
        amax = torch.linalg.vector_norm(tensor, torch.inf).float()
    else:
        amax = tensor.new_zeros((), dtype=torch.float32)
    if scale is None:
        scale = torch.full_like(amax, top).div(amax).clamp(max=torch.finfo(torch.float32).max)
        scale = torch.where((amax > 0) & amax.isfinite(), scale, 1.0)
    # A scale with dimensions makes the product fp32, with no copy of the tensor before it.
    values = (tensor * scale.view([1] * tensor.dim())).clamp_(-top, top)
    if torch.compiler.is_compiling():  # which may take a product with zero for zero
        values = torch.where(tensor.isfinite(), values, torch.nan)
    else:
        values.add_(tensor, alpha=0)  # an infinity becomes NaN
    return Cast(values.to(dtype), scale), amax


def product(a: Cast, b: Cast, dtype: torch.dtype, forward: bool) -> Tensor:
    """``a @ b``, in ``dtype`` or wider."""
    device = a.values.device
    has_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    if has_fp8 and a.values.numel() and b.values.numel():
        return scaled_mm(a, b, dtype, forward)
    with torch.autocast(device.type, enabled=False):
        return (_widen(a.values) @ _widen(b.values)).mul_(1 / a.scale).mul_(1 / b.scale)


def scaled_mm(a: Cast, b: Cast, dtype: torch.dtype, forward: bool) -> Tensor:
    """cuBLAS takes rows times columns, with the inner and the last size multiples of 16."""

    def padded(rows: Tensor, extra_rows: int) -> Tensor:
        raw = rows.view(torch.uint8)
        if (extra := -rows.shape[1] % 16) or extra_rows:
            raw = pad(raw, (0, extra, 0, extra_rows))
        return raw.contiguous().view(rows.dtype)

    columns = b.values.shape[1]
    left, right = padded(a.values, 0), padded(b.values.t(), -columns % 16).t()
    # Fast accumulation loses bits that only the forward pass can spare.
    result = torch._scaled_mm(
        left, right, 1 / a.scale, 1 / b.scale, out_dtype=dtype, use_fast_accum=forward
    )
    # Not a view, which autograd would not let the model change in place.
    return result[:, :columns].clone() if columns % 16 else result


def _widen(values: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not values.is_cpu:
        return values.float()
    if not values.is_contiguous():
        return _widen(values.t().contiguous()).t()
    source = export(values.view(torch.uint8))
    return view(_core.fp8_widen(source, values.dtype == E5M2), torch.float32).view(values.shape)

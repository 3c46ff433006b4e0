"""Computes 16-bit matrix products in fp32, on processors that have no instructions for them.

PyTorch's own fallback is many times slower than fp32. The results are still rounded to 16 bits.
"""

import platform
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
# Whole operations, as inference mode shows them, and the parts that autograd splits them into.
_WIDENED = {
    getattr(_aten, name)
    for name in """
    mm addmm bmm baddbmm addbmm mv addmv dot matmul linear convolution convolution_backward conv1d
    conv2d conv3d scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward
    """.split()  # noqa: SIM905
}
# Inductor has products written into its own buffers.
_INTO = {_aten.mm.out, _aten.addmm.out, _aten.bmm.out, _aten.baddbmm.out}


@cache
def has_native_matmul(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    # On x86, oneDNN also calls its slow emulation supported.
    is_real = platform.machine() != "x86_64" or torch.cpu._is_avx512_bf16_supported()
    return is_real and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def context(
    device: torch.device, dtypes: set[torch.dtype]
) -> Callable[[], AbstractContextManager[Any]] | None:
    """What forward and backward should run in, if anything."""
    slow = {
        d for d in dtypes - {torch.float32} if device.type == "cpu" and not has_native_matmul(d)
    }
    return (lambda: _InFp32(slow)) if slow else None


class _InFp32(TorchDispatchMode):
    def __init__(self, dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self._dtypes = dtypes

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or ``torch.compile`` would be off. The mode still sees the products of compiled code."""
        return True

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket not in _WIDENED or ("out" in kwargs and func not in _INTO):
            return func(*args, **kwargs)
        dtype = args[0].dtype
        # Operands of mixed dtypes must still be an error.
        if dtype not in self._dtypes or args[1].dtype != dtype:
            return func(*args, **kwargs)

        def widen(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value

        if func in _INTO:
            out, options = kwargs["out"], {k: v for k, v in kwargs.items() if k != "out"}
            if out.dtype != dtype:
                return func(*args, **kwargs)
            wide = func.overloadpacket(*map(widen, args), **options)
            return (
                out.resize_(wide.shape).copy_(wide) if out.shape != wide.shape else out.copy_(wide)
            )
        result = func(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()})
        if isinstance(result, Tensor):
            return result.to(dtype)
        if func.overloadpacket is _aten._scaled_dot_product_flash_attention_for_cpu:
            return result[0].to(dtype), result[1]  # its log-sum-exp is always fp32
        return tuple(part if part is None else part.to(dtype) for part in result)

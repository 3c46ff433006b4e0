"""Operators that choose, on CUDA, a kernel which the CPU doesn't have."""

import torch

from .driver import untraced

aten = torch.ops.aten


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """One fused kernel where the CPU has one, so that counts and peaks are like a GPU's."""
    mask = attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    tensors = (query, key, value)
    if (
        all(t.dim() == 4 and t.stride(-1) == 1 and t.numel() for t in tensors)
        and len({(t.shape[0], t.shape[-1]) for t in tensors}) == 1
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
        and not dropout_p
    ):
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(*tensors, 0.0, is_causal, attn_mask=mask, scale=options.get("scale"))[0]
    return aten._scaled_dot_product_attention_math(*tensors, mask, dropout_p, is_causal, **options)[
        0
    ]


def _widening(kernel):
    def softmax(tensor, dim, dtype=None):
        return kernel(tensor if dtype is None else tensor.to(dtype), dim, False)

    return softmax


def _composite(operator):
    return lambda *args: operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def replace():
    """The replacements last for as long as the result does."""
    library = torch.library.Library("aten", "IMPL")
    replacements = {
        "scaled_dot_product_attention": _attention,
        "_fused_rms_norm": _composite(aten._fused_rms_norm.default),
        "softmax.int": _widening(aten._softmax),
        "log_softmax.int": _widening(aten._log_softmax),
    }
    for name, function in replacements.items():
        for key in ("AutogradCUDA", "CUDA"):
            library.impl(name, untraced(function), key)
    return library

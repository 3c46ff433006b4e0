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


def _biased(gates, bias):
    return gates if bias is None else gates + bias


# The last result of each cell is a workspace for CUDA's own backward.
def _lstm_cell(of_input, of_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(of_input, input_bias) + _biased(of_hidden, hidden_bias)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = _biased(of_input, input_bias).chunk(3, 1), _biased(of_hidden, hidden_bias).chunk(3, 1)
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return new + (x[1] + h[1]).sigmoid() * (hidden - new), new


def _histogram(tensor, *args):
    """Only CUDA's takes integers."""
    with torch._C._AutoDispatchBelowAutograd():
        return torch.histc(tensor.double(), *args).to(tensor.dtype)


def _composite(operator):
    return lambda *args: operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def replace():
    """The replacements last for as long as the result does."""
    library = torch.library.Library("aten", "IMPL")
    replacements = {
        "scaled_dot_product_attention": _attention,
        "_fused_rms_norm": _composite(aten._fused_rms_norm.default),
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_gru_cell": _gru_cell,
        "softmax.int": _widening(aten._softmax),
        "log_softmax.int": _widening(aten._log_softmax),
    }
    for name, function in replacements.items():
        for key in ("AutogradCUDA", "CUDA"):
            library.impl(name, untraced(function), key)
    library.impl("histc", untraced(_histogram), "AutogradCUDA")
    return library

"""Narrow moments on a torch device, a bucket at a time. ``format.rs`` in Rust defines the codes."""

import torch
from torch import Tensor

CODE_BLOCK = 64
_FINEST, _COARSEST, _MAGNITUDE, _HALF = 16, 21, 0x7FFFFFFF, 0x7FFF


def is_signed(name: str) -> bool:
    return name not in ("exp_avg_sq", "sum")


def zeros(precision: str, length: int, device: torch.device) -> Tensor:
    if precision == "bf16":
        return torch.zeros(length, dtype=torch.bfloat16, device=device)
    return torch.zeros((length // CODE_BLOCK, CODE_BLOCK + 4), dtype=torch.uint8, device=device)


def noise(like: Tensor, seed: int) -> Tensor:
    """32 random bits for each element, by a seed below 2^30. A generator would have to be saved."""
    x = torch.arange(len(like), dtype=torch.int32, device=like.device).add_(seed)
    for factor in (0x7FEB352D, 0x846CA68B - 2**32):
        x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(factor)
    return x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF))


def decode(stored: Tensor, signed: bool) -> Tensor:
    if stored.dtype == torch.bfloat16:
        return stored.float()
    words = stored.view(torch.int32)[:, -1:]
    codes = stored[:, :CODE_BLOCK].to(torch.int32)
    steps = codes & 0x7F if signed else codes
    bits = (steps + ((words >> 8) - 1)).bitwise_left_shift_(words & 31).mul_(steps != 0)
    if signed:
        bits.bitwise_or_(codes.bitwise_and_(0x80).bitwise_left_shift_(24))
    return bits.view(torch.float32).view(-1)


def encode(values: Tensor, signed: bool, precision: str, chance: Tensor | None = None) -> Tensor:
    """Each value rounds up as its low 16 bits of ``chance`` decide, or else to nearest."""
    bits, chance = values.view(torch.int32), None if chance is None else chance & 0xFFFF
    if precision == "bf16":
        rounded = (bits + (_HALF if chance is None else chance)).bitwise_right_shift_(16)
        return rounded.to(torch.int16).view(torch.bfloat16)
    bits, steps = bits.view(-1, CODE_BLOCK), 126 if signed else 254
    magnitudes = bits & _MAGNITUDE
    most = magnitudes.amax(1, keepdim=True)
    # Zero wraps around, so that it is never the least.
    least = ((magnitudes - 1).bitwise_and_(_MAGNITUDE).amin(1, keepdim=True) + 1) & _MAGNITUDE
    finer = torch.arange(_FINEST, _COARSEST, dtype=torch.int32, device=values.device)
    too_fine = -(-most >> finer) - (least >> finer) > steps
    shift = too_fine.sum(1, keepdim=True, dtype=torch.int32) + _FINEST
    base = (-(-most >> shift) - steps).clamp_(min=0)
    dither = torch.full_like(shift, _HALF) if chance is None else chance.view_as(bits)
    codes = (dither << (shift - _FINEST)).add(magnitudes).bitwise_right_shift_(shift)
    codes.sub_(base - 1).clamp_(min=0 if signed else 1).mul_(magnitudes != 0)
    if signed:
        codes.bitwise_or_((bits >> 24).bitwise_and_(0x80))
    word = base << 8 | shift
    block = torch.cat([codes, word, word >> 8, word >> 16, word >> 24], 1)
    return block.bitwise_and_(0xFF).to(torch.uint8)

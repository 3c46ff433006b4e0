"""The layout that Rust computed, as this rank needs it. All positions count elements."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .tensors import DTYPES


@dataclass(frozen=True, eq=False)
class Place:
    """Where one parameter is."""

    index: int
    shape: list[int]
    numel: int
    bucket: int
    offset: int  # in the bucket's gathered buffer
    joined: int  # in the bucket's shards, joined in rank order
    start: int  # of this rank's piece, in the flattened parameter
    stop: int
    at: int  # of this rank's piece, in its shard
    padded: int  # the piece's length with padding
    block: int  # of this rank's piece, among the shard's blocks of 8-bit codes
    # The parameter's own dtype and shape, if the engine has only its bytes.
    raw: tuple[torch.dtype, torch.Size] | None = None

    @cached_property
    def strides(self) -> tuple[int, ...]:
        return torch.empty(self.shape, device="meta").stride()

    def of_whole(self, whole: Tensor) -> Tensor:
        return self.flat(whole)[self.start : self.stop]

    def flat(self, whole: Tensor) -> Tensor:
        """The engine's elements of the parameter."""
        flat = whole.detach().reshape(-1)
        return flat if self.raw is None else flat.to(self.raw[0]).contiguous().view(torch.uint8)

    def typed(self, elements: Tensor) -> Tensor:
        """The reverse."""
        if self.raw is None:
            return elements.view(self.shape)
        return elements.to(torch.uint8).view(self.raw[0]).view(self.raw[1])

    def shaped(self, buffer: Tensor, offset: int) -> Tensor:
        """The whole parameter, as a view of a flat buffer from ``offset`` on."""
        return buffer.as_strided(self.shape, self.strides, buffer.storage_offset() + offset)

    def in_shard(self, shard: Tensor) -> Tensor:
        return shard[self.at : self.at + self.stop - self.start]


@dataclass(frozen=True, eq=False)
class Bucket:
    """Parameters that travel in one collective."""

    index: int
    dtype: torch.dtype
    params: list[Place]
    cut: str | None  # the layout, or None if every rank owns all of it
    gather: int  # the gather that it is part of
    fp8_gather: int | None  # the one that has it in FP8, if there is one
    kept: bool  # whether its weights stay whole between uses
    frozen: bool
    gathered_len: int
    blocks: int  # of 8-bit codes, in the longest shard
    shard_len: int  # on this rank
    shard_lens: list[int]  # on every rank, in the "whole" layout

    @cached_property
    def is_joined_as_gathered(self) -> bool:
        """Whether its joined shards have each parameter where the model needs it."""
        in_place = all(place.joined == place.offset for place in self.params)
        return self.cut is None or (self.cut == "flat" and in_place)


class Layout:
    def __init__(self, described: dict[str, Any], raw: dict[int, Any]) -> None:
        self.params = [Place(**place, raw=raw.get(place["index"])) for place in described["params"]]
        # The neighbouring ranks that gather and reduce together: all, unless the mesh is hybrid.
        self.group_size: int = described["group_size"]
        self.buckets: list[Bucket] = []
        for bucket in described["buckets"]:
            params = [self.params[index] for index in bucket["params"]]
            fields = bucket | {"dtype": DTYPES.get(bucket["dtype"], torch.uint8), "params": params}
            self.buckets.append(Bucket(**fields))
        # The buckets that are gathered together, and whether that is in FP8.
        self.gathers: list[tuple[list[Bucket], bool]] = [
            ([self.buckets[index] for index in gather["buckets"]], gather["fp8"])
            for gather in described["gathers"]
        ]

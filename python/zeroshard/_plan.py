"""The layout that Rust computed, as this rank needs it. All positions count elements."""

import json
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ._tensors import DTYPES


@dataclass(frozen=True, eq=False)
class Place:
    """Where one parameter is."""

    index: int
    shape: list[int]
    bucket: int
    offset: int  # in the bucket's gathered buffer
    joined: int  # in the bucket's shards, joined in rank order
    start: int  # of this rank's piece, in the flattened parameter
    stop: int
    at: int  # of this rank's piece, in its shard
    padded: int  # the piece's length with padding

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def in_shard(self, shard: Tensor) -> Tensor:
        return shard[self.at : self.at + self.stop - self.start]


@dataclass(frozen=True, eq=False)
class Bucket:
    """Parameters that travel in one collective."""

    index: int
    dtype: torch.dtype
    params: list[Place]
    cut: str | None  # the layout, or None if every rank owns all of it
    group: int  # the buckets of a group are gathered together
    in_fp8: list[int] | None  # the index and the group by which to gather it in FP8, if it can be
    kept: bool  # whether its weights stay whole between uses
    frozen: bool
    gathered_len: int
    shard_len: int  # on this rank
    shard_lens: list[int]  # on every rank, in the "whole" layout

    def as_fp8(self) -> "Bucket":
        """The bucket as it is gathered in FP8."""
        assert self.in_fp8 is not None
        return replace(self, index=self.in_fp8[0], group=self.in_fp8[1], dtype=torch.uint8)


class Plan:
    def __init__(self, text: str) -> None:
        plan = json.loads(text)
        self.params = [Place(**place) for place in plan["params"]]
        self.buckets = [
            Bucket(
                **bucket
                | {
                    "dtype": DTYPES[bucket["dtype"]],
                    "params": [self.params[index] for index in bucket["params"]],
                }
            )
            for bucket in plan["buckets"]
        ]

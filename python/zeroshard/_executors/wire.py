"""A bucket on the wire: its shards joined in rank order, and the collectives over them.

Every collective is asynchronous. NCCL runs it on a stream of its own, and gloo on a thread.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from .._bridge.layout import Bucket, Place
from .._core import ALIGN
from .._ranks.world import World

# PyTorch has renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_SMALL_BYTES = 256 << 10

# Waits for a collective and returns its result.
Pending = Callable[[], Tensor]


class Wire:
    def __init__(self, world: World, device: torch.device) -> None:
        self._world, self._device = world, device
        self._group = world.link.tensor_group(device)
        self._on_gloo = device.type == "cpu"

    def _empty(self, bucket: Bucket, dtype: torch.dtype) -> Tensor:
        shards = 1 if bucket.cut is None else self._world.size
        length = sum(bucket.shard_lens) if bucket.cut == "whole" else shards * bucket.shard_len
        return torch.empty(length, dtype=dtype, device=self._device)

    def pack(self, bucket: Bucket, tensors: dict[int, Tensor]) -> Tensor:
        """The tensors of some of the bucket's parameters, and zeros for the others, in fp32."""
        joined = self._empty(bucket, torch.float32)
        if len(tensors) < len(bucket.params):
            joined.zero_()
        places = [place for place in bucket.params if place.index in tensors]
        sources = [tensors[place.index] for place in places]
        if bucket.cut == "tensor":
            targets = [self._pieces(joined, place) for place in places]
            pairs = zip(sources, targets, strict=True)
            sources = [pad(s.reshape(-1), (0, t.numel() - s.numel())).view_as(t) for s, t in pairs]
        else:
            targets = [place.shaped(joined, place.joined) for place in places]
        if places:
            torch._foreach_copy_(targets, sources)
        return joined

    def unpack(self, bucket: Bucket, joined: Tensor) -> list[Tensor]:
        """The parameters, as views where the layout allows it."""
        tensors, size = [], joined.itemsize
        for place in bucket.params:
            if bucket.cut == "tensor":
                flat = self._pieces(joined, place).reshape(-1).contiguous()
                tensor = place.shaped(flat, int(flat.storage_offset()))
            else:
                tensor = place.shaped(joined, place.joined)
            tensors.append(tensor.clone() if tensor.storage_offset() * size % ALIGN else tensor)
        return tensors

    def _pieces(self, joined: Tensor, place: Place) -> Tensor:
        return joined.view(self._world.size, -1 if joined.numel() else 0)[
            :, place.at : place.at + place.padded
        ]

    def gather(self, bucket: Bucket, shard: Tensor) -> Pending:
        joined = self._empty(bucket, shard.dtype)
        if bucket.cut is None or self._world.size == 1 or not joined.numel():
            return self._pending([], joined.copy_(shard))
        if bucket.cut != "whole" and not self._on_gloo:
            return self._pending([_all_gather(joined, shard, self._group, async_op=True)], joined)
        # Gloo's own all-gather goes through a second buffer, and is slower than either of these.
        if bucket.cut != "whole" and joined.nbytes <= _SMALL_BYTES:
            copies = torch.cat([shard] * self._world.size)
            return self._pending([self._group.alltoall_base(joined, copies, [], [])], joined)
        rows = joined.split(bucket.shard_lens if bucket.cut == "whole" else bucket.shard_len)
        rows[self._world.rank].copy_(shard)
        return self._pending(_each_owner(self._group.broadcast, rows), joined)

    def reduce(self, bucket: Bucket, joined: Tensor) -> Pending:
        """This rank's shard of the sum over ranks."""
        group = self._group
        if self._world.size == 1 or not joined.numel():
            return self._pending([], joined)
        if bucket.cut is None:
            return self._pending([dist.all_reduce(joined, group=group, async_op=True)], joined)
        if bucket.cut == "whole":
            rows = joined.split(bucket.shard_lens)
            return self._pending(_each_owner(group.reduce, rows), rows[self._world.rank])
        if self._on_gloo:  # gloo's own reduce-scatter is an all-reduce of a copy
            parts = torch.empty_like(joined)
            arrive = self._pending([group.alltoall_base(parts, joined, [], [])], parts)
            return lambda: functools.reduce(Tensor.add_, arrive().view(self._world.size, -1))
        shard = joined.new_empty(bucket.shard_len)
        return self._pending([_reduce_scatter(shard, joined, group=group, async_op=True)], shard)

    def _pending(self, works: list[Any], result: Tensor) -> Pending:
        def finish() -> Tensor:
            while works:
                self._world.wait(works.pop(), self._device)
            return result

        return finish


def _each_owner(collective: Callable[[Tensor, int], Any], rows: Sequence[Tensor]) -> list[Any]:
    return [collective(row, owner) for owner, row in enumerate(rows) if row.numel()]

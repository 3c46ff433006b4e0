"""A bucket on the wire: its shards joined in rank order, and the collectives over them.

Every collective is asynchronous. NCCL runs it on a stream of its own, and gloo on a thread.
"""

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
    """Of ``size`` neighbouring ranks, which on a hybrid mesh are one of several groups."""

    def __init__(self, world: World, device: torch.device, size: int) -> None:
        self._world, self._device, self._on_gloo = world, device, device.type == "cpu"
        self.size, self._rank, self.groups = size, world.rank % size, world.size // size
        if size > 1:
            self._group = world.link.tensor_group(device, size)
        if self.groups > 1:
            self._across = world.link.tensor_group(device, self.groups, stride=size)

    def joined_len(self, bucket: Bucket) -> int:
        shards = 1 if bucket.cut is None else self.size
        return sum(bucket.shard_lens) if bucket.cut == "whole" else shards * bucket.shard_len

    def empty(self, bucket: Bucket, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.joined_len(bucket), dtype=dtype, device=self._device)

    def own_row(self, bucket: Bucket, joined: Tensor) -> Tensor:
        if bucket.cut is None:
            return joined
        lens = bucket.shard_lens[: self._rank]
        start = sum(lens) if bucket.cut == "whole" else self._rank * bucket.shard_len
        return joined[start : start + bucket.shard_len]

    def _rows(self, bucket: Bucket, joined: Tensor) -> Sequence[Tensor]:
        return list(joined.split(bucket.shard_lens if bucket.cut == "whole" else bucket.shard_len))

    def places(
        self, bucket: Bucket, joined: Tensor, tensors: dict[int, Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """Where in ``joined`` the tensors of some of the bucket's parameters go, and from what."""
        pairs = []
        for place in (place for place in bucket.params if place.index in tensors):
            source = tensors[place.index]
            if bucket.cut == "tensor":
                target = self._pieces(joined, place)
                source = pad(source.reshape(-1), (0, target.numel() - place.numel)).view_as(target)
            else:
                target = place.shaped(joined, place.joined)
            pairs.append((target, source))
        return pairs

    def unpack(self, bucket: Bucket, joined: Tensor) -> list[Tensor]:
        """The parameters, as views where the layout allows it."""
        # A device needs 16 bytes, which is all that FP8 is sure to have.
        tensors, size, align = [], joined.itemsize, ALIGN if joined.is_cpu else 16
        for place in bucket.params:
            if bucket.cut == "tensor":
                flat = self._pieces(joined, place).reshape(-1).contiguous()
                tensor = place.shaped(flat, 0)
            else:
                tensor = place.shaped(joined, place.joined)
            tensors.append(tensor.clone() if tensor.storage_offset() * size % align else tensor)
        return tensors

    def _pieces(self, joined: Tensor, place: Place) -> Tensor:
        rows = joined.view(self.size, -1 if joined.numel() else 0)
        return rows[:, place.at : place.at + place.padded]

    def gather(self, bucket: Bucket, shard: Tensor, joined: Tensor) -> Pending:
        """``shard`` may have another dtype, be on the host, or be this rank's row of ``joined``."""
        is_alone = bucket.cut is None or self.size == 1 or not joined.numel()
        is_even = not is_alone and bucket.cut != "whole"
        # Gloo's own all-gather goes through a second buffer, and is slower than either of our ways.
        if is_even and self._on_gloo and joined.nbytes <= _SMALL_BYTES:
            copies = torch.empty_like(joined)
            copies.view(self.size, -1).copy_(shard)
            return self._pending([self._group.alltoall_base(joined, copies, [], [])], joined)
        is_all_gather, own = is_even and not self._on_gloo, self.own_row(bucket, joined)
        is_ready = (shard.dtype, shard.device) == (joined.dtype, joined.device)
        if not (is_ready and (is_all_gather or shard.data_ptr() == own.data_ptr())):
            shard = own.copy_(shard, non_blocking=True)
        if is_alone:
            return self._pending([], joined)
        if is_all_gather:
            return self._pending([_all_gather(joined, shard, self._group, async_op=True)], joined)
        return self._pending(_each_owner(self._group.broadcast, self._rows(bucket, joined)), joined)

    def sums_in_place(self, bucket: Bucket) -> bool:
        return bucket.cut is None or self.size == 1

    def reduce(self, bucket: Bucket, joined: Tensor, into: Tensor | None) -> Pending:
        """This rank's shard of the sum over the group. It may be put ``into`` an fp32 tensor."""
        if self.size == 1 or not joined.numel():
            return self._pending([], joined)
        group = self._group
        if bucket.cut is None:
            return self._pending([dist.all_reduce(joined, group=group, async_op=True)], joined)
        if bucket.cut == "whole":
            rows = self._rows(bucket, joined)
            return self._pending(_each_owner(group.reduce, rows), rows[self._rank], joined)
        if self._on_gloo:  # gloo's own reduce-scatter is an all-reduce of a copy
            parts = torch.empty_like(joined).view(self.size, -1)
            arrive = self._pending([group.alltoall_base(parts.view(-1), joined, [], [])], parts)
            return lambda: torch.sum(arrive(), 0, dtype=torch.float32, out=into)
        if into is None or into.dtype != joined.dtype:
            into = joined.new_empty(bucket.shard_len)
        return self._pending(
            [_reduce_scatter(into, joined, group=group, async_op=True)], into, joined
        )

    def all_to_all(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Between all ranks of all groups. Each gets its part of ``values``."""
        if self._world.size == 1:
            return values
        group, result = self._world.link.tensor_group(self._device), values.new_empty(sum(received))
        work = dist.all_to_all_single(result, values, received, sent, group, async_op=True)
        return self._pending([work], result, values)()

    def sum_groups(self, shard: Tensor) -> Pending:
        """In place, with the ranks that have the same shard in the other groups."""
        works = [dist.all_reduce(shard, group=self._across, async_op=True)] if shard.numel() else []
        return self._pending(works, shard)

    def _pending(self, works: list[Any], result: Tensor, *operands: Tensor) -> Pending:
        """The ``operands`` stay until the wait, after which their memory can be reused at once."""
        held = list(operands)

        def finish() -> Tensor:
            while works:
                self._world.wait(works.pop(), self._device)
            held.clear()
            return result

        return finish


def _each_owner(collective: Callable[[Tensor, int], Any], rows: Sequence[Tensor]) -> list[Any]:
    return [collective(row, owner) for owner, row in enumerate(rows) if row.numel()]

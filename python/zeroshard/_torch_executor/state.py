"""One rank's weights and training state on a torch device."""

import torch
from torch import Tensor

from .._plan import Bucket, Plan


class DeviceState:
    def __init__(self, plan: Plan, device: torch.device, sharded_weights: bool) -> None:
        """Without ``sharded_weights``, only the buckets that stay whole are on the device."""
        self._plan, self._device = plan, device
        # By bucket: its gathered buffer if it stays whole, and otherwise this rank's shard.
        self.weights: dict[int, Tensor] = {}
        # By parameter: this rank's piece of those.
        self.weight_pieces: dict[int, Tensor] = {}
        self._pieces: dict[tuple[int, str], Tensor] = {}
        for bucket in plan.buckets:
            if not (bucket.kept or sharded_weights):
                continue
            length = bucket.gathered_len if bucket.kept else bucket.shard_len
            buffer = self.weights[bucket.index] = self._zeros(length, bucket.dtype)
            for p in bucket.params:
                own = buffer[p.offset + p.start : p.offset + p.stop]
                self.weight_pieces[p.index] = own if bucket.kept else p.in_shard(buffer)

    def _zeros(self, length: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(length, dtype=dtype, device=self._device)

    def whole(self, bucket: Bucket) -> list[Tensor]:
        buffer = self.weights[bucket.index]
        return [buffer[p.offset : p.offset + p.numel].view(p.shape) for p in bucket.params]

    def shard(self, bucket: Bucket) -> Tensor:
        """This rank's weights as they travel."""
        if not bucket.kept:
            return self.weights[bucket.index]
        shard = self._zeros(bucket.shard_len, bucket.dtype)
        pieces = [self.weight_pieces[p.index] for p in bucket.params]
        torch._foreach_copy_([p.in_shard(shard) for p in bucket.params], pieces)
        return shard

    def activate(self, bucket: Bucket) -> None:
        """Gives a 16-bit bucket its masters."""
        if bucket.dtype != torch.float32 and (bucket.params[0].index, "weight") not in self._pieces:
            self._allocate(bucket, "weight")
            for p in bucket.params:
                self._pieces[p.index, "weight"].copy_(self.weight_pieces[p.index])

    def piece(self, param: int, slot: str) -> Tensor:
        """The best ``weight``, the ``grad`` or a moment. The last two appear on first use."""
        if (param, slot) not in self._pieces:
            if slot == "weight":
                return self.weight_pieces[param]
            self._allocate(self._plan.buckets[self._plan.params[param].bucket], slot)
        return self._pieces[param, slot]

    def _allocate(self, bucket: Bucket, slot: str) -> None:
        shard = self._zeros(bucket.shard_len, torch.float32)
        self._pieces.update({(p.index, slot): p.in_shard(shard) for p in bucket.params})

    def cast_masters(self, params: list[int]) -> None:
        if narrow := [param for param in params if (param, "weight") in self._pieces]:
            masters = [self._pieces[param, "weight"] for param in narrow]
            torch._foreach_copy_([self.weight_pieces[param] for param in narrow], masters)

"""One rank's weights and training state on a torch device."""

import torch
from torch import Tensor

from .._bridge.layout import Bucket, Layout


class DeviceState:
    def __init__(self, layout: Layout, device: torch.device, sharded_weights: bool) -> None:
        """Without ``sharded_weights``, only the buckets that stay whole are on the device."""
        self._layout, self._device = layout, device
        # By bucket: its gathered buffer if it stays whole, and otherwise this rank's shard.
        self.weights: dict[int, Tensor] = {}
        # By parameter and by the engine's name for the state: this rank's piece.
        self._pieces: dict[tuple[int, str], Tensor] = {}
        for bucket in layout.buckets:
            if not (bucket.kept or sharded_weights):
                continue
            length = bucket.gathered_len if bucket.kept else bucket.shard_len
            buffer = self.weights[bucket.index] = self._zeros(length, bucket.dtype)
            for p in bucket.params:
                own = buffer[p.offset + p.start : p.offset + p.stop]
                self._pieces[p.index, "weight"] = own if bucket.kept else p.in_shard(buffer)

    def _zeros(self, length: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(length, dtype=dtype, device=self._device)

    def whole(self, bucket: Bucket) -> list[Tensor]:
        buffer = self.weights[bucket.index]
        return [p.shaped(buffer, p.offset) for p in bucket.params]

    def shard(self, bucket: Bucket) -> Tensor:
        """This rank's weights as they travel."""
        if not bucket.kept:
            return self.weights[bucket.index]
        shard = self._zeros(bucket.shard_len, bucket.dtype)
        pieces = self.pieces([p.index for p in bucket.params], "weight")
        torch._foreach_copy_([p.in_shard(shard) for p in bucket.params], pieces)
        return shard

    def activate(self, bucket: Bucket) -> None:
        """Gives a 16-bit bucket its masters."""
        if bucket.dtype != torch.float32 and (bucket.params[0].index, "master") not in self._pieces:
            self._allocate(bucket, "master")
            self._copy([p.index for p in bucket.params], "weight", "master")

    def piece(self, param: int, name: str) -> Tensor:
        """A ``master`` that doesn't exist is the ``weight``. Other state appears on first use."""
        if (param, name) not in self._pieces:
            if name == "master":
                return self._pieces[param, "weight"]
            self._allocate(self._layout.buckets[self._layout.params[param].bucket], name)
        return self._pieces[param, name]

    def pieces(self, params: list[int], name: str) -> list[Tensor]:
        return [self.piece(param, name) for param in params]

    def write(self, param: int, name: str, values: Tensor) -> None:
        self.piece(param, name).copy_(values)
        if name == "master":
            self.cast_masters([param])

    def _allocate(self, bucket: Bucket, name: str) -> None:
        shard = self._zeros(bucket.shard_len, torch.float32)
        self._pieces.update({(p.index, name): p.in_shard(shard) for p in bucket.params})

    def cast_masters(self, params: list[int]) -> None:
        self._copy(
            [param for param in params if (param, "master") in self._pieces], "master", "weight"
        )

    def _copy(self, params: list[int], source: str, target: str) -> None:
        if params:
            torch._foreach_copy_(self.pieces(params, target), self.pieces(params, source))

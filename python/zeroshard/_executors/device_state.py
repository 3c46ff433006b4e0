"""One rank's weights and training state on a torch device."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .._bridge.layout import Bucket, Layout
from .._bridge.tensors import FINGERPRINT_ROW
from . import codes
from .fusion import fused
from .wire import Wire

_BUCKET_ALIGN = 256  # elements
_NOT_MOMENTS = ("weight", "master", "grad")


class DeviceState:
    """A trained, sharded bucket of 16 bits has no weights of its own: a gather casts its masters.

    It gets them only from a write to the next update, which keeps the masters' low bits.
    """

    def __init__(self, layout: Layout, device: torch.device, wire: Wire, precision: str) -> None:
        self._layout, self.device, self._wire = layout, device, wire
        # Of the moments. Narrow ones have pieces only while they are `opened`.
        self._precision = precision
        # By bucket and by the engine's name for the state: this rank's shard, and by parameter its
        # piece. The `weight` of a bucket that stays whole is its gathered buffer.
        self._shards: dict[tuple[int, str], Tensor] = {}
        self._pieces: dict[tuple[int, str], Tensor] = {}
        # The buffers of those buckets. A device has few, since each takes a kernel to checksum.
        self.regions: list[tuple[Tensor, list[Bucket]]] = []
        kinds = defaultdict[object, list[Bucket]](list)
        for b in (bucket for bucket in layout.buckets if bucket.kept):
            kinds[b.index if device.type == "cpu" else (b.dtype, b.frozen, b.cut)].append(b)
        for buckets in kinds.values():
            self._add_region(buckets)

    def _add_region(self, buckets: list[Bucket]) -> None:
        lens = [
            self._wire.joined_len(b) if b.is_joined_as_gathered else b.gathered_len for b in buckets
        ]
        spaces = [length + -length % _BUCKET_ALIGN for length in lens]
        padding = FINGERPRINT_ROW - sum(spaces) % FINGERPRINT_ROW
        region = torch.zeros(sum(spaces) + padding, dtype=buckets[0].dtype, device=self.device)
        self.regions.append((region, buckets))
        for bucket, length, space in zip(
            buckets, lens, region.split([*spaces, padding]), strict=False
        ):
            self._shards[bucket.index, "weight"] = space[:length]
            for p in bucket.params:
                self._pieces[p.index, "weight"] = space[p.offset + p.start : p.offset + p.stop]

    def has(self, bucket: Bucket, name: str) -> bool:
        return (bucket.index, name) in self._shards

    def buffer(self, bucket: Bucket, name: str, zeroed: bool = True) -> Tensor:
        """State appears on first use."""
        if not self.has(bucket, name):
            dtype = bucket.dtype if name == "weight" else torch.float32
            make = torch.zeros if zeroed else torch.empty
            shard = make(bucket.shard_len, dtype=dtype, device=self.device)
            self._shards[bucket.index, name] = shard
            self._pieces.update({(p.index, name): p.in_shard(shard) for p in bucket.params})
            if name == "weight" and self.has(bucket, "master"):
                shard.copy_(self._shards[bucket.index, "master"])
        return self._shards[bucket.index, name]

    def move(self, is_chosen: Callable[[str], bool], device: torch.device) -> None:
        for (index, name), old in list(self._shards.items()):
            bucket = self._layout.buckets[index]
            if is_chosen(name) and not (bucket.kept and name == "weight"):
                shard = self._shards[index, name] = old.to(device)
                if not self._is_narrow(name):
                    self._pieces.update({(p.index, name): p.in_shard(shard) for p in bucket.params})

    def free(self, bucket: Bucket, name: str) -> None:
        if self._shards.pop((bucket.index, name), None) is not None:
            for place in bucket.params:
                del self._pieces[place.index, name]

    def whole(self, bucket: Bucket) -> list[Tensor]:
        return [p.shaped(self.buffer(bucket, "weight"), p.offset) for p in bucket.params]

    def shard(self, bucket: Bucket, name: str = "weight") -> Tensor:
        """This rank's weights or masters as they travel. Either may stand in for the other."""
        if self.has(bucket, "master") and (name == "master" or not self.has(bucket, "weight")):
            return self.buffer(bucket, "master")
        if not bucket.kept:
            return self.buffer(bucket, "weight")
        if bucket.is_joined_as_gathered:
            return self._wire.own_row(bucket, self.buffer(bucket, "weight"))
        shard = torch.zeros(bucket.shard_len, dtype=bucket.dtype, device=self.device)
        pieces = self.pieces([p.index for p in bucket.params], "weight")
        torch._foreach_copy_([p.in_shard(shard) for p in bucket.params], pieces)
        return shard

    def activate(self, bucket: Bucket) -> None:
        """Gives a 16-bit bucket its masters."""
        if bucket.dtype != torch.float32 and not self.has(bucket, "master"):
            self.buffer(bucket, "master")
            if self.has(bucket, "weight"):
                self._copy([p.index for p in bucket.params], "weight", "master")
            if not bucket.kept:
                self.free(bucket, "weight")

    def piece(self, param: int, name: str) -> Tensor:
        """A ``master`` that doesn't exist is the ``weight``."""
        if (param, name) not in self._pieces:
            if name == "master":
                return self.piece(param, "weight")
            self.buffer(self._bucket_of(param), name)
        return self._pieces[param, name]

    def pieces(self, params: list[int], name: str) -> list[Tensor]:
        return [self.piece(param, name) for param in params]

    def weights_or_masters(self, params: list[int]) -> list[Tensor]:
        names = ("weight" if (param, "weight") in self._pieces else "master" for param in params)
        return list(map(self.piece, params, names))

    def read(self, param: int, name: str) -> Tensor:
        if name == "weight":
            return self.weights_or_masters([param])[0].to(self._bucket_of(param).dtype)
        if not self._is_narrow(name):
            return self.piece(param, name)
        stored, place = self._narrow_piece(param, name), self._layout.params[param]
        return codes.decode(stored, codes.is_signed(name))[: place.stop - place.start]

    def write(self, param: int, name: str, values: Tensor) -> None:
        if self._is_narrow(name):
            stored = self._narrow_piece(param, name)
            padded = torch.zeros(
                len(stored) * self._grain(), dtype=torch.float32, device=self.device
            )
            padded[: len(values)] = values
            stored.copy_(codes.encode(padded, codes.is_signed(name), self._precision))
            return
        self.piece(param, name).copy_(values)
        if name == "master":
            self._cast([param])

    def _is_narrow(self, name: str) -> bool:
        return self._precision != "fp32" and name not in _NOT_MOMENTS

    def _grain(self) -> int:
        """The elements in a row of a narrow moment."""
        return codes.CODE_BLOCK if self._precision == "8bit" else 1

    def _narrow(self, bucket: Bucket, name: str) -> Tensor:
        if not self.has(bucket, name):
            length = bucket.blocks * self._grain() if self._grain() > 1 else bucket.shard_len
            self._shards[bucket.index, name] = codes.zeros(self._precision, length, self.device)
        return self._shards[bucket.index, name]

    def _first_row(self, param: int) -> int:
        place = self._layout.params[param]
        return place.block if self._grain() > 1 else place.at

    def _narrow_piece(self, param: int, name: str) -> Tensor:
        place = self._layout.params[param]
        rows = -((place.start - place.stop) // self._grain())
        return self._narrow(self._bucket_of(param), name)[self._first_row(param) :][:rows]

    def runs(self, params: list[int], moments: list[str]) -> list[list[int]]:
        """Those of ``params`` whose ``moments`` can be opened at once."""
        if not any(map(self._is_narrow, moments)):
            return [params]
        by_bucket = defaultdict[int, list[int]](list)
        for param in params:
            by_bucket[self._layout.params[param].bucket].append(param)
        return list(by_bucket.values())

    @contextmanager
    def opened(
        self, params: list[int], moments: list[str], count: int
    ) -> Iterator[list[list[Tensor]]]:
        """The pieces of one run's ``moments`` in fp32, for the update with the number ``count``."""
        if not any(map(self._is_narrow, moments)):
            yield [self.pieces(params, name) for name in moments]
            return
        stored = [self._narrow(self._bucket_of(params[0]), name) for name in moments]
        decode, encode = fused(codes.decode, self.device), fused(codes.encode, self.device)
        wide = list(map(decode, stored, map(codes.is_signed, moments)))
        places = [(self._first_row(p) * self._grain(), self._layout.params[p]) for p in params]
        yield [[values[at : at + p.stop - p.start] for at, p in places] for values in wide]
        noise = fused(codes.noise, self.device)(wide[0], hash((params[0], count)) % 2**30)
        for nth, name in enumerate(moments):
            chance = noise >> 16 if nth else noise
            stored[nth].copy_(encode(wide[nth], codes.is_signed(name), self._precision, chance))

    def follow_masters(self, params: list[int]) -> None:
        """After an update, by which the masters have taken over every write."""
        for bucket in set(map(self._bucket_of, params)):
            if not bucket.kept and self.has(bucket, "master"):
                self.free(bucket, "weight")
        self._cast(params)

    def _cast(self, params: list[int]) -> None:
        has = self._pieces.__contains__
        self._copy(
            [p for p in params if has((p, "master")) and has((p, "weight"))], "master", "weight"
        )

    def _copy(self, params: list[int], source: str, target: str) -> None:
        if params:
            torch._foreach_copy_(self.pieces(params, target), self.pieces(params, source))

    def _bucket_of(self, param: int) -> Bucket:
        return self._layout.buckets[self._layout.params[param].bucket]

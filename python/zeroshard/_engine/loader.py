"""The loaders that ``initialize`` makes from ``training_data``."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset


class Loader:
    """Deals a shuffled data set to the ranks, as ``DistributedSampler`` does with seed 0.

    Each iteration is a new epoch in a new order. So that every rank has as many batches, a few
    samples are repeated, or with ``drop_last`` left out.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        collate_fn: Callable[[list[Any]], Any] | None,
        drop_last: bool,
        rank: int,
        ranks: int,
    ) -> None:
        if not hasattr(dataset, "__len__"):
            raise ValueError(
                "training_data must have a length and indices, or be an IterableDataset"
            )
        self.dataset, self.batch_size = dataset, batch_size
        self._collate_fn, self._drop_last = collate_fn, drop_last
        self._rank, self._ranks = rank, ranks
        # The epoch under way, and how many of its samples all ranks together have had.
        self._epoch = self._done = 0
        self._resumes = True

    def __len__(self) -> int:
        return len(self._batches(list(range(len(self.dataset)))))

    def _batches(self, order: list[int], done: int = 0) -> list[list[int]]:
        rest = order[done:]
        if self._drop_last:
            rest = rest[: len(rest) - len(rest) % (self._ranks * self.batch_size)]
        else:
            rest += [order[i % len(order)] for i in range(-len(rest) % self._ranks)]
        own = rest[self._rank :: self._ranks]
        return [own[at : at + self.batch_size] for at in range(0, len(own), self.batch_size)]

    def _rest(self) -> list[list[int]]:
        generator = torch.Generator().manual_seed(self._epoch)
        order = torch.randperm(len(self.dataset), generator=generator, device="cpu")
        return self._batches(order.tolist(), self._done)

    def __iter__(self) -> Iterator[Any]:
        batches = self._rest() if self._resumes else []
        if not batches:
            self._epoch, self._done = self._epoch + 1, 0
            batches = self._rest()
        self._resumes = False
        # With a generator of its own, so that resuming doesn't disturb the model's random numbers.
        loader: DataLoader[Any] = DataLoader(
            self.dataset,
            batch_sampler=batches,
            collate_fn=self._collate_fn,
            generator=torch.Generator(),
        )
        for indices, batch in zip(batches, loader, strict=True):
            self._done += len(indices) * self._ranks
            yield batch

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch, "done": self._done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._epoch, self._done, self._resumes = state["epoch"], state["done"], True


class StreamLoader:
    """Batches an ``IterableDataset``, which deals itself to the ranks as it does in PyTorch."""

    def __init__(
        self,
        dataset: IterableDataset[Any],
        batch_size: int,
        collate_fn: Callable[[list[Any]], Any] | None,
        drop_last: bool,
    ) -> None:
        self.dataset, self.batch_size = dataset, batch_size
        self._loader = DataLoader(
            dataset,
            batch_size,
            collate_fn=collate_fn,
            drop_last=drop_last,
            generator=torch.Generator(),
        )
        # The batches of this iteration so far, and those that the next one skips to resume.
        self._done = self._skipped = 0

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._done, self._skipped = self._skipped, 0
        for batch in islice(self._loader, self._done, None):
            self._done += 1
            yield batch
        self._done = 0

    def state_dict(self) -> dict[str, int]:
        return {"batches": self._skipped or self._done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._skipped = state["batches"]

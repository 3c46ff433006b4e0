"""The loader that ``initialize`` makes from ``training_data``."""

from collections.abc import Callable, Iterator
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
        batch_size: int | None,
        collate_fn: Callable[[list[Any]], Any] | None,
        drop_last: bool,
        rank: int,
        ranks: int,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise ValueError("training_data must have a length and indices; or use your own loader")
        if batch_size is None:
            raise ValueError("training_data needs train_micro_batch_size_per_gpu in the config")
        self.dataset, self.batch_size = dataset, batch_size
        self._collate_fn, self._drop_last = collate_fn, drop_last
        self._rank, self._ranks = rank, ranks
        # The epoch under way, and how many of its samples all ranks together have had.
        self._epoch = self._done = 0
        self._resumes = True

    def __len__(self) -> int:
        return len(self._batches(list(range(len(self.dataset)))))

    def _batches(self, order: list[int]) -> list[list[int]]:
        if self._drop_last:
            order = order[: len(order) - len(order) % (self._ranks * self.batch_size)]
        elif order:
            order = order + [order[i % len(order)] for i in range(-len(order) % self._ranks)]
        own = order[self._rank :: self._ranks]
        return [own[at : at + self.batch_size] for at in range(0, len(own), self.batch_size)]

    def _rest(self) -> list[list[int]]:
        generator = torch.Generator().manual_seed(self._epoch)
        order = torch.randperm(len(self.dataset), generator=generator, device="cpu")
        return self._batches(order[self._done :].tolist())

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

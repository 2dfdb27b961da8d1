"""Which rows make up each batch of an epoch."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from canter import seeds
from canter.data.source import Context

_POOL = 50  # batches whose rows are sorted by length together: more gives less padding and less mixing


@dataclass(frozen=True)
class Cuts:
    """Batch i is `index[bounds[i] : bounds[i + 1]]`."""

    index: Tensor
    bounds: np.ndarray
    keys: list[Any] | None = None  # what the numbers stand for, if a sampler gives other things than row numbers

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def even(self) -> int:
        """How many batches, from the first on, have the same size."""
        sizes = np.diff(self.bounds)
        return int(np.append(sizes != sizes[0], True).argmax())


def _bounds(rows: int, size: int, drop_last: bool) -> np.ndarray:
    return np.arange(0, rows + 1, size) if drop_last else np.append(np.arange(0, rows, size), rows)


def _joined(bounds: np.ndarray, context: Context) -> np.ndarray:
    lone = len(bounds) > 2 and bounds[-1] - bounds[-2] == 1 and bounds[1] > 1
    return np.delete(bounds, -2) if lone and context.no_lone_row else bounds


class Order:
    """canter's own order: a function of the seed and the epoch."""

    def __init__(
        self, rows: int, size: int, context: Context, drop_last: bool = False, lengths: Any = None, whole: bool = False
    ) -> None:
        self.rows, self.context, self.lengths, self.whole = rows, context, lengths, whole
        self.size: int | None = size
        self.bounds = _joined(_bounds(rows, size, drop_last), context)
        self.length = len(self.bounds) - 1
        self.settings = {"batch_size": int(size), "shuffle": context.shuffle, "batches": self.length}
        if lengths is not None:
            self.settings["length buckets"] = True

    def cuts(self, epoch: int) -> Cuts:
        if not self.context.shuffle:
            return Cuts(torch.arange(self.rows, device="cpu"), self.bounds)
        generator = torch.Generator().manual_seed(self.context.seed_for(seeds.Use.ORDER, epoch))
        if self.lengths is None and not self.whole:
            return Cuts(torch.randperm(self.rows, generator=generator, device="cpu"), self.bounds)
        size, index = int(self.bounds[1]), torch.arange(self.rows, device="cpu")
        if self.lengths is not None:
            pools = torch.randperm(self.rows, generator=generator, device="cpu")[: self.bounds[-1]].split(size * _POOL)
            index = torch.cat([pool[self.lengths[pool].argsort(stable=True)] for pool in pools])
        even = Cuts(index, self.bounds).even
        shuffled = index[: even * size].view(even, size)[torch.randperm(even, generator=generator, device="cpu")]
        return Cuts(torch.cat([shuffled.flatten(), index[even * size :]]), self.bounds)

    def state(self, begun: bool) -> list[Tensor]:
        return []

    def restore(self, state: list[Tensor]) -> None: ...


class LoaderOrder(Order):
    """The order that a user's `DataLoader` would give, drawn under canter's seed or from its own generator."""

    def __init__(self, loader: Any, context: Context) -> None:
        self.loader, self.context, self.size = loader, context, loader.batch_size
        self.batcher = loader.batch_sampler
        self.sampler = getattr(self.batcher, "sampler", ())
        owners = (loader, self.batcher, self.sampler)
        self.generators = list(
            {id(g): g for o in owners if isinstance(g := getattr(o, "generator", None), torch.Generator)}.values()
        )
        self.began_at: list[Tensor] = []
        self.plain = type(self.batcher) is BatchSampler
        self.length = len(self.batcher)
        if self.plain:
            bounds = _bounds(len(self.sampler), self.batcher.batch_size, self.batcher.drop_last)
            self.length = len(_joined(bounds, context)) - 1
        kind = type(self.sampler if self.plain else self.batcher).__name__
        self.settings = {"batch_size": self.size, "shuffle": kind, "batches": self.length}  # type: ignore[dict-item]

    def cuts(self, epoch: int) -> Cuts:
        self.began_at = self.state(begun=False)
        seeds.seed_all(self.context.seed_for(seeds.Use.ORDER, epoch))
        for owner in (self.batcher, self.sampler):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.loader.generator)  # as a loader does
        if self.plain:
            keys = list(self.sampler)
            bounds = _bounds(len(keys), self.batcher.batch_size, self.batcher.drop_last)
        else:
            batches = [list(batch) for batch in self.batcher]
            keys, bounds = list(chain.from_iterable(batches)), np.cumsum([0, *map(len, batches)])
        if len(bounds) < 2:
            raise ValueError(f"The DataLoader's sampler gave no batch in epoch {epoch + 1}.")
        numbered = isinstance(keys[0], (Integral, Tensor))
        index = np.fromiter(keys if numbered else range(len(keys)), np.int64)
        cuts = Cuts(torch.from_numpy(index), _joined(bounds, self.context), None if numbered else keys)
        if not self.context.training:
            self.restore(self.began_at)
        return cuts

    def state(self, begun: bool) -> list[Tensor]:
        return self.began_at if begun else [generator.get_state() for generator in self.generators]

    def restore(self, state: list[Tensor]) -> None:
        for generator, saved in zip(self.generators, state):
            generator.set_state(saved)


def of_loader(loader: DataLoader[Any], context: Context) -> Order:
    """A `DistributedSampler` pads shares with repeated rows, so canter's own split takes its place."""
    sampler, size = loader.sampler, loader.batch_size
    if size and type(sampler) is DistributedSampler and sampler.num_replicas == context.world.size:
        whole = (RandomSampler if sampler.shuffle else SequentialSampler)(sampler.dataset)  # type: ignore[arg-type]
        loader = DataLoader(loader.dataset, size * sampler.num_replicas, sampler=whole, drop_last=loader.drop_last)
    if not context.training and type(loader.sampler) is RandomSampler and not loader.sampler.replacement:
        loader = DataLoader(loader.dataset, loader.batch_size)  # a pass that changes nothing has no use for a shuffle
    return LoaderOrder(loader, context)

"""Which rows make up each batch of an epoch."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from canter.core import nested, seeds
from canter.data import fingerprint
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
        self,
        rows: Sized,
        size: int,
        context: Context,
        drop_last: bool = False,
        measure: Callable[[], Tensor] | None = None,
        whole: bool = False,
        subset: Tensor | None = None,
    ) -> None:
        """`measure` gives each row's length, to bucket by. With `whole`, a shuffle moves whole batches."""
        self.data, self.context, self.drop_last, self.measure, self.whole = rows, context, drop_last, measure, whole
        self.size: Any = size
        self.subset = subset
        self._count()
        self.settings: dict[str, Any] = {"batch_size": int(size), "shuffle": context.shuffle, "batches": self.length}
        if measure is not None:
            self.settings["length buckets"] = True
        if subset is not None:
            self.settings["data.subset"] = fingerprint.of_arrays([subset], subset.nbytes)

    def _count(self) -> None:
        self.all_rows, self.lengths = len(self.data), self.measure and self.measure()
        self.rows = self.all_rows if self.subset is None else len(self.subset)
        if self.lengths is not None and self.subset is not None:
            self.lengths = self.lengths[self.subset]
        self.bounds = _joined(_bounds(self.rows, self.size, self.drop_last), self.context)
        self.length = len(self.bounds) - 1

    def cuts(self, epoch: int, round: int) -> Cuts:
        if len(self.data) != self.all_rows:  # as in a DataLoader, the data may grow or shrink between epochs
            self._count()
        if not self.length:
            raise ValueError(f"The data has no batch left in epoch {epoch + 1}.")
        cuts = self._places(round)
        return cuts if self.subset is None else Cuts(self.subset[cuts.index], cuts.bounds)

    def _places(self, round: int) -> Cuts:
        """Among the rows that are used."""
        if not self.context.shuffle:
            return Cuts(torch.arange(self.rows, device="cpu"), self.bounds)
        generator = torch.Generator().manual_seed(self.context.seed_for(seeds.Use.ORDER, round))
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

    def describe(self) -> dict[str, Any]:
        return self.settings


class LoaderOrder(Order):
    """The order that a user's `DataLoader` would give, drawn under canter's seed or from its own generator."""

    def __init__(self, loader: Any, context: Context) -> None:
        self.loader, self.context, self.size = loader, context, loader.batch_size
        self.batcher = loader.batch_sampler
        self.sampler = getattr(self.batcher, "sampler", ())
        self.generators = generators(loader)
        self.began_at: list[Tensor] = []
        self.plain = type(self.batcher) is BatchSampler
        self.length = len(self.batcher)
        if self.plain:
            bounds = _bounds(len(self.sampler), self.batcher.batch_size, self.batcher.drop_last)
            self.length = len(_joined(bounds, context)) - 1
        kind = type(self.sampler if self.plain else self.batcher).__name__
        self.settings = {"batch_size": self.size, "shuffle": kind, "batches": self.length}

    def describe(self) -> dict[str, Any]:
        return self.settings | fingerprint.of_sampler(self.loader)

    def cuts(self, epoch: int, round: int) -> Cuts:
        with seeds.lock:
            return self._draw(epoch, round)

    def _draw(self, epoch: int, round: int) -> Cuts:
        self.began_at = self.state(begun=False)
        self.context.seed_streams(seeds.Use.ORDER, round)
        set_epoch(self.loader, epoch)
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


def _parts(loader: Any) -> list[Any]:
    """A loader and what it draws its order from, each once."""
    batcher = getattr(loader, "batch_sampler", None)
    parts = (loader, batcher, getattr(batcher, "sampler", None), getattr(loader, "sampler", None))
    return list({id(part): part for part in parts if part is not None}.values())


def generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(part, "generator", None) for part in _parts(loader))
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def set_epoch(loader: Any, epoch: int) -> None:
    dataset = getattr(loader, "dataset", None)
    for part in [*_parts(loader), *([dataset] if isinstance(dataset, IterableDataset) else [])]:
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def of_loader(loader: DataLoader[Any], context: Context) -> Order:
    """A `DistributedSampler` pads shares with repeated rows, so canter's own split takes its place."""
    sampler, size, dataset = loader.sampler, loader.batch_size, loader.dataset
    drop_last = loader.drop_last and not context.predicting
    if size and type(sampler) is DistributedSampler and sampler.num_replicas == context.world.size:
        sampler = (RandomSampler if sampler.shuffle else SequentialSampler)(sampler.dataset)  # type: ignore[arg-type]
        size *= loader.sampler.num_replicas  # type: ignore[attr-defined]
        loader = DataLoader(dataset, size, sampler=sampler, drop_last=drop_last)
    shuffles = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(dataset)  # type: ignore[arg-type]
    if size and shuffles and not context.training:
        loader = DataLoader(dataset, size)  # a pass that changes nothing has no use for a shuffle
    elif size and loader.drop_last != drop_last:
        loader = DataLoader(dataset, size, sampler=sampler)
    return LoaderOrder(loader, context)


def back_in_order(index: Tensor, rows: int, loader: Any) -> Tensor | None:
    """What puts rows that came as `index` in the data's order. None if they are in it."""
    in_order = bool((index[1:] > index[:-1]).all())
    if len(index) == rows and index.sort().values.equal(torch.arange(rows, device=index.device)):
        return None if in_order else index.argsort().cpu()
    chosen = isinstance(getattr(loader, "sampler", None), (list, tuple, range, np.ndarray, Tensor))
    if not (in_order and chosen):
        raise ValueError(
            f"predict gives each row once, in the data's order, but this loader's sampler takes {len(index)} from "
            f"{rows} rows. Leave the sampler out, or pass torch.utils.data.Subset(dataset, rows) for some of them."
        )
    return None


def refuse_reordering(loader: Any) -> None:
    """For `predict`, of a loader whose batches canter takes as they come, and so cannot put back in order."""
    dataset = getattr(loader, "dataset", None)
    if isinstance(loader, DataLoader) and isinstance(dataset, IterableDataset) and loader.drop_last:
        raise ValueError("predict gives every row, but this loader would leave out the last ones. Say drop_last=False.")
    if not isinstance(loader, DataLoader) or isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        return
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    rows = nested.leaves(list(islice(sampler, len(dataset) + 1)))
    if rows != list(range(len(dataset))) or any(isinstance(part, RandomSampler) for part in _parts(loader)):
        raise ValueError(
            f"predict gives each row once, in the data's order, but this {type(loader).__name__} shuffles, skips or "
            "repeats rows. Build it with shuffle=False, drop_last=False and no sampler."
        )

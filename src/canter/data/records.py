"""Rows that are loaded one by one, from a `Dataset` or a list, here or in workers."""

import os
import signal
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from canter.core import batches, seeds
from canter.core.batches import MicroBatch
from canter.data import fingerprint
from canter.data.orders import Order
from canter.data.rows import Rows
from canter.data.source import Context

_GRACE = 30  # seconds that a worker lives on after SIGTERM, if other processes may be waiting for its batch


class Loading(Dataset[Any]):
    """Loads one batch under its own seed, so that it comes out the same in any worker, or in none."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], transform: Any = None, init: Any = None):
        self.dataset, self.collate, self.transform, self.init = dataset, collate, transform, init

    def __getitem__(self, job: tuple[int | None, list[int]]) -> Any:
        seed, index = job
        if not index:
            return None
        if seed is None:
            return self._load(index)
        with seeds.lock:
            seeds.seed_all(seed)
            return self._load(index)

    def _load(self, index: list[Any]) -> Any:
        batch = self.collate(load_rows(self.dataset, index))
        return batch if self.transform is None else self.transform(batch)

    def start_worker(self, awaited: bool, worker: int) -> None:
        """`awaited`: other processes wait for this one, so it cannot leave in the middle of its steps."""
        # A signal to the whole job must leave the workers alive until the step in hand is saved.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if os.name == "posix":
            os.setpgrp()
            if awaited:
                signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE))
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # the user's own, as in their DataLoader
        if self.init is not None:
            self.init(worker)


def load_rows(dataset: Any, index: list[Any]) -> list[Any]:
    """An error names its row."""
    many = getattr(dataset, "__getitems__", None)
    try:
        return many(index) if many else [_load_row(dataset, key) for key in index]
    except Exception as error:
        for key in index if many else ():  # the row that fails by itself raises here
            _load_row(dataset, key)
        if many:
            error.add_note(f"This happened while loading rows {index} of the {type(dataset).__name__}.")
        raise


def _load_row(dataset: Any, key: Any) -> Any:
    try:
        return dataset[key]
    except Exception as error:
        error.add_note(f"This happened while loading row {key!r} of the {type(dataset).__name__}.")
        raise


def as_is(batch: Any) -> Any:
    return batch


class Records(Rows):
    """A `Dataset` or a list of rows. `loader` holds a `DataLoader`'s arguments for its workers."""

    def __init__(self, data: Any, context: Context, order: Order, loading: Loading, loader: dict[str, Any]) -> None:
        super().__init__(data, context, order)
        self.loading, self.settings = loading, loader
        self.may_change_as_read |= not isinstance(loading.dataset, (list, tuple))
        self.loader: DataLoader[Any] | None = None
        self.arriving: Iterator[Any] | None = None

    def _job(self, position: int) -> tuple[int | None, list[int]]:
        index = self.share(position)
        return self.seed(position), [] if index is None else self._keys(index)

    def _keys(self, index: Tensor) -> list[Any]:
        keys = self.cuts.keys
        return index.tolist() if keys is None else [keys[at] for at in index.tolist()]

    def __iter__(self) -> Iterator[tuple[int | None, list[int]]]:
        """The rest of the epoch, as the workers' sampler."""
        return map(self._job, range(self.position, len(self.cuts)))

    def _fetch(self, position: int) -> MicroBatch | None:
        index = self.share(position)
        batch = self._from_workers() if self.settings["num_workers"] else self.loading[self._job(position)]
        return None if index is None else self._placed(batch, index)

    def _placed(self, batch: Any, index: Tensor) -> MicroBatch:
        return self._weighted(batches.collated(self.context.placement.put_batch(batch), len(index)), index)

    def _from_workers(self) -> Any:
        if self.loader is None:
            self.loader = DataLoader(
                self.loading,
                batch_size=None,
                sampler=self,
                collate_fn=as_is,
                worker_init_fn=partial(self.loading.start_worker, self.context.world.size > 1),
                **self.settings,
            )
        if self.arriving is None:
            self.arriving = iter(self.loader)
        return next(self.arriving)

    def _sample(self, index: Tensor) -> MicroBatch:
        return self._placed(self.loading[0, self._keys(index)], index)

    def start(self, epoch: int) -> None:
        super().start(epoch)
        self.arriving = None

    def opaque(self) -> Any:
        return self.loading.dataset if fingerprint.is_opaque(self.loading.dataset) else None

    def close(self) -> None:
        self.arriving = self.loader = None

    def _checksum(self, budget: int) -> str:
        return fingerprint.of_dataset(self.loading.dataset, budget)

"""Loads every row of a data set into a store, on all cores."""

import logging
import multiprocessing
import os
import pickle
import random
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from canter.core import seeds
from canter.data.cache import stores
from canter.data.cache.identity import Identity
from canter.data.cache.rows import CachedRows, Chunk, split
from canter.data.cache.stores import InMemory, OnDisk, Store
from canter.data.records import as_is, load_rows
from canter.data.source import Bar

log = logging.getLogger("canter")
_TRIED_ROWS = 4
_CHUNK_BYTES, _CHUNK_ROWS = 1 << 22, 128
_START = "fork" if sys.platform == "linux" else None
_DRAWS = (
    "The {} draws random numbers as it loads a row, so a cache would freeze its augmentation. Let it give the plain "
    "row, and draw in canter.Batches(augment=), for each batch anew."
)


class _Chunks(Dataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.nesting: Any = ...  # until a row has shown it

    def load(self, numbers: Iterable[int]) -> Chunk:
        before, numbers = _random_state(), list(numbers)
        rows = dict(zip(numbers, load_rows(self.dataset, numbers)))
        if _random_state() != before:
            raise ValueError(_DRAWS.format(type(self.dataset).__name__))
        self.nesting = split(rows[numbers[0]], []) if self.nesting is ... else self.nesting
        return Chunk.of(rows, self.nesting)

    def __getitem__(self, numbers: range) -> Any:
        """In a worker. An error is handed back as it is, where a loader would raise only its text."""
        try:
            return self.load(numbers)
        except Exception as error:
            pickle.loads(pickle.dumps(error))  # one that cannot travel is left to the loader
            error.add_note("In a worker:\n" + "".join(traceback.format_tb(error.__traceback__)[-3:]))
            return error


def _random_state() -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()


def fill(dataset: Any, place: Any, workers: int, processes: int, bar: Bar) -> CachedRows:
    """`place` is True, or a folder. `workers` is 0 for one on each of the cores that the job's `processes` share."""
    if not len(dataset):
        raise ValueError("The data is empty: it has no rows.")
    with seeds.lock, seeds.borrowed(torch.device("cpu")):
        filling = _Filling(dataset, workers, processes, bar)
        if place is True:
            sample = filling.try_rows()
            return filling.into(InMemory(filling.expected_bytes(sample), processes), sample)
        from filelock import FileLock

        folder = Path(place).expanduser().resolve()
        stores.check_is_ours(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / stores.LOCK):  # other processes wait, and then find it full
            return filling.into_folder(folder)


def _cores() -> int:
    """Where a worker is not forked, it would run the user's script again. So there, they must be asked for."""
    can_fork = _START == "fork" and not multiprocessing.current_process().daemon
    return len(os.sched_getaffinity(0)) if can_fork else 0


class _Filling:
    def __init__(self, dataset: Any, workers: int, processes: int, bar: Bar) -> None:
        self.dataset, self.chunks, self.rows, self.bar = dataset, _Chunks(dataset), len(dataset), bar
        self.tried = sorted({at * (self.rows - 1) // (_TRIED_ROWS - 1) for at in range(_TRIED_ROWS)})
        self.identity = Identity(dataset)
        self.workers = workers or (0 if self.identity.holds_handles else _cores() // processes)

    def try_rows(self) -> Chunk:
        """A generator of the data set's own shows in its state, or in a row that comes out otherwise a second time."""
        before, first = self.identity.generator_states(), self.chunks.load(self.tried)
        if self.identity.generator_states() != before or self.chunks.load(self.tried) != first:
            raise ValueError(_DRAWS.format(type(self.dataset).__name__))
        return first

    def expected_bytes(self, sample: Chunk) -> list[int]:
        return [len(raw) * self.rows // sample.rows for raw in sample.data]

    def into_folder(self, folder: Path) -> CachedRows:
        about = stores.read_about(folder)
        is_current = about.get("key") == self.identity.key(folder, about.get("written", ()))
        before = set() if is_current else set(self.identity.stamps(folder))
        sample = self.chunks.load(self.tried) if is_current else self.try_rows()
        store, checksum = OnDisk(folder, len(sample.data)), sample.checksum()
        if is_current and about.get("tried rows") == checksum and store.take_up():
            return self.into(store, sample)
        if about:
            log.info("The data has changed since the cache in %s was filled, or that is damaged.", folder)
        if is_current:
            sample, written = self.try_rows(), about["written"]
        else:
            written = sorted({path for path, *_ in set(self.identity.stamps(folder)) - before})
        about = {"key": self.identity.key(folder, written), "written": written, "tried rows": sample.checksum()}
        return self.into(OnDisk(folder, len(sample.data)).begin(about, sum(self.expected_bytes(sample))), sample)

    def into(self, store: Store, sample: Chunk) -> CachedRows:
        size = max(1, min(_CHUNK_ROWS, _CHUNK_BYTES * sample.rows // max(1, sum(map(len, sample.data)))))
        if store.rows < self.rows:
            with self.bar(self.rows) as show:
                for chunk in self._chunks(range(store.rows, self.rows, size)):
                    store.add(chunk)
                    show(store.rows)
        return CachedRows(self.chunks.nesting, store.finish(), self.rows)

    def _chunks(self, starts: range) -> Iterator[Chunk]:
        jobs, workers = (range(at, min(at + starts.step, self.rows)) for at in starts), min(self.workers, len(starts))
        if workers < 2:
            yield from map(self.chunks.load, jobs)
            return
        how: dict[str, Any] = {"num_workers": workers, "collate_fn": as_is}
        for chunk in DataLoader(self.chunks, None, sampler=jobs, multiprocessing_context=_START, **how):
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

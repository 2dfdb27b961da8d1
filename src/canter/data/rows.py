"""Data whose rows can be fetched by number, so that a run resumes without reading what it has used."""

import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from canter import nested, seeds
from canter.data import fingerprint
from canter.data.columns import Columns
from canter.data.orders import Cuts, Order
from canter.data.source import Context, Source

_BLOCK = 1 << 18  # bytes


class Rows(Source):
    def __init__(self, data: Any, context: Context, order: Order) -> None:
        super().__init__(data, context)
        self.order, self.length, self.batch_size = order, order.length, order.size
        self._cuts: Cuts | None = None
        if not self.length:
            raise ValueError("The data is empty: it has no rows, or fewer than one batch with drop_last=True.")

    @property
    def cuts(self) -> Cuts:
        if self._cuts is None:
            self._cuts = self._cut()
        return self._cuts

    def _cut(self) -> Cuts:
        return self.order.cuts(self.epoch)

    def share(self, position: int) -> Tensor | None:
        """The row numbers that this process takes of one batch."""
        cuts, world = self.cuts, self.context.world
        start, stop = cuts.bounds[position : position + 2].tolist()
        if world.size > 1:
            start, stop = (start + edge for edge in world.part(stop - start))
        return cuts.index[start:stop] if stop > start else None

    def seed(self, position: int) -> int:
        return self.context.seed_for(seeds.Use.DATA, self.context.world.rank, self.epoch, position)

    def take(self, count: int) -> list[Any]:
        shares = [self._fetch(at) for at in range(self.position, min(self.position + count, len(self.cuts)))]
        self.skip(len(shares))
        return shares

    def skip(self, count: int) -> None:
        self.position += count
        self.over = self.position >= len(self.cuts)

    def _fetch(self, position: int) -> Any:
        raise NotImplementedError

    def start(self, epoch: int) -> None:
        super().start(epoch)
        self._cuts = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"order": self.order.state(begun=self._cuts is not None)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.order.restore(state.get("order", []))
        if self.position:
            self._cuts = self._cut()


class Arrays(Rows):
    def __init__(
        self, data: Any, context: Context, order: Order, columns: Columns, transform: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__(data, context, order)
        self.columns, self.transform = columns, transform
        self.ahead: list[Any] = []
        self.promised = 0
        columns.keep_on_device()

    def _cut(self) -> Cuts:
        cuts, device = super()._cut(), self.context.placement.device
        return (
            Cuts(self.context.placement.put(cuts.index), cuts.bounds)
            if self.columns.resident and device.type != "cpu"
            else cuts
        )

    def expect(self, batches: int) -> None:
        self.ahead, self.promised = [], self.position + batches

    def _fetch(self, position: int) -> Any:
        if not self.ahead and self.transform is None and self.context.world.size == 1:
            self._gather_ahead(position)
        if self.ahead:
            return self.ahead.pop()
        index = self.share(position)
        return None if index is None else self._batch(index, position)

    def _gather_ahead(self, position: int) -> None:
        """A small batch costs little more than its calls, so one call gathers many."""
        size = int(self.cuts.bounds[1])
        count = min(self.promised - position, self.cuts.even - position, _BLOCK // (size * self.columns.row_bytes))
        if count > 3:
            block = nested.leaves(self.columns.gather(self.cuts.index[position * size : (position + count) * size]))
            self.ahead = [*map(self.columns.batch, zip(*(part.unsafe_split(size) for part in block)))][::-1]

    def start(self, epoch: int) -> None:
        super().start(epoch)
        self.expect(0)

    def _batch(self, index: Tensor, position: int) -> Any:
        batch = self.columns.gather(index)
        if self.transform is None:
            return batch
        seeds.seed_all(self.seed(position), self.context.placement.device)
        return nested.apply(self.context.placement.put, self.transform(batch))

    @property
    def can_burst(self) -> bool:
        """Whether a compiled step can gather the next batch by itself."""
        return self.transform is None and self.position < self.cuts.even and self.columns.resident

    def sample(self) -> Any:
        """A batch of the usual size."""
        return self.columns.gather(self.cuts.index[: self.cuts.bounds[1]])

    def spare(self) -> Any:
        return self._batch(self.cuts.index[:2], 0)

    def label_range(self) -> tuple[float, float] | None:
        return self.columns.label_range() if self.transform is None else None

    def describe(self, budget: int) -> dict[str, Any]:
        return self.order.settings | {"data": fingerprint.of_arrays(self.columns.host, budget)}


class Loading(Dataset[Any]):
    """Loads one batch under its own seed, so that it comes out the same in any worker, or in none."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], transform: Any = None, init: Any = None):
        self.dataset, self.collate, self.transform, self.init = dataset, collate, transform, init

    def __getitem__(self, job: tuple[int, list[int]]) -> Any:
        seed, index = job
        if not index:
            return None
        seeds.seed_all(seed)
        many = getattr(self.dataset, "__getitems__", None)
        batch = self.collate(many(index) if many else [self.dataset[row] for row in index])
        return batch if self.transform is None else self.transform(batch)

    def start_worker(self, worker: int) -> None:
        # A signal to the whole job must leave the workers alive until the step in hand is saved.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if os.name == "posix":
            os.setpgrp()
        if self.init is not None:
            self.init(worker)


def _as_is(batch: Any) -> Any:
    return batch


class Records(Rows):
    """A `Dataset` or a list of rows. `loader` holds a `DataLoader`'s arguments for its workers."""

    def __init__(self, data: Any, context: Context, order: Order, loading: Loading, loader: dict[str, Any]) -> None:
        super().__init__(data, context, order)
        self.loading, self.settings = loading, loader
        self.loader: DataLoader[Any] | None = None
        self.arriving: Iterator[Any] | None = None

    def _job(self, position: int) -> tuple[int, list[int]]:
        index = self.share(position)
        return self.seed(position), [] if index is None else self._keys(index)

    def _keys(self, index: Tensor) -> list[Any]:
        keys = self.cuts.keys
        return index.tolist() if keys is None else [keys[at] for at in index.tolist()]

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        """The rest of the epoch, as the workers' sampler."""
        return map(self._job, range(self.position, len(self.cuts)))

    def _fetch(self, position: int) -> Any:
        if not self.settings["num_workers"]:
            batch = self.loading[self._job(position)]
        else:
            self.loader = self.loader if self.loader is not None else DataLoader(
                self.loading, batch_size=None, sampler=self, collate_fn=_as_is,
                worker_init_fn=self.loading.start_worker, pin_memory=self.context.placement.device.type == "cuda",
                **self.settings,
            )  # fmt: skip
            if self.arriving is None:
                self.arriving = iter(self.loader)
            batch = next(self.arriving)
        return nested.apply(self.context.placement.put, batch)

    def spare(self) -> Any:
        return nested.apply(self.context.placement.put, self.loading[0, self._keys(self.cuts.index[:2])])

    def start(self, epoch: int) -> None:
        super().start(epoch)
        self.arriving = None

    def opaque(self) -> Any:
        return self.loading.dataset if fingerprint.is_opaque(self.loading.dataset) else None

    def close(self) -> None:
        self.arriving = self.loader = None

    def describe(self, budget: int) -> dict[str, Any]:
        return self.order.settings | {"data": fingerprint.of_dataset(self.loading.dataset, budget)}

"""Data whose rows can be fetched by number, so that a run resumes without reading what it has used."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from canter.core import devices, nested, seeds
from canter.core.batches import MicroBatch
from canter.data import fingerprint, orders
from canter.data.columns import Columns
from canter.data.orders import Cuts, Order
from canter.data.source import Context, Source

_BLOCK = 1 << 18  # bytes


class Rows(Source):
    cached: Any = None  # the data set whose rows these are, if they come from a cache. With one, a job stays the same

    def __init__(self, data: Any, context: Context, order: Order) -> None:
        super().__init__(data, context)
        self.order, self.length, self.batch_size = order, order.length, order.size
        self.may_change_as_read = isinstance(order, orders.LoaderOrder)
        self._cuts: Cuts | None = None
        if not self.length:
            raise ValueError("The data is empty: it has no rows, or fewer than one batch with drop_last=True.")

    @property
    def cuts(self) -> Cuts:
        if self._cuts is None:
            self._cuts = self._cut()
        return self._cuts

    def _cut(self) -> Cuts:
        cuts = self.order.cuts(self.epoch, self.round)
        self.length = len(cuts)
        if self.weights is not None and len(self.weights) != self.order.all_rows:
            raise ValueError(f"The data now has {self.order.all_rows} rows, but there are {len(self.weights)} weights.")
        return cuts

    def row_order(self) -> Tensor | None:
        if not isinstance(self.order, orders.LoaderOrder) or self.cuts.keys is not None:
            return None
        return orders.back_in_order(self.cuts.index, len(self.data.dataset), self.order.loader)

    def share(self, position: int) -> Tensor | None:
        """The row numbers that this process takes of one batch."""
        cuts, world = self.cuts, self.context.world
        start, stop = cuts.bounds[position : position + 2].tolist()
        if world.size > 1:
            start, stop = (start + edge for edge in world.part(stop - start))
        return cuts.index[start:stop] if stop > start else None

    def seed(self, position: int) -> int | None:
        if self.context.predicting:
            return None
        return self.context.seed_for(seeds.Use.DATA, self.context.world.rank, self.round, position)

    def take(self, count: int) -> list[MicroBatch | None]:
        positions = range(self.position, min(self.position + count, len(self.cuts)))
        micro_batches = [self._take_early() if self.early else self._fetch(at) for at in positions]
        self.skip(len(micro_batches))
        return self._note_form(micro_batches)

    def _load_early(self) -> list[Any]:
        return [self._fetch(self.position)]

    def skip(self, count: int) -> None:
        self.early = []
        self.position += count
        self.over = self.position >= len(self.cuts)

    def _fetch(self, position: int) -> MicroBatch | None:
        raise NotImplementedError

    def _sample(self, index: Tensor) -> MicroBatch:
        """The batch of these rows, outside the epoch's order."""
        raise NotImplementedError

    def spare(self) -> MicroBatch:
        return self._sample(self.cuts.index[:2])

    def first_and_last(self) -> list[MicroBatch]:
        shares = [share for at in (0, len(self.cuts) - 1) if (share := self.share(at)) is not None]
        return [self._sample(share) for share in {len(share): share for share in shares}.values()]

    def use_weights(self, weights: Tensor) -> None:
        self.weights = weights

    def _weights_of(self, index: Tensor) -> Tensor:
        assert self.weights is not None
        picked, device = self.weights.index_select(0, index), self.context.placement.device
        return picked if picked.device == device else devices.send(picked, device, devices.widest(device))

    def _weighted(self, micro_batch: MicroBatch, index: Tensor) -> MicroBatch:
        if self.weights is None:
            return micro_batch
        if micro_batch.rows != len(index):
            raise ValueError(
                f"{len(index)} rows with weights became a batch of {micro_batch.rows}. With weights, a collate "
                "function or a transform must keep each row, in its place."
            )
        return micro_batch._replace(weights=self._weights_of(index))

    def describe(self, budget: int) -> dict[str, Any]:
        about = self.order.describe()
        if self.weights is not None:
            about["data.weights"] = fingerprint.of_arrays([self.weights], self.weights.nbytes)
        data = self._checksum(budget) if self.cached is None else fingerprint.of_dataset(self.cached, budget)
        return about | {"data": data}

    def _checksum(self, budget: int) -> str:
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
        self.ahead: list[MicroBatch] = []
        self.may_draw = transform is not None or isinstance(order, orders.LoaderOrder)
        columns.keep_on_device()

    def use_weights(self, weights: Tensor) -> None:
        device = self.columns.placement.device
        self.weights = weights.to(devices.widest(device)).to(device) if self.columns.resident else weights

    def _load_early(self) -> list[Any]:
        return [] if self.columns.resident and self.transform is None else super()._load_early()

    def _cut(self) -> Cuts:
        self.columns.refresh()
        cuts, placement = super()._cut(), self.columns.placement
        is_on_a_gpu = self.columns.resident and placement.device.type != "cpu"
        return Cuts(placement.put(cuts.index), cuts.bounds) if is_on_a_gpu else cuts

    def expect(self, count: int) -> None:
        super().expect(count)
        self.ahead = []

    def _fetch(self, position: int) -> MicroBatch | None:
        if not self.ahead and self.transform is None and self.context.world.size == 1:
            self._gather_ahead(position)
        if self.ahead:
            return self.ahead.pop()
        index = self.share(position)
        return None if index is None else self._weighted(MicroBatch(self._batch(index, position)), index)

    def _gather_ahead(self, position: int) -> None:
        """A small batch costs little more than its calls, so one call gathers many."""
        size = int(self.cuts.bounds[1])
        count = min(self.promised - position, self.cuts.even - position, _BLOCK // (size * self.columns.row_bytes))
        if count > 3 and not any(getattr(array, "is_sparse", False) for array in self.columns.arrays):
            index = self.cuts.index[position * size : (position + count) * size]
            parts = [part.unsafe_split(size) for part in nested.leaves(self.columns.gather(index))]
            weights = [None] * count if self.weights is None else self._weights_of(index).unsafe_split(size)
            self.ahead = [MicroBatch(self.columns.batch(each), None, w) for *each, w in zip(*parts, weights)][::-1]

    def start(self, epoch: int) -> None:
        super().start(epoch)
        self.expect(0)

    def _batch(self, index: Tensor, position: int) -> Any:
        batch = self.columns.gather(index)
        if self.transform is None:
            return batch
        with seeds.lock:
            self.context.seed_streams(seeds.Use.DATA, self.context.world.rank, self.round, position)
            return self.context.placement.put_batch(self.transform(batch))

    @property
    def can_burst(self) -> bool:
        """Whether a compiled step can gather the next batch by itself."""
        return self.transform is None and self.position < self.cuts.even and self.columns.resident

    def peek(self, ahead: int = 0) -> MicroBatch:
        """The next batch, or a later one. It stays unread."""
        start, stop = self.cuts.bounds[self.position + ahead :][:2].tolist()
        micro_batch = self._sample(self.cuts.index[start:stop])
        self._note_form([micro_batch])
        return micro_batch

    def _sample(self, index: Tensor) -> MicroBatch:
        return self._weighted(MicroBatch(self._batch(index, 0)), index)

    def label_range(self) -> tuple[float, float] | None:
        return self.columns.label_range() if self.transform is None else None

    def _checksum(self, budget: int) -> str:
        return fingerprint.of_arrays(self.columns.host, budget)

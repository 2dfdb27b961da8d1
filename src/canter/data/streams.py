"""Ready batches, which come one after another: a list, any iterable, or a function that returns one."""

import logging
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from canter.core import batches, nested, seeds
from canter.core.batches import MicroBatch
from canter.data import fingerprint, orders
from canter.data.columns import label_range
from canter.data.source import Context, Source

_END = object()
log = logging.getLogger("canter")


class Stream(Source):
    def __init__(self, data: Any, context: Context) -> None:
        super().__init__(data, context)
        if isinstance(data, Sized):
            with suppress(TypeError):  # a DataLoader has __len__ even when its dataset has not
                self.length = len(data)
        self.batch_size = getattr(data, "batch_size", None)
        self.opened: Any = None if callable(data) and not hasattr(data, "__iter__") else data
        self.iterator: Iterator[Any] | None = None
        self.held: list[Any] = []  # a batch that came while looking for the end
        self.saved: Any = None  # the stream's own state, to go on from
        self.last: Any = None
        # Processes split the batches that they hold in common. Once theirs differ, each has its own stream.
        self.own = context.world.size > 1 and len(set(context.world.gather(self.length))) > 1
        self.own_from = 0
        self.generators = orders.generators(data)
        self.began_at: list[Tensor] = []  # their states when this epoch began
        self.said_whole = False
        if isinstance(data, Sequence) and not any(context.world.gather(len(data))):
            raise ValueError(f"The data is empty: it is a {type(data).__name__} of no batches.")

    def take(self, count: int) -> list[MicroBatch | None]:
        position = self.position
        try:
            return self._note_form(self._take(count))
        except Exception:
            # The place stays true, so that it can be saved. The stream's own state may be past it.
            self.position, self.over, self.iterator, self.held = position, False, None, []
            raise

    def _take(self, count: int) -> list[MicroBatch | None]:
        micro_batches: list[MicroBatch | None] = []
        while len(micro_batches) < count and not self.over:
            self.held += [self._take_early()] if self.early else []
            batch = self._share(self.held.pop() if self.held else self._next(self.position))
            if batch is not _END:
                if count > 1 and not isinstance(self.opened, Sequence):  # a stream may fill one buffer anew
                    batch = nested.on_tensors(Tensor.clone, batch)
                micro_batches.append(None if batch is None else self._counted(batch))
                self.position += 1
            self.over = batch is _END
        if not self.over and self.position == self.length and self.context.world.size == 1:
            self.held = [self._next(self.position)]  # a length is only a promise
            self.over = self.held[0] is _END
        if self.over and not self.position:
            raise ValueError(
                f"The data gave no batches in epoch {self.epoch + 1}: a generator is used up after one pass. "
                "Pass a function that returns a new one." if self.last is not None or self.epoch
                else "The data is empty. If it is a used-up generator, pass a function that returns a new one."
            )  # fmt: skip
        if self.over and not (self.context.training or self.context.predicting):
            self._restore_generators(self.began_at)
        return micro_batches

    def _load_early(self) -> list[Any]:
        """A stream that saves its own place must not be read past it."""
        if self.held or hasattr(self.opened, "state_dict") or self.context.world.size > 1:
            return []
        batch = self._next(self.position)
        return [batch if batch is _END else self.context.placement.put_batch(batch)]

    def _counted(self, batch: Any) -> MicroBatch:
        """A loader's batch size is its batches' rows, wherever their shapes agree with it."""
        if self.batch_size is None or batches.rows(batch) == self.batch_size or self.context.world.size > 1:
            return MicroBatch(batch)
        return batches.collated(batch, self.batch_size, certain=False)

    def _restore_generators(self, states: list[Tensor]) -> None:
        for generator, state in zip(self.generators, states):
            generator.set_state(state)

    def _next(self, position: int) -> Any:
        if self.iterator is None:
            self.iterator = self._open()
        rank = self.context.world.rank if self.own and position >= self.own_from else 0
        self.context.seed_streams(seeds.Use.DATA, rank, self.round, position)
        return next(self.iterator, _END)

    def _open(self) -> Iterator[Any]:
        rank = self.context.world.rank if self.own and not self.own_from else 0
        self.context.seed_streams(seeds.Use.ORDER, rank, self.round)
        self._restore_generators(self.began_at)
        self.began_at = [generator.get_state() for generator in self.generators]
        if self.opened is not self.data:
            self.opened = self.data()
            if not hasattr(self.opened, "__iter__") or isinstance(self.opened, (Tensor, tuple, dict)):
                raise TypeError(
                    f"The data function must return an iterable of batches, not a {type(self.opened).__name__}. "
                    "For an endless source, write a generator: `while True: yield batch`."
                )
        saved, self.saved = self.saved, None
        if isinstance(self.opened, Sequence):
            return map(self.opened.__getitem__, range(self.position, len(self.opened)))
        if self.context.training:
            orders.set_epoch(self.opened, self.epoch)
        if saved is not None:
            self.opened.load_state_dict(saved)
        self.iterator = iter(self.opened)
        if saved is None and self.position:
            log.info(
                "The data has no state_dict, so its first %d batches are replayed to find the place.", self.position
            )
            for position in range(self.position):
                if (batch := self._next(position)) is not _END:
                    self.last = batch
        return self.iterator

    def _share(self, batch: Any) -> Any:
        world = self.context.world
        mark = -1 if batch is _END else 0 if self.own or world.size == 1 else fingerprint.of_batch(batch)
        least, greatest = world.extremes(mark)
        if greatest == -1:
            return _END
        if least != greatest and not self.own:
            self.own, self.own_from = True, self.position + 1
        if batch is _END:
            return None
        self.last, batch = batch, self.context.placement.put_batch(batch)
        return batch if self.own or world.size == 1 else self._slice(batch)

    def _slice(self, batch: Any) -> Any:
        """Only a loader's batch size shows where the rows of a ready batch lie: time may come first."""
        world, size, leaves = self.context.world, self.batch_size, nested.leaves(batch)
        stock = getattr(self.data, "collate_fn", None) is default_collate
        rows = batches.rows(batch) if stock else size
        rows_first = all(isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) for leaf in leaves)
        if rows and rows_first and (stock or not all(leaf.shape[1:2] == (size,) for leaf in leaves if leaf.dim() > 1)):
            start, stop = world.part(rows)
            return nested.apply(lambda leaf: leaf[start:stop], batch) if stop > start else None
        if self.context.in_sequence:
            raise ValueError(
                "With a carry, each process needs its rows of every batch, but ready batches go whole to one process. "
                "Give canter.Precut or a DataLoader, or give each process its own batches."
            )
        if self.context.training and not self.said_whole and not self.position:
            self.said_whole = True
            log.info(
                "Each ready batch goes whole to one process. Give rows, canter.Precut or a DataLoader to split it."
            )
        return batch if self.position % world.size == world.rank else None

    def spare(self) -> MicroBatch:
        if self.last is None:
            raise ValueError("With shard=True, the stream of every process must give at least one batch.")
        return MicroBatch(self.context.placement.put_batch(self.last))

    def first_and_last(self) -> list[MicroBatch]:
        if not isinstance(self.data, Sequence) or self.context.world.size > 1:
            return []
        first, last = (MicroBatch(self.context.placement.put_batch(self.data[at])) for at in (0, -1))
        return [first] if first.rows == last.rows else [first, last]

    def label_range(self) -> tuple[float, float] | None:
        listed: list[Any] = self.data if isinstance(self.data, list) else [None]
        if not all(isinstance(batches.target_of(batch), Tensor) for batch in listed):
            return None
        ranges: list[Any] = [label_range(batches.target_of(batch)) for batch in listed]
        return (min(r[0] for r in ranges), max(r[1] for r in ranges)) if ranges and all(ranges) else None

    def start(self, epoch: int) -> None:
        super().start(epoch)
        self.iterator, self.held, self.own_from, self.began_at = None, [], 0, []

    def opaque(self) -> Any:
        return None if isinstance(self.data, Sequence) else getattr(self.data, "dataset", self.data)

    def describe(self, budget: int) -> dict[str, Any]:
        data = fingerprint.of_dataset(self.data, budget) if isinstance(self.data, Sequence) else "ready batches"
        about = {"data": data, "batch_size": self.batch_size}
        dataset = getattr(self.data, "dataset", None)
        if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
            about["data.loaded"] = fingerprint.of_dataset(dataset, budget)
        return about | fingerprint.of_sampler(self.data)

    def state_dict(self) -> dict[str, Any]:
        # A stream that a function makes anew each epoch has no state to carry past an epoch's end.
        current = self.iterator is not None or (self.opened is self.data and self.epoch > 0 and not self.position)
        exact = current and hasattr(self.opened, "state_dict") and all(batch is _END for batch in self.held)
        saved = self.opened.state_dict() if exact and self.saved is None else self.saved
        order = self.began_at or [generator.get_state() for generator in self.generators]
        return super().state_dict() | {"stream": saved, "own": self.own, "own_from": self.own_from, "order": order}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.saved, self.own, self.own_from = state.get("stream"), state.get("own", False), state.get("own_from", 0)
        self.began_at = state.get("order", [])

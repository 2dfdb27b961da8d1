"""What the loop asks of data: this process's share of the next batches, from a position that can be saved."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from canter.core import batches, seeds
from canter.core.batches import MicroBatch
from canter.data.columns import Placement
from canter.distributed.world import World

Bar = Callable[[int], AbstractContextManager[Callable[[int], None]]]  # given the rows, a function of those done


@dataclass(frozen=True)
class Context:
    """How one data argument is read."""

    placement: Placement
    world: World
    seed: int
    bar: Bar  # shows a cache as it fills
    training: bool = False
    shuffle: bool = False
    no_lone_row: bool = False  # BatchNorm cannot train on one row, so a lone last row joins the batch before it
    predicting: bool = False  # every row must come, in a known order, and draws come from the user's own streams
    in_sequence: bool = False  # state is carried from each batch to the next, so no process may miss one
    classes: tuple[str, ...] = ()  # those of training, by which other data is to be numbered

    def seed_for(self, use: seeds.Use, *place: int) -> int:
        return seeds.derive(self.seed, use, self.training, *place)

    def seed_streams(self, use: seeds.Use, *place: int) -> None:
        if not self.predicting:
            seeds.seed_all(self.seed_for(use, *place), self.placement.device)


class Source:
    """Batches, an epoch at a time. A micro-batch is None where this process has no rows of a batch."""

    length: int | None = None  # batches in an epoch, if known
    batch_size: int | None = None
    may_draw = True  # whether reading it runs code of the user's
    may_change_as_read = False  # what `describe` sees of it
    weights: Tensor | None = None  # of its rows
    augment: Any = None  # for the step to apply to the inputs of its batches

    def __init__(self, data: Any, context: Context) -> None:
        self.data, self.context = data, context
        self.epoch = self.position = 0
        self.over = False  # the epoch's batches are used up
        self.promised = 0  # the position up to which batches are sure to be taken
        self.early: list[Any] = []  # the next batch, or its error, if it has been sent ahead
        self.form: list[int] | None = None  # of its first batch
        self.restart = 0  # the step at which this data took over an epoch that other data had begun

    @property
    def round(self) -> int:
        """What this epoch's order and draws are seeded by. An epoch that starts again does not repeat them."""
        return self.epoch + (self.restart << 32)

    def take(self, count: int) -> list[MicroBatch | None]:
        """Up to `count` micro-batches: fewer at the end of the epoch."""
        raise NotImplementedError

    def _note_form(self, micro_batches: list[MicroBatch | None]) -> list[MicroBatch | None]:
        if self.form is None and micro_batches and micro_batches[0] is not None:
            self.form = batches.form(micro_batches[0].batch)
        return micro_batches

    def expect(self, count: int) -> None:
        """This many batches will be taken in a row, with no hook between them that could change the data."""
        self.promised = self.position + count

    def send_ahead(self) -> None:
        """Load the next batch and send it to the device now, if it is sure to be taken as it is."""
        if self.over or self.position >= self.promised or self.early:
            return
        with seeds.around_seeding(self.context.placement.device):
            try:
                self.early = self._load_early()
            except Exception as error:  # it belongs to the next step
                self.early = [error]

    def _load_early(self) -> list[Any]:
        return []

    def _take_early(self) -> Any:
        if isinstance(found := self.early.pop(), Exception):
            raise found
        return found

    def spare(self) -> MicroBatch:
        """Any batch, for a process that has no share but must go through a sharded model's motions."""
        raise NotImplementedError

    def first_and_last(self) -> list[MicroBatch]:
        """Batches as large as an epoch's first and last, if they can be had without reading on. One, if alike."""
        return []

    def describe(self, budget: int) -> dict[str, Any]:
        """What tells this data from other data, reading about `budget` bytes of each array."""
        raise NotImplementedError

    def opaque(self) -> Any:
        """The object that the data comes from, if `describe` cannot see what is in it."""
        return None

    def label_range(self) -> tuple[float, float] | None:
        return None

    def row_order(self) -> Any:
        """For `predict`: the index that puts this epoch's rows back in the data's order, if they are not in it."""
        return None

    def start(self, epoch: int) -> None:
        self.epoch, self.position, self.over, self.restart = epoch, 0, False, 0
        self.promised, self.early = 0, []

    def take_over(self, epoch: int, over: bool, restart: int) -> None:
        """Start an epoch in the place of other data, which had got to its end (`over`) or not."""
        self.start(epoch)
        self.over, self.restart = over, restart

    def close(self) -> None:
        """Let go of worker processes. The position stays."""

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "position": self.position, "over": self.over, "restart": self.restart}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start(state["epoch"])
        self.position, self.over, self.restart = state["position"], state["over"], state["restart"]

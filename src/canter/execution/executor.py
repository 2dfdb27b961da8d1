"""What the loop asks of an executor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from canter.core.batches import MicroBatch
from canter.data.source import Source
from canter.losses.carry import Carry
from canter.losses.function import LossFn
from canter.optim.joint import AnyOptimizer
from canter.optim.scheduling import Schedule
from canter.optim.state import parameters
from canter.step import StepOutput, StepRequest


@dataclass(frozen=True)
class BoundPhase:
    """One loss on the model, with its optimizer. A plain trainer has one, named "loss"."""

    name: str
    loss_fn: LossFn
    optimizer: AnyOptimizer
    schedule: Schedule
    carry: Carry  # of training. Each validation has its own
    every: int  # it runs on the steps whose number this divides
    alone: bool  # it is the trainer's only phase

    def params(self) -> list[Tensor]:
        """Those that it trains."""
        return [p for p in parameters(self.optimizer) if p.requires_grad]


class Executor(Protocol):
    """Runs one phase."""

    phase: BoundPhase

    def train_step(self, micro_batches: Sequence[MicroBatch | None], request: StepRequest, seed: int) -> StepOutput:
        """`step.train_step`, with the random streams seeded by `seed`."""

    def train_burst(
        self, source: Source, request: StepRequest, most: int, after_step: Callable[[int], bool]
    ) -> StepOutput | None:
        """Up to `most` steps that read their own batches. Returns the last one's output, or None if it cannot.

        `after_step(rows)` follows each step that succeeds, and says whether to go on. A batch that fails stays unread.
        The carry and the metrics that run outside the step are kept up to date.
        """

    def close(self) -> None:
        """At the end of a fit."""

"""An optimizer with `train()` and `eval()`, as a schedule-free one, keeps other weights in the model for each."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from canter.core.snapshot import Snapshot
from canter.optim.joint import AnyOptimizer, members
from canter.optim.state import parameters


class OptimizerModes:
    def __init__(self, in_use: Collection[AnyOptimizer]) -> None:
        """`in_use` may change between fits."""
        self.in_use, self.in_training = in_use, False

    @property
    def optimizers(self) -> list[Any]:
        found = [each for optimizer in self.in_use for each in members(optimizer)]
        return [each for each in found if all(callable(getattr(each, name, None)) for name in ("train", "eval"))]

    def _switch(self, training: bool) -> None:
        for optimizer in self.optimizers:
            optimizer.train() if training else optimizer.eval()
        self.in_training = training

    @contextmanager
    def training(self) -> Iterator[None]:
        """Afterwards the model holds the weights that are meant for use."""
        self._switch(True)
        try:
            yield
        finally:
            self._switch(False)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if not (self.in_training and self.optimizers):
            yield
            return
        weights = Snapshot(p for optimizer in self.optimizers for p in parameters(optimizer))
        self._switch(False)
        try:
            yield
        finally:
            self._switch(True)
            weights.restore()  # the way there and back rounds

    def state_dict(self) -> bool:
        return self.in_training

    def load_state_dict(self, state: bool) -> None:
        self.in_training = state

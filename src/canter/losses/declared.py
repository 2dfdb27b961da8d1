"""Criteria of which the user has said that they return a sum."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Criterion = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Summed:
    criterion: Criterion

    def saved_label(self) -> tuple[str, dict[str, Any]]:
        return "Summed", {"criterion": self.criterion}

    def __call__(self, output: Any, target: Any) -> Tensor:
        return self.criterion(output, target)


@dataclass(frozen=True)
class PerRow:
    criterion: Criterion

    def saved_label(self) -> tuple[str, dict[str, Any]]:
        return "PerRow", {"criterion": self.criterion}


def summed(criterion: Criterion) -> Summed:
    """Declare that a criterion of your own returns a sum over the batch. torch's losses need no declaration."""
    return Summed(_checked(criterion, "summed"))


def per_row(criterion: Criterion) -> PerRow:
    """Divide a criterion's sum, or the sum of its values for each row, by the rows. A torch mean stays as it is."""
    return PerRow(_checked(criterion, "per_row"))


def _checked(criterion: Any, taker: str) -> Criterion:
    if isinstance(criterion, type) or not callable(criterion):
        raise TypeError(f"canter.{taker} takes a criterion (output, target), but it was given {criterion!r}.")
    return criterion


def unwrapped(loss: Any) -> Any:
    """The user's own criterion, without what declares it a sum."""
    return unwrapped(loss.criterion) if isinstance(loss, (Summed, PerRow)) else loss

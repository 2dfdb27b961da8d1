"""The forms that `loss` takes, besides a criterion."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from canter.core import nested
from canter.core.errors import check_counts


@dataclass(frozen=True)
class Objective:
    """A loss computed by `fn(model, batch)`. `eval` replaces it in validation; `needs_grad` keeps autograd on there.

    With `carry`, it is `fn(model, batch, carry)`, and returns `Loss(..., carry=next)`. Each epoch and each validation
    starts from this one: None, tensors, or a function of the first batch.
    """

    fn: Callable[..., Any]
    eval: Callable[..., Any] | None = None
    needs_grad: bool = False
    carry: Any = ...

    def __post_init__(self) -> None:
        if any(tensor.requires_grad for tensor in nested.tensors(self.carry)):
            raise ValueError(
                "A carry is detached, so this one would never be trained. To learn the first state, keep it in the "
                "model, and use it where the carry is None."
            )

    def saved_label(self) -> tuple[str, dict[str, Any]]:
        settings = {"fn": self.fn, "eval": self.eval, "needs_grad": self.needs_grad}
        return "Objective", settings | ({"carry": self.carry} if has_carry(self) else {})


def has_carry(loss: Any) -> bool:
    return isinstance(loss, Objective) and loss.carry is not ...


@dataclass(frozen=True)
class Loss:
    """A mean with the count that it is over (the batch's rows if None). `output` and `target` feed metrics."""

    mean: Tensor
    weight: Tensor | float | None = None
    output: Any = None
    target: Any = None
    logs: Mapping[str, Tensor | float] | None = None
    carry: Any = None


@dataclass(frozen=True)
class Phase:
    """One of several losses with an optimizer of its own. It runs on each step whose number `every` divides."""

    loss: Any
    optimizer: Any  # one, or a list
    every: int = 1
    schedule: Any = None

    def __post_init__(self) -> None:
        check_counts(every=self.every)


def figure_prefix(phase: str) -> str:
    """What the names of a phase's figures begin with. A plain trainer's one phase is named "loss", and adds nothing."""
    return "" if phase == "loss" else f"{phase}/"


def of_phase(name: str, phase: str) -> str:
    """The name in a record of a phase's rate or gradient norm."""
    return name if phase == "loss" else f"{name}/{phase}"


def setting_prefix(phase: str) -> str:
    return "" if phase == "loss" else f"{phase} "

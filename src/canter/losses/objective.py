"""The forms that `loss` takes, besides a criterion."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from canter.core.errors import check_counts


@dataclass(frozen=True)
class Objective:
    """A loss computed by `fn(model, batch)`. `eval` replaces it in validation; `needs_grad` keeps autograd on there."""

    fn: Callable[[Any, Any], Any]
    eval: Callable[[Any, Any], Any] | None = None
    needs_grad: bool = False


@dataclass(frozen=True)
class Loss:
    """A mean with the count that it is over (the batch's rows if None). `output` and `target` feed metrics."""

    mean: Tensor
    weight: Tensor | float | None = None
    output: Any = None
    target: Any = None
    logs: Mapping[str, Tensor | float] | None = None


@dataclass(frozen=True)
class Phase:
    """One of several losses with an optimizer of its own. It runs on each step whose number `every` divides."""

    loss: Any
    optimizer: torch.optim.Optimizer
    every: int = 1
    schedule: Any = None

    def __post_init__(self) -> None:
        check_counts(every=self.every)


def figure_prefix(phase: str) -> str:
    """What the names of a phase's figures begin with. A plain trainer's one phase is named "loss", and adds nothing."""
    return "" if phase == "loss" else f"{phase}/"


def rate_name(phase: str) -> str:
    return "lr" if phase == "loss" else f"lr/{phase}"


def setting_prefix(phase: str) -> str:
    return "" if phase == "loss" else f"{phase} "

"""Several optimizers on one loss, as for Muon with AdamW."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer


class Joint:
    """After one forward and backward, each takes its step in turn. No two share a parameter."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.members = tuple(optimizers)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.members for group in optimizer.param_groups]


AnyOptimizer = Optimizer | Joint


def members(optimizer: AnyOptimizer | None) -> tuple[Optimizer, ...]:
    return () if optimizer is None else optimizer.members if isinstance(optimizer, Joint) else (optimizer,)


def name_of(optimizer: AnyOptimizer) -> str:
    return " + ".join(type(each).__name__ for each in members(optimizer))

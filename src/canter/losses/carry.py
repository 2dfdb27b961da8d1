"""State that an objective hands from one batch to the next, as in truncated backpropagation through time."""

from typing import Any

import torch
from torch import Tensor

from canter.core import nested
from canter.core.batches import MicroBatch
from canter.losses.objective import Objective, has_carry


class Carry:
    """Of one pass over data. For a loss that carries nothing, it does nothing."""

    def __init__(self, loss: Any, device: torch.device) -> None:
        self.is_used, self.device = has_carry(loss), device
        self.start = loss.carry if isinstance(loss, Objective) and self.is_used else None
        self.reset()

    def reset(self) -> None:
        self.value: Any = None
        self.has_begun = False

    def onto(self, micro_batch: MicroBatch) -> MicroBatch:
        """The micro-batch, with what is carried into it."""
        if not self.is_used:
            return micro_batch
        if self.has_begun:
            return micro_batch._replace(carry=self.value)
        start = self.start(micro_batch.batch) if callable(self.start) else self.start
        return micro_batch._replace(carry=nested.on_tensors(lambda t: t.detach().to(self.device, copy=True), start))

    def keep(self, value: Any) -> None:
        if self.is_used:
            self.value, self.has_begun = value, True

    def state_dict(self) -> list[Any]:
        """Empty at the start of a pass."""
        return [self.value] if self.has_begun else []

    def load_state_dict(self, state: list[Any]) -> None:
        self.reset()
        for value in state:
            self.keep(nested.on_tensors(lambda tensor: tensor.to(self.device), value))


def detached(carry: Any) -> Any:
    """A copy that is off the graph. The objective may have returned a view of a buffer that is about to change."""
    if carry is None:
        return None
    return nested.on_tensors(lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format), carry)


def check(carry: Any) -> None:
    """It must come back from a save as it went in."""
    if type(carry) in (tuple, list, dict):
        for item in carry.values() if type(carry) is dict else carry:
            check(item)
    elif carry is not None and not isinstance(carry, Tensor):
        raise TypeError(
            f"A carry is tensors in plain tuples, lists and dicts, but this one holds a {type(carry).__name__}."
        )


def misfit(error: Exception, micro_batch: MicroBatch) -> ValueError | None:
    """A clearer error, if an objective that was given a carry has failed on some size."""
    is_of_sizes = isinstance(error, RuntimeError) and any(word in str(error) for word in ("size", "shape"))
    if not is_of_sizes or not nested.tensors(micro_batch.carry):
        return None
    return ValueError(
        f"The objective failed on the batch {nested.sketch(micro_batch.batch)} with the carry "
        f"{nested.sketch(micro_batch.carry)}: {error}\nThe carry's shape must fit every batch. Give all batches the "
        "same number of rows, as canter.Precut does. Where validation or several processes have another number, "
        "start with carry=None or with a function of the first batch."
    )

"""Reads what an objective, or a model that computes its own loss, has returned."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from canter.core import batches
from canter.core.batches import MicroBatch
from canter.losses import weights as weighted
from canter.losses.criterion import ClassFacts
from canter.losses.objective import Loss


@dataclass
class LossOutput:
    """One batch's loss: a mean over `count` things or, if `summed`, a sum over them."""

    loss: Tensor
    count: Any
    output: Any = None
    target: Any = None
    logs: Mapping[str, Any] = field(default_factory=dict)  # means over `count`, or pairs of a mean and its own count
    summed: bool = False
    facts: Any = None  # ClassFacts
    weights: Tensor | None = None  # of the rows
    carry: Any = None

    def __post_init__(self) -> None:
        self.facts = ClassFacts() if self.facts is None else self.facts  # Dynamo cannot trace a default_factory


class NoLoss(ValueError):
    """A model that was to return its loss did not."""

    result: Any = None  # what it returned instead


def of_objective(result: Any, micro_batch: MicroBatch, by_row: bool) -> LossOutput:
    """With `by_row`, the loss may be one value for each row."""
    if isinstance(result, Mapping):
        if "loss" not in result:
            raise ValueError(f'The objective returned a dict with no "loss" to optimise: it has {list(result)}.')
        result = Loss(result["loss"], logs={name: value for name, value in result.items() if name != "loss"})
    elif not isinstance(result, Loss):
        result = Loss(result)
    if micro_batch.weights is not None or (by_row and isinstance(result.mean, Tensor) and result.mean.dim()):
        return _of_rows(result, micro_batch)
    count = batches.rows_for_loss(micro_batch) if result.weight is None else result.weight
    return LossOutput(result.mean, count, result.output, result.target, result.logs or {}, carry=result.carry)


def _of_rows(result: Loss, micro_batch: MicroBatch) -> LossOutput:
    rows, weights = batches.rows_for_loss(micro_batch), micro_batch.weights
    if not weighted.has_rows(result.mean, rows) or result.weight is not None:
        raise ValueError(
            "The rows have weights, which cannot be put into a loss that is already a mean. "
            f"{weighted.ADVICE} Leave out the weight= of canter.Loss."
        )
    logs = {
        name: weighted.mean(value, weights) if weighted.has_rows(value, rows) else (value, rows)
        for name, value in (result.logs or {}).items()
    }
    count = rows if weights is None else weights.sum()
    loss = weighted.mean(result.mean, weights)
    return LossOutput(loss, count, result.output, result.target, logs, carry=result.carry)


def of_model(result: Any, rows: int | None) -> Loss:
    """`rows` is given where the loss may be one value for each."""

    def is_a_loss(value: Any) -> bool:
        return isinstance(value, Tensor) and (value.dim() == 0 or (rows is not None and value.shape == (rows,)))

    if isinstance(result, Loss):
        return result
    logs: dict[str, Any] = {}
    if isinstance(result, (tuple, list)) and not hasattr(result, "loss"):
        losses, rest = [item for item in result if is_a_loss(item)], [item for item in result if not is_a_loss(item)]
        loss, output = losses[0] if len(losses) == 1 else None, rest[0] if rest else None
    elif isinstance(result, Tensor):
        loss, output = result if result.numel() == 1 or is_a_loss(result) else None, None
    elif isinstance(result, Mapping):
        loss, output = result.get("loss"), result.get("logits")
        if loss is None and result and all(map(is_a_loss, result.values())):
            loss, logs = _sum_of_losses(result), dict(result)
        elif type(result) is dict:
            logs = {
                name: value for name, value in result.items() if name not in ("loss", "logits") and is_a_loss(value)
            }
    else:
        loss, output = getattr(result, "loss", None), getattr(result, "logits", None)
    if loss is None:
        error = NoLoss(
            "With loss=None the model must return its own loss: bare, as .loss, as the one scalar in a tuple, or as a "
            f"dict of scalars. It returned a {type(result).__name__} without one. Give Trainer a loss, or put labels "
            "in the batch."
        )
        error.result = result
        raise error
    return Loss(loss, output=output, logs=logs)


def _sum_of_losses(losses: Mapping[str, Tensor]) -> Tensor:
    constant = [name for name, value in losses.items() if "loss" not in name and not value.requires_grad]
    if constant and any(value.requires_grad for value in losses.values()):
        raise ValueError(
            f"The model returned a dict of losses to add up, but {constant[0]!r} has no gradient and is not named as a "
            'loss. Return the sum to train under "loss", and the rest are only logged.'
        )
    first, *rest = losses.values()
    return sum(rest, first)

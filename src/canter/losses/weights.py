"""Row weights in a loss. As with scikit-learn's `sample_weight`, a row of weight 2 counts as two such rows."""

from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.core.errors import call_user
from canter.losses import torch_losses
from canter.losses.torch_losses import Arguments, LabelRange

ADVICE = 'Return one value for each row, as reduction="none" does.'
_TRANSPOSES = ("t", "T", "mT", "transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "einsum")


def transposes(func: Any) -> bool:
    """Of what a torch function mode is given, which for `.T` is the attribute's getter."""
    named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
    return getattr(named, "__name__", "") in _TRANSPOSES


def total(values: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of values that lie row after row."""
    by_row = values if values.shape == weights.shape else values.reshape(weights.shape[0], -1).sum(1)
    return (by_row.to(weights.dtype) * weights).sum()


def has_rows(values: Any, rows: int) -> TypeGuard[Tensor]:
    return isinstance(values, Tensor) and values.dim() > 0 and values.shape[0] == rows


def mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Of values that have a row for each weight."""
    if weights is None:
        return values.mean()
    count = weights.sum() * (values.numel() // weights.shape[0])
    return (total(values, weights) / count).to(torch.promote_types(values.dtype, torch.float32))


def torch_loss(
    loss: Any, arguments: Arguments, weights: Tensor, order: str, ranges: tuple[LabelRange, ...]
) -> tuple[Tensor, Tensor | None]:
    """One of torch's losses under row weights, and what it is a mean over. A sum is over nothing.

    `order` is that of its labels: "the target's", which lie row after row whatever their shape; "rows first", where
    the criterion has transposed nothing; or "unknown".
    """
    how, rows = torch_losses.reduction(arguments), weights.shape[0]
    unreduced = {name: value for name, value in arguments.items() if name not in ("size_average", "reduce")}
    each = call_user(loss, **unreduced | {"reduction": "none"})
    if order == "the target's":
        rows_are_known = each.numel() % rows == 0
    else:
        rows_are_known = has_rows(each, rows) and (order == "rows first" or rows not in each.shape[1:])
    if not rows_are_known and rows > 1:
        raise ValueError(
            f"The batch has {rows} weighted rows, but {loss.__name__} was given {tuple(each.shape)} things to compare, "
            f"so canter cannot tell which row each is of. {ADVICE}"
        )
    if loss is F.ctc_loss and how == "mean":
        each = each / torch.as_tensor(arguments["target_lengths"], device=each.device).clamp(min=1)
    dtype = torch.promote_types(each.dtype, torch.float32)
    if how == "sum":
        return total(each, weights).to(dtype), None
    counts = torch_losses.uneven_counts(loss, arguments, ranges)
    if counts is None:
        in_a_row = (each.shape[0] if how == "batchmean" else each.numel()) // rows
        count = weights.sum() if in_a_row == 1 else weights.sum() * in_a_row
    else:
        count = total(counts, weights)
    return (total(each, weights) / count).to(dtype), count

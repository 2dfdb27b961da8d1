"""torch's own losses: what each is a mean over, and the targets that each can be given."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100
Arguments = dict[str, Any]  # of one call, by name


def _named(names: str) -> tuple[Any, ...]:
    return tuple(getattr(F, name) for name in names.split() if hasattr(F, name))


BY_CLASS = _named("cross_entropy nll_loss")
BINARY = _named("binary_cross_entropy binary_cross_entropy_with_logits")
DISTANCES = _named("mse_loss l1_loss smooth_l1_loss huber_loss")
BY_ELEMENT = (*BINARY, *DISTANCES, *_named("poisson_nll_loss soft_margin_loss multilabel_soft_margin_loss"))
_ALSO_BY_ELEMENT = _named("kl_div gaussian_nll_loss hinge_embedding_loss margin_ranking_loss")
_BY_VECTOR = _named(
    "multi_margin_loss multilabel_margin_loss cosine_embedding_loss triplet_margin_loss "
    "triplet_margin_with_distance_loss"
)
_FUSED = _named("linear_cross_entropy")
ALL = (*BY_CLASS, *BY_ELEMENT, *_ALSO_BY_ELEMENT, *_BY_VECTOR, *_FUSED, F.ctc_loss)
PARAMETERS = {loss: tuple(inspect.signature(loss).parameters) for loss in ALL}


@dataclass(frozen=True)
class LabelRange:
    """The least and greatest target of a whole data set, so that step 1 can refuse a label that comes later."""

    least: float
    greatest: float
    sentence: str  # which says so

    def fits(self, classes: int, ignored: int) -> bool:
        return (self.greatest < classes or self.greatest == ignored) and (self.least >= 0 or self.least == ignored)


def reduction(arguments: Arguments) -> str:
    """ "mean", "batchmean", "sum" or "none", whether it was said the new way or the old."""
    average, reduce = arguments.get("size_average"), arguments.get("reduce")
    if average is None and reduce is None:
        return arguments.get("reduction", "mean")
    return "none" if reduce is False else "sum" if average is False else "mean"


def ignored_label(arguments: Arguments) -> int:
    ignored = arguments.get("ignore_index")
    return IGNORED if ignored is None else ignored


def uneven_counts(loss: Any, arguments: Arguments, ranges: tuple[LabelRange, ...]) -> Tensor | None:
    """What each label counts for in this call's mean, unless all count alike. `ranges` hold for its target."""
    target, weight = arguments.get("target"), arguments.get("weight")
    if loss in (F.mse_loss, F.l1_loss):
        return weight
    if (loss not in BY_CLASS and loss not in _FUSED) or target is None or target.is_floating_point():
        return None
    ignored = ignored_label(arguments)
    if weight is None and ranges and not any(each.least <= ignored <= each.greatest for each in ranges):
        return None
    counted = target != ignored
    return counted if weight is None else counted * weight[target.long().clamp(0, len(weight) - 1)]


def count(loss: Any, arguments: Arguments, ranges: tuple[LabelRange, ...]) -> Any:
    """What this call's mean is over."""
    first, counts = arguments[PARAMETERS[loss][0]], uneven_counts(loss, arguments, ranges)
    if counts is not None:
        return counts.sum()
    if loss in BY_CLASS or loss in _FUSED:
        target = arguments["target"]
        are_probabilities = target.is_floating_point()
        return target.numel() // target.shape[min(1, target.dim() - 1)] if are_probabilities else target.numel()
    if loss is F.ctc_loss:
        return first.shape[1] if first.dim() == 3 else 1
    if loss in _BY_VECTOR:
        return first.numel() // first.shape[-1]
    if reduction(arguments) == "batchmean":
        return first.shape[0] if first.dim() else 1
    target = arguments["target"]
    return first.numel() if target.shape == first.shape else torch.broadcast_tensors(first, target)[0].numel()


def paired(output: Any, target: Any) -> Any:
    """Targets N beside outputs N×1, or the reverse, are N pairs and never an N×N broadcast."""
    if isinstance(output, Tensor) and isinstance(target, Tensor) and output.dim() != target.dim():
        sizes = [[size for size in tensor.shape if size != 1] for tensor in (output, target)]
        if sizes[0] == sizes[1]:
            return target.reshape(output.shape)
    return target


def class_labels(scores: Tensor, target: Tensor) -> Tensor:
    """Labels as users hold them, in the form that a loss over classes takes."""
    if target.shape == scores.shape:  # rows of probabilities
        return target if target.is_floating_point() else target.to(scores.dtype)
    if target.dim() == scores.dim() > 1 and target.shape[1] == 1:
        target = target.squeeze(1)
    if target.is_floating_point():
        target = torch.where(target == target.round(), target, classes_in(scores))  # 1.5 is no label: torch will fail
    return target if target.dtype == torch.int64 else target.long()


def classes_in(scores: Tensor) -> int:
    return scores.shape[min(1, scores.dim() - 1)]


def label_advice(classes: int) -> str:
    return f"The model scores {classes} classes, so labels must be whole numbers from 0 to {classes - 1}."

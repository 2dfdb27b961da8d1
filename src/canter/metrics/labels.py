"""Reads an output and a target as scores and labels: by their shapes, by what the loss showed, or as the user says."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from canter.core.errors import check_choice
from canter.losses.criterion import ClassFacts
from canter.losses.torch_losses import IGNORED, label_advice

_THRESHOLDS = {"binary logits": 0.0, "binary probabilities": 0.5, "estimates": 0.5}
THRESHOLD_ADVICE = "Give it threshold=0 for logits, or threshold=0.5 for probabilities."
_NOT_YES_OR_NO = (
    "reads each score as a yes or no, so labels must be 0 or 1. For a regression use MAE or RMSE; for classes, give "
    'the model a score for each, with task="multiclass".'
)
_NOT_ONE_HOT = (
    "needs class ids, or rows that add up to 1, and these targets are neither. If each output is its own yes or no, "
    'say task="multilabel". If the classes are the last of several dimensions, say class_dim=-1. For a regression use '
    "MAE or RMSE."
)


@dataclass(frozen=True)
class Options:
    """What the user says of the output."""

    task: str | None = None
    threshold: float | None = None
    class_dim: int | None = None
    ranks: bool = False  # the metric ranks classes against each other, whatever the loss does

    def __post_init__(self) -> None:
        check_choice("task", self.task, (None, "multiclass", "binary", "multilabel"))
        check_choice("class_dim", self.class_dim, (None, 1, -1))
        if self.threshold is not None and self.task == "multiclass":
            raise ValueError('threshold= is where a score turns from no to yes, so task="multiclass" has none.')


@dataclass
class Classes:
    scores: Tensor  # M×C
    labels: Tensor  # M, with IGNORED for those that do not count
    soft: Tensor | None = None  # M×C, where the labels came as rows
    stray: Tensor | None = None  # true if some label is not what it was read as
    complaint: str = ""  # what the metric then says
    beyond_probabilities: Tensor | None = None  # how many scores lie outside 0 to 1, if they were taken for logits
    weights: Tensor | None = None  # M

    def counts(self) -> Tensor:
        """What each label counts for."""
        return self.weighted(self.labels != IGNORED)

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weights is None else values * self.weights


def check_pair(output: Any, target: Any, name: str) -> None:
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        raise ValueError(
            f"{name} needs one tensor as output and one as target. Pick them in an objective: "
            "canter.Loss(mean, output=..., target=...)."
        )


def check_rows(target: Tensor, weights: Tensor, name: str) -> None:
    if target.shape[:1] != weights.shape:
        raise ValueError(
            f"{name} needs a target with a row for each of the {weights.shape[0]} weights, but it has shape "
            f"{tuple(target.shape)}."
        )


def is_yes_or_no(output: Tensor, target: Tensor, options: Options, facts: ClassFacts) -> bool:
    """Whether each score is its own yes or no."""
    one_score = (output.dim() < 2 or output.shape[-1] == 1 or output.shape[1] == 1) and facts.classes is None
    said = options.task in ("binary", "multilabel") or options.threshold is not None
    shown = options.task is None and not options.ranks and facts.output in ("binary logits", "binary probabilities")
    return output.numel() == target.numel() and (one_score or said or shown)


def read(
    output: Tensor, target: Tensor, options: Options, facts: ClassFacts, name: str, weights: Tensor | None = None
) -> Classes:
    """`name` is the metric's, for messages. `weights` are the rows'."""
    classes = _read(output, target, options, facts, name)
    if weights is not None:
        check_rows(target, weights, name)
        in_a_row = classes.labels.shape[0] // weights.shape[0]
        classes.weights = weights if in_a_row == 1 else weights[:, None].expand(-1, in_a_row).reshape(-1)
    return classes


def _read(output: Tensor, target: Tensor, options: Options, facts: ClassFacts, name: str) -> Classes:
    if facts.relabelled and options.task is None:
        raise ValueError(
            f"{name} cannot tell which label each score is for, because the loss does not compare the output with the "
            'target as they are. Give the pair in canter.Loss(mean, output=..., target=...), or task="multiclass" to '
            "compare them as they are."
        )
    ranges = facts.ranges if facts.labels is None else ()
    target = target if facts.labels is None else facts.labels
    output = output.log() if facts.output == "probabilities" else output
    if is_yes_or_no(output, target, options, facts):
        return _yes_or_no(output, target, options, facts, name)
    if options.task == "multilabel" or options.threshold is not None:
        raise ValueError(f"{name} needs a label for each score, but {_shapes(output, target)}.")
    if target.shape == output.shape:
        return _from_rows(output, target, options, facts)
    classes = _from_ids(output, target, options, facts, name)
    for each in ranges:
        if not each.fits(classes.scores.shape[1], facts.ignored):
            raise ValueError(each.sentence + label_advice(classes.scores.shape[1]))
    return classes


def _shapes(output: Tensor, target: Tensor) -> str:
    return f"the scores have shape {tuple(output.shape)} and the labels {tuple(target.shape)}"


def _yes_or_no(output: Tensor, target: Tensor, options: Options, facts: ClassFacts, name: str) -> Classes:
    sizes = [[size for size in tensor.shape if size != 1] for tensor in (output, target)]
    if sizes[0] != sizes[1] and target.dim() > 1:
        raise ValueError(f"{name} needs a label for each score, but {_shapes(output, target)}.")
    scores, labels = output.reshape(-1), target.reshape(-1)
    threshold = _THRESHOLDS.get(facts.output or "") if options.threshold is None else options.threshold
    if threshold is None and options.task not in ("binary", "multilabel"):
        raise ValueError(
            f'{name} has one score for each label, and the loss does not show where it turns to "yes". If the labels '
            f'are 0 and 1, say task="binary". {THRESHOLD_ADVICE} For a regression use MAE or RMSE.'
        )
    if threshold == 0.5 and facts.output != "estimates":
        margins = scores.to(torch.promote_types(scores.dtype, torch.float32)).clamp(0, 1).logit()
    else:
        margins = scores - threshold if threshold else scores
    counted = (
        labels != IGNORED
        if labels.dtype not in (torch.bool, torch.uint8)
        else torch.ones_like(labels, dtype=torch.bool)
    )
    if facts.output in ("binary logits", "binary probabilities"):  # a binary cross-entropy takes soft labels
        sound = (labels >= 0) & (labels <= 1)
    else:
        sound = (labels == 0) | (labels == 1)
    beyond = ((scores < 0) | (scores > 1)).sum() if threshold is None else None
    labels = torch.where(counted, (labels > 0.5).long(), IGNORED)
    scores = torch.stack([(-margins).clamp(max=0), margins.clamp(max=0)], 1)
    return Classes(scores, labels, None, (counted & ~sound).any(), _NOT_YES_OR_NO, beyond)


def _from_rows(output: Tensor, target: Tensor, options: Options, facts: ClassFacts) -> Classes:
    """One-hot or soft rows."""
    shown_last = facts.classes == output.shape[-1] and not facts.classes_first
    dim = options.class_dim or (-1 if shown_last or output.dim() == 1 else 1)
    scores, rows = by_class(output, dim), by_class(target, dim).float()
    stray = (((rows.sum(1) - 1).abs() > 0.02) | (rows.amin(1) < 0)).any()
    return Classes(scores, rows.argmax(1), rows, stray, _NOT_ONE_HOT)


def _from_ids(output: Tensor, target: Tensor, options: Options, facts: ClassFacts, name: str) -> Classes:
    if target.dim() == output.dim() and 1 in (target.shape[1], target.shape[-1]):
        target = target.squeeze(1 if target.shape[1] == 1 and target.shape[2:] == output.shape[2:] else -1)
    fits_last = target.shape == output.shape[:-1] and options.class_dim != 1
    fits_first = target.shape == output.shape[:1] + output.shape[2:] and options.class_dim != -1
    if not (fits_last or fits_first):
        raise ValueError(f"{name} needs a score for each class, but {_shapes(output, target)}.")
    if fits_last and fits_first and output.dim() > 2 and facts.classes is None:
        raise ValueError(f"{name} cannot tell where the classes are: {_shapes(output, target)}. Say class_dim=1 or -1.")
    scores = by_class(output, 1 if fits_first and (facts.classes_first or not fits_last) else -1)
    given = target.reshape(-1)
    labels = given.long()
    labels = labels if facts.ignored == IGNORED else torch.where(labels == facts.ignored, IGNORED, labels)
    if facts.classes == scores.shape[1]:  # torch's loss has checked these labels
        return Classes(scores, labels)
    inside = labels.clamp(0, scores.shape[1] - 1)
    stray: Any = (inside != given) & (labels != IGNORED)
    complaint = "has met a label that is no class. " + label_advice(int(scores.shape[1]))
    return Classes(scores, torch.where(labels == IGNORED, labels, inside), None, stray.any(), complaint)


def by_class(tensor: Tensor, dim: int) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.movedim(dim, -1).reshape(-1, tensor.shape[dim])

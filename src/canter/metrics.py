"""Metrics are sums that merge, so each gives the same figure at any batch size and on any number of processes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.confusion import Confusion
from canter.criterion import IGNORED, align
from canter.errors import check_counts

__all__ = ["MAE", "RMSE", "Accuracy", "Confusion", "ConfusionMatrix", "Metric", "Perplexity", "TopK"]

_FEW = 16


class Metric:
    """Override `sums`, and `compute` unless the figure is `sums[0] / sums[1]`. Both must keep no state."""

    classifies = False  # whether it is told which labels the criterion ignores, and where a binary output turns

    def sums(self, output: Tensor, target: Tensor) -> Tensor:
        """One batch's contribution: a tensor of fixed shape, to be added to those of other batches."""
        raise NotImplementedError

    def compute(self, sums: Tensor) -> float | Confusion:
        return float(sums[0] / sums[1])


def _pair(total: Tensor, count: Tensor | int) -> Tensor:
    return torch.stack([total.double(), total.new_zeros((), dtype=torch.float64) + count])


def has_one_score(output: Tensor, target: Tensor) -> bool:
    return output.numel() == target.numel() and (output.dim() == 1 or 1 in (output.shape[1], output.shape[-1]))


def _scores_and_labels(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Scores M×C and labels M, from any usual layout. A single score per row is a logit."""
    if has_one_score(output, target):
        logits, labels = output.reshape(-1), target.reshape(-1)
        labels = labels.round() if labels.is_floating_point() else labels
        return torch.stack([torch.zeros_like(logits), logits], 1), labels.long()
    if target.shape == output.shape:
        target = target.float().argmax(1)
    elif target.dim() == output.dim() and target.shape[1] == 1:
        target = target.squeeze(1)
    if target.shape == output.shape[:1] + output.shape[2:]:
        output = output.movedim(1, -1)
    elif target.shape != output.shape[:-1]:
        raise ValueError(f"Scores of shape {tuple(output.shape)} do not fit labels of shape {tuple(target.shape)}.")
    return output.reshape(-1, output.shape[-1]), target.reshape(-1).long()


class Accuracy(Metric):
    """The share of labels whose class has the top score."""

    classifies = True

    def sums(self, output: Tensor, target: Tensor) -> Tensor:
        scores, labels = _scores_and_labels(output, target)
        return _pair((scores.argmax(1) == labels).sum(), (labels != IGNORED).sum())


class TopK(Metric):
    """The share of labels whose class is among the `k` top scores. Ties go to the lower class, as in `argmax`."""

    classifies = True

    def __init__(self, k: int = 5) -> None:
        check_counts(k=k)
        self.k = k

    def sums(self, output: Tensor, target: Tensor) -> Tensor:
        scores, labels = _scores_and_labels(output, target)
        own = scores.gather(1, labels.clamp(min=0)[:, None])
        earlier = torch.arange(scores.shape[1], device=scores.device) < labels[:, None]
        ahead = (~(scores < own) & ((scores != own) | earlier)).sum(1)
        counted = labels != IGNORED
        return _pair(((ahead < self.k) & counted).sum(), counted.sum())


class Perplexity(Metric):
    """exp(mean cross-entropy per token), from logits."""

    classifies = True

    def sums(self, output: Tensor, target: Tensor) -> Tensor:
        scores, labels = _scores_and_labels(output, target)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        return _pair(F.cross_entropy(scores, labels, reduction="sum"), (labels != IGNORED).sum())

    def compute(self, sums: Tensor) -> float:
        return float((sums[0] / sums[1]).exp())


def _errors(output: Tensor, target: Tensor) -> Tensor:
    target = align(output, target)
    if target.shape != output.shape:
        raise ValueError(f"Outputs of shape {tuple(output.shape)} do not fit targets of shape {tuple(target.shape)}.")
    return output.double() - target.double()


class MAE(Metric):
    """mean(|output − target|) over all elements."""

    def sums(self, output: Tensor, target: Tensor) -> Tensor:
        return _pair(_errors(output, target).abs().sum(), output.numel())


class RMSE(Metric):
    """sqrt(mean((output − target)²)) over all elements."""

    def sums(self, output: Tensor, target: Tensor) -> Tensor:
        return _pair(_errors(output, target).square().sum(), output.numel())

    def compute(self, sums: Tensor) -> float:
        return float((sums[0] / sums[1]).sqrt())


class ConfusionMatrix(Metric):
    """Counts by target (rows) and prediction (columns). `names` label the classes in its table."""

    classifies = True

    def __init__(self, names: Sequence[str] | None = None) -> None:
        self.names = None if names is None else [str(name) for name in names]

    def sums(self, output: Tensor, target: Tensor) -> Tensor:
        scores, labels = _scores_and_labels(output, target)
        classes = scores.shape[1]
        if self.names is not None and len(self.names) != classes:
            raise ValueError(f"ConfusionMatrix has {len(self.names)} names, but the model scores {classes} classes.")
        counted = labels != IGNORED
        cells = torch.where(counted, labels, 0) * classes + scores.argmax(1)
        if classes <= _FEW and target.dim() == 1:  # comparing fuses into the compiled step, where a scatter cannot
            hits = (cells[:, None] == torch.arange(classes * classes, device=cells.device)) & counted[:, None]
            return hits.sum(0).view(classes, classes)
        return cells.new_zeros(classes * classes).index_add(0, cells, counted.long()).view(classes, classes)

    def compute(self, sums: Tensor) -> Confusion:
        return Confusion(sums.long().tolist(), self.names or [str(index) for index in range(len(sums))])

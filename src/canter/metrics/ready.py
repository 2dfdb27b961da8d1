"""The ready-made metrics."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.core.devices import wide, widest
from canter.core.errors import check_counts
from canter.history.confusion import Confusion
from canter.losses import weights as weighted
from canter.losses.criterion import ClassFacts
from canter.losses.torch_losses import IGNORED, paired
from canter.metrics.labels import Classes, Options, check_rows, read

_FEW, _FEW_ROWS = 16, 1024
_ROUNDING = 1e-14  # of a long sum in float64


class Metric:
    """Override `sums`, and `compute` unless the figure is `sums[0] / sums[1]`. Both must keep no state."""

    def sums(self, output: Tensor, target: Tensor) -> Tensor:
        """One batch's contribution: a tensor of fixed shape, to be added to those of other batches.

        To take row weights, give it a third argument, `weights=None`.
        """
        raise NotImplementedError

    def compute(self, sums: Tensor) -> float | Confusion:
        return float(sums[0] / sums[1])


def _pair(total: Tensor, count: Tensor | int) -> Tensor:
    return torch.stack([wide(total), total.new_zeros((), dtype=widest(total.device)) + count])


class ClassMetric(Metric):
    """A metric of class labels. Its arguments say what the shapes and the loss leave open.

    task        "multiclass": a score for each class. "binary" or "multilabel": each score is its own yes or no.
    threshold   Where such a score turns to yes: 0 for logits, 0.5 for probabilities.
    class_dim   1 or -1: the dimension of the classes, in scores that have more than two.
    """

    options = Options()

    def __init__(self, *, task: str | None = None, threshold: float | None = None, class_dim: int | None = None):
        self.options = Options(task, threshold, class_dim)

    def sums(self, output: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
        classes = read(output, target, self.options, ClassFacts(), type(self).__name__, weights)
        if classes.stray is not None and not torch.compiler.is_dynamo_compiling() and classes.stray:
            raise ValueError(f"{type(self).__name__} {classes.complaint}")
        return self.class_sums(classes)

    def class_sums(self, classes: Classes) -> Tensor:
        raise NotImplementedError


class Accuracy(ClassMetric):
    """The share of labels whose class has the top score."""

    def class_sums(self, classes: Classes) -> Tensor:
        return _pair(classes.weighted(classes.scores.argmax(1) == classes.labels).sum(), classes.counts().sum())


class TopK(ClassMetric):
    """The share of labels whose class is among the `k` top scores. Ties go to the lower class, as in `argmax`."""

    def __init__(self, k: int = 5, *, class_dim: int | None = None) -> None:
        check_counts(k=k)
        self.k, self.options = k, Options(class_dim=class_dim, ranks=True)

    def class_sums(self, classes: Classes) -> Tensor:
        scores, labels = classes.scores, classes.labels
        own = scores.gather(1, labels.clamp(min=0)[:, None])
        earlier = torch.arange(scores.shape[1], device=scores.device) < labels[:, None]
        ahead = (~(scores < own) & ((scores != own) | earlier)).sum(1)
        return _pair(((ahead < self.k) * classes.counts()).sum(), classes.counts().sum())


class Perplexity(ClassMetric):
    """exp(mean cross-entropy per token), from logits."""

    def class_sums(self, classes: Classes) -> Tensor:
        scores = classes.scores.to(torch.promote_types(classes.scores.dtype, torch.float32))
        target = classes.labels if classes.soft is None else classes.soft.to(scores.dtype)
        if classes.weights is None:
            return _pair(F.cross_entropy(scores, target, reduction="sum"), classes.counts().sum())
        return _pair(classes.weighted(F.cross_entropy(scores, target, reduction="none")).sum(), classes.counts().sum())

    def compute(self, sums: Tensor) -> float:
        return float((sums[0] / sums[1]).exp())


def _errors(output: Tensor, target: Tensor) -> Tensor:
    target = paired(output, target)
    if target.shape != output.shape:
        raise ValueError(f"Outputs of shape {tuple(output.shape)} do not fit targets of shape {tuple(target.shape)}.")
    return wide(output) - wide(target)


def _mean(values: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return _pair(values.sum(), values.numel())
    check_rows(values, weights, "A metric")
    return _pair(weighted.total(values, weights), weights.sum() * (values.numel() // weights.shape[0]))


class MAE(Metric):
    """mean(|output − target|) over all elements."""

    def sums(self, output: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
        return _mean(_errors(output, target).abs(), weights)


class RMSE(Metric):
    """sqrt(mean((output − target)²)) over all elements."""

    def sums(self, output: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
        return _mean(_errors(output, target).square(), weights)

    def compute(self, sums: Tensor) -> float:
        return float((sums[0] / sums[1]).sqrt())


class R2(Metric):
    """The share of the target's variance that is explained: as in scikit-learn, the mean of that of each column."""

    def sums(self, output: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
        errors = _errors(output, target)
        values = wide(paired(output, target))
        terms = torch.stack([torch.ones_like(values), values, values.square(), errors.square()])
        if weights is not None:
            check_rows(errors, weights, "R2")
            terms = terms * weights.view(-1, *[1] * (errors.dim() - 1))
        return terms.reshape(4, -1, errors.shape[-1] if errors.dim() > 1 else 1).sum(1)

    def compute(self, sums: Tensor) -> float:
        count, total, squares, errors = sums
        spread = squares - total.square() / count
        is_constant = spread <= _ROUNDING * squares
        return float(torch.where(is_constant, (errors == 0).double(), 1 - errors / spread).mean())


class ConfusionMatrix(ClassMetric):
    """Counts by target (rows) and prediction (columns). `names` label the classes in its table."""

    def __init__(self, names: Sequence[str] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.names = None if names is None else [str(name) for name in names]

    def class_sums(self, classes: Classes) -> Tensor:
        scores, labels, count = classes.scores, classes.labels, classes.scores.shape[1]
        if self.names is not None and len(self.names) != count:
            raise ValueError(f"ConfusionMatrix has {len(self.names)} names, but the model scores {count} classes.")
        counts = classes.counts() if classes.weights is not None else classes.counts().long()
        cells = torch.where(labels != IGNORED, labels, 0) * count + scores.argmax(1)
        if count <= _FEW and labels.shape[0] <= _FEW_ROWS:  # comparing fuses into a compiled step; a scatter cannot
            hits = (cells[:, None] == torch.arange(count * count, device=cells.device)) * counts[:, None]
            return hits.sum(0).view(count, count)
        return counts.new_zeros(count * count).index_add(0, cells, counts).view(count, count)

    def compute(self, sums: Tensor) -> Confusion:
        counts = sums.long() if sums.equal(sums.round()) else sums
        return Confusion(counts.tolist(), self.names or [str(index) for index in range(len(sums))])

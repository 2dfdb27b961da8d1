"""Metrics of how well scores rank the rows, equal to scikit-learn's."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from canter.losses.criterion import ClassFacts
from canter.losses.torch_losses import IGNORED
from canter.metrics import labels
from canter.metrics.labels import Options
from canter.metrics.whole import Part, Whole


class Ranking(Whole):
    """Each class, or each column of yes-or-no labels, is scored against the rest, and those figures are averaged.

    One that has no "yes" or no "no" among the rows is left out. `task` and `class_dim` are as for `Accuracy`.
    """

    takes_weights = True

    def __init__(self, *, task: str | None = None, class_dim: int | None = None, train: bool = True) -> None:
        self.options, self.train = Options(task, None, class_dim), train

    def of_curve(self, hits: Tensor, false_alarms: Tensor) -> Tensor:
        """From the weight of each that a falling threshold has let through. Both start at 0."""
        raise NotImplementedError

    def check(self, part: Part, facts: ClassFacts, name: str) -> None:
        self._columns(part, facts, name)

    def compute(self, parts: list[Part], facts: ClassFacts, name: str) -> float:
        scores, truth, weights = map(torch.cat, zip(*(self._columns(part, facts, name) for part in parts)))
        curves = [_curve(*column) for column in zip(*(each.T.contiguous() for each in (scores, truth, weights)))]
        figures = [float(self.of_curve(*curve)) for curve in curves if curve[0][-1] > 0 and curve[1][-1] > 0]
        return math.fsum(figures) / len(figures) if figures and not scores.isnan().any() else math.nan

    def _columns(self, part: Part, facts: ClassFacts, name: str) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, truths and weights, each with a column for every question that is answered yes or no."""
        output, target, weights = part
        labels.check_pair(output, target, name)
        output, options = output.double(), self.options
        if labels.is_yes_or_no(output, target, options, facts):  # a rank needs no threshold
            options, facts = replace(options, threshold=0), replace(facts, output=None)
            classes = labels.read(output, target, options, facts, name, weights)
            columns = [classes.scores[:, 1] - classes.scores[:, 0], classes.labels == 1, classes.counts().double()]
            dim = options.class_dim or (1 if output.dim() == 2 or options.task == "multilabel" else None)
            columns = [each[:, None] if dim is None else labels.by_class(each.view_as(output), dim) for each in columns]
        else:
            classes = labels.read(output, target, options, facts, name, weights)
            scores, count = classes.scores, classes.scores.shape[1]
            are_probabilities = (
                facts.output is None and (scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.01).all()
            )
            scores = scores if are_probabilities else scores.log_softmax(1)
            truth = (classes.labels[:, None] == torch.arange(count)) & (classes.labels != IGNORED)[:, None]
            columns = [scores, truth, classes.counts().double()[:, None].expand_as(scores)]
            if count == 2:  # as in scikit-learn, the second of two classes is the "yes"
                yes = scores[:, 1:] if are_probabilities else scores[:, 1:] - scores[:, :1]
                columns = [yes, truth[:, 1:], columns[2][:, 1:]]
        if classes.stray is not None and classes.stray:
            raise ValueError(f"{name} {classes.complaint}")
        return columns[0], columns[1], columns[2]


def _curve(scores: Tensor, truth: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    order = torch.from_numpy(np.argsort(-scores.numpy()))  # several times as fast as torch's
    scores, truth, weights = (each.index_select(0, order) for each in (scores, truth, weights))
    is_last_of_tie = torch.cat([scores[1:] != scores[:-1], truth.new_ones(1)])
    hits, false_alarms = ((weights * side).cumsum(0)[is_last_of_tie] for side in (truth, ~truth))
    return torch.cat([hits.new_zeros(1), hits]), torch.cat([hits.new_zeros(1), false_alarms])


class ROCAUC(Ranking):
    """The area under the ROC curve."""

    def of_curve(self, hits: Tensor, false_alarms: Tensor) -> Tensor:
        return torch.trapezoid(hits / hits[-1], false_alarms / false_alarms[-1])


class AveragePrecision(Ranking):
    """The precision at each threshold, weighted by the recall that it adds."""

    def of_curve(self, hits: Tensor, false_alarms: Tensor) -> Tensor:
        precision = (hits / (hits + false_alarms))[1:].nan_to_num(0)
        return (hits.diff() / hits[-1] * precision).sum()

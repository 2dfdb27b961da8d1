"""A confusion matrix and the figures that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import compress

from canter.history.wording import counted

_WIDEST_GRID = 20


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


@dataclass(frozen=True, repr=False)
class Confusion:
    """`counts[target][prediction]`. Per-class figures are lists; a class with nothing to divide by scores 0."""

    counts: list[list[float]]  # whole numbers, unless the rows have weights
    names: list[str]

    @cached_property
    def _margins(self) -> list[tuple[float, float, float]]:
        """Per class: how often it was right, was the target, and was predicted."""
        columns = map(sum, zip(*self.counts))
        return [(row[index], sum(row), column) for index, (row, column) in enumerate(zip(self.counts, columns))]

    @property
    def support(self) -> list[float]:
        return [targets for _, targets, _ in self._margins]

    @property
    def accuracy(self) -> float:
        return _ratio(sum(right for right, _, _ in self._margins), sum(self.support))

    @property
    def recall(self) -> list[float]:
        return [_ratio(right, targets) for right, targets, _ in self._margins]

    @property
    def precision(self) -> list[float]:
        return [_ratio(right, predicted) for right, _, predicted in self._margins]

    @property
    def f1(self) -> list[float]:
        return [_ratio(2 * right, targets + predicted) for right, targets, predicted in self._margins]

    @property
    def iou(self) -> list[float]:
        return [_ratio(right, targets + predicted - right) for right, targets, predicted in self._margins]

    @property
    def averages(self) -> dict[str, float]:
        """Each per-class figure, averaged over the classes that occur as a target or a prediction."""
        return self._averaged([targets + predicted > 0 for _, targets, predicted in self._margins])

    @property
    def target_averages(self) -> dict[str, float]:
        """The same, over only the classes that occur as a target."""
        return self._averaged([targets > 0 for targets in self.support])

    def _averaged(self, occurs: list[bool]) -> dict[str, float]:
        figures = {"recall": self.recall, "precision": self.precision, "f1": self.f1, "iou": self.iou}
        return {name: _ratio(sum(compress(values, occurs)), sum(occurs)) for name, values in figures.items()}

    def __repr__(self) -> str:
        grid = len(self.names) <= _WIDEST_GRID
        heads = [name[:8] for name in self.names] if grid else []
        rows = [["target", *heads, "rows", *self.averages]]
        per_class = zip(self.names, self.counts, self.support, self.recall, self.precision, self.f1, self.iou)
        for name, counts, support, *figures in per_class:
            rows.append([name, *map(counted, counts if grid else []), counted(support), *(f"{x:.3f}" for x in figures)])
        rows.append(["average", *[""] * len(heads), "", *(f"{x:.3f}" for x in self.averages.values())])
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([*lines, f"accuracy {self.accuracy:.4f}"])

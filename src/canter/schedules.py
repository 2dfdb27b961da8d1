"""Learning-rate schedules: torch's, wrapped to say when they step, and canter's, which know the run's length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from canter.core.errors import check_choice, check_counts
from canter.core.progress import Progress

__all__ = ["InverseTime", "OneCycle", "Table", "WarmupCosine", "WarmupLinear", "per_epoch", "per_step"]


class Curve:
    """A rate as a function of where the run is. Override `factor`, which multiplies the optimizer's own rates."""

    needs_total = False

    def factor(self, progress: Progress, total: int) -> float:
        """For the step that comes after `progress.step` finished ones, out of `total`.

        In a stage that `fit(schedule=)` has begun, all counts start from there.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Table(Curve):
    """Rates by step or epoch, counted from 1: `Table({1: 0.01, 15_001: 0.005})`. Each holds until the next."""

    rates: Mapping[int, float]
    by: str = "step"

    def __post_init__(self) -> None:
        check_choice("by", self.by, ("step", "epoch"))
        for key, rate in self.rates.items():
            check_counts(**{f"A table's {self.by}": key})
            if not rate >= 0:
                raise ValueError(f"A table's rate must not be negative, but it is {rate!r}.")

    def factor(self, progress: Progress, total: int) -> float:
        """The rate itself, or NaN before the first entry."""
        now = (progress.step if self.by == "step" else progress.epoch) + 1
        return self.rates.get(max((key for key in self.rates if key <= now), default=0), math.nan)


@dataclass(frozen=True)
class InverseTime(Curve):
    """lr / (1 + t·decay), where t counts finished steps or samples."""

    decay: float
    by: str = "step"

    def __post_init__(self) -> None:
        check_choice("by", self.by, ("step", "sample"))

    def factor(self, progress: Progress, total: int) -> float:
        return 1 / (1 + (progress.step if self.by == "step" else progress.samples) * self.decay)


@dataclass(frozen=True)
class WarmupLinear(Curve):
    """Rise to lr over `warmup` (steps, or a share of the run if below 1), then fall in a line to `final`·lr."""

    warmup: float = 0
    final: float = 0.0
    needs_total = True

    def factor(self, progress: Progress, total: int) -> float:
        warmup = round(self.warmup * total) if self.warmup < 1 else self.warmup
        if progress.step < warmup:
            return (progress.step + 1) / warmup
        return self.final + (1 - self.final) * self._fall(min(1, (progress.step - warmup) / max(1, total - warmup)))

    def _fall(self, share: float) -> float:
        return 1 - share


class WarmupCosine(WarmupLinear):
    """As `WarmupLinear`, but it falls along half a cosine."""

    def _fall(self, share: float) -> float:
        return _half_cosine(1, 0, share)


@dataclass(frozen=True)
class OneCycle(Curve):
    """From `start`·lr up to lr over the first `rise` of the run, then down to `final`·lr, as torch's `OneCycleLR`."""

    rise: float = 0.3
    start: float = 1 / 25
    final: float = 1 / 25e4
    needs_total = True

    def factor(self, progress: Progress, total: int) -> float:
        peak = self.rise * total - 1
        if progress.step < peak:
            return _half_cosine(self.start, 1, progress.step / peak)
        return _half_cosine(1, self.final, min(1, (progress.step - peak) / max(total - 1 - peak, 1e-9)))


def _half_cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


@dataclass(frozen=True)
class Timed:
    scheduler: Any
    when: str
    monitor: str | None = None


def per_step(scheduler: Any) -> Timed:
    """Step a torch scheduler after each update."""
    return Timed(scheduler, "step")


def per_epoch(scheduler: Any, monitor: str | None = None) -> Timed:
    """Step a torch scheduler, or call a function of the epoch, after each epoch.

    `ReduceLROnPlateau` steps at each validation, on `monitor`.
    """
    return Timed(scheduler, "epoch", monitor)

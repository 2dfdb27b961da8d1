"""Learning-rate schedules: torch's, wrapped to say when they step, and canter's, which know the run's length."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from canter.core.errors import check_choice, check_counts
from canter.core.progress import Progress
from canter.private.eager import note_stepped

__all__ = ["InverseTime", "OneCycle", "Table", "WarmupCosine", "WarmupLinear", "per_epoch", "per_step"]


class Curve:
    """A rate as a function of where the run is. Override `factor`, which multiplies the optimizer's own rates."""

    needs_total = False

    def factor(self, progress: Progress, total: int) -> float:
        """For the step that comes after `progress.step` finished ones, out of `total`."""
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
    """Step a torch scheduler after each epoch. `ReduceLROnPlateau` steps at each validation, on `monitor`."""
    return Timed(scheduler, "epoch", monitor)


# For each optimizer that one of canter's schedules has driven: its own rates, and those that it was left at.
_left_at: weakref.WeakKeyDictionary[Optimizer, tuple[list[float], list[float]]] = weakref.WeakKeyDictionary()
_SCALE_THE_RATE = (
    "StepLR", "MultiStepLR", "ExponentialLR", "CosineAnnealingLR", "PolynomialLR", "LinearLR", "ConstantLR",
    "MultiplicativeLR", "ReduceLROnPlateau",
)  # fmt: skip


def refuse_spent_rate(schedule: "Schedule", optimizer: Optimizer) -> None:
    """At a trainer's first step: an earlier schedule may have left the rate where nothing would train."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    bases, written = _left_at.get(optimizer, ([], []))
    was_scheduled = written == rates or any(group.get("initial_lr") for group in optimizer.param_groups)
    if isinstance(schedule, _OwnSchedule) and not schedule.bases and written == rates:
        for group, base in zip(optimizer.param_groups, bases):
            group["lr"] = base
    elif all(rate == 0 for rate in rates) and was_scheduled and not schedule.sets_the_rate:
        raise ValueError(
            "An earlier schedule has left the optimizer's rate at 0, so no weight would move. "
            'Set group["lr"] for each of optimizer.param_groups, or build a new optimizer.'
        )


class Schedule:
    """Sets one optimizer's rates as the run goes. This base leaves them alone."""

    each_step = False
    sets_the_rate = False  # whatever it was before; others scale it

    def start(self, progress: Progress, total: int | None) -> None: ...
    def after_step(self, progress: Progress) -> None: ...
    def after_record(self, record: Mapping[str, float]) -> None: ...
    def after_epoch(self, progress: Progress) -> None: ...
    def jump(self, progress: Progress) -> None:
        """Catch up with a run that starts at a later step or epoch."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class _OwnSchedule(Schedule):
    def __init__(self, curve: Curve, optimizer: Optimizer) -> None:
        self.curve, self.optimizer, self.total = curve, optimizer, 0
        self.each_step = getattr(curve, "by", "step") != "epoch"
        self.sets_the_rate = isinstance(curve, Table)
        self.bases: list[float] = []
        self.written: list[float] = []
        self.factor = math.nan

    def start(self, progress: Progress, total: int | None) -> None:
        if total is None and self.curve.needs_total:
            raise ValueError(f"{type(self.curve).__name__} needs the run's length, which is unknown. Give fit steps=.")
        self.total = total or 0
        if self.written and self.written != [group["lr"] for group in self.optimizer.param_groups][: len(self.written)]:
            self.factor = self.curve.factor(progress, self.total)  # the next step uses the rate that was set by hand
        self.after_step(progress)

    def after_step(self, progress: Progress) -> None:
        factor = self.curve.factor(progress, self.total)
        if factor == self.factor or math.isnan(factor):
            return
        groups = self.optimizer.param_groups
        for index, group in enumerate(groups):
            rate = float(group["lr"])
            if index == len(self.bases):
                self.bases.append(rate)
            elif rate != self.written[index]:  # set by hand: the curve goes on from there
                self.bases[index] = rate / self.factor if self.factor > 0 else rate
            group["lr"] = factor if isinstance(self.curve, Table) else self.bases[index] * factor
        self.factor, self.written = factor, [group["lr"] for group in groups]
        self._leave_note()

    def _leave_note(self) -> None:
        if self.written and not isinstance(self.curve, Table):
            _left_at[self.optimizer] = self.bases, self.written

    after_epoch = after_step

    def state_dict(self) -> dict[str, Any]:
        return {"bases": self.bases, "written": self.written, "factor": self.factor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bases, self.written, self.factor = state["bases"], state["written"], state["factor"]
        self._leave_note()


class _TorchSchedule(Schedule):
    def __init__(self, timed: Timed) -> None:
        self.scheduler, self.monitor = timed.scheduler, timed.monitor
        self.when = "record" if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau) else timed.when
        self.each_step = self.when == "step"
        self.sets_the_rate = type(self.scheduler).__name__ not in _SCALE_THE_RATE

    def _step(self, when: str, times: int = 1) -> None:
        if when == self.when:
            note_stepped(self.scheduler.optimizer)
            for _ in range(times):
                self.scheduler.step()

    def after_step(self, progress: Progress) -> None:
        self._step("step")

    def after_epoch(self, progress: Progress) -> None:
        self._step("epoch")

    def jump(self, progress: Progress) -> None:
        done = progress.step if self.each_step else progress.epoch
        if self.when != "record":
            self._step(self.when, done - max(0, getattr(self.scheduler, "last_epoch", 0)))

    def after_record(self, record: Mapping[str, float]) -> None:
        if self.when == "record":
            if self.monitor is None and self.scheduler.mode == "max":
                raise ValueError('With mode="max", say what to watch: canter.per_epoch(s, monitor="val/accuracy").')
            name = self.monitor or ("val/loss" if "val/loss" in record else "train/loss")
            if name not in record:
                raise ValueError(f"The schedule watches {name!r}, but the record has only {', '.join(record)}.")
            self.scheduler.step(record[name])

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self.scheduler.state_dict().items() if not callable(value)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(self.scheduler.state_dict() | state)


def bind(schedule: Any, optimizer: Optimizer | None) -> Schedule:
    """Check a `schedule` argument and tie it to its optimizer."""
    if schedule is None:
        return Schedule()
    if optimizer is None:
        raise ValueError("A schedule needs an optimizer. With phases, give it to its canter.Phase.")
    if isinstance(schedule, (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR, lr_scheduler.ReduceLROnPlateau)):
        schedule = per_step(schedule)
    inner = schedule.scheduler if isinstance(schedule, Timed) else schedule
    if isinstance(inner, Curve):
        return _OwnSchedule(inner, optimizer)
    if not hasattr(inner, "step") or not hasattr(inner, "optimizer"):
        raise TypeError(f"schedule must be a torch scheduler or one of canter.schedules, but it is {inner!r}.")
    if not isinstance(schedule, Timed):
        raise ValueError(
            f"{type(inner).__name__} could count steps or epochs. "
            "Say which: schedule=canter.per_step(scheduler) or schedule=canter.per_epoch(scheduler)."
        )
    if inner.optimizer is not optimizer:
        raise ValueError("The schedule was built on another optimizer than the one that trains the model.")
    return _TorchSchedule(schedule)

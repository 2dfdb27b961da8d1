"""Sets an optimizer's rates as the run goes, from whichever form the `schedule` argument has."""

import math
import weakref
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from canter.core.progress import Progress
from canter.history import best
from canter.optim.joint import AnyOptimizer, members
from canter.private.eager import note_stepped
from canter.schedules import Curve, Table, Timed, per_step

# For each optimizer that one of canter's schedules has driven: its own rates, and those that it was left at.
_left_at: weakref.WeakKeyDictionary[Optimizer, tuple[list[float], list[float]]] = weakref.WeakKeyDictionary()
_SCALE_THE_RATE = (
    "StepLR", "MultiStepLR", "ExponentialLR", "CosineAnnealingLR", "PolynomialLR", "LinearLR", "ConstantLR",
    "MultiplicativeLR", "ReduceLROnPlateau",
)  # fmt: skip


class Schedule:
    """Sets one optimizer's rates as the run goes. This base leaves them alone."""

    each_step = False
    sets_the_rate = False  # whatever it was before; others scale it

    def __init__(self, optimizer: AnyOptimizer | None) -> None:
        self.optimizer: Any = optimizer

    def begin(self, origin: Progress) -> None:
        """Before its first step. It is to count from `origin`."""
        for optimizer in members(self.optimizer):
            rates = [group.get("lr") for group in optimizer.param_groups]
            was_scheduled = _left_at.get(optimizer, ([], []))[1] == rates
            was_scheduled |= any(group.get("initial_lr") for group in optimizer.param_groups)
            if all(rate == 0 for rate in rates) and was_scheduled and not self.sets_the_rate:
                raise ValueError(
                    "An earlier schedule has left the optimizer's rate at 0, so no weight would move. "
                    'Set group["lr"] for each of optimizer.param_groups, or build a new optimizer.'
                )

    def start(self, progress: Progress, total: int | None) -> None:
        """Before each fit, which is to end at step `total`."""

    def after_step(self, progress: Progress) -> None: ...
    def after_record(self, record: Mapping[str, float]) -> None: ...
    def after_epoch(self, progress: Progress) -> None: ...
    def jump(self, progress: Progress) -> None:
        """Catch up with a run that starts at a later step or epoch."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class _Counting(Schedule):
    """One that reads the run's counts, from where it began."""

    origin = [0, 0, 0]  # step, epoch and samples

    def begin(self, origin: Progress) -> None:
        super().begin(origin)
        self.origin = [origin.step, origin.epoch, origin.samples]

    def since_origin(self, progress: Progress) -> Progress:
        step, epoch, samples = self.origin
        if not (step or epoch):
            return progress
        return Progress(progress.step - step, progress.epoch - epoch, samples=progress.samples - samples)


class _OwnSchedule(_Counting):
    def __init__(self, curve: Curve, optimizer: Optimizer) -> None:
        self.curve, self.optimizer, self.total = curve, optimizer, 0
        self.each_step = getattr(curve, "by", "step") != "epoch"
        self.sets_the_rate = isinstance(curve, Table)
        self.bases: list[float] = []
        self.written: list[float] = []
        self.factor = math.nan

    def begin(self, origin: Progress) -> None:
        """It starts from the optimizer's own rates, and not from where another of canter's schedules has left them."""
        bases, written = _left_at.get(self.optimizer, ([], []))
        if not self.bases and written == [group.get("lr") for group in self.optimizer.param_groups]:
            for group, base in zip(self.optimizer.param_groups, bases):
                group["lr"] = base
        super().begin(origin)

    def start(self, progress: Progress, total: int | None) -> None:
        if total is None and self.curve.needs_total:
            raise ValueError(f"{type(self.curve).__name__} needs the run's length, which is unknown. Give fit steps=.")
        self.total = total - self.origin[0] if total else 0
        if self.written and self.written != [group["lr"] for group in self.optimizer.param_groups][: len(self.written)]:
            # The next step uses the rate that was set by hand.
            self.factor = self.curve.factor(self.since_origin(progress), self.total)
        self.after_step(progress)

    def after_step(self, progress: Progress) -> None:
        factor = self.curve.factor(self.since_origin(progress), self.total)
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
        return {"bases": self.bases, "written": self.written, "factor": self.factor, "origin": self.origin}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bases, self.written, self.factor = state["bases"], state["written"], state["factor"]
        self.origin = state["origin"]
        self._leave_note()


class _FunctionSchedule(_Counting):
    """A function of the finished steps or epochs. It returns the rate, one for each group, or None if it sets them."""

    sets_the_rate = True

    def __init__(self, function: Callable[[int], Any], when: str, optimizer: AnyOptimizer) -> None:
        self.function, self.each_step, self.optimizer = function, when == "step", optimizer
        self.total: int | None = None
        self.called_with = -1

    def start(self, progress: Progress, total: int | None) -> None:
        self.total = total
        self.after_step(progress)

    def after_step(self, progress: Progress) -> None:
        now = progress.step - self.origin[0] if self.each_step else progress.epoch - self.origin[1]
        if now == self.called_with or progress.step == self.total:  # no step is left that would use the rate
            return
        self.called_with, result, groups = now, self.function(now), self.optimizer.param_groups
        if result is None:
            return
        rates = list(result) if isinstance(result, (list, tuple)) else [result] * len(groups)
        if len(rates) != len(groups) or not all(map(_is_rate, rates)):
            raise ValueError(
                f"A schedule function returns a rate of at least 0, or one for each of the {len(groups)} groups, but "
                f"for {now} it returned {result!r}."
            )
        for group, rate in zip(groups, rates):
            group["lr"] = float(rate)

    after_epoch = after_step

    def state_dict(self) -> dict[str, Any]:
        return {"called with": self.called_with, "origin": self.origin}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.called_with, self.origin = state["called with"], state["origin"]


def _is_rate(value: Any) -> bool:
    is_a_number = isinstance(value, (Real, Tensor)) or getattr(value, "shape", None) == ()
    return is_a_number and 0 <= float(value) < math.inf


class _TorchSchedule(Schedule):
    def __init__(self, timed: Timed) -> None:
        self.scheduler, self.monitor, self.optimizer = timed.scheduler, timed.monitor, timed.scheduler.optimizer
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
            name = self.monitor or ("val/loss" if best.resolve("val/loss", record) in record else "train/loss")
            self.scheduler.step(best.figure(record, name, "The schedule"))

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self.scheduler.state_dict().items() if not callable(value)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(self.scheduler.state_dict() | state)


class _Several(Schedule):
    """Schedules that run side by side, on one optimizer each."""

    def __init__(self, schedules: list[Schedule]) -> None:
        self.schedules, self.each_step = schedules, any(each.each_step for each in schedules)

    def begin(self, origin: Progress) -> None:
        for each in self.schedules:
            each.begin(origin)

    def start(self, progress: Progress, total: int | None) -> None:
        for each in self.schedules:
            each.start(progress, total)

    def after_step(self, progress: Progress) -> None:
        for each in self.schedules:
            each.after_step(progress)

    def after_record(self, record: Mapping[str, float]) -> None:
        for each in self.schedules:
            each.after_record(record)

    def after_epoch(self, progress: Progress) -> None:
        for each in self.schedules:
            each.after_epoch(progress)

    def jump(self, progress: Progress) -> None:
        for each in self.schedules:
            each.jump(progress)

    def state_dict(self) -> dict[str, Any]:
        return {"each": [each.state_dict() for each in self.schedules]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for each, saved in zip(self.schedules, state["each"], strict=True):
            each.load_state_dict(saved)


def objects_of(schedule: Schedule) -> list[Any]:
    """All that a step of the schedule may change, besides the optimizer."""
    if isinstance(schedule, _Several):
        return [found for each in schedule.schedules for found in objects_of(each)]
    return [getattr(schedule, "scheduler", schedule)]


def bind(schedule: Any, optimizer: AnyOptimizer | None) -> Schedule:
    """Check a `schedule` argument and tie it to its optimizer."""
    if schedule is None:
        return Schedule(optimizer)
    if optimizer is None:
        raise ValueError("A schedule needs an optimizer. With phases, give it to its canter.Phase.")
    optimizers = members(optimizer)
    if isinstance(schedule, (list, tuple)):
        if len(schedule) != len(optimizers):
            raise ValueError(f"A list of schedules needs one, or None, for each of the {len(optimizers)} optimizers.")
        return _Several(list(map(bind, schedule, optimizers)))
    if isinstance(schedule, (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR, lr_scheduler.ReduceLROnPlateau)):
        schedule = per_step(schedule)
    inner = schedule.scheduler if isinstance(schedule, Timed) else schedule
    if isinstance(inner, Curve):
        own: list[Schedule] = [_OwnSchedule(inner, each) for each in optimizers]
        return own[0] if len(own) == 1 else _Several(own)
    is_a_scheduler = hasattr(inner, "step") and hasattr(inner, "optimizer")
    if callable(inner) and not isinstance(inner, type) and not is_a_scheduler:
        return _FunctionSchedule(inner, schedule.when if isinstance(schedule, Timed) else "step", optimizer)
    if not is_a_scheduler or isinstance(inner, type):
        raise TypeError(
            f"schedule must be a torch scheduler, one of canter.schedules or a function of the step, not {inner!r}."
        )
    if not isinstance(schedule, Timed):
        raise ValueError(
            f"{type(inner).__name__} could count steps or epochs. "
            "Say which: schedule=canter.per_step(scheduler) or schedule=canter.per_epoch(scheduler)."
        )
    if not any(inner.optimizer is each for each in optimizers):
        raise ValueError("The schedule was built on another optimizer than the one that trains the model.")
    return _TorchSchedule(schedule)

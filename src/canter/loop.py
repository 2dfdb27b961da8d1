"""The loop. Eager, compiled and distributed runs all go through `run`."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from canter.data.source import Source
from canter.display import Display
from canter.hooks.base import Hooks
from canter.interrupts import Halt
from canter.progress import Progress
from canter.records import Record, Recorder
from canter.runs.saver import Saver
from canter.stepper import Stepper

_BREATH = 0.1  # seconds of steps between looks at the clock. How steps are grouped never changes a result


@dataclass
class Fit:
    """One call of `fit`: its limits, and the parts that the loop drives."""

    epochs: int | None
    steps: int | None
    validate_every: int | None
    progress: Progress
    source: Source
    stepper: Stepper
    recorder: Recorder
    hooks: Hooks
    saver: Saver
    display: Display
    halt: Halt
    agree: Callable[..., list[int]]  # the greatest of each number over all processes

    @property
    def finished(self) -> bool:
        totals = ((self.epochs, self.progress.epoch), (self.steps, self.progress.step))
        return any(total is not None and done >= total for total, done in totals)


def run(fit: Fit) -> Iterator[Record]:
    """Train up to the totals, yielding each record."""
    progress, halt = fit.progress, fit.halt
    pace = 1
    while True:
        if progress.owed:
            epoch_over = fit.source.over
            record = settle(fit)
            if not progress.owed:
                fit.saver.after(record, epoch_over)
                if record is not None:
                    yield record

        steps = min(pace, steps_until_due(fit))
        signal, stopped, overdue, steps = fit.agree(halt.signal, halt.stopped, fit.saver.overdue(), -steps)
        if signal:
            fit.saver.save(leaving=True)
            halt.leave(signal)
        if stopped or fit.finished:
            break
        if overdue:
            fit.saver.save()

        began, before = time.perf_counter(), progress.step
        fit.stepper.run(fit.source, -steps)
        progress.owed = True
        pace = max(1, min(4 * pace, int((progress.step - before) * _BREATH / (time.perf_counter() - began))))
        fit.display.update()

    # The end of a fit always has a record. One that falls between validations is withdrawn if the run resumes.
    closing = fit.recorder.measure(closing=True) if fit.recorder.behind else None
    if closing is not None:
        fit.recorder.announce(closing)
    progress.unseen = fit.saver.yields and closing is not None
    fit.saver.save()
    if signal := fit.agree(halt.signal)[0]:
        halt.leave(signal)
    if closing is not None:
        yield closing
        fit.saver.save()
    fit.hooks.call("on_end", record=fit.recorder.latest)


def steps_until_due(fit: Fit) -> int:
    """How many steps can run before the loop has something else to do."""
    step = fit.progress.step
    waits = [every - step % every for every in (fit.validate_every, fit.saver.every) if every]
    waits += [fit.hooks.steps_until_due(step) or 2**62, 2**62 if fit.steps is None else fit.steps - step]
    return min(waits)


def settle(fit: Fit) -> Record | None:
    """Do what is due after a step: validation and its record, then the end of the epoch."""
    progress, source = fit.progress, fit.source
    epoch_over, record = source.over, None
    due = progress.window.steps and progress.step % fit.validate_every == 0 if fit.validate_every else epoch_over
    if due and fit.recorder.behind:
        record = fit.recorder.measure(epoch_over=epoch_over)
        if record is None:  # a signal cut the validation short: it stays owed, and the resumed run does it
            return None
    if epoch_over:
        progress.epoch += 1
        source.start(progress.epoch)
    for part in fit.stepper.parts:
        if record is not None:
            part.schedule.after_record(record)
        if epoch_over:
            part.schedule.after_epoch(progress)
    progress.owed = False

    if record is not None or epoch_over:
        fit.stepper.look()
        fit.stepper.seed_hooks()
    if record is not None:
        fit.recorder.announce(record)
    if epoch_over:
        fit.hooks.call("on_epoch", record=fit.recorder.latest)
    return record

"""The training loop. Eager, compiled and distributed runs all go through `run`.

    on_start; with `validate_first`, a validation and its record
    each step:      `step.train_step`: forward, backward, on_grads, clip, update. With phases, once for each that is due
                    per-step schedules, each hook's `follow` (as a moving average of the weights needs), on_step
    when it is due: validation (on_eval_batch), a record in the history, a copy of the weights if they are the best
                    schedules that watch a figure, per-epoch schedules
                    on_eval, on_record, on_epoch
                    a save
    at the end:     a last validation and record if steps have run since the one before, a save, on_end

Validation is due every `validate_every` steps, or else at the end of each epoch. What one step does is in `step.py`.

A step whose loss or gradient is not finite changes no weight, and raises. With `nonfinite="skip"`, or if fp16 has
overflowed, it is skipped instead: it is not counted, and no schedule or hook follows it.

With a `run_dir`, the run is saved every `Run.every` steps, after records and epochs while that costs little, at least
every `Run.minutes`, on a signal, and at the end. An error saves nothing, and neither it nor a signal leads to on_end.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from canter.core import seeds
from canter.core.progress import Progress
from canter.core.signals import StopRequest
from canter.core.stopwatch import Stopwatch
from canter.data.source import Source
from canter.display.base import Display
from canter.execution.executor import BoundPhase
from canter.execution.runner import Runner
from canter.history.records import Figures, Record
from canter.hooks.base import Hook, Hooks
from canter.losses.objective import of_phase
from canter.optim.stepping import learning_rates
from canter.runs.checkpointer import Checkpointer
from canter.state.recording import Recorder
from canter.state.train_state import TrainState
from canter.step import StepConfig, StepOutput, StepRequest, Totals

_STRETCH = 0.1  # seconds of steps between looks at the screen and the clock. How steps are grouped changes no result


@dataclass(frozen=True)
class Fit:
    """One call of `fit`: its limits, and the parts that the loop drives."""

    epochs: int | None  # totals for the whole run, not for this call
    steps: int | None
    validate_every: int | None
    profile: bool
    config: StepConfig
    state: TrainState
    progress: Progress  # the counts of steps and epochs
    phases: list[BoundPhase]  # a loss with its optimizer and schedule. Most trainers have one; a GAN has two
    source: Source  # the training batches
    runner: Runner  # runs `step.train_step`, eagerly or compiled
    validate: Callable[[], dict[str, Figures] | None] | None  # by split; None without validation data
    recorder: Recorder
    hooks: Hooks
    checkpointer: Checkpointer  # does nothing without a `run_dir`
    display: Display
    stop: StopRequest  # set by `trainer.stop()` or by a signal

    @property
    def finished(self) -> bool:
        return totals_reached(self.progress, self.epochs, self.steps)


def totals_reached(progress: Progress, epochs: int | None, steps: int | None) -> bool:
    return (epochs is not None and progress.epoch >= epochs) or (steps is not None and progress.step >= steps)


def run(fit: Fit, start: dict[str, Any]) -> Iterator[Record]:
    """Train up to the totals, yielding each record. `start` is what `on_start` is told."""
    progress, checkpointer = fit.progress, fit.checkpointer
    seed_hooks(fit)
    fit.hooks.call("on_start", **start)
    checkpointer.after_start()  # checks that the state can be saved, and saves if the fit before this stopped early
    if progress.record_pending and fit.recorder.latest:  # the caller of `iterate` had it when the run was killed
        yield fit.recorder.latest
    if progress.opening_pending:
        yield from validate_first(fit)

    stretch = 1
    while True:
        # Steps have run, and what may be due after them has not been done. This comes first because a resumed run may
        # have stopped just there.
        if progress.events_pending:
            yield from after_steps(fit)

        signal, stopped, overdue, steps = agree_on_next_move(fit, min(stretch, steps_until_due(fit)))
        if signal:
            checkpointer.save(leaving=True)
            fit.stop.leave(signal)  # raises KeyboardInterrupt or SystemExit, so on_end is not called
        if stopped or fit.finished:
            break
        if overdue:  # no save for `Run.minutes`
            checkpointer.save()

        began, first_step = time.perf_counter(), progress.step
        run_steps(fit, steps)
        steps_per_second = (progress.step - first_step) / (time.perf_counter() - began)
        stretch = max(1, min(4 * stretch, int(steps_per_second * _STRETCH)))
        fit.display.update()

    yield from finish(fit)


def validate_first(fit: Fit) -> Iterator[Record]:
    """No schedule hears of this record, so the run is the same with it and without."""
    if (record := validate_and_record(fit, epoch_over=False, closing=False)) is not None:
        announce(fit, record, opening=True)
        fit.checkpointer.save_if_due(has_record=True, epoch_over=False)
        yield record


def agree_on_next_move(fit: Fit, steps: int) -> tuple[int, int, int, int]:
    """All processes must do the same. So they stop or save if any has a reason to, and take the fewest steps."""
    wishes = fit.stop.signal, fit.stop.stopped, fit.checkpointer.is_overdue(), -steps
    signal, stopped, overdue, negated_steps = fit.config.world.greatest(*wishes)
    return signal, stopped, overdue, -negated_steps


def steps_until_due(fit: Fit) -> int:
    """How many steps can run before a validation, a save, a hook or the end is due."""
    step = fit.progress.step
    waits = [every - step % every for every in (fit.validate_every, fit.checkpointer.every) if every]
    waits.append(fit.hooks.steps_until_due(step))
    if fit.steps is not None:
        waits.append(fit.steps - step)
    return min(waits)


def run_steps(fit: Fit, count: int) -> None:
    """Up to `count` steps: fewer if the epoch ends, or a stop is asked for."""
    progress, source, hooks = fit.progress, fit.source, fit.hooks
    began, last_step = time.perf_counter(), progress.step + count
    alone = fit.config.world.size == 1  # several processes may stop only together, which `run` sees to
    after_step = prepare_after_step(fit)
    fit.state.take_up_changes(new_epoch=source.position == 0)  # a hook may have unfrozen or replaced layers
    source.expect(count * fit.config.accumulate)  # so it may fetch that many batches at once
    try:
        while progress.step < last_step and not source.over and not (alone and fit.stop.asked):
            until_hook = hooks.steps_until_due(progress.step)
            hook_is_due = until_hook == 1
            request = step_request(fit, hook_is_due)

            # Compiled steps can run back to back, as a "burst", until a hook needs to see one of them.
            # A burst calls `after_step` itself. Where there can be none, as in any eager run, there is one plain step.
            most = 1 if hook_is_due else min(last_step - progress.step, until_hook - 1)
            output = fit.runner.burst(source, request, most, after_step) or run_one_step(fit, request, after_step)

            if hook_is_due and output is not None:
                progress.set_events_pending(True)  # if the hook saves the run, a resume must still do what is due
                call_step_hooks(fit, "on_step", hooks.due("on_step", progress.step), output.totals, output.for_hooks)
    finally:
        progress.spend("train", time.perf_counter() - began)
    fit.runner.failures.raise_if_gpu_failed(at_once=False)
    progress.set_events_pending(True)


def run_one_step(fit: Fit, request: StepRequest, after_step: Callable[[int], bool]) -> StepOutput | None:
    """None if the data has ended, or if the step was skipped."""
    micro_batches = take_micro_batches(fit)
    if not micro_batches:
        return None
    output = fit.runner.step(micro_batches, request)
    if output is None:
        note_rates(fit)
    else:
        after_step(output.totals.rows)
    return output


def prepare_after_step(fit: Fit) -> Callable[[int], bool]:
    """What follows every step that succeeds. It may run 100,000 times a second, so its parts are looked up once."""
    progress, stop = fit.progress, fit.stop
    scheduled = [phase for phase in fit.phases if phase.schedule.each_step]
    followers = [hook.follow for hook in fit.hooks.by_call["follow"]]
    rates_are_new = True

    def after_step(rows: int) -> bool:
        """Returns whether to go on."""
        nonlocal rates_are_new
        progress.finish_step(rows)
        if rates_are_new:
            note_rates(fit)
            rates_are_new = bool(scheduled)
        for phase in scheduled:
            if progress.step % phase.every == 0:  # the phase has run in this step
                phase.schedule.after_step(progress)
        for follow in followers:
            follow()
        return not stop.asked

    return after_step


def step_request(fit: Fit, hook_is_due: bool) -> StepRequest:
    needs, on_grads, next_step = fit.state.sums.needs, None, fit.progress.step + 1
    if hook_is_due:
        needs = needs | fit.hooks.needs(next_step)
        if due := fit.hooks.due("on_grads", next_step):
            on_grads = partial(call_on_grads, fit, due)
    stopwatch = Stopwatch(fit.progress, fit.config.device) if fit.profile else None
    meanwhile = None if fit.config.device.type == "cpu" or fit.profile else fit.source.send_ahead
    return StepRequest(fit.state.scaler.scale, needs, on_grads, stopwatch, fit.source.spare, meanwhile=meanwhile)


def take_micro_batches(fit: Fit) -> list[Any]:
    began = time.perf_counter()
    try:
        micro_batches = fit.source.take(fit.config.accumulate)
    except Exception as error:
        if fit.config.world.size == 1 and fit.stop.explains(error):  # the signal has ended the loader's workers too
            return []
        raise
    fit.progress.spend("data", time.perf_counter() - began)
    return micro_batches


def after_steps(fit: Fit) -> Iterator[Record]:
    """Whatever is due now: validation and its record, the end of the epoch, their hooks, and a save."""
    progress, epoch_over, record = fit.progress, fit.source.over, None
    if fit.validate_every:
        validation_is_due = progress.interval.steps > 0 and progress.step % fit.validate_every == 0
    else:
        validation_is_due = epoch_over
    if validation_is_due and progress.needs_record:
        record = validate_and_record(fit, epoch_over, closing=False)
        if record is None:  # a signal cut the validation short. It stays pending, and the resumed run does it
            return

    if epoch_over:
        progress.finish_epoch()
        fit.source.start(progress.epoch)
        fit.state.reset_carries()
    for phase in fit.phases:
        if record is not None:
            phase.schedule.after_record(record)
        if epoch_over:
            phase.schedule.after_epoch(progress)
    progress.set_events_pending(False)

    if record is not None or epoch_over:
        fit.runner.failures.raise_if_gpu_failed()
        seed_hooks(fit)
    if record is not None:
        announce(fit, record)
    if epoch_over:
        fit.hooks.call("on_epoch", record=fit.recorder.latest)

    fit.checkpointer.save_if_due(has_record=record is not None, epoch_over=epoch_over)
    if record is not None:
        yield record


def finish(fit: Fit) -> Iterator[Record]:
    """A fit that ends between two validations gets a "closing" record, so that its last steps are reported too."""
    closing = validate_and_record(fit, epoch_over=False, closing=True) if fit.progress.needs_record else None
    if closing is not None:
        announce(fit, closing)
    fit.checkpointer.save_at_end(has_record=closing is not None)
    (signal,) = fit.config.world.greatest(fit.stop.signal)
    if signal:
        fit.stop.leave(signal)
    if closing is not None:
        yield closing
        fit.checkpointer.save()  # the caller of `iterate` may have changed anything
    fit.hooks.call("on_end", record=fit.recorder.latest)


def validate_and_record(fit: Fit, epoch_over: bool, closing: bool) -> Record | None:
    """Without validation data there is still a record, of the training figures. None if a signal came on the way."""
    fit.runner.failures.raise_if_gpu_failed()
    began = time.perf_counter()
    validation: dict[str, Figures] | None = {}
    with fit.recorder.validating(closing):  # each hook's `validating()` may swap in other weights, such as an average
        if fit.validate is not None:
            fit.display.status("validating")
            validation = fit.validate()  # calls on_eval_batch after each batch
            fit.display.status("")
        return None if validation is None else fit.recorder.add_record(validation, began, epoch_over, closing)


def announce(fit: Fit, record: Record, opening: bool = False) -> None:
    fit.display.record(record, best=record is fit.state.best.record)
    if fit.recorder.validation is not None:
        fit.hooks.call("on_eval", figures=fit.recorder.validation, record=record)
    fit.hooks.call("on_record", record=record, closing=fit.progress.has_closing_record, opening=opening)


def call_on_grads(fit: Fit, hooks: list[Hook], phase: str, totals: Totals, for_hooks: dict[str, Any]) -> None:
    """`step.train_step` calls this between backward and clipping."""
    note_rates(fit)
    fields = {"step": fit.progress.step + 1, "grads": fit.state.named_gradients(phase), "phase": phase}
    with torch.no_grad():
        call_step_hooks(fit, "on_grads", hooks, totals, for_hooks | fields)


def call_step_hooks(fit: Fit, call: str, hooks: list[Hook], totals: Totals, fields: dict[str, Any]) -> None:
    rates = fit.progress.rates
    seed_hooks(fit)
    fit.hooks.call(call, hooks, loss=totals.mean, lr=next(iter(rates.values()), None), rates=rates, **fields)


def note_rates(fit: Fit) -> None:
    """Records and hooks report the rates that a step used, not those that a schedule has set since."""
    rates: dict[str, float] = {}
    for phase in fit.phases:
        rates |= learning_rates(phase.optimizer, of_phase("lr", phase.name))
    fit.progress.note_rates(rates)


def seed_hooks(fit: Fit) -> None:
    """Hooks draw from a stream of their own, so what they draw is repeatable and changes no step."""
    seeds.seed_all(fit.runner.seeds.for_hooks(fit.progress.attempts), fit.config.device)

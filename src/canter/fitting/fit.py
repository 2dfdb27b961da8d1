"""One call of `fit`: open the data, resume, set the process up for training, run the loop, and put it all back."""

import logging
import math
import platform
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

import canter
from canter import display, loop
from canter.arguments import FitArguments
from canter.core import devices, seeds
from canter.core.determinism import deterministic
from canter.core.progress import Progress
from canter.core.seeds import StepSeeds
from canter.core.tensors import has_lazy_layers
from canter.data.source import Source
from canter.display.base import Display
from canter.execution.failures import Failures
from canter.execution.planner import Course, Planner
from canter.execution.reader import Validations
from canter.execution.runner import Runner
from canter.fitting import preflight
from canter.history.records import Record
from canter.hooks.stopping import EarlyStop
from canter.kernels import eager as eager_kernels
from canter.optim import stepping
from canter.parts import Parts
from canter.private.eager import watch_workers
from canter.runs import calls
from canter.runs.checkpointer import Checkpointer
from canter.runs.fits import End
from canter.runs.job import Settings
from canter.state import modes
from canter.state.recording import Recorder
from canter.step import StepConfig

log = logging.getLogger("canter")
_MANY_VALIDATIONS = 50


def fit(parts: Parts, arguments: FitArguments, yields: bool) -> Generator[Record, None, None]:
    """With `yields`, the caller gets each record, as from `iterate`."""
    state, script, screen = parts.state, parts.script, _screen(parts)
    parts.stop.clear()
    parts.hooks.claim()
    script.note_first_settings()

    with ExitStack() as until_the_end:
        with ExitStack() as if_refused:
            until_the_end.enter_context(screen.noting() if parts.shows else nullcontext())
            if_refused.callback(parts.begin_stage(arguments.optimizer, arguments.schedule))
            parts.join_processes()
            # Lazy layers make their weights in the first step. As in a plain loop, the user's own seed decides them.
            is_lazy = has_lazy_layers(state.model)
            lazy_seed = parts.world.lead(lambda: int(torch.randint(2**32, ()))) if is_lazy else None

            with seeds.borrowed(parts.world.device):
                source, splits = _open_data(parts, arguments, until_the_end)
                about = arguments.settings() | state.stage.settings
                call = parts.describer.describe(source, splits, about, is_saved=parts.writer.run is not None)
                until_the_end.callback(parts.describer.note_end)
                until_the_end.callback(screen.end)
                until_the_end.enter_context(parts.writer.holding())
                place = script.resume(call)
                if place.resumed:
                    if_refused.pop_all()
                script.staging.refuse_parked()
                parts.check_headings(source, remember=True)
                for val in splits.values():
                    parts.check_headings(val)
                change = calls.compare(script.job.stage, call, script.note_validation(splits))
                if place.end is None:
                    run, news = _prepare(
                        parts, arguments, source, splits, screen, call, change, lazy_seed, yields, until_the_end
                    )
            if_refused.pop_all()

        told = {"validates": bool(splits), "resumed": place.resumed}
        if place.end is not None:
            yield from _replay(parts, place.end, screen, told, yields)
            return

        saves_first = not run.finished and script.note_fit(call, place.resumed)
        running = run.checkpointer.running(lambda: run.finished, _about(parts), place.resumed, saves_first)
        until_the_end.enter_context(running)
        records = loop.run(run, told | news | {"replayed": False})
        with script.fitting():
            while (record := _train_until_record(parts, screen, records, yields)) is not None:
                yield from _hand_over(parts, run.checkpointer, record)


def _screen(parts: Parts) -> Display:
    def running_loss() -> float | None:
        return parts.state.sums.mean(parts.phases[0].name) if parts.world.size == 1 else None

    kind = display.choose() if parts.shows else Display
    return kind(parts.state.progress, parts.state.history, running_loss)


def _open_data(parts: Parts, arguments: FitArguments, until_the_end: ExitStack) -> tuple[Source, dict[str, Source]]:
    """The training data, and the validation data by split."""
    with parts.state.modes.training(trial=True):  # whether a batch may have one row depends on BatchNorm's mode
        source = parts.open_for_fit(arguments.train, arguments.batch_size, arguments.shuffle, arguments.val_batch_size)
        until_the_end.callback(source.close)
        if arguments.val is None:
            return source, {}
        return source, parts.open_splits(arguments.val, arguments.val_batch_size, until_the_end)


def _prepare(
    parts: Parts,
    arguments: FitArguments,
    source: Source,
    splits: dict[str, Source],
    screen: Display,
    call: Settings,
    change: calls.Change,
    lazy_seed: int | None,
    yields: bool,
    until_the_end: ExitStack,
) -> tuple[loop.Fit, dict[str, bool]]:
    """Bring the state in line with this call. Returns what the loop needs, and what `on_start` is told of changes."""
    state, script, progress = parts.state, parts.script, parts.state.progress
    config, deciding = _step_config(parts, arguments), preflight.deciding_figure(parts, arguments, splits)
    source = state.use_data(source, change.new_data)
    total = _total_steps(parts, arguments, source)
    planner = Planner(state.plan, parts.phases, config, progress, _course(parts, arguments, total), source)
    names, counts_skips = [phase.name for phase in parts.phases], config.skips_nonfinite or config.scales_loss
    recorder = Recorder(state, parts.hooks, names, counts_skips)
    preflight.tell_losses(parts, source, splits)
    news = {"new_validation": False, "new_stage": False}

    if loop.totals_reached(progress, arguments.epochs, arguments.steps):
        script.note_nothing_to_do(counted_in_steps=arguments.steps is not None)
    else:
        news = {"new_validation": change.new_validation and bool(splits), "new_stage": state.stage.is_new}
        preflight.check_carries(parts, source, splits)
        _start_schedules(parts, total)
        if progress.attempts and not script.has_trained:
            log.info("Resuming at epoch %d, step %d.", progress.epoch + 1, progress.step)
        # A run that merely goes on must have the history of one that never stopped, so its closing record is withdrawn.
        # The record stands where the script has finished one fit and asks for another.
        only_goes_on = change.same_call or not (script.has_trained or script.has_finished_a_fit)
        recorder.reopen(withdraw=only_goes_on and not change.anything)
        script.job.begin_stage(call, script.first_settings)
        recorder.watch_for_best(*deciding, forget=news["new_validation"])
        recorder.plan_opening(arguments.validate_first, news["new_validation"])
        planner.start(parts.compile, is_other_work=change.new_data or news["new_stage"])
        screen.start(total, state.best.name)

    eager = parts.eager_executors(config, planner.see_loss)
    step_seeds = StepSeeds(parts.seed, parts.world.rank, lazy_seed if has_lazy_layers(state.model) else None)
    failures = Failures(eager, state.scaler, progress, state.plan)
    runner = Runner(eager, planner, failures, step_seeds, modes.lock(state.model), screen.status)
    planned = parts.runs_alike * _validations(arguments, total, source, config)
    readers = parts.readers(Validations(planned, so_far=lambda: len(state.history.records)))
    for close in (runner.close, *(reader.close for reader in readers)):
        until_the_end.callback(close)

    return loop.Fit(
        epochs=arguments.epochs,
        steps=arguments.steps,
        validate_every=arguments.validate_every,
        profile=arguments.profile,
        config=config,
        state=state,
        progress=progress,
        phases=parts.phases,
        source=source,
        runner=runner,
        validate=partial(parts.evaluate, readers, splits, state.val_sums, parts.stop) if splits else None,
        recorder=recorder,
        hooks=parts.hooks,
        checkpointer=Checkpointer(parts.writer, failures.raise_if_gpu_failed, yields),
        display=screen,
        stop=parts.stop,
    ), news


def _course(parts: Parts, arguments: FitArguments, total: int | None) -> Course:
    stage = parts.state.stage
    first_step = parts.state.progress.step if stage.is_new else stage.first_step
    return Course(
        steps=None if total is None else total - first_step,
        endless=arguments.epochs is None and arguments.steps is None,
        may_stop_early=any(isinstance(hook, EarlyStop) for hook in parts.hooks.all),
        hooks_each_step=any(hook.every == 1 for hook in parts.hooks.per_step),
        runs=parts.runs_alike,
    )


def _step_config(parts: Parts, arguments: FitArguments) -> StepConfig:
    config = replace(parts.config, skips_nonfinite=arguments.nonfinite == "skip")
    return replace(config, waits=not _may_run_ahead(parts, config), exact=_is_exact_on_a_gpu(parts))


def _is_exact_on_a_gpu(parts: Parts) -> bool:
    return parts.world.device.type != "cpu" and parts.writer.run is not None and parts.writer.run.deterministic


def _may_run_ahead(parts: Parts, config: StepConfig) -> bool:
    """Not waiting for a GPU is part of running graphs there, which only a named tier does."""
    if (
        config.device.type == "cpu"
        or parts.compile in ("auto", False)
        or devices.widest(config.device) != torch.float64
    ):
        return False
    has_closure = any(stepping.takes_closure(phase.optimizer) for phase in parts.phases)
    return not (has_closure or config.skips_nonfinite or config.scales_loss or config.world.size > 1)


def _total_steps(parts: Parts, arguments: FitArguments, source: Source) -> int | None:
    """The step at which this fit will end, if that is known."""
    totals = [] if arguments.steps is None else [arguments.steps]
    unknown, length = parts.world.greatest(source.length is None, source.length or 0)
    if arguments.epochs is not None and not unknown:
        progress, accumulate = parts.state.progress, parts.config.accumulate
        rest_of_epoch = math.ceil(max(0, length - source.position) / accumulate)
        later_epochs = arguments.epochs - progress.epoch - 1
        totals.append(progress.step + rest_of_epoch + later_epochs * math.ceil(length / accumulate))
    return min(totals, default=None)


def _validations(arguments: FitArguments, total: int | None, source: Source, config: StepConfig) -> float:
    """About how many the run will have."""
    every = arguments.validate_every or (source.length and math.ceil(source.length / config.accumulate))
    return total / every if total and every else arguments.epochs or _MANY_VALIDATIONS


def _start_schedules(parts: Parts, total: int | None) -> None:
    progress, stage = parts.state.progress, parts.state.stage
    for phase in parts.phases:
        if stage.is_new:
            phase.schedule.begin(progress)
        elif not progress.attempts and not stage.settings:
            phase.schedule.begin(Progress())
            if progress.step or progress.epoch:  # `load_weights` has said where to start
                phase.schedule.jump(progress)
        phase.schedule.start(progress, total)
    if stage.is_new:
        stage.first_step, stage.is_new = progress.step, False


def _about(parts: Parts) -> dict[str, Any]:
    """What `canter show` and `canter report` say of the run."""
    versions = {"canter": canter.__version__, "torch": str(torch.__version__), "python": platform.python_version()}
    machine = {"device": str(parts.world.device), "threads": torch.get_num_threads(), "processes": parts.world.size}
    about = {"settings": parts.script.job.settings | parts.script.job.stage, "versions": versions | machine}
    return about | ({"sweep": parts.sweep_tag} if parts.sweep_tag else {})


def _train_until_record(parts: Parts, screen: Display, records: Iterator[Record], yields: bool) -> Record | None:
    """Up to the next record that the caller is to see, or to the end."""
    with _training(parts, screen), parts.script.counting_steps():
        record = next((record for record in records if yields), None)
        if record is None and parts.stop.signal:  # it came after the last step
            parts.stop.leave(parts.stop.signal)
    return record


def _hand_over(parts: Parts, checkpointer: Checkpointer, record: Record) -> Iterator[Record]:
    """Give the caller of `iterate` a record. If it leaves the loop there, a rerun gives it that record again."""
    checkpointer.pause()
    parts.script.note_end(broken_off=True)
    try:
        yield record
    except GeneratorExit:
        checkpointer.save()
        parts.script.note_left_early()
        checkpointer.go_on()
        raise
    checkpointer.go_on()


def _replay(parts: Parts, end: End, screen: Display, start: dict[str, Any], yields: bool) -> Iterator[Record]:
    """A fit that the run has left behind. The trainer is already as it ended."""
    log.info("The run in %s is already past this fit.", parts.writer.folder.path)
    records = parts.state.history.records
    latest = records[-1] if records else None
    if parts.script.weights == "own":
        with _training(parts, screen):
            parts.hooks.call("on_start", **start, new_validation=False, new_stage=False, replayed=True)
            if not end.broken_off:
                parts.hooks.call("on_end", record=latest)
    parts.script.note_end()
    if yields and end.broken_off and latest is not None:
        yield latest


@contextmanager
def _training(parts: Parts, screen: Display) -> Iterator[None]:
    """All that training changes about the process and the model. It is put back whenever the caller has control."""
    watch_workers()
    device = parts.world.device
    with ExitStack() as stack:
        for module in parts.state.modules.values():
            stack.callback(module.note_attributes)
        stack.enter_context(parts.stop.listening())
        stack.enter_context(devices.as_current(device))
        stack.enter_context(seeds.borrowed(device))
        if device.type == "cpu" or _is_exact_on_a_gpu(parts):
            stack.enter_context(deterministic())
        elif any(isinstance(each, nn.RNNBase) and each.dropout for each in parts.state.model.modules()):
            # After each new seed, cuDNN would build such a layer's dropout state again, and wait for that.
            seed = StepSeeds(parts.seed, parts.world.rank).for_step(parts.state.progress.attempts)
            stack.enter_context(seeds.running_on(seed, device))
        if "preprocess" in parts.other_modules:
            stack.enter_context(modes.evaluating(parts.other_modules["preprocess"]))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(parts.state.modes.training())
        stack.enter_context(parts.state.optimizer_modes.training())
        stack.enter_context(screen.showing())
        stack.enter_context(eager_kernels.session())
        for phase in parts.phases:
            stack.callback(stepping.hand_back, phase.optimizer)
        parts.state.take_up_changes(new_epoch=True)
        yield

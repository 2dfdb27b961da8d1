"""One call of `fit`: open the data, resume, set the stage, and run the loop."""

import difflib
import logging
import math
import platform
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch

import canter
from canter import best, display, loop, modes, optimizers, resuming, schedules, seeds, state
from canter.compiled.learner import CompiledLearner
from canter.data.source import Source
from canter.data.streams import Stream
from canter.determinism import deterministic
from canter.errors import check_choice, check_counts
from canter.hooks.stopping import EarlyStop
from canter.losses.torch_losses import LabelRange
from canter.planner import Planner
from canter.records import Record, Recorder
from canter.rig import Rig
from canter.runs import job, saves
from canter.runs.fits import End
from canter.stepper import Part, Stepper

log = logging.getLogger("canter")


@dataclass(frozen=True)
class Request:
    """The arguments of `Trainer.fit`."""

    train: Any
    val: Any = None
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    shuffle: bool = True
    validate_every: int | None = None
    val_batch_size: int | None = None
    best: str | None = None
    best_mode: str | None = None
    nonfinite: str = "raise"
    profile: bool = False

    @classmethod
    def of(cls, train: Any, val: Any, options: dict[str, Any], of_trainer: list[str]) -> "Request":
        """`of_trainer` are the arguments of `Trainer`, which users often give to `fit` instead."""
        known = [field.name for field in fields(cls)][2:]
        for name in [name for name in options if name not in known]:
            if name in of_trainer:
                raise TypeError(f"{name}= is an argument of Trainer, not of fit.")
            near = "".join(f" Did you mean {each}=?" for each in difflib.get_close_matches(name, known, 1))
            raise TypeError(f"fit has no argument {name}=.{near} It takes {', '.join(known)}.")
        return cls(train, val, **options)

    def __post_init__(self) -> None:
        names = ("epochs", "steps", "batch_size", "validate_every", "val_batch_size")
        check_counts(**{name: getattr(self, name) for name in names})
        check_choice("nonfinite", self.nonfinite, ("raise", "skip"))
        if self.best is not None and self.best.startswith("val/") and self.val is None:
            raise ValueError(f"best={self.best!r} needs validation data.")


def fit(rig: Rig, request: Request, yields: bool) -> Generator[Record, None, None]:
    tree, saver = rig.tree, rig.saver
    shows = rig.shows and rig.recipe.world.leads
    loss = partial(rig.recipe.tally.mean, next(iter(rig.phases))) if rig.recipe.world.size == 1 else lambda: None
    screen = (display.choose() if shows else display.Display)(tree.progress, tree.history, loss)
    rig.halt.clear()
    rig.hooks.claim()
    rig.first_settings = rig.first_settings or tree.job.describe()
    rig.join_processes()
    # Lazy layers make their weights in the first step. As in a plain loop, the user's own seed decides them.
    lazy_seed = rig.recipe.world.lead(lambda: int(torch.randint(2**32, ()))) if state.is_lazy(tree.model) else None
    with ExitStack() as whole:
        with seeds.borrowed(rig.recipe.device):
            with tree.modes.training(trial=True):
                source, val = _open(rig, request, whole)
            stage = _stage(rig, request, source, val)
            whole.enter_context(screen.noting() if shows else nullcontext())
            whole.callback(screen.end)
            whole.enter_context(saver.holding())
            place = resuming.resume(rig, stage)
            rig.check_headings(source, remember=True)
            rig.check_headings(val)
            before, rig.validation = rig.validation, val and val.opaque()
            if place.past is None:
                run = _assemble(rig, request, source, val, screen, lazy_seed if state.is_lazy(tree.model) else None)
                new_validation = _set_stage(
                    rig, request, run, stage, before is not None and rig.validation is not before
                )
        if place.past is not None:
            yield from _replay(rig, place.past, screen, val is not None, yields)
            return
        saves_at_once = not run.finished and resuming.note_call(rig, stage, place)
        saver.yields, rig.weights, rig.failed = yields, "own", True
        tree.progress.unseen &= yields and place.resumed
        whole.enter_context(saver.running(not run.finished, _about(rig), run.stepper.look))

        records = loop.run(run)
        try:
            with _session(rig, screen):
                run.stepper.seed_hooks()
                about: dict[str, Any] = {"new_validation": new_validation, "resumed": place.resumed, "replayed": False}
                rig.hooks.call("on_start", validates=val is not None, **about)
                if saver.run is not None:  # find out now if some state cannot be saved
                    saves.encode({name: part.state_dict() for name, part in tree.parts.items() if name != "fits"})
                if saves_at_once:  # or a rerun could not tell that the script had gone on
                    saver.save()
                record = run.recorder.latest if tree.progress.unseen else _advance(rig, records, yields)
            while record is not None:
                yield from _hand_over(rig, record)
                with _session(rig, screen):
                    record = _advance(rig, records, yields)
        except GeneratorExit:
            raise
        except BaseException:
            resuming.note_end(rig)
            raise
        resuming.note_end(rig)
        rig.reached, rig.failed = True, False
        if not run.finished:
            saver.ending = "finished", "It was stopped before its total, by a hook or trainer.stop()."


def _hand_over(rig: Rig, record: Record) -> Iterator[Record]:
    """Give the caller of `iterate` a record. If it leaves the loop there, a rerun gives it that record again."""
    saver = rig.saver
    saver.pause()
    resuming.note_end(rig, broken_off=True)
    try:
        yield record
    except GeneratorExit:
        saver.save()
        if rig.end is not None:
            rig.end[0].save = saver.known
        saver.go_on()
        rig.reached, rig.failed = True, False
        raise
    saver.go_on()


def _replay(rig: Rig, end: End, screen: display.Display, validates: bool, yields: bool) -> Iterator[Record]:
    """A fit that the run has left behind. The trainer is already as it ended."""
    log.info("The run in %s is already past this fit.", rig.saver.folder.path)
    latest = rig.tree.history.records[-1] if rig.tree.history.records else None
    if rig.weights == "own":
        with _session(rig, screen):
            rig.hooks.call("on_start", validates=validates, new_validation=False, resumed=True, replayed=True)
            if not end.broken_off:
                rig.hooks.call("on_end", record=latest)
    resuming.note_end(rig)
    if yields and end.broken_off and latest is not None:
        yield latest


def _advance(rig: Rig, records: Iterator[Record], yields: bool) -> Record | None:
    """Up to the next record that the caller is to see."""
    before = rig.tree.progress.attempts
    try:
        record = next((record for record in records if yields), None)
    finally:
        rig.trained |= rig.tree.progress.attempts > before
    if record is None and rig.halt.signal:  # it came after the last step
        rig.halt.leave(rig.halt.signal)
    return record


@contextmanager
def _session(rig: Rig, screen: display.Display) -> Iterator[None]:
    """All that training changes about the process and the model, and puts back."""
    with ExitStack() as stack:
        for part in rig.tree.modules.values():
            stack.callback(part.note_numbers)
        contexts = [rig.halt.listening(), deterministic(), rig.on_device(), seeds.borrowed(rig.recipe.device)]
        contexts += [modes.evaluating(rig.others["preprocess"])] if "preprocess" in rig.others else []
        contexts += [torch.enable_grad(), rig.tree.modes.training(), rig.optimizer_modes.training(), screen.showing()]
        for context in contexts:
            stack.enter_context(context)
        for learner in rig.learners.values():
            stack.enter_context(learner.products.session())
            stack.callback(optimizers.hand_back, learner.optimizer)
        rig.review(thoroughly=True)
        yield


def _open(rig: Rig, request: Request, whole: ExitStack) -> tuple[Source, Source | None]:
    source = rig.open(request.train, request.batch_size, "fit", shuffle=bool(request.shuffle))
    whole.callback(source.close)
    rig.batch_size = request.val_batch_size or source.batch_size or rig.batch_size
    if request.val is None:
        return source, None
    val = rig.open(request.val, request.val_batch_size, "evaluate")
    whole.callback(val.close)
    return source, val


def _stage(rig: Rig, request: Request, source: Source, val: Source | None) -> job.Settings:
    world = rig.recipe.world
    training = source.describe(job.SAMPLE_BYTES)
    training["data.sample"] = [training["data"], training.get("data.loaded")]
    if rig.saver.run is not None:
        training |= source.describe(job.CHECKED_BYTES)
    about_val = val.describe(job.CHECKED_BYTES) if val is not None else {"data": None}
    described = world.gather((training, {f"validation {k}": v for k, v in about_val.items() if k.startswith("data")}))
    for at, given in enumerate((source, val)):
        if not isinstance(given, Stream) and any(each[at] != described[0][at] for each in described):
            raise ValueError(
                "The processes were given different rows. Give each all the rows, in the same order, and canter splits "
                "every batch; or give each its own ready batches."
            )
    stage = described[0][0] | described[0][1] | {"validate_every": request.validate_every}
    return job.label(
        stage | {"best": request.best, "best_mode": request.best_mode, "epochs": request.epochs, "steps": request.steps}
    )


def _label_ranges(source: Source, val: Source | None) -> tuple[LabelRange, ...]:
    found = {"labels": source.label_range(), "validation labels": val and val.label_range()}
    return tuple(
        LabelRange(*each, f"The {what} run from {each[0]} to {each[1]}. ") for what, each in found.items() if each
    )


def _assemble(
    rig: Rig, request: Request, source: Source, val: Source | None, screen: display.Display, lazy_seed: int | None
) -> loop.Fit:
    tree, parts, ranges = rig.tree, [], _label_ranges(source, val)
    for name, phase in rig.phases.items():
        if name not in rig.learners:
            given = (name, rig.scorers[name], phase.optimizer, rig.recipe, len(rig.phases) == 1)
            rig.learners[name] = CompiledLearner(
                *given, plan=tree.plan, strict=rig.compile is True, progress=tree.progress
            )
        rig.learners[name].graphs.status = screen.status
        rig.scorers[name].ranges = ranges
        parts.append(Part(rig.learners[name], rig.schedules[name], phase.every))
    skip = request.nonfinite == "skip"
    stepper = Stepper(
        parts,
        rig.recipe,
        tree.progress,
        rig.hooks,
        rig.halt,
        rig.seed,
        skip,
        request.profile,
        lambda: None,
        rig.review,
        lazy_seed,
    )
    validate = None if val is None else partial(rig.evaluate, val, tree.val_tally, rig.halt)
    recorder = Recorder(tree, rig.optimizer_modes, tree.progress, stepper, tree.history, tree.best, screen, validate)
    return loop.Fit(
        request.epochs, request.steps, request.validate_every, tree.progress, source, stepper, recorder, rig.hooks,
        rig.saver, screen, rig.halt, rig.recipe.world.greatest,
    )  # fmt: skip


def _set_stage(rig: Rig, request: Request, run: loop.Fit, stage: job.Settings, replaced: bool) -> bool:
    """Bring the state in line with this call. Returns whether the validation data is new."""
    tree, progress = rig.tree, rig.tree.progress
    last = tree.job.stage
    changed, new_data, new_validation = job.what_is_new(last, stage)
    same_call = not changed and all(stage[total] == last[total] for total in job.TOTALS)
    run.source = _position(rig, run.source, new_data)
    if run.finished:
        done = f"{progress.epoch} epochs and {progress.step} steps"
        if rig.trained:
            more = "epochs=trainer.epoch + n" if request.steps is None else "steps=trainer.step + n"
            hint = "" if request.steps is None else " (or epochs=trainer.epoch + n)"
            raise ValueError(
                f"epochs and steps are totals, and this trainer has done {done}. For more, pass {more}{hint}."
            )
        log.info("The run is already finished, with %s.", done)
        rig.reached = True
        return False
    if progress.attempts and not rig.trained:
        log.info("Resuming at epoch %d, step %d.", progress.epoch + 1, progress.step)

    # A closing record stands if the same trainer goes on to another job. If the run only goes on, it never was.
    run.recorder.reopen(withdraw=not changed and (same_call or not (rig.trained or rig.reached)))
    tree.job.stage, tree.job.settings = stage, tree.job.settings or rig.first_settings
    new_validation = (new_validation or (replaced and not same_call)) and request.val is not None and bool(last)
    tree.best.watch(*_deciding(rig, request), new_validation, progress.step)
    tree.history.best = tree.best.record

    total = _total_steps(rig, request, run.source)
    for name, schedule in rig.schedules.items():
        if not progress.attempts:
            schedules.refuse_spent_rate(schedule, rig.phases[name].optimizer)
        if not progress.attempts and (progress.step or progress.epoch):
            schedule.jump(progress)
        schedule.start(progress, total)
    run.stepper.replan = Planner(rig, total, request.epochs is None and request.steps is None, new_data)
    run.display.start(total)
    return new_validation


def _deciding(rig: Rig, request: Request) -> tuple[str | None, int]:
    """The figure that decides the best weights, and its direction: as asked, or as early stopping has it."""
    if request.best is None and request.val is None:
        return None, 1
    for hook in rig.hooks.all if request.best is None else ():
        if isinstance(hook, EarlyStop) and hook.monitor.startswith("val/"):
            return hook.monitor, hook.sign
    name = request.best or "val/loss"
    return name, best.direction(name, request.best_mode)


def _position(rig: Rig, source: Source, new_data: bool) -> Source:
    """The same data goes on where it stopped. New data starts the epoch afresh."""
    tree, before, place = rig.tree, rig.tree.source, rig.tree.place()
    if (
        isinstance(before, Stream)
        and before.data is source.data
        and not (new_data and isinstance(before.data, Sequence))
    ):
        return before
    if place is not None and not new_data and not (isinstance(before, Stream) and before.length is None):
        source.load_state_dict(place)
    else:
        source.start(tree.progress.epoch)
        source.over = bool(place and place["over"])
        source.restart = tree.progress.attempts if place and (place["position"] or place["restart"]) else 0
    tree.source = source
    return source


def _total_steps(rig: Rig, request: Request, source: Source) -> int | None:
    """The step at which this fit will end, if that is known."""
    totals = [request.steps]
    unknown, length = rig.recipe.world.greatest(source.length is None, source.length or 0)
    if request.epochs is not None and not unknown:
        progress, accumulate = rig.tree.progress, rig.recipe.accumulate
        left = math.ceil(max(0, length - source.position) / accumulate)
        totals.append(progress.step + left + (request.epochs - progress.epoch - 1) * math.ceil(length / accumulate))
    return min((total for total in totals if total is not None), default=None)


def _about(rig: Rig) -> dict[str, Any]:
    """What `canter show` and `canter report` say of the run."""
    versions = {"canter": canter.__version__, "torch": str(torch.__version__), "python": platform.python_version()}
    recipe = rig.recipe
    machine = {"device": str(recipe.device), "threads": torch.get_num_threads(), "processes": recipe.world.size}
    return {"settings": rig.tree.job.settings | rig.tree.job.stage, "versions": versions | machine}

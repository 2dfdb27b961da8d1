"""One call of `fit`: open the data, resume, set the stage, and run the loop."""

import logging
import math
import platform
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import canter
from canter import best, display, loop, optimizers, resuming, seeds
from canter.compiled.learner import CompiledLearner
from canter.data.source import Source
from canter.data.streams import Stream
from canter.errors import check_choice, check_counts
from canter.hooks.stopping import EarlyStop
from canter.planner import Planner
from canter.records import Record, Recorder
from canter.rig import Rig
from canter.runs import codec, job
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
    rig.first_settings = rig.first_settings or tree.job.describe()
    rig.join_processes()
    with ExitStack() as whole:
        with tree.modes.training(afresh=True, trial=True):
            source, val = _open(rig, request, whole)
        stage = _stage(rig, request, source, val)
        whole.enter_context(screen.noting() if shows else nullcontext())
        whole.callback(screen.end)
        whole.enter_context(saver.holding())
        behind = resuming.resume(rig, stage)
        rig.fits += 1
        before, rig.validation = rig.validation, val and val.opaque()
        replaced = before is not None and rig.validation is not before
        if behind:
            log.info("The run in %s is already past this fit.", saver.folder.path)
            return
        run = _assemble(rig, request, source, val, screen)
        new_validation = _set_stage(rig, request, run, stage, replaced)
        saver.yields = yields
        whole.enter_context(saver.running(not run.finished, _about(rig), run.stepper.look))

        records, afresh = loop.run(run), rig.trained or not tree.progress.attempts
        with _session(rig, screen, afresh):
            run.stepper.seed_hooks()
            rig.hooks.call("on_start", validates=val is not None, new_validation=new_validation)
            if saver.run is not None:  # find out now if some state cannot be saved
                codec.Encoder().encode({name: part.state_dict() for name, part in tree.parts.items()}, "state")
            record = run.recorder.latest if yields and tree.progress.unseen else _advance(rig, records, yields)
        while record is not None:
            try:
                yield record
            except GeneratorExit:
                tree.progress.unseen, saver.saved = False, None
                saver.save()
                raise
            tree.progress.unseen, saver.saved = False, None  # the caller may have changed anything
            with _session(rig, screen, afresh=False):
                record = _advance(rig, records, yields)
        if not run.finished:
            saver.ending = "finished", "It was stopped before its total, by a hook or trainer.stop()."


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
def _session(rig: Rig, screen: display.Display, afresh: bool) -> Iterator[None]:
    """All that training changes about the process and the model, and puts back."""
    with ExitStack() as stack:
        contexts = [rig.halt.listening(), rig.steady(), seeds.borrowed(rig.recipe.device), torch.enable_grad()]
        for context in [*contexts, rig.tree.modes.training(afresh), screen.showing()]:
            stack.enter_context(context)  # type: ignore[arg-type]
        for learner in rig.learners.values():
            stack.enter_context(learner.tuning.session())
            stack.callback(optimizers.hand_back, learner.optimizer)
        yield


def _open(rig: Rig, request: Request, whole: ExitStack) -> tuple[Source, Source | None]:
    source = rig.open(request.train, request.batch_size, training=True, shuffle=bool(request.shuffle))
    whole.callback(source.close)
    rig.batch_size = request.val_batch_size or source.batch_size or rig.batch_size
    if request.val is None:
        return source, None
    val = rig.open_to_read(request.val, request.val_batch_size)
    whole.callback(val.close)
    return source, val


def _stage(rig: Rig, request: Request, source: Source, val: Source | None) -> job.Settings:
    world = rig.recipe.world
    budget = 1 << (26 if rig.saver.run is not None else 18)
    described = world.gather((source.describe(budget), val and val.describe(budget)["data"]))
    for at, given in enumerate((source, val)):
        if not isinstance(given, Stream) and any(each[at] != described[0][at] for each in described):
            raise ValueError(
                "The processes were given different rows. Give each all the rows, in the same order, and canter splits "
                "every batch; or give each its own ready batches."
            )
    stage = described[0][0] | {"validation data": described[0][1], "validate_every": request.validate_every}
    return job.label(
        stage | {"best": request.best, "best_mode": request.best_mode, "epochs": request.epochs, "steps": request.steps}
    )


def _assemble(rig: Rig, request: Request, source: Source, val: Source | None, screen: display.Display) -> loop.Fit:
    tree, parts = rig.tree, []
    for name, phase in rig.phases.items():
        if name not in rig.learners:
            given = (name, rig.scorers[name], phase.optimizer, rig.recipe, len(rig.phases) == 1)
            rig.learners[name] = CompiledLearner(
                *given, plan=tree.plan, strict=rig.compile is True, progress=tree.progress
            )
        rig.learners[name].graphs.status = screen.status
        rig.scorers[name].expect(source.label_range())
        parts.append(Part(rig.learners[name], rig.schedules[name], phase.every))
    skip = request.nonfinite == "skip"
    stepper = Stepper(
        parts, rig.recipe, tree.progress, rig.hooks, rig.halt, rig.seed, skip, request.profile, lambda: None
    )
    validate = None if val is None else partial(rig.evaluate, val, give_up=lambda: rig.halt.signal)
    recorder = Recorder(tree.model, tree.progress, stepper, tree.history, tree.best, screen, validate)
    return loop.Fit(
        request.epochs, request.steps, request.validate_every, tree.progress, source, stepper, recorder, rig.hooks,
        rig.saver, screen, rig.halt, rig.recipe.world.greatest,
    )  # fmt: skip


def _set_stage(rig: Rig, request: Request, run: loop.Fit, stage: job.Settings, replaced: bool) -> bool:
    """Bring the state in line with this call. Returns whether the validation data is new."""
    tree, progress = rig.tree, rig.tree.progress
    last = tree.job.stages[-1] if tree.job.stages else {}
    changed = {key for key in stage | last if stage.get(key) != last.get(key)} - {"epochs", "steps"}
    new_data = bool(changed - {"validation data", "validate_every", "best", "best_mode"})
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
    run.recorder.reopen(withdraw=not changed and (stage == last or not (rig.trained or rig.reached)))
    if stage != last:
        tree.job.stages.append(stage)
        tree.job.starts.append([rig.fits - 1, progress.epoch, progress.step])
    tree.job.settings = tree.job.settings or rig.first_settings
    new_validation = (
        ("validation data" in changed or (replaced and stage != last)) and request.val is not None and bool(last)
    )
    tree.best.watch(*_deciding(rig, request), new_validation, progress.step)
    tree.history.best = tree.best.record

    total = _total_steps(rig, request, run.source)
    for schedule in rig.schedules.values():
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
    if isinstance(before, Stream) and before.data is source.data:
        return before
    if place is not None and not new_data and not (isinstance(before, Stream) and before.length is None):
        source.load_state_dict(place)
    else:
        source.start(tree.progress.epoch)
        source.over = bool(place and place["over"])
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
    stages, recipe = rig.tree.job.stages, rig.recipe
    machine = {"device": str(recipe.device), "threads": torch.get_num_threads(), "processes": recipe.world.size}
    return {"settings": rig.tree.job.settings | (stages[-1] if stages else {}), "versions": versions | machine}

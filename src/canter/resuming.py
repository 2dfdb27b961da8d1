"""Takes up a saved run, if it is the same job, at the fit that the script has come to."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.errors import RunError
from canter.rig import Rig
from canter.runs import job, layout, saves
from canter.runs.fits import Call, Calls, End
from canter.runs.job import Changes, Settings
from canter.runs.layout import Damaged

log = logging.getLogger("canter")


@dataclass(frozen=True)
class Place:
    """What a call of `fit` is to the run in the folder."""

    resumed: bool = False  # the state has just come from the newest save
    past: End | None = None  # the run has gone on to later fits, and this one ended so


def load(rig: Rig, path: Path) -> None:
    """`trainer.load`: the save's settings replace the trainer's, as far as they fit."""
    tree = saves.read(path, rig.recipe.world, split=rig.recipe.sharded)
    changes = job.differences(tree["job"], rig.tree.job.describe())
    for key, (then, now) in changes.items():
        if key.endswith("optimizer") and now is not None:
            raise RunError(f"{path} was saved with {key} {then}, not {now}. For its weights alone, use load_weights.")
    rig.tree.restore(tree, frozenset({"fits"}))
    rig.tree.progress.unseen = False
    rig.trained, rig.reached, rig.saver.saved, rig.weights = False, False, None, "own"


def resume(rig: Rig, stage: Settings) -> Place:
    """Load what the folder holds for this fit, unless this trainer wrote it."""
    saver, world = rig.saver, rig.recipe.world
    newest = None if saver.run is None else world.lead(saver.folder.newest)
    if saver.run is None or (newest is not None and newest == saver.known):
        return Place()
    if rig.rerun is None or rig.rerun[0] != newest:
        path = world.lead(saver.folder.newest_whole)
        if path is None:
            return Place()
        tree, calls = saves.read(path, world, split=rig.recipe.sharded), Calls()
        calls.load_state_dict(tree["fits"])
        rig.rerun, rig.fits, rig.end = (newest, path, tree, calls), 0, None
    _, path, tree, calls = rig.rerun

    changes = {} if rig.fits else job.differences(tree["job"], rig.first_settings)
    at, own_changes = world.lead(lambda: _find(rig, calls, stage, saver.run.accept_changes))  # type: ignore[union-attr]
    if (changes or own_changes) and not saver.run.accept_changes:
        raise job.refusal(saver.folder.path, changes | own_changes, at + 1 if len(calls) > 1 and own_changes else None)
    rig.accepted |= changes
    if own_changes:
        calls[at].stage, calls[at].edits = stage, _edits(rig)
    rig.fits, rig.trained = at + 1, False
    if (end := calls[at].end) is not None:
        _go_to_end(rig, tree, calls[at].stage, end)
        return Place(past=end)

    _restore(rig, tree, rig.accepted | own_changes)
    rig.tree.fits[:] = calls
    saver.known, saver.saved = (
        newest,
        saver.mark() if path.name == newest and not (rig.accepted or own_changes) else None,
    )
    rig.rerun, rig.accepted, rig.reached, rig.weights = None, {}, False, "own"
    return Place(resumed=True)


def _find(rig: Rig, calls: Calls, stage: Settings, accepting: bool) -> tuple[int, Changes]:
    """Which of the run's fits this one is, and how it differs from what that was."""
    at, last = rig.fits, len(calls) - 1
    if not at:  # a script may leave out the first fits, and go on with a later one
        at = next((each for each in range(last) if not calls[each].changes(stage)), last)
        if at == last and last and calls[last - 1].reached(stage):
            at = 0
        elif at == last and last and job.stage_changes(calls[last].stage, stage) and not accepting:
            at = 0 if not job.stage_changes(calls[0].stage, stage) else last
    elif accepting and at < last and calls[at].changes(stage) and not calls[at].reached(stage):
        at = last
    changes = calls[at].changes(stage) if at < last else job.stage_changes(calls[at].stage, stage)
    return at, changes | (_edit_changes(rig, calls[at]) if at == rig.fits else {})


def _edits(rig: Rig) -> Settings | None:
    """What the script has changed since its last fit."""
    if rig.end is None:
        return None
    now, before = rig.tree.job.describe(), rig.end[1]
    return {key: now.get(key) for key in before | now if now.get(key) != before.get(key)}


def _edit_changes(rig: Rig, call: Call) -> Changes:
    edits = _edits(rig)
    if edits is None or call.edits is None or rig.end is None:
        return {}
    before = rig.end[1]
    keys = list(call.edits | edits)
    if rig.weights == "gone":  # of the last fit's end, only the optimizers' settings were put back
        keys = [key for key in keys if job.is_of_optimizer(key)]
    pairs = {key: (call.edits.get(key, before.get(key)), edits.get(key, before.get(key))) for key in keys}
    return {key: (then, now) for key, (then, now) in pairs.items() if then != now}


def note_call(rig: Rig, stage: Settings, place: Place) -> bool:
    """Enter a fit that has work to do among the run's fits. Returns whether the one before it stopped early."""
    fits = rig.tree.fits
    if rig.saver.run is None:
        return False
    retried = rig.failed and bool(fits) and not job.stage_changes(fits[-1].stage, stage)
    if place.resumed or retried:
        fits[-1].stage = stage
        return False
    stopped_early = False
    if fits and rig.end is not None:
        fits[-1].end = rig.end[0]
        stopped_early = not fits[-1].reached(fits[-1].stage)
    fits.append(Call(stage, _edits(rig)))
    rig.saver.saved = None
    return stopped_early


def note_end(rig: Rig, broken_off: bool = False) -> None:
    """Remember how the trainer stands as the script gets it back."""
    tree, saver = rig.tree, rig.saver
    if saver.run is None:
        return
    records, closed = tree.history.records, tree.progress.closed
    groups = {name: job.numbers_of(phase.optimizer) for name, phase in rig.phases.items()}
    end = End(
        tree.progress.epoch, tree.progress.step, len(records) - closed, records[-1] if closed else None,
        tree.history.best, groups, saver.known if saver.saved == saver.mark() else None, broken_off,
    )  # fmt: skip
    rig.end = end, tree.job.describe()


def _go_to_end(rig: Rig, newest: dict[str, Any], stage: Settings, end: End) -> None:
    """Put the trainer as an earlier fit left it: wholly if that fit's last save is kept, else but for the weights."""
    world, tree = rig.recipe.world, rig.tree
    path = rig.saver.folder.path / layout.SAVES / (end.save or "")
    rig.reached = True
    if end.save is not None and world.lead(lambda: _is_whole(path)):
        _restore(rig, saves.read(path, world, split=rig.recipe.sharded), rig.accepted, announce=False)
        rig.weights = "own"
        return
    rig.weights, tree.job.stage = "gone", stage
    tree.progress.epoch, tree.progress.step, tree.progress.closed = end.epoch, end.step, False
    tree.history.records[:] = [*newest["history"][: end.records], *([end.closing] if end.closing else [])]
    tree.history.best, tree.history.tables = end.best, {}
    for name, groups in end.groups.items():
        for group, settings in zip(rig.phases[name].optimizer.param_groups if name in rig.phases else (), groups):
            group.update({key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()})


def _is_whole(path: Path) -> bool:
    try:
        saves.verify(path)
    except Damaged:
        return False
    return True


def _restore(rig: Rig, tree: dict[str, Any], changes: Changes, announce: bool = True) -> None:
    """An accepted change must take effect, so the saved state does not overwrite it."""
    leave_out, wanted = {"fits"}, {}
    for name, phase in rig.phases.items():
        prefix = "" if name == "loss" else f"{name} "
        own = job.of_optimizer(phase.optimizer, prefix)
        changed = [key for key in changes if key in own or key.startswith(f"{prefix}schedule")]
        if changed:
            leave_out.add(f"schedule:{name}")
            wanted[name] = [dict(group) for group in phase.optimizer.param_groups]
        if any(key.endswith(("optimizer", "tensors")) for key in changed):
            leave_out.add(f"optimizer:{name}")
    leave_out |= {"preprocess"} & changes.keys()
    leave_out |= {f"criterion:{name}" for name in rig.phases if changes.keys() & {"loss", f"{name} loss"}}
    flags = [(p, p.requires_grad) for p in rig.tree.model.parameters()]
    rig.tree.restore(tree, frozenset(leave_out))
    for name, groups in wanted.items():
        for group, settings in zip(rig.phases[name].optimizer.param_groups, groups):
            group.update(settings)
        rig.schedules[name].jump(rig.tree.progress)
    if any(key.startswith("model") for key in changes):
        for p, flag in flags:
            p.requires_grad_(flag)
    if changes and announce:
        rig.tree.job.settings = rig.first_settings
        log.info("Going on with changes to: %s.", ", ".join(changes))

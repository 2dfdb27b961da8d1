"""Takes up a saved run, if it is the same job."""

import logging
from pathlib import Path
from typing import Any

from canter.errors import RunError
from canter.rig import Rig
from canter.runs import job, saves

log = logging.getLogger("canter")


def _read(rig: Rig, path: Path) -> dict[str, Any]:
    tree = saves.read(path, rig.recipe.world, split=rig.recipe.sharded)
    if not isinstance(tree, dict) or not {"job", "model", "progress", "processes"} <= tree.keys():
        raise RunError(f"{path} is not a canter trainer's state.")
    return tree


def load(rig: Rig, path: Path) -> None:
    """`trainer.load`: the save's settings replace the trainer's, as far as they fit."""
    tree = _read(rig, path)
    changes = job.differences(tree["job"], rig.tree.job.describe(), None)
    for key, (then, now) in changes.items():
        if key.endswith("optimizer") and now is not None:
            raise RunError(f"{path} was saved with {key} {then}, not {now}. For its weights alone, use load_weights.")
    rig.tree.restore(tree)
    rig.trained, rig.reached, rig.saver.saved = False, False, None


def resume(rig: Rig, stage: job.Settings) -> bool:
    """Load the folder's newest save unless this trainer is already past it.

    Returns whether this `fit` is one that an earlier run of the script has already been through.
    """
    saver, world = rig.saver, rig.recipe.world
    if saver.run is None or (saver.known and world.lead(saver.folder.newest) == saver.known and not rig.replaying):
        return False
    path = world.lead(saver.folder.newest_whole)
    if path is None:
        return False
    tree = _read(rig, path)
    ended = world.lead(lambda: job.left_behind(tree["job"], rig.fits, stage))
    behind = ended is not None
    settings = rig.first_settings
    changes = world.lead(lambda: job.differences(tree["job"], settings, None if behind else stage))
    if changes and not saver.run.accept_changes:
        raise job.refusal(saver.folder.path, changes)
    _restore(rig, tree, changes)
    saver.known, saver.saved = world.lead(saver.folder.newest), None
    if path.name == saver.known and not changes:
        saver.saved = saver.mark()
    rig.replaying, rig.trained, rig.reached = behind, False, False
    if ended is not None:  # the script may work out its next total from these
        rig.tree.progress.epoch, rig.tree.progress.step = ended
    return behind


def _restore(rig: Rig, tree: dict[str, Any], changes: dict[str, tuple[Any, Any]]) -> None:
    """An accepted change must take effect, so the saved state does not overwrite it."""
    leave_out, wanted = set(), {}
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
    if changes:
        rig.tree.job.settings = rig.first_settings
        log.info("Going on with changes to: %s.", ", ".join(changes))

"""Weights from a run into a trainer that does not train on: the best, the last, and the check that there are any."""

import logging
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from canter import state
from canter.data.source import Source
from canter.errors import RunError
from canter.rig import Rig
from canter.runs import best_file, job, layout, saves
from canter.runs.folder import find_save, read_weights

log = logging.getLogger("canter")


def load_weights(rig: Rig, path: str | PathLike[str]) -> None:
    world, place = rig.recipe.world, Path(path).expanduser()
    if world.lead(place.is_file):
        state.load_weights(rig.tree.model, world.lead(lambda: read_weights(place)))
    else:
        tree = world.lead(lambda: saves.read(find_save(place)))
        state.load_weights(rig.tree.model, tree["model"]["weights"])
        rig.tree.job.headings |= tree["job"]["headings"]
        took, best = (
            f"Took the last weights of {place}, from step {tree['progress']['step']:,}.",
            tree["best"]["record"],
        )
        if best is not None and world.lead((place / layout.BEST).exists):
            took += f" The best, from step {best['step']:,}, are in {place / layout.BEST}."
        log.info("%s", took)
    rig.weights = "own"


def load_best(rig: Rig) -> None:
    refuse_gone_weights(rig)
    best, folder, world = rig.tree.best, rig.saver.folder, rig.recipe.world
    weights, rest = best.weights, best.rest
    if weights is None and rig.saver.run is not None and rig.rerun is None:
        if world.lead(folder.newest) is not None:
            weights, rest = _saved_best(rig)
        elif world.lead((folder.path / layout.BEST).exists):
            if rig.others:
                raise RunError(f"The saves in {folder.path} are gone, and with them the {' and '.join(rig.others)}.")
            weights = world.lead(lambda: read_weights(folder.path / layout.BEST))
    if weights is None:
        raise ValueError('There are no best weights: no fit has had a finite validation loss, or best="train/loss".')
    rig.tree.load_model(weights, rest)
    rig.weights = "own"


def _saved_best(rig: Rig) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """From the newest whole save, which unlike the best file has all that the model needs around it."""
    folder, world = rig.saver.folder, rig.recipe.world
    tree = world.lead(lambda: saves.read(find_save(folder.path)))
    best, then, now = tree["best"], tree["job"]["settings"], rig.tree.job.describe()
    if best["weights"] is None:
        return None, {}
    if then["preprocess"] is not None and job.kind(then["preprocess"]) != job.kind(now["preprocess"]):
        raise RunError(
            f"The run in {folder.path} was trained with preprocess={job.kind(then['preprocess'])}, but this trainer "
            f"has {job.kind(now['preprocess'])}. Give it the same kind, and load_best fills in its state."
        )
    rest = best["rest"] or {name: tree[name] for name in rig.others if name in tree}  # format 1 has only the latest
    for name in rig.phases:  # another criterion has no use for this one's weights
        key = "loss" if name == "loss" else f"{name} loss"
        if job.kind(then.get(key)) != job.kind(now.get(key)):
            rest.pop(f"criterion:{name}", None)
    rig.tree.job.headings |= tree["job"]["headings"]
    rig.batch_size = rig.batch_size or tree["job"]["stage"].get("batch_size")
    if world.leads:
        best_file.mend(folder.path, best)
    return best["weights"], rest


def refuse_gone_weights(rig: Rig) -> None:
    if rig.weights == "gone":
        raise RunError(
            f"The run in {rig.saver.folder.path} has gone on past this script's fit number {rig.fits}, and the weights "
            "that this fit ended with are no longer kept. Read the model in a hook or through iterate, or keep every "
            "save with canter.Run(path, keep=None)."
        )


def refuse_other_weights(rig: Rig, source: Source) -> None:
    """Before `evaluate` or `predict`: a new trainer on a run's folder does not hold that run's weights."""
    refuse_gone_weights(rig)
    if rig.weights == "own" or rig.saver.run is None:
        return
    folder, world, data = rig.saver.folder, rig.recipe.world, source.describe(job.SAMPLE_BYTES)["data"]
    baselines = rig.tree.job.baselines
    if world.lead(folder.newest) is None:
        baselines += [] if data in baselines else [data]  # so that a rerun may do this again
        return
    tree = world.lead(lambda: saves.read(find_save(folder.path)))
    if any(_holds(rig, weights) for weights in (tree["model"]["weights"], tree["best"]["weights"])):
        rig.weights = "own"
    elif data in tree["job"]["baselines"]:
        log.info("These are the initial weights, on which the run in %s began by reading this data.", folder.path)
    else:
        raise RunError(
            f"{folder.path} holds a run, but this trainer has not loaded it. Call load_best() for its best weights, "
            "load_weights(run_dir) for its last, or fit to go on with it. For the model as it is, give no run_dir."
        )


def _holds(rig: Rig, saved: dict[str, Any] | None) -> bool:
    """Whether the user has put these weights into the model by hand."""
    if saved is None or rig.others.keys() & {"preprocess"} or state.is_lazy(rig.tree.model):
        return False
    own = {name: p for name, p in rig.tree.model.named_parameters() if not state.is_sharded(p)}
    pairs = [(p, saved.get(state.plain_name(name))) for name, p in own.items()]
    return all(isinstance(then, Tensor) and torch.equal(now.cpu(), then.to(now.dtype)) for now, then in pairs)

"""Weights from a run into a trainer that does not train on: the best, the last, and the check that there are any."""

import logging
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from canter.core.errors import RunError
from canter.core.tensors import has_lazy_layers, is_sharded
from canter.data.source import Source
from canter.losses.objective import setting_prefix
from canter.private.eager import plain_name
from canter.runs import best_file, files, job, saves
from canter.runs.folder import find_save, read_weights
from canter.runs.script import Script
from canter.state import modules

log = logging.getLogger("canter")


def load_weights(script: Script, path: str | PathLike[str]) -> None:
    world, place = script.world, Path(path).expanduser()
    if world.lead(place.is_file):
        modules.load_weights(script.state.model, world.lead(lambda: read_weights(place)))
    else:
        saved = world.lead(lambda: saves.read(find_save(place)))
        modules.load_weights(script.state.model, saved["model"]["weights"])
        _learn_of_data(script, saved)
        took = f"Took the last weights of {place}, from step {saved['progress']['step']:,}."
        best = saved["best"]["record"]
        if best is not None and world.lead((place / files.BEST).exists):
            took += f" The best, from step {best['step']:,}, are in {place / files.BEST}."
        if saved["job"]["settings"].get("preprocess") is not None:
            took += " Its preprocess was not taken: load_best() and load() bring that too."
        log.info("%s", took)
    script.note_weights_loaded()


def load_best(script: Script) -> None:
    refuse_gone_weights(script)
    best, folder, world = script.state.best, script.writer.folder, script.world
    weights, rest = best.weights, best.rest
    if weights is None and script.writer.run is not None and not script.is_behind:
        if world.lead(folder.newest) is not None:
            weights, rest = _saved_best(script)
        elif world.lead((folder.path / files.BEST).exists):
            if script.state.other_modules:
                others = " and ".join(script.state.other_modules)
                raise RunError(f"The saves in {folder.path} are gone, and with them the {others}.")
            weights = world.lead(lambda: read_weights(folder.path / files.BEST))
    if weights is None:
        raise ValueError('There are no best weights: no fit has had a finite validation loss, or best="train/loss".')
    script.state.load_model(weights, rest)
    script.note_weights_loaded()


def _saved_best(script: Script) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """From the newest whole save, which unlike the best file has all that the model needs around it."""
    folder, world = script.writer.folder, script.world
    saved = world.lead(lambda: saves.read(find_save(folder.path)))
    best, then, now = saved["best"], saved["job"]["settings"], script.job.describe()
    if best["weights"] is None:
        return None, {}
    # The name of a plain function says nothing of what it does.
    needs_that_kind = "preprocess" in saved or now["preprocess"] is None
    if (
        then["preprocess"] is not None
        and needs_that_kind
        and job.kind(then["preprocess"]) != job.kind(now["preprocess"])
    ):
        raise RunError(
            f"The run in {folder.path} was trained with preprocess={job.kind(then['preprocess'])}, but this trainer "
            f"has {job.kind(now['preprocess'])}. Give it the same kind, and load_best fills in its state."
        )
    rest = best["rest"] or {
        name: saved[name] for name in script.state.other_modules if name in saved
    }  # format 1 has only the latest
    for phase in script.phases:  # another criterion has no use for this one's weights
        key = f"{setting_prefix(phase.name)}loss"
        if job.kind(then.get(key)) != job.kind(now.get(key)):
            rest.pop(f"criterion:{phase.name}", None)
    _learn_of_data(script, saved)
    script.note_weights_loaded(saved["job"]["stage"].get("batch_size"))
    if world.leads:
        best_file.mend(folder.path, best, script.writer.run is not None and script.writer.run.whole_best)
    return best["weights"], rest


def _learn_of_data(script: Script, saved: dict[str, Any]) -> None:
    script.job.learn_headings(saved["job"])
    script.state.earlier_form, script.state.classes[:] = saved["batch form"], saved["classes"]


def refuse_gone_weights(script: Script) -> None:
    if script.weights == "gone":
        raise RunError(
            f"The run in {script.writer.folder.path} has gone on past this script's fit number {script.fits_passed}, "
            "and the weights that this fit ended with are no longer kept. Read the model in a hook or through iterate, "
            "or keep every save with canter.Run(path, keep=None)."
        )


def refuse_other_weights(script: Script, source: Source) -> None:
    """Before `evaluate` or `predict`: a new trainer on a run's folder does not hold that run's weights."""
    refuse_gone_weights(script)
    if script.weights == "own" or script.writer.run is None:
        return
    folder, world, data = script.writer.folder, script.world, source.describe(job.SAMPLE_BYTES)["data"]
    if world.lead(folder.newest) is None:
        script.job.note_baseline(data)  # so that a rerun may do this again
        return
    saved = world.lead(lambda: saves.read(find_save(folder.path)))
    if any(_holds(script, weights) for weights in (saved["model"]["weights"], saved["best"]["weights"])):
        script.note_weights_loaded()
    elif data in saved["job"]["baselines"]:
        log.info("These are the initial weights, on which the run in %s began by reading this data.", folder.path)
    else:
        raise RunError(
            f"{folder.path} holds a run, but this trainer has not loaded it. Call load_best() for its best weights, "
            "load(run_dir) for its last, or fit to go on with it. For the model as it is, give no run_dir."
        )


def _holds(script: Script, saved: dict[str, Any] | None) -> bool:
    """Whether the user has put these weights into the model by hand."""
    if saved is None or "preprocess" in script.state.modules or has_lazy_layers(script.state.model):
        return False
    own = {name: p for name, p in script.state.model.named_parameters() if not is_sharded(p)}
    pairs = [(p, saved.get(plain_name(name))) for name, p in own.items()]
    return all(isinstance(then, Tensor) and torch.equal(now.cpu(), then.to(now.dtype)) for now, then in pairs)

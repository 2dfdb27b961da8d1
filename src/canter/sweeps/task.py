"""One run of a sweep, in whichever process it is given to."""

import json
import pickle
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from canter.core import seeds
from canter.core.errors import RunError
from canter.core.tensors import is_set, running_statistics
from canter.history.ranking import Entry
from canter.history.records import History
from canter.optim.joint import members
from canter.optim.state import parameters
from canter.runs.folder import Folder, Run
from canter.sweeps import grid, lifeline
from canter.sweeps.parcel import Parcel
from canter.trainer import Trainer


class BadBuild(ValueError):
    """No run of this sweep could be right."""


@dataclass(frozen=True)
class Recipe:
    """What all the runs have in common."""

    build: Callable[..., Trainer]
    data: Parcel  # the training data, the validation data, and the folds
    fit: dict[str, Any]
    run: Run | None  # the sweep's folder, with the options for each run's
    runs_of_a_setting: int
    rows: int  # of the data, if it has folds
    # torch's settings in the sweep's process, which a new one would not have
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    matmul_precision: str = field(default_factory=torch.get_float32_matmul_precision)


@dataclass(frozen=True)
class Task:
    setting: int  # its place in the grid
    settings: dict[str, Any]
    for_build: dict[str, Any]  # of the settings
    for_fit: dict[str, Any]
    fold: int | None
    seed: int
    is_large: bool = False  # it needs the machine to itself
    threads: int = 1
    runs_alike: int = 1  # how many one process is expected to train with the same graphs

    @property
    def name(self) -> str:
        return grid.run_name(self.settings, self.fold, self.seed)

    def entry(self, **fields: Any) -> Entry:
        return Entry(grid.labelled(self.settings), self.fold, self.seed, self.name, **fields)


@dataclass
class Outcome:
    entry: Entry
    records: bytes = zlib.compress(b"[]")  # as packed JSON, since a sweep keeps them all
    traceback: str = ""
    has_best: bool = False
    model: bytes | None = None  # its best state, unless a folder holds that

    def history(self) -> History:
        return History(json.loads(zlib.decompress(self.records)))


# What builds have returned, for as long as it lives.
_built: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def build(recipe: Recipe, task: Task) -> Trainer:
    """A fresh trainer, as `torch.manual_seed(seed)` and `Trainer(seed=seed, run_dir=...)` would make it."""
    with seeds.lock, seeds.borrowed(torch.device("cpu")):
        seeds.seed_all(task.seed)
        trainer = recipe.build(**task.for_build)
        if not isinstance(trainer, Trainer):
            raise BadBuild(f"build must return a canter.Trainer, but it returned a {type(trainer).__name__}.")
        _refuse_reuse(trainer)
    if trainer._parts.writer.run is not None:
        raise BadBuild("The sweep gives each run its folder. Pass run_dir to sweep, and none to the Trainer.")
    return trainer


def _refuse_reuse(trainer: Trainer) -> None:
    state = trainer._parts.state
    modules = [each for top in (state.model, *state.other_modules.values()) for each in top.modules()]
    optimizers = [each for optimizer in state.optimizers.values() for each in members(optimizer)]
    trained = [p for each in optimizers for p in parameters(each) if p.requires_grad and is_set(p) and p.numel()]
    parts: dict[str, list[Any]] = {
        "model": [state.model, *(each for each in modules if _learns(each))],
        "optimizer": optimizers,
        "hook": trainer._parts.hooks.all,
    }
    found = {id(each): (kind, each) for kind, listed in parts.items() for each in listed}
    found |= {p.data_ptr(): ("weight", p.untyped_storage()) for p in trained}
    for key, (kind, each) in found.items():
        if (kind, key) in _built:
            what = f"{kind} ({type(each).__name__})" if kind != "weight" else "weights"
            raise BadBuild(
                f"build has returned the same {what} twice, so one run would learn from another. Make the model, the "
                "optimizer and the hooks inside build. Use copy.deepcopy for a pretrained part."
            )
    _built.update({(kind, key): each for key, (kind, each) in found.items()})


def _learns(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None or bool(running_statistics(module))


def place(recipe: Recipe, task: Task) -> Run | None:
    return recipe.run and replace(recipe.run, path=Path(recipe.run.path, task.name))


def join(trainer: Trainer, recipe: Recipe, task: Task) -> Trainer:
    trainer._parts.join_sweep(task.seed, place(recipe, task), task.runs_alike, _tag(recipe, task))
    return trainer


def _tag(recipe: Recipe, task: Task) -> dict[str, Any]:
    """What a run's folder says of its place in the sweep."""
    settings = grid.labelled(task.settings)
    return {"settings": settings, "fold": task.fold, "seed": task.seed, "runs": recipe.runs_of_a_setting}


def data_of(recipe: Recipe, task: Task) -> tuple[Any, Any, dict[str, Any]]:
    """The training data, the validation data, and the other arguments of `fit`."""
    (data, val, folds), options = recipe.data.content, recipe.fit | task.for_fit
    if task.fold is None:
        return data, val, options
    size, (train, held_out) = options.pop("batch_size", None) or data.size, folds[task.fold]
    val = replace(data, size=options.get("val_batch_size") or size, subset=held_out)
    return replace(data, size=size, subset=train), val, options


def run(recipe: Recipe, task: Task) -> tuple[Task, Outcome | None]:
    """There is no outcome if the sweep is stopping."""
    if lifeline.stopping.is_set():
        return task, None
    try:
        with _torch_settings(recipe, task.threads), seeds.borrowed(torch.device("cpu")):
            trainer, (train, val, options) = join(build(recipe, task), recipe, task), data_of(recipe, task)
            seeds.seed_all(task.seed)  # lazy layers make their weights from this
            recipe.data.rewind()
            history = trainer.fit(train, val, **options)
            _refuse_longer_run(trainer, options, task)
            return task, _finished(trainer, history, task, keeps_model=recipe.run is None)
    except (BadBuild, RunError):
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
        return task, failed(recipe, task, cause, "".join(traceback.format_exception(error)))
    except SystemExit:
        if not lifeline.is_a_worker():
            raise
        lifeline.stopping.set()
        return task, None
    finally:
        print(end="", flush=True)  # a worker is ended without notice once its runs are done


def _refuse_longer_run(trainer: Trainer, options: dict[str, Any], task: Task) -> None:
    """Its figures would stand in the table for those of a shorter one."""
    for total, done in {"epochs": trainer.epoch, "steps": trainer.step}.items():
        if options.get(total) is not None and done > options[total]:
            raise RunError(
                f"The run {task.name} has already done {done} {total}, but the sweep asks for {options[total]}. "
                "Choose a new run_dir."
            )


def _finished(trainer: Trainer, history: History, task: Task, keeps_model: bool) -> Outcome:
    state, best = trainer._parts.state, trainer._parts.state.best
    if best.name is not None and history.best is None:
        raise FloatingPointError(f"{best.name} was never finite.")
    deciding = ("train/loss", 1) if best.name is None else (best.name, best.sign)
    entry = task.entry(record=history.best or history.records[-1], deciding=deciding)
    outcome = Outcome(entry, zlib.compress(json.dumps(history.records).encode()), has_best=best.name is not None)
    if keeps_model:
        weights = state.copy_model() if best.weights is None else (best.weights, best.rest)
        outcome.model = pickle.dumps((weights, state.batch_form, state.classes, trainer._parts.script.job.headings))
    return outcome


def failed(recipe: Recipe, task: Task, cause: str, details: str = "") -> Outcome:
    """The run's folder says so too, even if `fit` never got as far as to make it. A finished run stays finished."""
    if (where := place(recipe, task)) is not None:
        folder = Folder(where.path)
        with folder.held():
            blank = {
                "plan": {"compiled": False, "reason": ""},
                "best": {"name": None, "mode": "min", "records before": 0},
            }
            failure = {"state": "failed", "reason": cause, "sweep": _tag(recipe, task)}
            if folder.status.get("state") != "finished":
                folder.report(**blank | folder.status | failure)
    return Outcome(task.entry(state="failed", error=cause), traceback=details)


def restored(recipe: Recipe, task: Task, outcome: Outcome) -> Trainer:
    """A trainer with a finished run's best weights, or its last if it had no validation."""
    trainer = build(recipe, task)
    if outcome.model is not None:
        state, job = trainer._parts.state, trainer._parts.script.job
        weights, state.earlier_form, state.classes[:], job.headings = pickle.loads(outcome.model)
        state.load_model(*weights)
    elif (where := place(recipe, task)) is not None and not outcome.has_best:
        trainer.load(where.path)
    else:
        join(trainer, recipe, task).load_best()
    return trainer


@contextmanager
def _torch_settings(recipe: Recipe, threads: int) -> Iterator[None]:
    def use(dtype: torch.dtype, precision: str, threads: int) -> None:
        torch.set_default_dtype(dtype)
        torch.set_float32_matmul_precision(precision)
        torch.set_num_threads(threads)

    before = torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.get_num_threads()
    use(recipe.default_dtype, recipe.matmul_precision, threads)
    try:
        yield
    finally:
        use(*before)

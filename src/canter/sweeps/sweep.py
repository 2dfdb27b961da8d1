"""`canter.sweep`: checks the arguments, plans the runs, and shows how far they are."""

import inspect
import math
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import joblib
import torch

from canter import display
from canter.arguments import FitArguments
from canter.core.errors import RunError, check_counts
from canter.core.progress import Progress
from canter.core.tensors import is_set
from canter.data import cached, classes, is_rows, needs_cache
from canter.data.options import Batches, Splits
from canter.display import counting
from canter.history.records import History
from canter.history.wording import duration
from canter.runs import files, job
from canter.runs.folder import Run
from canter.sweeps import folds as folding
from canter.sweeps import grid as grids
from canter.sweeps import task as tasks
from canter.sweeps.parcel import Parcel
from canter.sweeps.result import SweepResult
from canter.sweeps.task import BadBuild, Recipe, Task
from canter.sweeps.workers import results
from canter.trainer import Trainer

_LARGE = 4_000_000  # parameters, from which a model has all the cores to itself
_SETTINGS_OF_FIT = ("batch_size", "epochs", "steps")
_SHOWN_FAILURES = 5


def sweep(
    build: Callable[..., Trainer],
    data: Any,
    val: Any = None,
    *,
    grid: Any = None,
    folds: Any = None,
    seeds: Any = 1,
    workers: int | str = "auto",
    run_dir: str | PathLike[str] | Run | None = None,
    **fit: Any,
) -> SweepResult:
    """Train `build(**settings)`, which returns a new `Trainer`, for each setting, fold and seed.

    grid      A dict of lists, or a list of dicts. `batch_size`, `epochs` and `steps` in it go to `fit`.
    folds     A number, a scikit-learn splitter, or a list of pairs (rows to train on, rows to hold out).
    seeds     How many, counted from 0, or a list of them.
    workers   Processes. "auto" gives a small model one for each core, and a large one all the cores in turn.
    run_dir   A folder, or a `canter.Run`, in which each run gets its own. With it the sweep resumes.
    fit       The arguments of `Trainer.fit`, and `progress`, which by default is as the trainers have it.
    """
    settings, seeds, shows = grids.expand(grid), grids.seeds_of(seeds), fit.pop("progress", None)
    _check(build, data, val, folds, workers, fit, settings)
    _fill_caches(data, val, shows is not False)
    pairs, rows = None, 0
    if folds is not None:
        data = data if isinstance(data, Batches) else Batches(data, 1)  # each run sets the size
        pairs, rows = folding.of(folds, data)
    numbers: list[Any] = [None] if pairs is None else list(range(len(pairs)))
    if len(settings) * len(numbers) * len(seeds) > grids.MOST_RUNS:
        raise ValueError(f"A sweep may have up to {grids.MOST_RUNS:,} runs.")
    recipe = Recipe(build, Parcel((data, val, pairs)), fit, _folder(run_dir), len(numbers) * len(seeds), rows)

    firsts, are_shown = _plan(recipe, [_task(build, at, each, seeds[0]) for at, each in enumerate(settings)])
    planned = [replace(first, fold=fold, seed=seed) for first in firsts for fold in numbers for seed in seeds]
    return _run(recipe, planned, None if workers == "auto" else int(workers), are_shown if shows is None else shows)


def _check(
    build: Any, data: Any, val: Any, folds: Any, workers: Any, fit: dict[str, Any], settings: list[dict[str, Any]]
) -> None:
    if not callable(build):
        raise TypeError(
            f"build must be a function that returns a new canter.Trainer, but it is a {type(build).__name__}."
        )
    check_counts(workers=None if workers == "auto" else workers)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("A sweep starts its own workers. Run it as one process, without torchrun.")
    if fit.keys() & {"optimizer", "schedule"}:
        raise ValueError("Each run needs an optimizer and a schedule of its own. Give them to the Trainer, in build.")
    if folds is not None and val is not None:
        raise ValueError("With folds, each run validates on the rows that it holds out. Leave out val.")
    if folds is not None and not (is_rows(data) or isinstance(data, Batches)):
        raise TypeError(f"folds needs rows: arrays, a Dataset or canter.Batches. The data is a {type(data).__name__}.")
    if any(iter(each) is each for each in (data, val) if hasattr(each, "__next__")):
        raise TypeError("The first run would use up a generator. Pass a function that returns a new one.")
    for each in settings:
        of_fit = {name: each[name] for name in _SETTINGS_OF_FIT if name in each}
        if twice := of_fit.keys() & fit.keys():
            raise ValueError(f"{twice.pop()} is both in the grid and an argument of the sweep.")
        arguments = FitArguments.of(data, data if folds is not None else val, fit | of_fit, list(_parameters(Trainer)))
        if is_rows(data) and arguments.batch_size is None:
            raise ValueError("The data is rows (arrays or a Dataset), so the sweep needs batch_size=.")
        try:
            inspect.signature(build).bind(**_task(build, 0, each, 0).for_build)
        except TypeError as error:
            raise TypeError(f"build cannot be called with the settings {each}: {error}.") from None


def _fill_caches(data: Any, val: Any, shows: bool) -> None:
    """Once, here. The workers then share them."""
    for each in (data, *(val.sets.values() if isinstance(val, Splits) else [val])):
        if isinstance(each, Batches) and needs_cache(each):
            rows = classes.numbered_as(each.rows, classes.of(data))
            cached(each, rows, partial(counting.caching, shows=shows), processes=1)


def _parameters(function: Any) -> Any:
    return inspect.signature(function).parameters


def _task(build: Any, at: int, settings: dict[str, Any], seed: int) -> Task:
    for_fit = {name: settings[name] for name in _SETTINGS_OF_FIT if name in settings}
    for_build = {name: value for name, value in settings.items() if name not in for_fit or name in _parameters(build)}
    return Task(at, settings, for_build, for_fit, None, seed)


def _folder(run_dir: Any) -> Run | None:
    if run_dir is None:
        return None
    run = run_dir if isinstance(run_dir, Run) else Run(run_dir)
    path = Path(run.path).expanduser().absolute()
    if path.is_file() or (path / files.STATUS).exists():
        raise RunError(f"{path} is a file, or holds a single run. A sweep needs a folder of its own.")
    return replace(run, path=path)


def _plan(recipe: Recipe, firsts: list[Task]) -> tuple[list[Task], bool]:
    """Builds each setting once, to learn its threads and how many runs can share its graphs.

    Neither depends on the number of workers, which therefore changes no bit. Also says if the trainers show progress.
    """
    found: list[tuple[bool, str]] = []
    shows, repeat = True, True
    for task in firsts:
        try:
            trainer = tasks.build(recipe, task)
            if repeat:  # a worker gets its own copy of whatever build closes over, and so could not tell
                tasks.build(recipe, task)
        except BadBuild:
            raise
        except Exception:  # each of its runs will fail so, and be recorded
            found.append((False, ""))
            continue
        size = sum(p.numel() for p in trainer.model.parameters() if is_set(p))
        kind = repr([job.of_model(trainer.model), task.for_fit.get("batch_size")])
        found.append((size >= _LARGE or trainer.device.type != "cpu", kind))
        shows, repeat = trainer._parts.shows, False
    planned, alike = [], Counter(kind for _, kind in found)
    for task, (is_large, kind) in zip(firsts, found):
        threads, processes = (torch.get_num_threads(), 1) if is_large else (1, joblib.cpu_count())
        runs_alike = math.ceil(alike[kind] * recipe.runs_of_a_setting / processes)
        planned.append(replace(task, is_large=is_large, threads=threads, runs_alike=runs_alike))
    return planned, shows


def _run(recipe: Recipe, planned: list[Task], workers: int | None, shows: bool) -> SweepResult:
    result, done, began, failures = SweepResult(recipe, planned), Progress(), time.monotonic(), 0

    def facts() -> list[str]:
        words = [f"{done.step:,}/{len(planned):,} runs"]
        if 0 < done.step < len(planned):
            left = (time.monotonic() - began) * (len(planned) - done.step) / done.step
            words.append(f"{duration(left)} left")
        if failures:
            words.append(f"{failures:,} failed")
        return words

    screen = (display.choose() if shows else display.Display)(done, History(), lambda: None, facts)
    screen.total = len(planned)
    with screen.showing(), closing(results(recipe, planned, workers)) as coming:
        screen.draw()
        for task, outcome in coming:
            if outcome is None:
                continue
            result._add(task, outcome)
            done.finish_step(rows=0)
            if outcome.entry.error:
                failures += 1
                if failures <= _SHOWN_FAILURES:
                    screen.note(f"{task.name} failed: {outcome.entry.error}")
            screen.update()
    for line in (f"{len(planned):,} runs in {duration(time.monotonic() - began)}.", *repr(result).splitlines()):
        screen.note(line)
    screen.end()
    return result

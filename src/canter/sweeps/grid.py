"""A sweep's settings and seeds, and the names of its runs."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial
from numbers import Integral
from typing import Any

from canter.core.errors import check_counts
from canter.history.wording import brief
from canter.runs import job

MOST_RUNS = 100_000
_COLUMNS = ("fold", "seed", "state", "error")  # of the result


def expand(grid: Any) -> list[dict[str, Any]]:
    """Each setting, as the keywords for `build`."""
    if grid is None or isinstance(grid, Mapping):
        for name, values in (grid or {}).items():
            if isinstance(values, (str, bytes, Mapping, set)) or not isinstance(values, Iterable):
                raise TypeError(f"grid[{name!r}] must be a list of values to try, but it is {values!r}.")
        lists = grid or {}
        grid = (dict(zip(lists, values)) for values in itertools.product(*lists.values()))
    settings: list[Any] = list(itertools.islice(grid, MOST_RUNS + 1)) if isinstance(grid, Iterable) else [None]
    if not all(isinstance(each, Mapping) and all(isinstance(name, str) for name in each) for each in settings):
        raise TypeError('grid must be a dict of lists, such as {"lr": [0.1, 0.01]}, or a list of dicts.')
    if not 0 < len(settings) <= MOST_RUNS:
        raise ValueError(f"grid must give from 1 to {MOST_RUNS:,} settings. Is one of its lists empty?")
    if taken := [name for name in _COLUMNS if any(name in each for each in settings)]:
        raise ValueError(f"A setting cannot be named {taken[0]!r}: the sweep has that column. Use seeds= and folds=.")
    seen = set()
    for each in settings:
        if (name := name_of(each)) in seen:
            raise ValueError(
                f"Two settings are both {labelled(each)}. Give each once; and where they are lambdas or objects that "
                "have no names of their own, put strings in the grid and let build pick by them."
            )
        seen.add(name)
    return list(map(dict, settings))


def seeds_of(seeds: Any) -> list[int]:
    if isinstance(seeds, Integral) or not isinstance(seeds, Iterable):
        check_counts(seeds=seeds or 0)
        return list(range(seeds))
    listed = list(seeds)
    for seed in listed:
        check_counts(0, seeds=seed)
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must be a number, or a list of different seeds, but it is {listed!r}.")
    return list(map(int, listed))


def labelled(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON."""
    return {name: _label(value) for name, value in settings.items()}


def _label(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, partial) and value.args:
        return f"{job.label(value)} of {job.label(value.args)}"
    return job.label(value.item() if getattr(value, "shape", None) == () else value)


def name_of(settings: Mapping[str, Any]) -> str:
    """Safe as a file's name, and the same in any grid that has this setting."""
    labels = dict(sorted(labelled(settings).items()))
    words = ",".join(f"{name}={brief(value)}" for name, value in labels.items())
    digest = hashlib.sha256(json.dumps(labels).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9=,.+-]+', '_', words)[:80].lstrip('.')}-{digest}" if settings else "run"


def run_name(settings: Mapping[str, Any], fold: int | None, seed: int) -> str:
    return name_of(settings) + ("" if fold is None else f"-fold{fold}") + f"-seed{seed}"

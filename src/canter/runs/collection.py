"""A folder of runs, such as a sweep's, as `canter show` and `canter report` see it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.core.errors import RunError
from canter.history import ranking
from canter.history.ranking import Entry, Setting
from canter.runs import files, reader
from canter.runs.reader import RunView

_DEEPEST = 3


@dataclass
class Collection:
    path: Path
    runs: list[Entry]  # the best first
    views: dict[str, RunView]  # by name; a damaged run has none
    settings: list[Setting]  # the best first; none unless it is a sweep's folder


def run_folders(folder: Path, depth: int = _DEEPEST) -> list[Path]:
    """Those inside a folder that is not itself a run."""
    if not depth or not folder.is_dir() or (folder / files.STATUS).exists():
        return []
    inner = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    return [
        run for path in inner for run in ([path] if (path / files.STATUS).exists() else run_folders(path, depth - 1))
    ]


def read(folder: Path) -> Collection:
    views, damaged = {}, []
    for path in run_folders(folder):
        name = path.relative_to(folder).as_posix()
        try:
            views[name] = reader.read(path)
        except RunError as error:
            damaged.append(Entry({}, None, None, name, "failed", f"{type(error).__name__}: {error}"))
    is_a_sweep = bool(views) and all(view.sweep for view in views.values())
    runs = [_entry(name, view, is_a_sweep) for name, view in views.items()]
    by_setting: dict[str, Setting] = {}
    if is_a_sweep:
        planned: dict[str, int] = {}  # the runs of a setting, by the sweep's folder
        for name, view in views.items():
            planned[_parent(name)] = max(planned.get(_parent(name), 0), view.sweep["runs"])
        for run in runs:
            if len(planned) > 1:
                run.settings = {"sweep folder": _parent(run.name)} | run.settings
            key = json.dumps(run.settings, sort_keys=True)
            by_setting.setdefault(key, Setting(run.settings, [], planned[_parent(run.name)])).runs.append(run)
    return Collection(folder, ranking.by_figure(runs + damaged), views, ranking.best_first(list(by_setting.values())))


def _parent(name: str) -> str:
    return name.rpartition("/")[0] or "."


def _entry(name: str, view: RunView, is_a_sweep: bool) -> Entry:
    own = {key: value for key, value in view.settings.items() if not key.startswith("data.")}
    about: dict[str, Any] = view.sweep if is_a_sweep else {"settings": own, "fold": None, "seed": None}
    error = view.reason if view.state == "failed" else ""
    record = view.history.best or (view.history.records or [{}])[-1]
    deciding = (view.best_by, view.best_sign) if view.best_by else ("train/loss", 1)
    return Entry(about["settings"], about["fold"], about["seed"], name, view.state, error, record, deciding)

"""Many runs side by side: each setting's mean and spread, from the best to the worst."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from canter.history.records import Record
from canter.history.wording import brief, headline, is_of_validation, shown, wording_of


@dataclass
class Entry:
    """One run."""

    settings: dict[str, Any]
    fold: int | None
    seed: int | None
    name: str  # of its folder
    state: str = "finished"
    error: str = ""
    record: Record = field(default_factory=dict)  # its best, or else its last
    deciding: tuple[str, int] = ("train/loss", 1)  # the figure to rank by, with 1 if lower is better and -1 if higher


@dataclass
class Setting:
    """The runs of one setting. It has a mean only once all of them have finished."""

    settings: dict[str, Any]
    runs: list[Entry]
    planned: int

    @property
    def finished(self) -> int:
        return sum(run.state == "finished" for run in self.runs)

    def _values(self, name: str) -> list[float]:
        values = [run.record.get(name, math.nan) for run in self.runs]
        return values if self.finished >= max(self.planned, len(self.runs)) and all(map(math.isfinite, values)) else []

    def mean(self, name: str) -> float:
        return statistics.fmean(self._values(name) or [math.nan])

    def std(self, name: str) -> float:
        """Over its folds and seeds, with n − 1."""
        values = self._values(name)
        return statistics.stdev(values) if len(values) > 1 else math.nan


def deciding_figure(runs: list[Entry]) -> tuple[str, int]:
    """The one that most of the runs were judged by."""
    return statistics.mode([run.deciding for run in runs if run.record] or [("val/loss", 1)])


def place(value: float, sign: int) -> tuple[bool, float]:
    """A key to sort by. What has no figure comes last."""
    return (False, sign * value) if math.isfinite(value) else (True, 0.0)


def by_figure(runs: list[Entry]) -> list[Entry]:
    name, sign = deciding_figure(runs)
    return sorted(runs, key=lambda run: (run.state == "failed", *place(run.record.get(name, math.nan), sign)))


def best_first(settings: list[Setting]) -> list[Setting]:
    name, sign = deciding_figure([run for setting in settings for run in setting.runs])
    return sorted(settings, key=lambda setting: place(setting.mean(name), sign))


def figure_names(runs: list[Entry]) -> list[str]:
    """The deciding one, the others of validation, and then those of training."""
    deciding = deciding_figure(runs)[0]
    names = headline(dict.fromkeys([deciding, *(name for run in runs for name in run.record)]), deciding)
    return sorted(names, key=lambda name: (name != deciding, not is_of_validation(name)))


def differing(settings: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({wording_of(each.get(name)) for each in settings}) > 1]


def setting_rows(ranked: list[Setting]) -> list[list[str]]:
    """A table of text, heads first."""
    figures = figure_names([run for setting in ranked for run in setting.runs])
    names = differing([setting.settings for setting in ranked]) or list(ranked[0].settings)
    rows = [[*names, "runs", *figures]]
    for setting in ranked:
        planned = max(setting.planned, len(setting.runs))
        runs = str(planned) if setting.finished == planned else f"{setting.finished} of {planned}"
        cells = [_mean_and_spread(name, setting.mean(name), setting.std(name)) for name in figures]
        rows.append([*(brief(setting.settings.get(name)) for name in names), runs, *cells])
    return rows


def _mean_and_spread(name: str, mean: float, spread: float) -> str:
    if math.isnan(mean):
        return ""
    return shown(name, mean) + ("" if math.isnan(spread) else f" ±{shown(name, spread)}")


def remarks(runs: list[Entry]) -> list[str]:
    """On the runs that failed: a line for each of the commonest errors."""
    by_error: dict[str, list[Entry]] = {}
    for run in runs:
        if run.state == "failed":
            by_error.setdefault(run.error.partition(":")[0], []).append(run)
    if not by_error:
        return []
    failed = sum(map(len, by_error.values()))
    lines = [f"{failed} of {len(runs)} runs failed. A setting with a failed run is not ranked."]
    for first, *others in sorted(by_error.values(), key=len, reverse=True)[:3]:
        lines.append(f"{first.name}{f' and {len(others)} more' if others else ''}: {first.error}")
    return lines

"""The page about a folder of runs: a row for each, and the deciding figure against each setting."""

import math
from html import escape
from typing import Any

import numpy as np

from canter.history import curves, ranking
from canter.history.ranking import Entry
from canter.history.wording import brief, wording_of
from canter.report import page, summary
from canter.runs.collection import Collection

_MOST_CURVES, _MOST_PANELS, _MOST_SETTINGS, _MOST_TICKS, _MOST_POINTS = 6, 3, 12, 12, 200
_WIDEST_RANGE, _FAR = 1e8, 10
_BLUE = "#2a6fb0"


def render(found: Collection) -> str:
    parts = [f"<p>{escape(line)}</p>" for line in (summary.states(found), *ranking.remarks(found.runs))]
    parts += [_against_settings(found), _curves(found)]
    if found.settings:
        rows = ranking.setting_rows(found.settings)
        parts += [
            "<h2>Settings</h2><p>The mean and the standard deviation over folds and seeds.</p>",
            _long_table(rows),
        ]
    parts += ["<h2>Runs</h2><p>The figures of each run's best record.</p>", _long_table(summary.run_rows(found)[0])]
    return page.document(str(found.path), "".join(parts))


def _long_table(rows: list[list[str]]) -> str:
    return f'<div class="long">{page.table(rows, kind="figures")}</div>'


def _groups(found: Collection) -> list[list[Entry]]:
    """The runs of each ranked setting, the best first. Outside a sweep, runs that differ only in their seed."""
    name = ranking.deciding_figure(found.runs)[0]
    if found.settings:
        return [setting.runs for setting in found.settings if math.isfinite(setting.mean(name))]
    groups: dict[str, list[Entry]] = {}
    for run in found.runs:
        if run.state != "failed" and math.isfinite(run.record.get(name, math.nan)):
            groups.setdefault(wording_of(run.settings | {"seed": None}), []).append(run)
    return list(groups.values())


def _against_settings(found: Collection) -> str:
    (name, sign), groups, charts = ranking.deciding_figure(found.runs), _groups(found), []
    for setting in _varied(groups)[:_MOST_SETTINGS]:
        by_value: dict[str, list[list[Entry]]] = {}
        for runs in groups:
            by_value.setdefault(wording_of(runs[0].settings.get(setting)), []).append(runs)
        figure, (axes,) = curves.new_figure(1)
        places = _along_axis(axes, [each[0][0].settings.get(setting) for each in by_value.values()])
        band = []
        for place, with_value in zip(places, by_value.values()):
            scores = [[run.record[name] for run in runs] for runs in with_value]
            everyone, best = np.concatenate(scores), min(scores, key=lambda each: sign * np.mean(each))
            axes.plot([place] * len(everyone), everyone, ".", color="#9aa5b1", markersize=4)
            band.append((place, min(best), np.mean(best), max(best)))
        x, low, mean, high = zip(*sorted(band))
        axes.fill_between(x, low, high, color=_BLUE, alpha=0.2, linewidth=0)
        axes.plot(x, mean, "o-", color=_BLUE, markersize=4)
        _leave_out_the_far(axes, [run.record[name] for runs in groups for run in runs])
        charts.append(page.chart(f"{name} by {setting}", figure))
    note = (
        "A dot for each run, but for those far off. The line is the best setting that has this value, and the band "
        "spans its runs."
    )
    return f'<h2>By setting</h2><p>{note}</p><div class="charts">{"".join(charts)}</div>' if charts else ""


def _leave_out_the_far(axes: Any, values: list[float]) -> None:
    """A run that has all but diverged would press the rest into one line."""
    low, high = np.quantile(values, [0.25, 0.75])
    near = [value for value in values if low - _FAR * (high - low) <= value <= high + _FAR * (high - low)]
    if len(near) < len(values) and (margin := (max(near) - min(near)) / 20):
        axes.set_ylim(min(near) - margin, max(near) + margin)


def _varied(groups: list[list[Entry]]) -> list[str]:
    return [name for name in summary.telling([runs[0].settings for runs in groups]) if name != "seed"]


def _along_axis(axes: Any, values: list[Any]) -> list[float]:
    """Where each value stands: numbers to scale where that can be read, and otherwise one after another."""
    labels = list(map(brief, values))
    are_numbers = all(type(value) in (int, float) for value in values)
    is_to_scale = are_numbers and (min(values) <= 0 or max(values) <= _WIDEST_RANGE * min(values))
    keys = values if are_numbers else labels
    places = [float(key if is_to_scale else sorted(keys).index(key)) for key in keys]
    if is_to_scale and 0 < 8 * min(values) <= max(values):
        axes.set_xscale("log")
    if len(values) <= _MOST_TICKS:
        slant = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 30 else {}
        axes.set_xticks(places, [label[:24] for label in labels], parse_math=False, **slant)
        axes.minorticks_off()
    return places


def _curves(found: Collection) -> str:
    groups, charts = _groups(found), []
    names, shown = _varied(groups), groups[:_MOST_CURVES]
    for name in ranking.figure_names(found.runs)[:_MOST_PANELS] if shown else ():
        figure, (axes,) = curves.new_figure(1)
        for at, runs in enumerate(shown):
            _band(axes, [found.views[run.name].history.records for run in runs], name, f"C{at}")
        axes.set_xlabel("step")
        charts.append(page.chart(name, figure))
    labels = [", ".join(f"{name}={brief(runs[0].settings.get(name))}" for name in names) for runs in shown]
    key = "<br>".join(page.swatch(f"C{at}", label or shown[at][0].name) for at, label in enumerate(labels))
    note = "The best settings: the mean of their runs, in a band from the lowest to the highest."
    return f'<h2>Curves</h2><p>{note}</p><p>{key}</p><div class="charts">{"".join(charts)}</div>' if charts else ""


def _band(axes: Any, histories: list[list[dict[str, float]]], name: str, colour: str) -> None:
    """Over the steps that all the runs reached."""
    lines = [[(r["step"], r[name]) for r in records if math.isfinite(r.get(name, math.nan))] for records in histories]
    if not all(lines):
        return
    steps = [step for step, _ in min(lines, key=lambda line: line[-1][0])]
    steps = steps[:: math.ceil(len(steps) / _MOST_POINTS)]
    values = np.array([np.interp(steps, *np.array(line).T) for line in lines])
    axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
    axes.plot(steps, values.mean(0), color=colour, marker="o" if len(steps) <= 12 else "", markersize=3)

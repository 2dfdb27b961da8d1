"""Draws a history with matplotlib."""

import io
import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure

from canter.history.wording import splits

_MOST_POINTS = 400
_TRAINING, _SPLITS = "#2a6fb0", ("#d9701a", "#3b9c55", "#b0427f", "#7a5cc0", "#8a6d3b")


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows it without pyplot having been set up."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def new_figure(panels: int) -> tuple[Figure, list[Any]]:
    columns = min(panels, 3)
    rows = math.ceil(panels / columns)
    figure = _Figure(figsize=(4.4 * columns, 3 * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, at + 1) for at in range(panels)]
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25)
    return figure, axes


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """The lowest and highest point of each stretch, so that no spike is lost."""
    span = math.ceil(2 * len(points) / _MOST_POINTS)
    if span <= 2:
        return points
    stretches = (points[start : start + span] for start in range(0, len(points), span))
    kept = {pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)}
    return sorted({points[0], *kept, points[-1]})


def draw(axes: Any, records: list[dict[str, float]], panel: str, colour: str | None = None) -> None:
    """One figure's curves. With a `colour`, training is dashed, validation solid, and any later split dotted."""
    sets = splits(dict.fromkeys(name for record in records for name in record))
    colours = {"": "#555555", "train": _TRAINING} | dict(zip(sets, cycle(_SPLITS)))
    for side, own_colour in colours.items():
        name = f"{side}/{panel}" if side else panel
        points = [(r["step"], r[name]) for r in records if math.isfinite(r.get(name, math.nan))]
        if points:
            line = "-" if not colour else "--" if side == "train" else ":" if side in sets[1:] else "-"
            style = {"color": colour or own_colour, "linestyle": line, "marker": "o" if len(points) <= 30 else ""}
            axes.plot(*zip(*_thinned(points)), markersize=3, label=side, **style)
    axes.set_xlabel("step")


def add_legend(axes: Any) -> None:
    """Labels are the user's names, which are no formulas."""
    for text in axes.legend(axes.lines, [line.get_label() for line in axes.lines], frameon=False).get_texts():
        text.set_parse_math(False)


def plot(records: list[dict[str, float]], panels: Sequence[str]) -> Figure:
    figure, axes = new_figure(len(panels))
    for each, name in zip(axes, panels):
        draw(each, records, name)
        each.set_title(name, parse_math=False)
        if len(each.lines) > 1:
            add_legend(each)
    return figure

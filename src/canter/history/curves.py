"""Draws a history with matplotlib."""

import io
import math
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

_MOST_POINTS = 400
COLOURS = {"train": "#2a6fb0", "val": "#d9701a"}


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
    """One figure's curves. With a `colour`, training is dashed and validation solid."""
    for side, name in (("", panel), ("train", f"train/{panel}"), ("val", f"val/{panel}")):
        points = [(r["step"], r[name]) for r in records if math.isfinite(r.get(name, math.nan))]
        if points:
            style = {
                "color": colour or COLOURS.get(side, "#555555"),
                "linestyle": "--" if colour and side == "train" else "-",
            }
            marker = "o" if len(points) <= 30 else ""
            axes.plot(*zip(*_thinned(points)), marker=marker, markersize=3, label=side, **style)
    axes.set_xlabel("step")


def plot(records: list[dict[str, float]], panels: Sequence[str]) -> Figure:
    figure, axes = new_figure(len(panels))
    for each, name in zip(axes, panels):
        draw(each, records, name)
        each.set_title(name, parse_math=False)
        if len(each.lines) > 1:
            each.legend(frameon=False)
    return figure

"""Draws docs/speed.png from the first table in docs/speed.md: python -m bench.chart"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
BARS = {"canter": "#2a6fb0", "keras": "#d9701a", "tuned": "#8a939c", "lightning": "#c8ced4"}
LABELS = {"keras": "Keras on JAX", "tuned": "a tuned loop", "lightning": "Lightning"}

table = next(block for block in (DOCS / "speed.md").read_text("utf-8").split("\n\n") if block.startswith("|"))
heads, _, *rows, _ = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
figure = Figure(figsize=(11, 3.4), layout="constrained")
axes = figure.add_subplot()
for at, (name, colour) in enumerate(BARS.items()):
    speeds = [float(row[heads.index("plain")]) / float(row[heads.index(name)]) for row in rows]
    bars = axes.bar(np.arange(len(rows)) + (at - 1.5) / 5, speeds, 0.2, color=colour, label=LABELS.get(name, name))
    if name == "canter":
        axes.bar_label(bars, fmt="%.1f")
axes.axhline(1, color="black", linewidth=0.6)
axes.set(xticks=range(len(rows)), xticklabels=[row[0] for row in rows], ylabel="times the plain loop's speed")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False, ncols=4)
figure.savefig(DOCS / "speed.png", dpi=110)

"""`canter report`: one HTML page that needs nothing else."""

import base64
import io
import warnings
from html import escape
from importlib.resources import files
from typing import Any

import matplotlib
import numpy as np

from canter.history import curves
from canter.history.confusion import Confusion
from canter.history.wording import counted, duration, is_of_validation
from canter.report import summary
from canter.runs.reader import RunView, setting_rows

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_OF_STEPS = {"lr": "learning rate", "grad_norm": "gradient norm"}
_MOST_CHARTS, _MOST_CLASSES, _MOST_CELLS = 18, 20, 200


def table(rows: list[list[str]], heads: bool = True, kind: str = "") -> str:
    def line(row: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"

    lines = [line(row, "th" if heads and not at else "td") for at, row in enumerate(rows)]
    return f'<div class="scroll"><table class="{kind}">{"".join(lines)}</table></div>'


def chart(title: str, figure: Any) -> str:
    """As an image, nothing in a drawing can act on the page."""
    drawing = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore"):  # of glyphs
        figure.savefig(drawing, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"
    return f'<figure><figcaption>{escape(title)}</figcaption><img alt="{escape(title)}" src="{source}"></figure>'


def swatch(colour: str, label: str) -> str:
    return f'<span style="color:{matplotlib.colors.to_hex(colour)}">■</span> {escape(label)}'


def _curves(runs: list[RunView]) -> str:
    names = list(dict.fromkeys(name for run in runs for name in run.history.panels()))
    rates = list(dict.fromkeys(name for run in runs for name in run.history if name.partition("/")[0] in _OF_STEPS))
    colours = [None] if len(runs) == 1 else [f"C{at}" for at in range(len(runs))]
    charts = []
    for name in names[:_MOST_CHARTS] + rates[:4]:
        figure, (axes,) = curves.new_figure(1)
        for run, colour in zip(runs, colours):
            curves.draw(axes, run.history.records, name, colour)
        if len(runs) == 1 and len(axes.lines) > 1:
            curves.add_legend(axes)
        kind = name.partition("/")[0]
        charts.append(chart(_OF_STEPS[kind] + name.removeprefix(kind) if name in rates else name, figure))
    key = " &ensp;".join(swatch(colour, str(run.path)) for run, colour in zip(runs, colours) if colour)
    notes = f"<p>{key} Dashed: training. Solid: validation.</p>" if key else ""
    notes += f"<p>The first {_MOST_CHARTS} of {len(names)} figures.</p>" if len(names) > _MOST_CHARTS else ""
    return f'<h2>Curves</h2>{notes}<div class="charts">{"".join(charts)}</div>' if charts else ""


def _cell(count: float, share: float) -> str:
    style = f"background:rgba(42,111,176,{share**0.6:.2f}){';color:#fff' * int(share > 0.5)}"
    return f'<td style="{style}">{counted(count) if count else ""}</td>'


def _confusion(name: str, matrix: Confusion) -> str:
    counts, classes = np.array(matrix.counts), len(matrix.names)
    shares = counts / counts.sum(1, keepdims=True).clip(1e-300)
    if classes <= _MOST_CLASSES:
        tag = "span" if max(map(len, matrix.names)) > 2 else "div"  # long names stand on end
        lines = [
            "<tr><th></th>" + "".join(f'<th class="up"><{tag}>{escape(n)}</{tag}></th>' for n in matrix.names) + "</tr>"
        ]
        for label, row, weights in zip(matrix.names, matrix.counts, shares):
            cells = map(_cell, row, weights)
            lines.append(f"<tr><th>{escape(label)}</th>{''.join(cells)}</tr>")
        picture = f'<div class="scroll"><table class="matrix">{"".join(lines)}</table></div>'
    else:
        edges = np.arange(0, classes, -(-classes // _MOST_CELLS))
        blocks = np.add.reduceat(np.add.reduceat(counts, edges, 0), edges, 1)
        figure, (axes,) = curves.new_figure(1)
        image = np.sqrt(blocks / blocks.sum(1, keepdims=True).clip(1e-300))
        axes.imshow(image, cmap="Blues", interpolation="none", extent=(0, classes, classes, 0))
        axes.grid(False)
        picture = f'<div class="charts">{chart(f"{classes:,} classes", figure)}</div>'
    per_class = list(zip(matrix.names, matrix.support, matrix.recall, matrix.precision, matrix.f1, matrix.iou))
    if classes > _MOST_CLASSES:
        per_class = sorted((row for row in per_class if row[1]), key=lambda row: row[2])[:_MOST_CLASSES]
    rows = [[label, counted(support), *(f"{x:.3f}" for x in figures)] for label, support, *figures in per_class]
    rows.append(["average", "", *(f"{x:.3f}" for x in matrix.averages.values())])
    heads = ["class" if classes <= _MOST_CLASSES else "lowest recall", "rows", "recall", "precision", "F1", "IoU"]
    figures_table = table([heads, *rows], kind="figures named")
    return (
        f"<h3>Confusion matrix: {escape(name)}</h3><p>Rows are targets and columns are predictions, at the last save. "
        f'Accuracy {matrix.accuracy:.4f}.</p><div class="pair">{picture}{figures_table}</div>'
    )


def _time(run: RunView) -> str:
    parts = {"compiling": run.time("compile"), "checking graphs": run.time("check")}
    parts |= {"waiting for data": run.time("data")}
    parts |= {part: run.time(part) for part in ("forward", "backward", "update")}
    parts["the rest" if run.time("forward") else "steps"] = max(0.0, run.time("train") - sum(parts.values()))
    parts["validation"] = run.time("val")
    total = sum(parts.values())
    bars = "".join(
        f'<tr><td>{part}</td><td>{duration(seconds)}</td><td>{seconds / total:.0%}</td><td class="bar">'
        f'<div style="width:{100 * seconds / total:.1f}%"></div></td></tr>'
        for part, seconds in parts.items()
        if seconds > 0
    )
    return f'<h3>Where the time went</h3><table class="figures named">{bars}</table>' if bars else ""


def _details(run: RunView, alone: bool) -> str:
    parts = [] if alone else [f"<h2>{escape(str(run.path))}</h2>", table(summary.facts(run), heads=False)]
    validated = any(is_of_validation(name) for name in run.tables)
    parts += [_confusion(name, t) for name, t in run.tables.items() if is_of_validation(name) or not validated]
    parts.append(_time(run))
    if run.history.records:
        parts += ["<h3>Last records</h3>", table(run.history.rows(12), kind="figures")]
    versions = [[str(name), str(value)] for name, value in run.versions.items()]
    layers = [[name[6:], str(text)] for name, text in run.settings.items() if name.startswith("model.")]
    model = f"<details><summary>The model's layers</summary>{table(layers, heads=False)}</details>"
    settings = f"<div><h3>Settings</h3>{table(setting_rows([run]), heads=False)}{model}</div>"
    return (
        "".join(parts) + f'<div class="pair">{settings}<div><h3>Versions</h3>{table(versions, heads=False)}</div></div>'
    )


def render(runs: list[RunView]) -> str:
    alone = len(runs) == 1
    if alone:
        top = table(summary.facts(runs[0]), heads=False)
    else:
        figures, settings = summary.comparison(runs), setting_rows(runs)
        top = table(figures, kind="figures named")
        top += "<h3>Settings that differ</h3>" + table([figures[0], *settings]) if settings else ""
    body = top + _curves(runs) + "".join(_details(run, alone) for run in runs)
    return document(str(runs[0].path) if alone else f"{len(runs)} runs", body)


def document(title: str, body: str) -> str:
    """`body` is HTML, and `title` is text."""
    title, style = escape(title), files(__package__).joinpath("page.css").read_text("utf-8")
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>canter: {title}</title><style>{style}</style></head>"
        f"<body><h1>{title}</h1>{body}</body></html>"
    )

"""`canter show`."""

import shutil
import textwrap

from canter.history.wording import printable
from canter.report import summary
from canter.runs.reader import RunView, setting_rows

_SHOWN_SAVES = 5


def _table(rows: list[list[str]], labelled: bool) -> list[str]:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    align = str.ljust if labelled else str.rjust
    return ["  ".join(map(align, row, widths)).rstrip() for row in rows]


def _wrapped(rows: list[list[str]]) -> list[str]:
    width = max(30, shutil.get_terminal_size((200, 0)).columns - 1)
    return [
        textwrap.fill(printable(text), width, initial_indent=f"{label:<7}", subsequent_indent=" " * 7)
        for label, text in rows
    ]


def one(run: RunView) -> str:
    lines = _wrapped([["run", str(run.path)], *summary.facts(run)])
    if run.history.records:
        rows = run.history.rows(20)
        while len(_table(rows, False)[0]) + 3 > shutil.get_terminal_size((200, 0)).columns and (
            spare := [
                at for at, name in enumerate(rows[0]) if name.startswith(("lr", "train/")) and name != "train/loss"
            ]
        ):
            rows = [row[: spare[-1]] + row[spare[-1] + 1 :] for row in rows]
        left_out = len(run.history.records) - len(rows) + 1
        lines += ["", *_table(rows, labelled=False)]
        lines += [f"({left_out:,} earlier records are in --json)"] if left_out else []
    if run.saves:
        lines += ["", f"saves ({len(run.saves)})"]
        lines += _table(
            [[f"step {save.step:,}", save.time, save.path.name] for save in run.saves[-_SHOWN_SAVES:]], True
        )
    return "\n".join(lines)


def several(runs: list[RunView]) -> str:
    figures, settings = summary.comparison(runs), setting_rows(runs)
    lines = _table(figures + settings, labelled=True)
    lines.insert(len(figures), "\nSettings that differ" if settings else "\nThe settings are the same.")
    return "\n".join(lines)

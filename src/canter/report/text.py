"""`canter show`."""

from canter.history import ranking, tables
from canter.report import summary
from canter.runs.collection import Collection
from canter.runs.reader import RunView, setting_rows

_SHOWN_SAVES = 5


def one(run: RunView) -> str:
    lines = [tables.wrapped(text, f"{label:<7}") for label, text in [["run", str(run.path)], *summary.facts(run)]]
    if run.history.records:
        rows = run.history.rows(20)
        while len(tables.aligned(rows)[0]) + 2 > tables.screen_width() and (
            spare := [
                at for at, name in enumerate(rows[0]) if name.startswith(("lr", "train/")) and name != "train/loss"
            ]
        ):
            rows = [row[: spare[-1]] + row[spare[-1] + 1 :] for row in rows]
        left_out = len(run.history.records) - len(rows) + 1
        lines += ["", *tables.aligned(rows)]
        lines += [f"({left_out:,} earlier records are in --json)"] if left_out else []
    if run.saves:
        lines += ["", f"saves ({len(run.saves)})"]
        lines += tables.aligned(
            [[f"step {save.step:,}", save.time, save.path.name] for save in run.saves[-_SHOWN_SAVES:]], left=3
        )
    return "\n".join(lines)


def several(runs: list[RunView]) -> str:
    figures, settings = summary.comparison(runs), setting_rows(runs)
    lines = tables.aligned(figures + settings, left=1 + len(runs))
    lines.insert(len(figures), "\nSettings that differ" if settings else "\nThe settings are the same.")
    return "\n".join(lines)


def many(found: Collection) -> str:
    lines = [
        tables.wrapped(f"{found.path}: {summary.states(found)}"),
        *map(tables.wrapped, ranking.remarks(found.runs)),
    ]
    if any(len(setting.runs) > 1 for setting in found.settings):
        rows = ranking.setting_rows(found.settings)
        lines += ["", *tables.fitted(rows, needed=rows[0].index(ranking.deciding_figure(found.runs)[0]) + 1)]
    rows, needed = summary.run_rows(found)
    return "\n".join([*lines, "", *tables.fitted(rows, needed, left=rows[0][0] == "run")])

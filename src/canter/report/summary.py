"""What both the terminal and the page say about runs, as rows of text."""

from collections import Counter
from typing import Any

from canter.history import ranking
from canter.history.wording import brief, duration, headline, is_of_validation, shown, wording_of
from canter.runs.collection import Collection
from canter.runs.reader import RunView

_WAITING = 0.2  # the share of training time from which waiting for data is worth a word


def best(run: RunView) -> str:
    record = run.history.best
    if record is None:
        return "none"
    names = dict.fromkeys([run.best_by or "", *(name for name in headline(record) if is_of_validation(name))])
    figures = ", ".join(f"{name} {shown(name, record[name])}" for name in names)
    return f"{figures} at epoch {record['epoch']:,.0f}, step {record['step']:,.0f}"


def waiting(run: RunView) -> str | None:
    share = run.time("data") / (run.time("train") - run.time("compile") or 1)
    if share < _WAITING:
        return None
    return f"Training waited on data for {share:.0%} of its time. More workers, or arrays, would help."


def facts(run: RunView) -> list[list[str]]:
    last = run.history.records[-1] if run.history.records else {"epoch": 0, "step": 0}
    step = max([last["step"], *(save.step for save in run.saves[-1:])])
    done = f"epoch {last['epoch']:,.0f}, step {step:,.0f}, in {duration(run.time('seconds'))}"
    rows = [["state", f"{run.state}. {run.reason}".strip()], ["done", done], ["best", best(run)]]
    return [*rows, ["plan", run.plan["reason"]]] + ([["data", remark]] if (remark := waiting(run)) else [])


def comparison(runs: list[RunView]) -> list[list[str]]:
    """A column for each run, with the figures of its best record, or else its last."""
    records = [run.history.best or (run.history.records or [{}])[-1] for run in runs]
    names = ["epoch", "step", *headline(dict.fromkeys(name for record in records for name in record))]
    return [
        ["", *(str(run.path) for run in runs)],
        ["state", *(run.state for run in runs)],
        ["time", *(duration(run.time("seconds")) for run in runs)],
        ["record", *("best" if run.history.best else "last" for run in runs)],
        *([name, *(shown(name, record.get(name)) for record in records)] for name in names),
    ]


def states(found: Collection) -> str:
    counts = ", ".join(f"{count:,} {state}" for state, count in Counter(run.state for run in found.runs).most_common())
    return f"{len(found.runs):,} runs: {counts}. The best by {ranking.deciding_figure(found.runs)[0]} come first."


def telling(settings: list[dict[str, Any]]) -> list[str]:
    """The settings that differ. Of details, such as layers, only those that tell more runs apart than the rest do."""

    def kinds(names: list[str]) -> int:
        return len({wording_of([each.get(name) for name in names]) for each in settings})

    names = ranking.differing(settings)
    chosen = [name for name in names if "." not in name]
    for name in names:
        if name not in chosen and kinds([*chosen, name]) > kinds(chosen):
            chosen.append(name)
    return chosen


def run_rows(found: Collection) -> tuple[list[list[str]], int]:
    """A row for each run, and how many columns are needed: those up to the deciding figure's."""
    runs, (deciding, *others) = found.runs, ranking.figure_names(found.runs)
    about = [run.settings | {"fold": run.fold, "seed": run.seed} if found.settings else run.settings for run in runs]
    readable = [each for run, each in zip(runs, about) if run.name in found.views]
    names = ranking.differing(readable) if found.settings else telling(readable)
    columns = {} if found.settings and len(readable) == len(runs) else {"run": [run.name for run in runs]}
    columns |= {name: [brief(each.get(name)) if name in each else "" for each in about] for name in names}
    heads, cells = list(columns), list(columns.values())
    if any(run.state != "finished" for run in runs):
        heads, cells = [*heads, "state"], [*cells, [run.state for run in runs]]
    needed = len(heads) + 1
    for name in (deciding, *others, "epoch"):
        heads, cells = [*heads, name], [*cells, [shown(name, run.record.get(name)) for run in runs]]
    times = [duration(found.views[run.name].time("seconds")) if run.name in found.views else "" for run in runs]
    return [[*heads, "time"], *map(list, zip(*cells, times))], needed

"""What both the terminal and the page say about runs, as rows of text."""

from canter.history.wording import duration, headline, is_of_validation, shown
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

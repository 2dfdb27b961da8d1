"""A run folder as `canter show` and `canter report` see it. It works on a live run, and without torch."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from canter.core.errors import RunError
from canter.history.confusion import Confusion
from canter.history.records import History
from canter.history.wording import wording_of
from canter.runs import files
from canter.runs.files import Damaged


@dataclass
class RunView:
    path: Path
    state: str  # running, finished, interrupted or failed
    reason: str
    plan: dict[str, Any]
    settings: dict[str, Any]
    versions: dict[str, Any]
    best_by: str | None
    history: History
    saves: list[files.Save]
    best_sign: int  # 1 if lower is better, -1 if higher is
    sweep: dict[str, Any]  # its settings, fold and seed, and the runs that each setting has; empty outside a sweep

    @cached_property
    def tables(self) -> dict[str, Confusion]:
        """The confusion matrices as of the newest save."""
        path = self.path / files.TABLES
        try:
            found = files.parse(files.read_bytes(path), path) if path.exists() else {}
            tables = {
                name: Confusion([list(map(_count, row)) for row in t["counts"]], list(map(str, t["names"])))
                for name, t in found.items()
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Damaged(f"{path} is damaged.") from error
        if any({len(table.names)} != {len(table.counts), *map(len, table.counts)} for table in tables.values()):
            raise Damaged(f"{path} is damaged.")
        return tables

    def time(self, part: str) -> float:
        return sum(record.get(f"time/{part}", 0.0) for record in self.history.records)

    def as_json(self) -> dict[str, Any]:
        def plain(record: dict[str, float] | None) -> Any:
            return record and {name: value if math.isfinite(value) else None for name, value in record.items()}

        fields = {name: getattr(self, name) for name in ("state", "reason", "plan", "settings", "versions", "best_by")}
        fields |= {"sweep": self.sweep} if self.sweep else {}
        saves = [{"step": save.step, "time": save.time, "path": str(save.path)} for save in self.saves]
        records = list(map(plain, self.history.records))
        return {"path": str(self.path), **fields, "best": plain(self.history.best), "history": records, "saves": saves}


def _count(value: Any) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(value)
    return value


def _is_held(folder: Path) -> bool:
    from filelock import FileLock, Timeout

    try:
        with FileLock(folder / files.LOCK, blocking=False):
            return False
    except Timeout:
        return True


def _records(path: Path) -> list[dict[str, float]]:
    lines = files.read_bytes(path).split(b"\n")[:-1] if path.exists() else []  # a live run may be in mid-line
    records = files.parse(b"[" + b",".join(line for line in lines if line.strip()) + b"]", path)
    for record in records:
        kinds = set(map(type, record.values())) if isinstance(record, dict) else {str}
        if not kinds <= {int, float, type(None)} or any(
            record.get(name) is None for name in ("step", "epoch", "time/seconds")
        ):
            raise Damaged(f"{path} is damaged: a line is not a record.")
        if type(None) in kinds:
            record.update({name: math.nan for name, value in record.items() if value is None})
    return records


def read(folder: Path) -> RunView:
    if not (folder / files.STATUS).exists():
        raise RunError(f"{folder} holds no canter run." if folder.exists() else f"{folder} does not exist.")
    status = files.read_marked(folder / files.STATUS)
    if status.get("state") == "running" and not _is_held(folder):
        status = files.read_marked(folder / files.STATUS)  # it may just have ended
        if status.get("state") == "running":
            status |= {"state": "interrupted", "reason": "Its process was killed. Run it again to resume."}
    history, saves = History(_records(folder / files.HISTORY)), files.saves(folder)
    if status.get("saved") and not saves:
        raise Damaged(f"{folder} is damaged: its saves are gone.")
    try:
        best, sign = status["best"], 1 if status["best"]["mode"] == "min" else -1
        if "records before" in best:
            judged = history.records[best["records before"] :]
        else:  # up to format 3
            judged = [record for record in history.records if record["step"] > best["since"]]
        scored = [record for record in judged if math.isfinite(record.get(best["name"], math.nan))]
        history.best = min(scored, key=lambda record: sign * record[best["name"]], default=None)
        plan = {"compiled": bool(status["plan"]["compiled"]), "reason": str(status["plan"]["reason"])}
        about = dict(status.get("settings", {})), dict(status.get("versions", {}))
        state, reason, tag = str(status["state"]), str(status["reason"]), status.get("sweep")
        sweep = {"settings": dict(tag["settings"]), "runs": int(tag["runs"])} if tag else {}
        sweep |= {key: tag[key] and int(tag[key]) for key in ("fold", "seed") if tag}
        return RunView(folder, state, reason, plan, *about, best["name"], history, saves, sign, sweep)
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{folder / files.STATUS} is damaged.") from error


def setting_rows(runs: list[RunView]) -> list[list[str]]:
    """One run's settings that are set, or those in which several runs differ."""
    rows = []
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [run.settings.get(name) for run in runs]
        unset = values[0] is None or values[0] is False or values[0] == [] or "." in name
        if any(value != values[0] for value in values) if len(runs) > 1 else not unset:
            rows.append([name, *map(wording_of, values)])
    return rows

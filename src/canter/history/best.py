"""The best record of a run, and the weights that earned it."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from canter.core.errors import check_choice
from canter.history.wording import splits

_HIGHER = {
    "accuracy", "acc", "f1", "iou", "miou", "recall", "precision", "ap", "auc", "auroc", "rocauc", "r2", "dice",
    "confusion",
}  # fmt: skip
_LOWER = {"loss", "mae", "mse", "rmse", "error", "perplexity", "nll"}


def direction(name: str, mode: str | None) -> int:
    """1 if lower is better and -1 if higher is: as `mode` says, or else as the figure's name makes plain."""
    check_choice("mode", mode, (None, "min", "max"))
    figure = name.lower().split("/", 1)[-1]  # the name of a split says nothing of it
    words = set(re.split(r"[^a-z0-9]+", figure))
    lower, higher = bool(words & _LOWER), bool(words & _HIGHER or re.search(r"top_?\d", figure))
    if mode is None and not lower and not higher:
        raise ValueError(f'Is {name!r} better when lower or higher? Say mode="min" or "max" (best_mode= in fit).')
    return 1 if mode == "min" or (mode is None and lower) else -1


def resolve(name: str, names: Iterable[str]) -> str:
    """Among figures of `Splits`, "val/" stands for the first, unless one has that name."""
    sets = splits(names)
    return sets[0] + name.removeprefix("val") if sets and "val" not in sets and name.startswith("val/") else name


def figure(record: Mapping[str, float], name: str, watcher: str) -> float:
    name = resolve(name, record)
    if name not in record:
        raise ValueError(f"{watcher} watches {name!r}, but the record has only {', '.join(record)}.")
    return record[name]


class Best:
    def __init__(self) -> None:
        self.name: str | None = None
        self.sign = 1
        self.since = 0  # this many of the history's records were scored on other data
        self.record: dict[str, float] | None = None
        self.weights: dict[str, Any] | None = None
        self.rest: dict[str, Any] | None = None  # the preprocess, the criterion and whatever else goes with them
        self.displaced: tuple[Any, Any, Any] | None = (
            None  # the best before a closing record, which may yet be withdrawn
        )

    def watch(self, name: str | None, sign: int, reset: bool, records: int) -> None:
        """Choose by this figure from now on. Another figure, or `reset`, forgets the best so far."""
        if name is not None and (reset or (name, sign) != (self.name, self.sign)):
            self.name, self.sign, self.record, self.weights, self.displaced = name, sign, None, None, None
            self.since, self.rest = records, None

    def offer(self, record: dict[str, float], copy: Callable[[], tuple[Any, Any]], closing: bool) -> None:
        """If this record is the best so far, keep it with what `copy` gives: the weights and the rest."""
        score = self.sign * record.get(self.name or "", math.nan)
        if math.isfinite(score) and (self.record is None or score < self.sign * self.record[self.name or ""]):
            self.displaced = (self.record, self.weights, self.rest) if closing else None
            self.weights = None  # free the old copy before making the new one
            self.record, (self.weights, self.rest) = record, copy()

    def reopen(self, withdraw: bool) -> None:
        """The run goes on after a closing record. If that is withdrawn, the best before it is the best again."""
        if withdraw and self.displaced is not None:
            self.record, self.weights, self.rest = self.displaced
        self.displaced = None

    def state_dict(self) -> dict[str, Any]:
        chosen = {"record": self.record, "weights": self.weights, "rest": self.rest, "displaced": self.displaced}
        return {"name": self.name, "sign": self.sign, "since": self.since} | chosen

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.name, self.sign, self.since = state["name"], state["sign"], state["since"]
        self.record, self.weights, self.rest = state["record"], state["weights"], state["rest"]
        self.displaced = state["displaced"]

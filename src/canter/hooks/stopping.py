"""Hooks that end a run."""

import logging
import math
import time
from typing import Any

from canter.core.errors import check_counts
from canter.history.best import direction, figure
from canter.history.wording import is_of_validation
from canter.hooks.base import Event, Hook

log = logging.getLogger("canter")


class EarlyStop(Hook):
    """Stop once `monitor` has not improved by more than `min_delta` for `patience` records in a row."""

    def __init__(self, monitor: str = "val/loss", patience: int = 3, mode: str | None = None, min_delta: float = 0.0):
        check_counts(0, patience=patience)
        self.monitor, self.patience, self.min_delta = monitor, patience, min_delta
        self.sign = direction(monitor, mode)
        self.best, self.waited = math.inf, 0

    def on_start(self, trainer: Any, event: Event) -> None:
        if event.new_validation:
            self.best, self.waited = math.inf, 0
        elif event.new_stage or (not event.resumed and self.waited >= max(1, self.patience)):
            self.waited = 0  # if it ended an earlier fit, this one is to train all the same
        if is_of_validation(self.monitor) and not event.validates:
            raise ValueError(f"EarlyStop watches {self.monitor!r}, but fit was given no validation data.")
        self._decide(trainer)

    def on_record(self, trainer: Any, event: Event) -> None:
        if not (event.closing or event.opening):
            score = self.sign * figure(event.record, self.monitor, "EarlyStop")
            self.best, self.waited = (score, 0) if score < self.best - self.min_delta else (self.best, self.waited + 1)
            self._decide(trainer)

    def _decide(self, trainer: Any) -> None:
        if self.waited >= max(1, self.patience):
            log.info("Stopping early: %s has not improved for %d records.", self.monitor, self.waited)
            trainer.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]


class TimeLimit(Hook):
    """End each `fit` after this many seconds. With `run_dir`, running the script again goes on from there."""

    def __init__(self, seconds: float) -> None:
        if not seconds > 0:
            raise ValueError(f"seconds must be above 0, but it is {seconds!r}.")
        self.seconds, self.deadline = seconds, math.inf
        self.trainer: Any = None

    def on_start(self, trainer: Any, event: Event) -> None:
        self.trainer, self.deadline = trainer, time.monotonic() + self.seconds

    def follow(self) -> None:
        if time.monotonic() >= self.deadline:
            self.deadline = math.inf
            log.info("Stopping at the time limit of %g s.", self.seconds)
            self.trainer.stop()

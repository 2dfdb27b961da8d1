"""Where a run stands. Other code reads these counts, and changes them only through the methods."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Interval:
    """The work since the last record."""

    steps: int = 0
    samples: int = 0
    skipped: int = 0
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass
class Progress:
    step: int = 0  # finished updates
    epoch: int = 0  # finished epochs
    attempts: int = 0  # finished and skipped updates: each has random numbers of its own
    samples: int = 0
    skips_in_a_row: int = 0
    rates: dict[str, float] = field(default_factory=dict)  # those that the last step used
    interval: Interval = field(default_factory=Interval)
    # Steps have run, and what may be due after them (validation, the end of the epoch) has not been done.
    events_pending: bool = False
    # The last record is there only because a fit ended between validations. The interval behind it is still open.
    has_closing_record: bool = False
    # The caller of `iterate` has not come back from the last record, so a resumed run yields it again.
    record_pending: bool = False
    # The fit is to validate before its first step, and has not yet.
    opening_pending: bool = False

    @property
    def needs_record(self) -> bool:
        """Whether steps have been tried since the last record."""
        return bool(self.interval.steps or self.interval.skipped) and not self.has_closing_record

    def finish_step(self, rows: int) -> None:
        self.step += 1
        self.attempts += 1
        self.samples += rows
        self.skips_in_a_row = 0
        self.interval.steps += 1
        self.interval.samples += rows

    def fail_step(self) -> None:
        self.attempts += 1
        self.skips_in_a_row += 1

    def count_skip(self) -> None:
        self.interval.skipped += 1

    def finish_epoch(self) -> None:
        self.epoch += 1

    def move_to(self, epoch: int, step: int) -> None:
        self.epoch, self.step = epoch, step

    def note_rates(self, rates: dict[str, float]) -> None:
        self.rates = rates

    def spend(self, part: str, seconds: float) -> None:
        self.interval.seconds[part] = self.interval.seconds.get(part, 0.0) + seconds

    @contextmanager
    def spending(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.spend(part, time.perf_counter() - began)

    def start_interval(self) -> None:
        self.interval = Interval()

    def set_events_pending(self, pending: bool) -> None:
        self.events_pending = pending

    def set_closing_record(self, has_one: bool) -> None:
        self.has_closing_record = has_one

    def withdraw_closing_record(self) -> None:
        self.has_closing_record = self.record_pending = False

    def set_record_pending(self, pending: bool) -> None:
        self.record_pending = pending

    def set_opening_pending(self, pending: bool) -> None:
        self.opening_pending = pending

    def state_dict(self) -> dict[str, Any]:
        interval = self.interval
        return {
            "step": self.step,
            "epoch": self.epoch,
            "attempts": self.attempts,
            "samples": self.samples,
            "streak": self.skips_in_a_row,
            "owed": self.events_pending,
            "closed": self.has_closing_record,
            "unseen": self.record_pending,
            "opening": self.opening_pending,
            "rates": self.rates,
            "window": {
                "steps": interval.steps,
                "samples": interval.samples,
                "skipped": interval.skipped,
                "seconds": interval.seconds,
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.epoch, self.attempts = state["step"], state["epoch"], state["attempts"]
        self.samples, self.skips_in_a_row, self.rates = state["samples"], state["streak"], state["rates"]
        self.events_pending, self.has_closing_record = state["owed"], state["closed"]
        self.record_pending, self.opening_pending, window = state["unseen"], state["opening"], state["window"]
        self.interval = Interval(window["steps"], window["samples"], window["skipped"], window["seconds"])

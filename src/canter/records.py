"""Makes the history's records: validates, reads off the running sums, and keeps the best weights."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from canter import best, modes
from canter.display import Display
from canter.history import Figures, History
from canter.optimizer_modes import OptimizerModes
from canter.progress import Progress, Window
from canter.runs.tree import Tree
from canter.stepper import Stepper

Record = dict[str, float]


@dataclass
class Recorder:
    tree: Tree
    optimizer_modes: OptimizerModes
    progress: Progress
    stepper: Stepper
    history: History
    best: best.Best
    display: Display
    validate: Callable[[], Figures | None] | None
    validation: Figures | None = None

    @property
    def latest(self) -> Record | None:
        return self.history.records[-1] if self.history.records else None

    @property
    def behind(self) -> bool:
        """Whether steps have been tried since the last record."""
        window = self.progress.window
        return bool(window.steps or window.skipped) and not self.progress.closed

    def measure(self, epoch_over: bool = False, closing: bool = False) -> Record | None:
        """Add a record to the history. None if a signal cut the validation short."""
        progress, recipe = self.progress, self.stepper.recipe
        self.stepper.look()
        began = time.perf_counter()
        with ExitStack() as stack:
            stack.enter_context(modes.lock(self.tree.model))
            stack.enter_context(self.optimizer_modes.evaluating())
            for tally in (self.tree.tally, self.tree.val_tally) if closing else ():
                stack.enter_context(tally.forgetting())  # a closing record may be withdrawn
            for hook in self.stepper.hooks.all:
                stack.enter_context(hook.validating())
            parts = {}
            if self.validate is not None:
                self.display.status("validating")
                self.validation = self.validate()
                self.display.status("")
                if self.validation is None:
                    return None
                parts["val"] = self.validation
                if not math.isfinite(self.validation["loss"]):
                    warnings.warn(
                        "The validation loss is not finite. Look for NaN in the validation data.", stacklevel=1
                    )
            parts = {"train": recipe.tally.figures(recipe.world, [p.learner.name for p in self.stepper.parts]), **parts}
            record: Record = {"step": progress.step, "epoch": progress.epoch + epoch_over}
            for side, figures in parts.items():
                record |= {f"{side}/{name}": value for name, value in figures.items()}
                self.history.tables |= {f"{side}/{name}": table for name, table in figures.tables.items()}
            record |= progress.rates | self._times(time.perf_counter() - began)
            if self.best.name is not None and self.best.name.rpartition("/")[2] != "loss" and self.validate is not None:
                best.figure(record, self.best.name, "The choice of the best weights")
            self.best.offer(record, self.tree.copy_model, closing)
        self.history.records.append(record)
        self.history.best = self.best.record
        progress.closed = closing
        if not closing:
            self._start_afresh()
        return record

    def _times(self, validating: float) -> Record:
        window = self.progress.window
        seconds = window.seconds | {"train": window.seconds.get("train", 0.0), "data": window.seconds.get("data", 0.0)}
        times: Record = {"skipped": window.skipped} if self.stepper.skip or self.stepper.recipe.scaler.active else {}
        times |= {
            "time/seconds": seconds["train"] + validating,
            "time/per_sample": seconds["train"] / max(1, window.samples),
        }
        times |= {f"time/{part}": spent for part, spent in seconds.items()}
        if self.validation is not None:
            times |= {"time/val": validating, "time/val_per_sample": self.validation.seconds_per_sample}
        return times

    def announce(self, record: Record) -> None:
        self.display.record(record, best=record is self.best.record)
        hooks = self.stepper.hooks
        if self.validation is not None:
            hooks.call("on_eval", figures=self.validation, record=record)
        hooks.call("on_record", record=record, closing=self.progress.closed)

    def reopen(self, withdraw: bool) -> None:
        """Before more steps: withdraw a closing record, as if the run had never stopped, or let it stand."""
        if self.progress.closed:
            self.progress.closed = False
            self.best.settle(withdraw)
            if withdraw:
                self.history.records.pop()
                self.progress.unseen = False
            else:
                self._start_afresh()
        self.history.best = self.best.record

    def _start_afresh(self) -> None:
        self.stepper.recipe.tally.clear()
        self.progress.window = Window()

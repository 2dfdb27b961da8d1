"""Makes the history's records from the running sums and the validation, and keeps the best weights."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from canter.history import best
from canter.history.records import Figures, Record
from canter.hooks.base import Hooks
from canter.losses.objective import of_phase
from canter.state import modes
from canter.state.train_state import TrainState


class Recorder:
    def __init__(self, state: TrainState, hooks: Hooks, losses: list[str], counts_skips: bool) -> None:
        """`losses` are the names of the phases."""
        self.state, self.progress, self.history, self.best = state, state.progress, state.history, state.best
        self.hooks, self.losses, self.counts_skips = hooks, losses, counts_skips
        self.validation: Figures | None = None  # behind the latest record, as `evaluate` would return it

    @property
    def latest(self) -> Record | None:
        return self.history.records[-1] if self.history.records else None

    def watch_for_best(self, name: str | None, sign: int, forget: bool) -> None:
        self.best.watch(name, sign, forget, len(self.history.records))
        self.history.best = self.best.record

    def plan_opening(self, is_wanted: bool, new_validation: bool) -> None:
        """A fit opens with a validation, unless it goes on with steps in hand or its figures are already known."""
        progress, latest = self.progress, self.latest
        is_known = latest is not None and latest["step"] == progress.step and not new_validation
        is_due = progress.opening_pending or not (is_known or progress.needs_record)
        progress.set_opening_pending(is_wanted and is_due)

    @contextmanager
    def validating(self, closing: bool) -> Iterator[None]:
        """In here the model has the weights that are to be judged, such as a moving average."""
        with ExitStack() as stack:
            stack.enter_context(modes.lock(self.state.model))
            stack.enter_context(self.state.optimizer_modes.evaluating())
            for sums in (self.state.sums, *self.state.val_sums.values()) if closing else ():
                stack.enter_context(sums.forgetting())  # a closing record may be withdrawn
            for hook in self.hooks.all:
                stack.enter_context(hook.validating())
            yield

    def add_record(self, by_split: dict[str, Figures], began: float, epoch_over: bool, closing: bool) -> Record:
        """Inside `validating`, which was entered at the time `began`. `by_split` is empty without validation data."""
        progress, self.validation = self.progress, Figures.of_splits(by_split) if by_split else None
        sides = {"train": self.state.sums.figures(self.state.world.gather, self.losses)}
        sides |= {split or "val": figures for split, figures in by_split.items()}
        if not all(math.isfinite(figures["loss"]) for figures in by_split.values()):
            warnings.warn("The validation loss is not finite. Look for NaN in the validation data.", stacklevel=1)

        record: Record = {"step": progress.step, "epoch": progress.epoch + 1 if epoch_over else progress.epoch}
        for side, figures in sides.items():
            record |= {f"{side}/{name}": value for name, value in figures.items()}
            self.history.tables |= {f"{side}/{name}": table for name, table in figures.tables.items()}
        record |= {of_phase("grad_norm", phase): norm for phase, norm in sides["train"].gradient_norms.items()}
        record |= {} if progress.opening_pending else progress.rates
        if self.counts_skips:
            record["skipped"] = progress.interval.skipped
        record |= self._times(validating=time.perf_counter() - began)

        name = self.best.name
        if name is not None and by_split and name.rpartition("/")[2] != "loss" and not progress.opening_pending:
            best.figure(record, name, "The choice of the best weights")  # raises if the record lacks it
        self.best.offer(record, self.state.copy_model, closing)
        self.history.records.append(record)
        self.history.best = self.best.record
        progress.set_closing_record(closing)
        progress.set_opening_pending(False)
        if not closing:
            self._start_interval()
        return record

    def _times(self, validating: float) -> Record:
        interval = self.progress.interval
        training = interval.seconds.get("train", 0.0)
        seconds = interval.seconds | {"train": training, "data": interval.seconds.get("data", 0.0)}
        times = {"time/seconds": training + validating, "time/per_sample": training / max(1, interval.samples)}
        times |= {f"time/{part}": spent for part, spent in seconds.items()}
        if self.validation is not None:
            times |= {"time/val": validating, "time/val_per_sample": self.validation.seconds_per_sample}
        return times

    def reopen(self, withdraw: bool) -> None:
        """Before more steps: withdraw a closing record, as if the run had never stopped, or let it stand."""
        if self.progress.has_closing_record:
            self.best.reopen(withdraw)
            if withdraw:
                self.history.records.pop()
                self.progress.withdraw_closing_record()
            else:
                self.progress.set_closing_record(False)
                self._start_interval()
        self.history.best = self.best.record

    def _start_interval(self) -> None:
        self.state.sums.clear()
        self.progress.start_interval()

"""Makes the history's records from the running sums and the validation, and keeps the best weights."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from canter.history import best
from canter.history.records import Figures, Record
from canter.hooks.base import Hooks
from canter.optim.modes import OptimizerModes
from canter.state import modes
from canter.state.train_state import TrainState


class Recorder:
    def __init__(
        self, state: TrainState, hooks: Hooks, optimizer_modes: OptimizerModes, losses: list[str], counts_skips: bool
    ) -> None:
        """`losses` are the names of the phases."""
        self.state, self.progress, self.history, self.best = state, state.progress, state.history, state.best
        self.hooks, self.optimizer_modes, self.losses, self.counts_skips = hooks, optimizer_modes, losses, counts_skips
        self.validation: Figures | None = None  # behind the latest record

    @property
    def latest(self) -> Record | None:
        return self.history.records[-1] if self.history.records else None

    def watch_for_best(self, name: str | None, sign: int, forget: bool) -> None:
        self.best.watch(name, sign, forget, self.progress.step)
        self.history.best = self.best.record

    @contextmanager
    def validating(self, closing: bool) -> Iterator[None]:
        """In here the model has the weights that are to be judged, such as a moving average."""
        with ExitStack() as stack:
            stack.enter_context(modes.lock(self.state.model))
            stack.enter_context(self.optimizer_modes.evaluating())
            for sums in (self.state.sums, self.state.val_sums) if closing else ():
                stack.enter_context(sums.forgetting())  # a closing record may be withdrawn
            for hook in self.hooks.all:
                stack.enter_context(hook.validating())
            yield

    def add_record(self, validation: Figures | None, began: float, epoch_over: bool, closing: bool) -> Record:
        """Inside `validating`, which was entered at the time `began`."""
        progress, self.validation = self.progress, validation
        sides = {"train": self.state.sums.figures(self.state.world.gather, self.losses)}
        if validation is not None:
            sides["val"] = validation
            if not math.isfinite(validation["loss"]):
                warnings.warn("The validation loss is not finite. Look for NaN in the validation data.", stacklevel=1)

        record: Record = {"step": progress.step, "epoch": progress.epoch + 1 if epoch_over else progress.epoch}
        for side, figures in sides.items():
            record |= {f"{side}/{name}": value for name, value in figures.items()}
            self.history.tables |= {f"{side}/{name}": table for name, table in figures.tables.items()}
        record |= progress.rates
        if self.counts_skips:
            record["skipped"] = progress.interval.skipped
        record |= self._times(validating=time.perf_counter() - began)

        name = self.best.name
        if name is not None and validation is not None and name.rpartition("/")[2] != "loss":
            best.figure(record, name, "The choice of the best weights")  # raises if the record lacks it
        self.best.offer(record, self.state.copy_model, closing)
        self.history.records.append(record)
        self.history.best = self.best.record
        progress.set_closing_record(closing)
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

"""Writes a run's saves, and the files in its folder that follow from them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from canter.core.tensors import is_sharded
from canter.runs import best_file, saves
from canter.runs.fits import Calls
from canter.runs.folder import Folder, Run
from canter.state import modes
from canter.state.train_state import TrainState


class RunWriter:
    """With no `run`, it does nothing."""

    def __init__(self, run: Run | None, state: TrainState, fits: Calls) -> None:
        self.state, self.fits, self.world = state, fits, state.world
        self.use_folder(run)
        self.newest: str | None = None  # the name of the newest save that this trainer wrote or loaded
        self._saved_at: tuple[Any, ...] | None = None  # where the run stood in that save, unless it has been changed
        self._published: Any = None  # the record whose weights the best file is known to hold

    def use_folder(self, run: Run | None) -> None:
        self.run, self.folder = run, Folder(run.path if run else ".")

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep other processes out of the folder."""
        self._published = None  # whoever had it meanwhile may have changed the file
        with ExitStack() as stack:
            if self.run is not None:
                self.world.lead(lambda: stack.enter_context(self.folder.held()))
            yield

    def _place(self) -> tuple[Any, ...]:
        progress, records = self.state.progress, len(self.state.history.records)
        return progress.attempts, progress.epoch, progress.events_pending, progress.has_closing_record, records

    @property
    def is_up_to_date(self) -> bool:
        """Whether the newest save holds the state as it is now."""
        return self._saved_at == self._place()

    def note_loaded(self, name: str | None, up_to_date: bool) -> None:
        self.newest, self._saved_at = name, self._place() if up_to_date else None

    def note_changed(self) -> None:
        """The state may have changed in a way that the counts do not show."""
        self._saved_at = None

    def save(self, encoded: saves.Encoded | None = None) -> None:
        """`encoded` is the state, if a copy of it was taken earlier."""
        if self.run is None:
            return
        self.write_history()
        serial, path = self.world.lead(lambda: self.folder.next_save(self.state.progress.step))
        with modes.lock(self.state.model):
            encoded = encoded or saves.encode(self.state.collect(), self.state.frozen_tensors())
            saves.write(path, encoded, self.world, serial)
        self.note_loaded(path.name, up_to_date=True)
        self.publish()
        if self.world.leads:
            self.folder.prune(self.run.keep, self.fits.kept_saves())

    def write_history(self) -> None:
        if self.run is not None and self.world.leads:
            self.folder.follow(self.state.history.records)

    def write_status(self, **fields: Any) -> None:
        if self.run is not None and self.world.leads:
            plan, best = self.state.plan, self.state.best
            self.folder.report(
                **fields,
                plan={"compiled": plan.compiled, "reason": plan.reason},
                best={"name": best.name, "mode": "min" if best.sign == 1 else "max", "records before": best.since},
            )

    def publish(self) -> None:
        """The files that others read. They follow from the newest save, so a kill here loses nothing."""
        if self.run is None or self.newest is None:
            return
        try:
            self.write_status(saved=True)
            if self.world.leads:
                self.folder.publish_tables(self.state.history.tables)
            self._publish_best(self.run.whole_best)
        except (OSError, SafetensorError) as error:
            raise OSError(f"Could not write in {self.folder.path}: {error}. Its saves are intact.") from error

    def _publish_best(self, whole: bool) -> None:
        best, path = self.state.best, self.folder.path
        record, name = best.record, best.name
        if record is None or name is None or best.weights is None or record is self._published:
            return
        # At the start of a fit the file is read, to find damage. Later it is known to be out of date.
        if self._published is not None or not self.world.lead(lambda: best_file.is_of(path, record, name, whole)):
            weights = {key: self._whole(value) for key, value in best.weights.items()}
            self.world.lead(lambda: best_file.write(path, weights, record, name, whole))
        self._published = record

    def _whole(self, value: Any) -> Tensor | None:
        if not is_sharded(value):
            return value
        whole = value.full_tensor()
        return whole.cpu() if self.world.leads else None

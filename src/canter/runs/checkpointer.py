"""When one fit saves, and what it says in the folder's status."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from canter.runs import saves
from canter.runs.writer import RunWriter

log = logging.getLogger("canter")
_SHARE = 0.012  # of a run's time that saves after records and epochs may take
_FREE = 0.06  # seconds that they may take in any run


class Checkpointer:
    def __init__(self, writer: RunWriter, wait_for_steps: Callable[[], None], yields: bool) -> None:
        """`wait_for_steps` raises if a step on a GPU has failed. With `yields`, the caller gets each record."""
        self.writer, self.run, self.state, self.progress = writer, writer.run, writer.state, writer.state.progress
        self.wait_for_steps, self.yields = wait_for_steps, yields
        self.every = self.run.every if self.run else None
        self.began = self.saved = time.monotonic()
        self.spent = self.latest_cost = 0.0  # seconds of saving
        self.saves_first = False
        self.paused: saves.Encoded | None = None  # the state at a record that is not saved, while the caller has it

    @contextmanager
    def running(
        self, finished: Callable[[], bool], about: dict[str, Any], resumed: bool, saves_first: bool
    ) -> Iterator[None]:
        """Around the fit: keeps the folder's status true, however it ends. `saves_first`: before any step."""
        writer, has_work, self.saves_first = self.writer, not finished(), saves_first
        self.progress.set_record_pending(self.progress.record_pending and self.yields and resumed)
        if has_work:
            writer.write_status(state="running", reason="", **about)
        writer.write_history()
        if not has_work:
            writer.publish()

        def report(state: str, reason: str) -> None:
            if has_work or writer.folder.status.get("state") != "finished":
                try:
                    writer.write_status(state=state, reason=reason)
                except OSError:
                    if state != "failed":  # a full disk must not hide the error that it caused
                        raise

        try:
            yield
        except BaseException as error:
            report(*_ending(error))
            raise
        stopped = "It was stopped before its total, by a hook or trainer.stop()."
        report("finished", "It reached its total." if finished() else stopped)

    def after_start(self) -> None:
        """Once the hooks have made their state: find out now, and not hours later, if some of it cannot be saved."""
        if self.run is not None:
            saves.encode({name: part.state_dict() for name, part in self.state.parts.items() if name != "fits"})
        if self.saves_first:
            self.save()

    def save_if_due(self, has_record: bool, epoch_over: bool) -> None:
        if self.run is None:
            return
        self.progress.set_record_pending(self.yields and has_record)
        if has_record:
            self.writer.write_history()
        is_asked_for = self.every and self.progress.step % self.every == 0
        if is_asked_for or ((epoch_over or has_record) and self._can_afford_a_save()):
            self.save()

    def _can_afford_a_save(self) -> bool:
        allowance = max(_FREE, _SHARE * (time.monotonic() - self.began))
        return bool(self.writer.world.greatest(self.spent + self.latest_cost <= allowance)[0])

    def is_overdue(self) -> bool:
        return self.run is not None and time.monotonic() - self.saved > 60 * self.run.minutes

    def save_at_end(self, has_record: bool) -> None:
        self.progress.set_record_pending(self.yields and has_record)
        self.save()

    def save(self, leaving: bool = False) -> None:
        self.wait_for_steps()
        began = self.saved = time.monotonic()
        paused, self.paused = self.paused, None
        if self.run is not None and not self.writer.is_up_to_date:
            self.writer.save(paused)
            self.saved = time.monotonic()
            self.latest_cost = self.saved - began
            self.spent += self.latest_cost
        if self.run is not None and leaving:
            log.info("Saved at step %d in %s. Run again to resume.", self.progress.step, self.writer.folder.path)

    def pause(self) -> None:
        """Before the caller of `iterate` gets a record. If it leaves the loop, the run is saved as it stands now."""
        if self.run is not None and not self.writer.is_up_to_date:
            self.paused = saves.encode(self.state.collect(), self.state.frozen_tensors(), copy=True)

    def go_on(self) -> None:
        """The caller has come back, and may have changed anything."""
        self.progress.set_record_pending(False)
        self.writer.note_changed()
        self.paused = None


def _ending(error: BaseException) -> tuple[str, str]:
    """The status, and its reason."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", "It was stopped by Ctrl-C."
    if isinstance(error, SystemExit):
        return "interrupted", f"It was stopped by a signal or exit (status {error.code})."
    if isinstance(error, GeneratorExit):
        return "interrupted", "The caller left the loop over iterate()."
    return "failed", f"{type(error).__name__}: {error}"[:500]

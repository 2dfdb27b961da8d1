"""When a run saves, and what else in its folder is brought up to date then."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from canter import modes
from canter.runs import best_file, saves
from canter.runs.folder import Folder, Run
from canter.runs.tree import Tree
from canter.state import is_sharded

log = logging.getLogger("canter")
_SHARE = 0.012  # of a run's time that saves at epoch ends may take
_FREE = 0.06  # seconds that they may take in any run


class Saver:
    """With no `run`, it does nothing."""

    def __init__(self, run: Run | None, tree: Tree) -> None:
        self.run, self.tree, self.world = run, tree, tree.world
        self.folder = Folder(run.path if run else ".")
        self.every = run.every if run else None
        self.known: str | None = None  # the newest save that this trainer wrote or loaded
        self.saved: tuple[Any, ...] | None = None
        self.yields = False
        self.published: Any = None  # the record whose weights the best file is known to hold
        self.paused: saves.Encoded | None = None  # the state at a record that is not saved, while the caller has it

    @contextmanager
    def holding(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.run is not None:
                self.world.lead(lambda: stack.enter_context(self.folder.held()))
            yield

    @contextmanager
    def running(self, working: bool, about: dict[str, Any], look: Any) -> Iterator[None]:
        """Keep the folder's status true, however the fit ends. `look` raises if a step on a GPU has failed."""
        self.began = self.last = time.monotonic()
        self.spent = self.latest_cost = 0.0
        self.published = None
        self.look, self.ending = look, ("finished", "It reached its total.")
        if working:
            self._report(state="running", reason="", **about)
        self._follow()
        if not working:
            self._publish()
        try:
            yield
        except (KeyboardInterrupt, SystemExit) as error:
            by = "Ctrl-C" if isinstance(error, KeyboardInterrupt) else f"a signal or exit (status {error.code})"
            self.ending = "interrupted", f"It was stopped by {by}."
            raise
        except GeneratorExit:
            self.ending = "interrupted", "The caller left the loop over iterate()."
            raise
        except Exception as error:
            self.ending = "failed", f"{type(error).__name__}: {error}"[:500]
            raise
        finally:
            if working or self.folder.status.get("state") != "finished":
                try:
                    self._report(state=self.ending[0], reason=self.ending[1])
                except OSError:
                    if self.ending[0] != "failed":  # a full disk must not hide the error that it caused
                        raise

    def _report(self, **fields: Any) -> None:
        if self.run is not None and self.world.leads:
            plan, best = self.tree.plan, self.tree.best
            self.folder.report(
                **fields,
                plan={"compiled": plan.compiled, "reason": plan.reason},
                best={"name": best.name, "mode": "min" if best.sign == 1 else "max", "since": best.since},
            )

    def _follow(self) -> None:
        if self.run is not None and self.world.leads:
            self.folder.follow(self.tree.history.records)

    def mark(self) -> tuple[Any, ...]:
        progress = self.tree.progress
        return progress.attempts, progress.epoch, progress.owed, progress.closed, len(self.tree.history.records)

    def after(self, record: Any, epoch_over: bool) -> None:
        """After a step's validation and hooks."""
        if self.run is None:
            return
        self.tree.progress.unseen = self.yields and record is not None
        if record is not None:
            self._follow()
        allowance = max(_FREE, _SHARE * (time.monotonic() - self.began))
        if (self.every and self.tree.progress.step % self.every == 0) or (
            (epoch_over or record is not None) and self.world.greatest(self.spent + self.latest_cost <= allowance)[0]
        ):
            self.save()

    def overdue(self) -> bool:
        return self.run is not None and time.monotonic() - self.last > 60 * self.run.minutes

    def save(self, leaving: bool = False) -> None:
        self._save()
        if leaving and self.run is not None:
            log.info("Saved at step %d in %s. Run again to resume.", self.tree.progress.step, self.folder.path)

    def pause(self) -> None:
        """Before the caller of `iterate` gets a record. If it leaves the loop, the run is saved as it stands now."""
        if self.run is not None and self.saved != self.mark():
            self.paused = saves.encode(self.tree.collect(), copy=True)

    def go_on(self) -> None:
        """The caller has come back, and may have changed anything."""
        self.tree.progress.unseen, self.saved, self.paused = False, None, None

    def _save(self) -> None:
        self.look()
        began = self.last = time.monotonic()
        paused, self.paused = self.paused, None
        if self.run is None or self.saved == self.mark():
            return
        self._follow()
        path = self.world.lead(lambda: self.folder.next_save(self.tree.progress.step))
        with modes.lock(self.tree.model):
            saves.write(path, paused or saves.encode(self.tree.collect()), self.world)
        self.known, self.saved = path.name, self.mark()
        self._publish()
        if self.world.leads:
            self.folder.prune(self.run.keep, self.tree.fits.kept_saves())
        self.last = time.monotonic()
        self.latest_cost = self.last - began
        self.spent += self.latest_cost

    def _publish(self) -> None:
        """The files that others read. They follow from the newest save, so a kill here loses nothing."""
        if self.run is None or self.known is None:
            return
        best = self.tree.best
        try:
            self._report(saved=True)
            if self.world.leads:
                self.folder.publish_tables(self.tree.history.tables)
            record, name, path = best.record, best.name, self.folder.path
            if record is not None and best.weights is not None and name is not None and record is not self.published:
                # At the start of a fit the file is read, to find damage. Later it is known to be out of date.
                if self.published is not None or not self.world.lead(lambda: best_file.is_of(path, record, name)):
                    weights = {key: self._whole(value) for key, value in best.weights.items()}
                    self.world.lead(lambda: best_file.write(path, weights, record, name))
                self.published = record
        except (OSError, SafetensorError) as error:
            raise OSError(f"Could not write in {self.folder.path}: {error}. Its saves are intact.") from error

    def _whole(self, value: Any) -> Tensor | None:
        if not is_sharded(value):
            return value
        whole = value.full_tensor()
        return whole.cpu() if self.world.leads else None

"""Where the user's script stands in its run.

A script that is run again calls `fit` for work that the folder already holds. Each such call puts the trainer as that
fit left it, until the script has caught up with the newest save, and training goes on.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from canter.core.errors import RunError
from canter.data.source import Source
from canter.losses.objective import setting_prefix
from canter.runs import files, job, saves
from canter.runs.fits import Call, Calls, End
from canter.runs.job import Changes, Job, Settings
from canter.runs.staging import Staging
from canter.runs.writer import RunWriter
from canter.state import stage as stages

log = logging.getLogger("canter")


@dataclass(frozen=True)
class Place:
    """What a call of `fit` is to the run in the folder."""

    resumed: bool = False  # the state has just come from the folder
    end: End | None = None  # the run has gone on to later fits, and this one ended so


@dataclass(frozen=True)
class _Newest:
    """The folder's newest whole save, while the script has not caught up with it."""

    name: str | None  # of the very newest, which may be damaged
    path: Path
    state: dict[str, Any]
    fits: Calls


class Script:
    def __init__(self, writer: RunWriter, this_job: Job, staging: Staging, sharded: bool) -> None:
        self.writer, self.state, self.fits, self.world = writer, writer.state, writer.fits, writer.world
        self.job, self.staging, self.phases, self.sharded = this_job, staging, staging.phases, sharded
        self.first_settings: Settings = {}  # as the first fit found them
        # The model's weights: "initial" until a fit or a load; "gone" after a fit whose end the run no longer keeps.
        self.weights: Literal["initial", "own", "gone"] = "initial"
        self.has_trained = False  # this trainer has itself taken a step
        self.has_finished_a_fit = False  # or has found the run at the end of one
        self.fits_passed = 0  # in a rerun, how many of the run's fits the script has been through
        self.loaded_batch_size: int | None = None  # of the run whose best weights were loaded
        self._newest: _Newest | None = None
        self._accepted: Changes = {}  # changes to the job, which take effect when the script has caught up
        self._last_end: tuple[End, Settings] | None = None  # how the last fit left the trainer
        self._edits_before_fit: Settings | None = None
        self._last_fit_raised = False
        self._validation: dict[str, Any] = {}  # the latest validation data, where no checksum can see into it

    @property
    def is_behind(self) -> bool:
        return self._newest is not None

    # Taking up what is saved.

    def load(self, path: Path) -> None:
        """`trainer.load`: the save's settings replace the trainer's, as far as they fit."""
        saved = saves.read(path, self.world, split=self.sharded)
        is_of_a_stage = f"{stages.PREFIX}optimizer" in saved["stage"]["settings"]
        for key, (then, now) in job.differences(saved["job"], self.job.describe()).items():
            is_own_optimizer = key.endswith("optimizer") and not key.startswith(stages.PREFIX)
            if is_own_optimizer and now is not None and not is_of_a_stage:
                raise RunError(
                    f"{path} was saved with {key} {then}, not {now}. For its weights alone, use load_weights."
                )
        self.staging.load(saved)
        self.state.progress.set_record_pending(False)
        self.writer.note_changed()
        self.has_trained, self.has_finished_a_fit, self.weights = False, False, "own"

    def note_weights_loaded(self, batch_size: int | None = None) -> None:
        self.weights, self.loaded_batch_size = "own", batch_size or self.loaded_batch_size

    def resume(self, stage: Settings) -> Place:
        """Load what the folder holds for this fit, unless this trainer wrote it."""
        self._edits_before_fit = self._edits()  # now, before a schedule sets its first rate
        run, newest = self.writer.run, self._read_newest()
        if run is None or newest is None:
            return Place()
        fits = newest.fits
        job_changes = {} if self.fits_passed else job.differences(newest.state["job"], self.first_settings)
        at, fit_changes = self.world.lead(lambda: self._find(fits, stage, run.accept_changes))
        if (job_changes or fit_changes) and not run.accept_changes:
            number = at + 1 if len(fits) > 1 and fit_changes else None
            raise job.refusal(self.writer.folder.path, job_changes | fit_changes, number, self.weights == "gone")
        self._accepted |= job_changes
        if fit_changes:
            fits[at].stage, fits[at].edits = stage, self._edits()
        self.fits_passed, self.has_trained = at + 1, False

        end = fits[at].end
        if end is not None:
            self._go_to_end(newest.state, fits[at].stage, end, self._accepted | fit_changes)
            return Place(resumed=True, end=end)
        changes = self._accepted | fit_changes
        self._restore(newest.state, changes)
        if changes:
            self.job.begin_again(self.first_settings)
            log.info("Going on with changes to: %s.", ", ".join(changes))
        self.fits[:] = fits
        self.writer.note_loaded(newest.name, up_to_date=newest.path.name == newest.name and not changes)
        self._newest, self._accepted, self.has_finished_a_fit = None, {}, False
        return Place(resumed=True)

    def _read_newest(self) -> _Newest | None:
        """None if there is nothing to resume."""
        if self.writer.run is None:
            return None
        folder = self.writer.folder
        name = self.world.lead(folder.newest)
        if name is not None and name == self.writer.newest:
            return None
        if self._newest is None or self._newest.name != name:
            path = self.world.lead(folder.newest_whole)
            if path is None:
                return None
            saved, fits = saves.read(path, self.world, split=self.sharded), Calls()
            fits.load_state_dict(saved["fits"])
            self._newest, self.fits_passed, self._last_end = _Newest(name, path, saved, fits), 0, None
        return self._newest

    def _find(self, fits: Calls, stage: Settings, accepting: bool) -> tuple[int, Changes]:
        """Which of the run's fits this one is, and how it differs from what that was."""
        at, last = self.fits_passed, len(fits) - 1
        if at == 0:
            at = _find_first(fits, stage, accepting)
        elif accepting and at < last and fits[at].changes(stage) and not fits[at].reached(stage):
            at = last
        # Only the last fit may have its totals changed.
        changes = fits[at].changes(stage) if at < last else job.stage_changes(fits[at].stage, stage)
        return at, changes | (self._edit_changes(fits[at]) if at == self.fits_passed else {})

    def _edits(self) -> Settings | None:
        """What the script has changed since its last fit."""
        if self._last_end is None:
            return None
        now, before = self.job.describe(), self._last_end[1]
        return {key: now.get(key) for key in before | now if now.get(key) != before.get(key)}

    def _edit_changes(self, fit: Call) -> Changes:
        """How those differ from the edits that the script made at this place when it first ran."""
        edits = self._edits()
        if edits is None or fit.edits is None or self._last_end is None:
            return {}
        before, keys = self._last_end[1], list(fit.edits | edits)
        if self.weights == "gone":  # of the last fit's end, only the optimizers' settings were put back
            keys = [key for key in keys if job.is_of_optimizer(key)]
        pairs = {key: (fit.edits.get(key, before.get(key)), edits.get(key, before.get(key))) for key in keys}
        return {key: (then, now) for key, (then, now) in pairs.items() if then != now}

    def _go_to_end(self, newest: dict[str, Any], stage: Settings, end: End, changes: Changes) -> None:
        """Put the trainer as an earlier fit left it. If that fit's last save is not kept, the weights stay behind."""
        path = self.writer.folder.path / files.SAVES / (end.save or "")
        self.has_finished_a_fit = True
        if end.save is not None and self.world.lead(lambda: _is_whole(path)):
            self._restore(saves.read(path, self.world, split=self.sharded), changes)
            return
        self.weights, self.state.stage.is_new = "gone", False
        self.job.begin_stage(stage, self.job.settings)
        records = newest["history"][: end.records] + ([end.closing] if end.closing else [])
        self.state.restore_counts(end.epoch, end.step, records, end.best)
        for phase in self.phases:
            for group, settings in zip(phase.optimizer.param_groups, end.groups.get(phase.name, ())):
                group.update({key: tuple(each) if isinstance(each, list) else each for key, each in settings.items()})

    def _restore(self, saved: dict[str, Any], changes: Changes) -> None:
        """An accepted change must take effect, so the saved state does not overwrite it."""
        leave_out = {"fits"} | ({"preprocess"} & changes.keys())
        stage, wanted_groups = self.state.stage, []
        for phase in self.phases:
            prefix = setting_prefix(phase.name)
            of_optimizer = job.of_optimizer(phase.optimizer, stages.PREFIX if stage.has_optimizer else prefix)
            of_schedule = f"{stages.PREFIX if stage.settings else prefix}schedule"
            changed = [key for key in changes if key in of_optimizer or key.startswith(of_schedule)]
            if saved["stage"]["settings"] != stage.settings:
                changed += [key for key in changes if key.startswith(stages.PREFIX)]
                leave_out.add("stage")
            if changed:
                leave_out.add(f"schedule:{phase.name}")
                wanted_groups.append((phase, [dict(group) for group in phase.optimizer.param_groups]))
            if any(key.endswith(("optimizer", "tensors")) for key in changed):
                leave_out.add(f"optimizer:{phase.name}")
            if f"{prefix}loss" in changes:
                leave_out.add(f"criterion:{phase.name}")
        wanted_flags = [(p, p.requires_grad) for p in self.state.model.parameters()]

        self.state.restore(saved, leave_out)
        self.weights = "own"
        for phase, groups in wanted_groups:
            for group, settings in zip(phase.optimizer.param_groups, groups):
                group.update(settings)
            if stage.settings:
                stage.is_new = True  # its schedule starts again
            else:
                phase.schedule.jump(self.state.progress)
        if any(key.startswith("model") for key in changes):
            for p, flag in wanted_flags:
                p.requires_grad_(flag)

    # Noting what the script does, for its next run.

    def note_first_settings(self) -> None:
        self.first_settings = self.first_settings or self.job.describe()

    def note_validation(self, splits: dict[str, Source]) -> bool:
        """Returns whether it is another object than the last fit's, where no checksum can tell."""
        before, self._validation = self._validation, {split: val.opaque() for split, val in splits.items()}
        return any(each is not None and self._validation.get(split) is not each for split, each in before.items())

    def note_nothing_to_do(self, counted_in_steps: bool) -> None:
        """That is as it should be in a rerun. Otherwise the user has taken the totals for further epochs or steps."""
        done = f"{self.state.progress.epoch} epochs and {self.state.progress.step} steps"
        if self.has_trained:
            more = "epochs=trainer.epoch + n"
            more = f"steps=trainer.step + n (or {more})" if counted_in_steps else more
            raise ValueError(f"epochs and steps are totals, and this trainer has done {done}. For more, pass {more}.")
        log.info("The run is already finished, with %s.", done)
        self.has_finished_a_fit = True

    def note_fit(self, stage: Settings, resumed: bool) -> bool:
        """Enter a fit that has work to do among the run's fits.

        Returns whether to save at once, so that a rerun does not go on with a fit that stopped early before this one.
        """
        fits = self.fits
        if self.writer.run is None:
            return False
        is_retried = self._last_fit_raised and bool(fits) and not job.stage_changes(fits[-1].stage, stage)
        if resumed or is_retried:
            fits[-1].stage = stage
            return False
        stopped_early = False
        if fits and self._last_end is not None:
            fits[-1].end = self._last_end[0]
            stopped_early = not fits[-1].reached(fits[-1].stage)
        fits.append(Call(stage, self._edits_before_fit))
        self.writer.note_changed()
        return stopped_early

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Around a fit's loop."""
        self.weights = "own"
        self._last_fit_raised = self.staging.is_cut_short = True  # until it has ended otherwise
        try:
            yield
        except GeneratorExit:  # see `note_left_early`
            raise
        except BaseException:
            self.note_end()
            raise
        self.note_end()
        self._note_finished()

    def _note_finished(self) -> None:
        self.has_finished_a_fit = True
        self._last_fit_raised = self.staging.is_cut_short = False

    @contextmanager
    def counting_steps(self) -> Iterator[None]:
        before = self.state.progress.attempts
        try:
            yield
        finally:
            self.has_trained |= self.state.progress.attempts > before

    def note_end(self, broken_off: bool = False) -> None:
        """Remember how the trainer stands as the script gets it back."""
        if self.writer.run is None:
            return
        progress, history = self.state.progress, self.state.history
        closing = history.records[-1] if progress.has_closing_record else None
        end = End(
            epoch=progress.epoch,
            step=progress.step,
            records=len(history.records) if closing is None else len(history.records) - 1,
            closing=closing,
            best=history.best,
            groups={phase.name: job.numbers_of(phase.optimizer) for phase in self.phases},
            save=self.writer.newest if self.writer.is_up_to_date else None,
            broken_off=broken_off,
        )
        self._last_end = end, self.job.describe()

    def note_left_early(self) -> None:
        """The caller of `iterate` has left its loop, and the state at its last record has been saved."""
        if self._last_end is not None:
            self._last_end[0].save = self.writer.newest
        self._note_finished()


def _find_first(fits: Calls, stage: Settings, accepting: bool) -> int:
    """Which of the run's fits a script begins with. It may leave out the first ones, and go on with a later one."""
    last = len(fits) - 1
    for at in range(last):
        if not fits[at].changes(stage):
            return at
    if last == 0 or fits[last - 1].reached(stage):  # its totals lie before the last fit began
        return 0
    is_like_last = not job.stage_changes(fits[last].stage, stage)
    is_like_first = not job.stage_changes(fits[0].stage, stage)
    return 0 if is_like_first and not is_like_last and not accepting else last


def _is_whole(path: Path) -> bool:
    try:
        saves.verify(path)
    except files.Damaged:
        return False
    return True

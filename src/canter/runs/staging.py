"""Puts a stage's optimizer and schedule in place, and tells a new stage from one that is to go on."""

import logging
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from canter.core.errors import RunError
from canter.execution.executor import BoundPhase
from canter.losses.objective import Phase
from canter.optim import scheduling
from canter.optim.joint import members
from canter.optim.state import parameters
from canter.private.eager import plain_name
from canter.runs import job
from canter.runs.job import Settings
from canter.state.stage import PARTS, PREFIX
from canter.state.train_state import TrainState

log = logging.getLogger("canter")


class Staging:
    def __init__(self, state: TrainState, phases: list[BoundPhase], own: Phase) -> None:
        """`phases` is changed in place. `own` has the optimizer and the schedule that the trainer was built with."""
        self.state, self.stage, self.phases = state, state.stage, phases
        self.own, self.own_bound = own, phases[0]
        self.given = own  # those in use, as the user gave them
        self.is_cut_short = False  # the last fit raised, or the save that was loaded is from the middle of a fit

    def describe(self) -> Settings:
        """The stage's optimizer as it is now."""
        return self._of_optimizer(self.phases[0].optimizer) if self.stage.has_optimizer else {}

    def _of_optimizer(self, optimizer: Any) -> Settings:
        """Two stages may differ only in which weights they train."""
        names = {id(p): plain_name(name) for name, p in self.state.model.named_parameters()}
        checksum = zlib.crc32(" ".join(names.get(id(p), "") for p in parameters(optimizer)).encode())
        return job.of_optimizer(optimizer, PREFIX) | {f"{PREFIX}names.tensors": f"checksum {checksum:08x}"}

    def begin(self, optimizer: Any, schedule: Any) -> Callable[[], None]:
        """For a call of `fit`, which may give neither. Returns a function that takes it back.

        Given the same again, a stage that was cut short goes on, as it would in a new process.
        """
        stage, before = self.stage, self.given
        undo = partial(self._use, before, self.phases[0], dict(vars(stage)))
        if optimizer is None and schedule is None:
            return undo
        given = Phase(None, before.optimizer if optimizer is None else optimizer, schedule=schedule)
        if self.is_cut_short and members(given.optimizer) == members(before.optimizer) and schedule is before.schedule:
            return undo

        settings = {key: value for key, value in stage.settings.items() if not key.startswith(f"{PREFIX}schedule")}
        settings = settings if optimizer is None else self._of_optimizer(optimizer)
        settings |= job.of_schedule(schedule, f"{PREFIX}schedule")
        unfinished = self._unfinished()
        bound = replace(self.phases[0], optimizer=given.optimizer, schedule=scheduling.bind(schedule, given.optimizer))
        self._use(given, bound, {"settings": settings, "is_new": True, "parked": {} if optimizer else stage.parked})
        if unfinished and unfinished["stage"]["settings"] == settings:
            self._take_up(unfinished)
        elif schedule is None and before.schedule is not None:
            log.info("The new optimizer has no schedule, since fit was given none.")
        return undo

    def _unfinished(self) -> dict[str, Any]:
        if not self.is_cut_short:
            return {}
        return self.stage.parked or {name: self.state.parts[name].state_dict() for name in PARTS}

    def refuse_parked(self) -> None:
        if self.stage.parked:
            settings = self.stage.parked["stage"]["settings"]
            shown = ", ".join(
                f"{settings[key]}" for key in (f"{PREFIX}optimizer", f"{PREFIX}schedule") if key in settings
            )
            going_on = "the same optimizer= and schedule= to go on with it, or " if self.is_cut_short else ""
            raise RunError(
                f"The loaded run's last stage was given to fit ({shown}). Give fit {going_on}a new optimizer= to "
                "begin another."
            )

    def load(self, saved: dict[str, Any]) -> None:
        """For `trainer.load`. Where the save's stage is not of the optimizer at hand, its state waits for `fit`."""
        settings = saved["stage"]["settings"]
        if settings != self.stage.settings:
            self._use(self.own, self.own_bound, {"settings": {}})
        own = job.of_schedule(self.own.schedule, f"{PREFIX}schedule")
        own |= {} if self.own.optimizer is None else self._of_optimizer(self.own.optimizer)
        fits = settings == self.stage.settings or settings.items() <= own.items()
        self.state.restore(saved, leave_out={"fits", *(() if fits else PARTS)})
        self.stage.parked = {} if fits else {name: saved[name] for name in PARTS}
        totals, done = saved["job"]["stage"], {"epochs": self.state.progress.epoch, "steps": self.state.progress.step}
        self.is_cut_short = all(totals.get(total) is None or done[total] < totals[total] for total in job.TOTALS)

    def _take_up(self, saved: dict[str, Any]) -> None:
        for name in PARTS:
            self.state.parts[name].load_state_dict(saved[name])

    def _use(self, given: Phase, bound: BoundPhase, of_stage: dict[str, Any]) -> None:
        if bound is not self.phases[0]:
            self.given, self.phases[0] = given, bound
            self.state.use_optimizer(bound.name, bound.optimizer, bound.schedule)
        vars(self.stage).update(of_stage)

"""The calls of `fit` that a run's script has made, so that a rerun can go through them again."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from canter.runs.job import TOTALS, Changes, Settings, stage_changes

_FIRST_KEPT, _LAST_KEPT = 2, 3  # the fits whose ends stay on disk


@dataclass
class End:
    """How a fit left the trainer. All but the weights, which are in `save` for as long as that is kept."""

    epoch: int
    step: int
    records: int  # how many the history had, besides `closing`
    closing: dict[str, float] | None
    best: dict[str, float] | None
    groups: dict[str, list[dict[str, Any]]]  # each optimizer's settings
    save: str | None
    broken_off: bool  # the caller of `iterate` left the loop at its last record

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self.epoch, "step": self.step, "records": self.records, "closing": self.closing}
        return place | {"best": self.best, "groups": self.groups, "save": self.save, "broken_off": self.broken_off}

    @staticmethod
    def of(state: dict[str, Any]) -> "End":
        place = state["epoch"], state["step"], state["records"], state["closing"]
        return End(*place, state["best"], state["groups"], state["save"], state["broken_off"])


@dataclass
class Call:
    stage: Settings  # its data and totals
    edits: Settings | None  # the settings that the script had changed since the fit before, if they are known
    end: End | None = None  # once the script has gone on to another fit

    def reached(self, stage: Settings) -> bool:
        """Whether a fit with these totals would have been over by the end of this one."""
        done = {"epochs": self.end.epoch, "steps": self.end.step} if self.end else {}
        return any(stage[total] is not None and stage[total] <= done.get(total, -1) for total in TOTALS)

    @property
    def text(self) -> str:
        return self._ended_text if self.end is not None else json.dumps({"stage": self.stage, "edits": self.edits})

    @cached_property
    def _ended_text(self) -> str:
        return json.dumps({"stage": self.stage, "edits": self.edits, "end": self.end and self.end.state_dict()})

    def changes(self, stage: Settings) -> Changes:
        totals = {total: (self.stage[total], stage[total]) for total in TOTALS if self.stage[total] != stage[total]}
        return stage_changes(self.stage, stage) | totals


class Calls(list[Call]):
    def kept_saves(self) -> set[str]:
        ended = [call.end for call in self if call.end is not None]
        return {end.save for end in [*ended[:_FIRST_KEPT], *ended[-_LAST_KEPT:]] if end.save is not None}

    def state_dict(self) -> list[str]:
        """Each as JSON. A script may make thousands, and one that has ended is written out only once."""
        return [call.text for call in self]

    def load_state_dict(self, state: list[str]) -> None:
        calls = map(json.loads, state)
        self[:] = [Call(call["stage"], call["edits"], End.of(call["end"]) if "end" in call else None) for call in calls]

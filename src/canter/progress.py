"""Where a run stands."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Window:
    """The work since the last record."""

    steps: int = 0
    samples: int = 0
    skipped: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    def spend(self, part: str, seconds: float) -> None:
        self.seconds[part] = self.seconds.get(part, 0.0) + seconds


@dataclass
class Progress:
    step: int = 0  # finished updates
    epoch: int = 0  # finished epochs
    attempts: int = 0  # finished and skipped updates: each has random numbers of its own
    samples: int = 0
    streak: int = 0  # updates skipped in a row
    owed: bool = False  # steps have run, and what is due after them (validation, the epoch's end) has not
    closed: bool = False  # the last record is there only because a fit ended; the sums behind it run on
    unseen: bool = False  # the caller of `iterate` has yet to act on the last record
    rates: dict[str, float] = field(default_factory=dict)  # those that the last step used
    window: Window = field(default_factory=Window)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, window=Window(**state["window"]))

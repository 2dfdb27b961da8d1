"""The optimizer and the schedule that `fit(optimizer=, schedule=)` has put in the place of the trainer's own."""

from typing import Any

PREFIX = "stage "  # of the names of their settings
PARTS = ("optimizer:loss", "schedule:loss", "stage")  # what a save holds of a stage


class Stage:
    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}  # of both, as they were given. Empty while the trainer's own are in use
        self.first_step = 0
        self.is_new = False  # it has been given, and has neither begun nor been taken up from a save
        self.parked: dict[str, Any] = {}  # the `PARTS` of a loaded save, until `fit` is given their optimizer

    @property
    def has_optimizer(self) -> bool:
        return f"{PREFIX}optimizer" in self.settings

    def state_dict(self) -> dict[str, Any]:
        return {"settings": self.settings, "first step": self.first_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.settings, self.first_step, self.is_new, self.parked = state["settings"], state["first step"], False, {}

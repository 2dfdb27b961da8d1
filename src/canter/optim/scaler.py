"""fp16's loss scale."""

from typing import Any

_GROWTH_INTERVAL = 2000


class LossScaler:
    """By the rule of torch's `GradScaler`: halve on an overflow, and double after many steps without one."""

    def __init__(self, active: bool) -> None:
        self.active = active
        self.scale = 65536.0 if active else 1.0
        self.good_steps = 0

    def after_overflow(self) -> None:
        self.scale, self.good_steps = self.scale / 2, 0

    def after_good_step(self) -> None:
        if self.active:
            self.good_steps += 1
            if self.good_steps == _GROWTH_INTERVAL:
                self.scale, self.good_steps = self.scale * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {"active": self.active, "scale": self.scale, "calm": self.good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["active"] == self.active:
            self.scale, self.good_steps = state["scale"], state["calm"]

"""Whether the step is compiled. A rule decides, from the job and the hardware: never a stopwatch, nor the cache."""

from dataclasses import dataclass, field
from typing import Any

import torch

from canter.rewrites.eager import Cost


@dataclass
class Plan:
    """`compiled` says how the step runs, and `reason` why. The rest lets a resumed run build the very same graphs."""

    compiled: bool = False
    reason: str = "No step has run yet."
    mode: bool | str | None = field(default=None, repr=False)  # the `compile` argument that it was made under
    settled: bool = field(default=False, repr=False)  # the rule has no more to say in this run
    memory: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)  # by phase

    def choose(self, compiled: bool, reason: str, settled: bool = True) -> None:
        self.compiled, self.reason, self.settled = compiled, reason, settled

    def consider(self, costs: list[Cost], steps: int | None, accumulate: int) -> float:
        """Compile if `steps` (None: without end) save more time than compiling takes. Returns the steps that would."""
        saved = sum(_saving(cost) for cost in costs) * accumulate
        needed = sum(_compile_seconds(cost) for cost in costs) / saved
        if steps is None or steps >= needed:
            length = "a run without a set end" if steps is None else f"a run of {steps:,} steps"
            self.choose(True, f"Compiled, because {length} repays it: that takes about {needed:,.0f} steps.")
        else:
            reason = f"Eager, because {steps:,} steps would not repay compiling: that takes about {needed:,.0f}."
            self.choose(False, reason, settled=False)
        return needed

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


# The constants are fitted to the benchmark's workloads, and err towards staying eager.
def _saving(cost: Cost) -> float:
    """Seconds a step: compiling removes the cost of each call, and about half of the traffic to memory."""
    return 60e-6 + cost.calls * 2.5e-6 + cost.bytes / (20e9 * torch.get_num_threads())


def _compile_seconds(cost: Cost) -> float:
    return 11 + 0.045 * cost.calls

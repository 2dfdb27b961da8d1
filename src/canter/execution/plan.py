"""Whether the step is compiled. A rule decides, from the job and the hardware: never a stopwatch, nor the cache."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from canter.private.eager import output_bytes

_VIEWS = ("TBackward", "Transpose", "View", "Permute", "Expand", "Squeeze", "Unsqueeze", "Unsafe", "Alias", "Reshape")
_LAYERS = ("Convolution", "mmBackward", "MmBackward", "Attention", "Embedding", "AccumulateGrad")
_MOST_CALLS = 15  # for each parameter, in a recurrent model


@dataclass
class Cost:
    """What one forward and backward is made of."""

    calls: int
    bytes: int  # read and written by all but products and library layers, which compiling does not speed up


def cost_of(loss: Tensor, recurrent: bool) -> Cost:
    """Read off the autograd graph that a plain forward has left behind."""
    waiting, seen, moved, parameters = [loss.grad_fn], {loss.grad_fn}, 0, 0
    while waiting:
        node = waiting.pop()
        if node is None:
            continue
        name, fresh = node.name(), {before for before, _ in node.next_functions} - seen
        if "AccumulateGrad" in name:
            parameters += 1
        if not name.startswith(_VIEWS) and "Rnn" not in name:
            passes_over_result = 2 if any(layer in name for layer in _LAYERS) else 5
            moved += output_bytes(node) * passes_over_result
        waiting += fresh
        seen |= fresh
    calls = 4 * len(seen)
    # The calls in torch's loop over time are neither compiled nor made again.
    return Cost(min(calls, _MOST_CALLS * parameters) if recurrent else calls, moved)


@dataclass
class Plan:
    """`compiled` says how the step runs, and `reason` why. The rest lets a resumed run build the very same graphs."""

    compiled: bool = False
    reason: str = "No step has run yet."
    mode: bool | str | None = field(default=None, repr=False)  # the `compile` argument that it was made under
    settled: bool = field(default=False, repr=False)  # the rule has no more to say in this run
    dropped: bool = field(default=False, repr=False)  # a graph has failed its check
    memory: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)  # by phase

    @property
    def tier(self) -> str:
        return "native" if self.compiled else "eager"

    def choose(self, compiled: bool, reason: str, settled: bool = True) -> None:
        self.compiled, self.reason, self.settled = compiled, reason, settled

    def give_up(self, reason: str, dropped: bool) -> None:
        self.choose(False, reason)
        self.dropped = dropped

    def start_afresh(self, mode: bool | str) -> None:
        self.load_state_dict(Plan(mode=mode).state_dict())

    def memory_of(self, phase: str) -> dict[str, Any]:
        return self.memory.setdefault(phase, {})

    def forget_data(self) -> None:
        """Keep only when each graph is next to be checked."""
        self.memory = {phase: {"checks": memory.get("checks", {})} for phase, memory in self.memory.items()}

    def has_cost(self, phase: str) -> bool:
        return "cost" in self.memory.get(phase, ())

    def note_cost(self, phase: str, cost: Cost) -> None:
        self.memory_of(phase)["cost"] = {"calls": cost.calls, "bytes": cost.bytes}

    def costs(self) -> list[Cost]:
        noted = [memory["cost"] for memory in self.memory.values() if "cost" in memory]
        return [Cost(cost["calls"], cost["bytes"]) for cost in noted]

    def consider(self, steps: int | None, accumulate: int, remark: str) -> float:
        """Compile if `steps` (None: without end) save more time than compiling takes. Returns the steps that would."""
        saved = sum(_saving(cost) for cost in self.costs()) * accumulate
        needed = sum(_compile_seconds(cost) for cost in self.costs()) / saved
        if steps is None or steps >= needed:
            length = "a run without a set end" if steps is None else f"a run of {steps:,} steps"
            self.choose(True, f"Compiled, because {length} repays it: that takes about {needed:,.0f} steps.{remark}")
        else:
            reason = f"Eager, because {steps:,} steps would not repay compiling: that takes about {needed:,.0f}."
            self.choose(False, reason, settled=False)
        return needed

    def state_dict(self) -> dict[str, Any]:
        return {
            "compiled": self.compiled,
            "reason": self.reason,
            "mode": self.mode,
            "settled": self.settled,
            "dropped": self.dropped,
            "memory": self.memory,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.compiled, self.reason, self.mode = state["compiled"], state["reason"], state["mode"]
        self.settled, self.memory = state["settled"], state["memory"]
        self.dropped = state.get("dropped", False)  # format 1 has no such entry


# The constants are fitted to the benchmark's workloads, and err towards staying eager.
def _saving(cost: Cost) -> float:
    """Seconds a step: compiling removes the cost of each call, and about half of the traffic to memory."""
    return 60e-6 + cost.calls * 2.5e-6 + cost.bytes / (20e9 * torch.get_num_threads())


def _compile_seconds(cost: Cost) -> float:
    return 11 + 0.045 * cost.calls

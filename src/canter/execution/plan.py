"""Which tier runs the step. A rule decides, from the job and the hardware: never a stopwatch, nor a cache."""

from dataclasses import dataclass, field
from typing import Any

from canter.execution.cost import Cost

TIERS = ("eager", "traced", "native")


@dataclass
class Plan:
    """`tier` says how the step runs, and `reason` why. The rest lets a resumed run build the very same graphs."""

    tier: str = "eager"
    reason: str = "No step has run yet."
    mode: bool | str | None = field(default=None, repr=False)  # the `compile` argument that it was made under
    settled: bool = field(default=False, repr=False)  # the rule has no more to say in this run
    native_from: int | None = field(default=None, repr=False)  # the step after which traced steps give way
    highest: str = field(default="native", repr=False)  # the tiers above it have failed
    failure: str = field(default="", repr=False)  # how they did, as a sentence
    refusal: str = field(default="", repr=False)  # why the step cannot be one graph, so that it runs in pieces
    device: str = field(default="cpu", repr=False)  # the kind that it was made for
    inexact: str = field(default="", repr=False)  # an operation that has no deterministic kernel there
    memory: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)  # by phase

    @property
    def compiled(self) -> bool:
        return self.tier == "native"

    def choose(self, tier: str, reason: str, settled: bool = True, native_from: int | None = None) -> None:
        self.tier, self.reason, self.settled, self.native_from = tier, reason, settled, native_from
        if self.inexact:
            self.add_remark(f"{self.inexact} has no deterministic kernel, so a resumed run may differ in rounding.")

    def note_inexact(self, operation: str) -> None:
        self.inexact = operation
        self.choose(self.tier, self.reason, self.settled, self.native_from)

    def add_remark(self, remark: str) -> None:
        if remark not in self.reason:
            self.reason += f" {remark}"

    def go_lower(self, cause: str) -> None:
        """The present tier has failed. `cause` follows the word "because"."""
        self.highest, self.failure = TIERS[max(0, TIERS.index(self.tier) - 1)], cause
        self.choose(self.highest, f"{self.highest.capitalize()}, because {cause}.")

    def refuse_one_graph(self, refusal: str) -> None:
        self.refusal = refusal

    def start_afresh(self, mode: bool | str, device: str) -> None:
        """A tier that has failed is not tried again, unless `compile` or the device has changed."""
        failed = {"highest": self.highest, "failure": self.failure} if self.is_for(mode, device) else {}
        self.load_state_dict(Plan(mode=mode, device=device).state_dict() | failed)

    def is_for(self, mode: bool | str, device: str) -> bool:
        return (self.mode, self.device) == (mode, device)

    def memory_of(self, phase: str) -> dict[str, Any]:
        return self.memory.setdefault(phase, {})

    def forget_data(self) -> None:
        """Keep only when each graph is next to be checked."""
        self.memory = {phase: {"checks": memory.get("checks", {})} for phase, memory in self.memory.items()}

    def has_cost(self, phase: str) -> bool:
        return "cost" in self.memory.get(phase, ())

    def note_cost(self, phase: str, cost: Cost) -> None:
        noted = {"calls": cost.calls, "bytes": cost.bytes, "flops": cost.flops, "rewritten": cost.rewritten}
        self.memory_of(phase)["cost"] = noted

    def costs(self) -> dict[str, Cost]:
        noted = {phase: memory["cost"] for phase, memory in self.memory.items() if "cost" in memory}
        return {
            phase: Cost(cost["calls"], cost["bytes"], cost["flops"], cost["rewritten"]) for phase, cost in noted.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "tier": self.tier,
            "reason": self.reason,
            "mode": self.mode,
            "settled": self.settled,
            "native_from": self.native_from,
            "highest": self.highest,
            "failure": self.failure,
            "refusal": self.refusal,
            "device": self.device,
            "inexact": self.inexact,
            "memory": self.memory,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.device, self.inexact = state["device"], state["inexact"]
        self.choose(state["tier"], state["reason"], state["settled"], state["native_from"])
        self.mode, self.memory = state["mode"], state["memory"]
        self.highest, self.failure, self.refusal = state["highest"], state["failure"], state["refusal"]

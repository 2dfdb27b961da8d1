"""Keeps the plan up to date during a fit."""

from dataclasses import asdict
from functools import partial

from torch import Tensor, nn

from canter.compiled.update import obstacle
from canter.plan import Cost, Plan, cost_of
from canter.rig import Rig


class Planner:
    """Call it before each step."""

    def __init__(self, rig: Rig, total: int | None, endless: bool, new_job: bool) -> None:
        self.rig, self.plan, self.total, self.endless = rig, rig.tree.plan, total, endless
        self.next_look = 0.0
        plan = self.plan
        same_mode = plan.mode == rig.compile
        if same_mode and new_job and (plan.compiled or plan.dropped):  # only what was learnt of the data is forgotten
            plan.memory = {name: {"checks": memory.get("checks", {})} for name, memory in plan.memory.items()}
        elif new_job or not same_mode:
            plan.load_state_dict(Plan(mode=rig.compile).state_dict())
            if rig.compile is False:
                plan.choose(False, "Eager, because compile=False.")
            elif rig.compile == "auto" and rig.recipe.device.type == "cuda":
                plan.choose(False, "Eager, because the compiled step is untested on a GPU. compile=True tries it.")
            elif rig.compile is True:
                plan.choose(True, "Compiled, because compile=True." + self._remark())
        for name, learner in rig.learners.items():
            known = plan.settled or "cost" in plan.memory.get(name, {})
            learner.on_loss = None if known else partial(self._note_cost, name)

    def _note_cost(self, name: str, loss: Tensor) -> None:
        self.rig.learners[name].on_loss = None
        recurrent = any(isinstance(module, nn.RNNBase) for module in self.rig.tree.model.modules())
        try:
            self.plan.memory.setdefault(name, {})["cost"] = asdict(cost_of(loss, recurrent))
        except AttributeError as error:
            self.plan.choose(False, f"Eager, because torch's private interface has changed: {error}.")

    def __call__(self) -> None:
        step = self.rig.tree.progress.step
        if self.plan.settled or step < self.next_look:
            return
        noted = [memory["cost"] for memory in self.plan.memory.values() if "cost" in memory]
        costs = [Cost(cost["calls"], cost["bytes"]) for cost in noted]
        if not costs:
            self.plan.reason = "The first step runs eagerly, to see what a step is made of."
            return
        # A stream of unknown length is taken to go on for as long again as it has so far.
        steps = self.total if self.total is not None or self.endless else step
        needed = self.plan.consider(costs, steps, self.rig.recipe.accumulate)
        self.next_look = needed if self.total is None else float("inf")
        if self.plan.compiled:
            self.plan.reason += self._remark()

    def _remark(self) -> str:
        reasons = [obstacle(learner.optimizer) for learner in self.rig.learners.values()]
        return "".join(f" The optimizer's own step runs outside the graph: {reason}." for reason in reasons if reason)

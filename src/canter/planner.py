"""Keeps the plan up to date during a fit."""

from dataclasses import asdict

from canter.compiled.update import obstacle
from canter.plan import Plan
from canter.rewrites.eager import Cost
from canter.rig import Rig


class Planner:
    """Call it before each step."""

    def __init__(self, rig: Rig, total: int | None, endless: bool, new_job: bool) -> None:
        self.rig, self.plan, self.total, self.endless = rig, rig.tree.plan, total, endless
        self.next_look = 0.0
        plan = self.plan
        if new_job or plan.mode != rig.compile:
            keeps = plan.compiled and plan.mode == rig.compile
            plan.load_state_dict(
                Plan(mode=rig.compile).state_dict()
                | ({"compiled": True, "reason": plan.reason, "settled": True} if keeps else {})
            )
            if rig.compile is False:
                plan.choose(False, "Eager, because compile=False.")
            elif rig.compile == "auto" and rig.recipe.device.type == "cuda":
                plan.choose(False, "Eager, because the compiled step is untested on a GPU. compile=True tries it.")
            elif rig.compile is True:
                plan.choose(True, "Compiled, because compile=True." + self._remark())
        for name, learner in rig.learners.items():
            cost = plan.memory.get(name, {}).get("cost")
            learner.tuning.cost = cost and Cost(**cost)
            learner.tuning.surveyed = lambda cost, name=name: plan.memory.setdefault(name, {}).update(cost=asdict(cost))

    def __call__(self) -> None:
        step = self.rig.tree.progress.step
        if self.plan.settled or step < self.next_look:
            return
        costs = [learner.tuning.cost for learner in self.rig.learners.values() if learner.tuning.cost is not None]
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

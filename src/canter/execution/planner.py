"""Keeps the plan up to date during a fit."""

from torch import Tensor, nn

from canter.core.progress import Progress
from canter.execution.executor import BoundPhase
from canter.execution.plan import Plan, cost_of
from canter.optim.stepping import why_no_rule
from canter.step import StepConfig


class Planner:
    def __init__(
        self,
        plan: Plan,
        phases: list[BoundPhase],
        config: StepConfig,
        progress: Progress,
        total_steps: int | None,
        endless: bool,
    ) -> None:
        """`total_steps` is None for a fit that is `endless`, and for one whose data has no known length."""
        self.plan, self.phases, self.config, self.progress = plan, phases, config, progress
        self.total_steps, self.endless = total_steps, endless
        self.next_look = 0.0  # the step from which the rule may decide otherwise

    def start(self, mode: bool | str, new_data: bool) -> None:
        """Before a fit's first step. `mode` is the trainer's `compile` argument."""
        plan = self.plan
        if plan.mode == mode and not new_data:
            return
        if plan.mode == mode and (plan.compiled or plan.dropped):
            plan.forget_data()
            return
        plan.start_afresh(mode)
        if mode is False:
            plan.choose(False, "Eager, because compile=False.")
        elif mode is True:
            plan.choose(True, "Compiled, because compile=True." + self._remark())
        elif self.config.device.type == "cuda":
            plan.choose(False, "Eager, because the compiled step is untested on a GPU. compile=True tries it.")

    def see_loss(self, phase: str, loss: Tensor) -> None:
        """A phase's first eager forward shows what its step is made of."""
        if self.plan.settled or self.plan.has_cost(phase):
            return
        recurrent = any(isinstance(module, nn.RNNBase) for module in self.phases[0].loss_fn.model.modules())
        try:
            self.plan.note_cost(phase, cost_of(loss, recurrent))
        except AttributeError as error:
            self.plan.choose(False, f"Eager, because torch's private interface has changed ({error}).")

    def update(self) -> None:
        """Before each step."""
        plan, step = self.plan, self.progress.step
        if plan.settled or step < self.next_look:
            return
        if not plan.costs():
            plan.choose(False, "The first step runs eagerly, to see what a step is made of.", settled=False)
            return
        # A stream of unknown length is taken to go on for as long again as it has so far.
        steps = self.total_steps if self.total_steps is not None or self.endless else step
        needed = plan.consider(steps, self.config.accumulate, self._remark())
        self.next_look = needed if self.total_steps is None else float("inf")

    def _remark(self) -> str:
        reasons = [why_no_rule(phase.optimizer) for phase in self.phases]
        return "".join(f" The optimizer's own step runs outside the graph: {reason}." for reason in reasons if reason)

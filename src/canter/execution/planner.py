"""Keeps the plan up to date during a fit."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from canter.backends import ahead
from canter.core.batches import MicroBatch
from canter.core.progress import Progress
from canter.data.source import Source
from canter.execution import cost, rule, shapes
from canter.execution.executor import BoundPhase
from canter.execution.plan import TIERS, Plan
from canter.optim.stepping import why_no_rule
from canter.private.inductor import has_compiler
from canter.step import StepConfig

_ENDLESS = 10**12  # steps


class Course(NamedTuple):
    """Of a run, from the start of its stage."""

    steps: int | None  # None if it is endless, or if its data has no known length
    endless: bool
    may_stop_early: bool
    hooks_each_step: bool
    runs: int = 1  # in a sweep, how many like it will share its graphs


class Planner:
    def __init__(
        self,
        plan: Plan,
        phases: list[BoundPhase],
        config: StepConfig,
        progress: Progress,
        course: Course,
        source: Source,
    ) -> None:
        self.plan, self.phases, self.config, self.progress, self.course = plan, phases, config, progress, course
        self.batches_to_see = shapes.batches_to_see(source)
        self.in_bursts = shapes.is_plain_arrays(source) and not course.hooks_each_step

    def start(self, mode: bool | str, is_other_work: bool) -> None:
        """Before a fit's first step. `mode` is the trainer's `compile` argument.

        `is_other_work`: the data or the stage is new.
        """
        plan, device = self.plan, self.config.device.type
        if plan.is_for(mode, device) and not is_other_work:
            return
        if plan.is_for(mode, device) and plan.compiled and not plan.refusal:
            plan.forget_data()
            return
        plan.start_afresh(mode, device)
        if mode is False:
            plan.choose("eager", "Eager, because compile=False.")
        elif mode is True:
            plan.choose("native", "Compiled, because compile=True." + self._remark())
        elif mode == "traced":
            plan.choose("traced", 'Traced, because compile="traced".' + self._remark())
        elif device != "cpu":
            plan.choose("eager", 'Eager, because no graph has been run on a GPU. compile="traced" tries one.')
        elif plan.highest == "eager":
            plan.choose("eager", f"Eager, because {plan.failure}.")

    def see_loss(self, phase: str, loss: Tensor) -> None:
        """A phase's first eager forward shows what its step is made of."""
        if self.plan.settled or self.plan.has_cost(phase):
            return
        try:
            self.plan.note_cost(phase, cost.of_step(loss, self.phases[0].loss_fn.model))
        except AttributeError as error:
            self.plan.choose("eager", f"Eager, because torch's private interface has changed ({error}).")

    def see_batches(self, micro_batches: Sequence[MicroBatch | None]) -> None:
        """The first few show which sizes vary."""
        if self.plan.settled or self._batches_seen() >= self.batches_to_see:
            return
        for memory in (self.plan.memory_of(phase.name) for phase in self.phases):
            memory["seen"] = memory.get("seen", 0) + len(micro_batches)
            for micro_batch in filter(None, micro_batches):
                shapes.note(memory, micro_batch.data_tensors())

    def _batches_seen(self) -> int:
        return self.plan.memory_of(self.phases[0].name).get("seen", 0)

    def update(self) -> None:
        """Before each step."""
        plan, step = self.plan, self.progress.step
        if plan.native_from is not None and step >= plan.native_from:
            reason = f"Compiled since step {step + 1:,}, because the run repays it. Traced steps ran meanwhile."
            plan.choose("native", reason + self._remark())
        if plan.settled:
            return
        has_seen_enough = self._batches_seen() >= self.batches_to_see
        if not (has_seen_enough and any(map(plan.has_cost, plan.memory))):
            plan.choose("eager", "The first steps run eagerly, to see what a step is made of.", settled=False)
        elif self.course.steps is not None or self.course.endless:
            self._judge(self.course.steps)
        elif step.bit_count() == 1:  # a stream of unknown length is taken to go on for as long again as it has so far
            self._judge(step)

    def steps_until_change(self) -> int | None:
        return None if self.plan.native_from is None else self.plan.native_from - self.progress.step

    def _judge(self, steps: int | None) -> None:
        """Take the way that ends `steps` (None: steps without end) soonest."""
        plan, memory = self.plan, self.plan.memory_of(self.phases[0].name)
        if memory.get("judged") == [steps, plan.refusal]:  # a resumed run knows more by now, and might judge otherwise
            return
        memory["judged"], costs = [steps, plan.refusal], plan.costs()
        sizes_vary = any(any(plan.memory_of(phase).get("varying", ())) for phase in costs)
        times = rule.of_training(
            list(costs.values()), self.config.accumulate, sizes_vary, not plan.refusal, self.in_bursts
        )
        highest = min(plan.highest, "native" if has_compiler() else "traced", key=TIERS.index)
        runs = self.course.runs
        tier = max(plan.tier, rule.best_tier(times, runs * (steps or _ENDLESS), highest), key=TIERS.index)
        run = "a run without a set end" if steps is None else f"a run of {steps:,} steps"
        run = run if runs == 1 else f"{run}, made {runs} times over,"

        has_a_core_to_spare = ahead.IS_POSSIBLE and torch.get_num_threads() > 1 and self.config.world.size == 1
        before = rule.traced_steps_before_native(times, steps or _ENDLESS, self.course.may_stop_early)
        if before and highest == "native" and has_a_core_to_spare and runs == 1:
            last = self.progress.step + before
            reason = f"Traced while the compiler works, up to step {last:,}, because {run} repays compiling."
            plan.choose("traced", reason + self._remark(), native_from=last)
            return
        if tier == "native":
            reason = f"Compiled, because {run} repays it: {_that_takes(times.break_even('native', 'traced'))}."
        elif tier == "eager" and plan.refusal:
            reason = f"Eager, because the step cannot be compiled whole, and {run} would not repay graphs of its parts."
        elif tier == "eager":
            needed = min(times.break_even(each, "eager") for each in TIERS[1:])
            reason = f"Eager, because {run} would not repay a graph: {_that_takes(needed)}."
        elif highest == "native":
            needed = times.break_even("native", "traced")
            reason = f"Traced, because {run} repays that, but not compiling: {_that_takes(needed)}."
        else:
            reason = f"Traced, because {plan.failure or 'there is no C++ compiler'}."
        plan.choose(tier, reason + self._remark(tier), settled=tier == "native")

    def _remark(self, tier: str = "native") -> str:
        if self.plan.refusal:
            return f" What keeps it from being one graph: {self.plan.refusal}."
        reasons = [why_no_rule(phase.optimizer) for phase in self.phases if tier != "eager"]
        return "".join(f" The optimizer's own step runs outside the graph: {reason}." for reason in reasons if reason)


def _that_takes(steps: float) -> str:
    return f"that takes about {steps:,.0f}" if steps < _ENDLESS else "it would gain nothing"

"""Hands each step to the executor that the plan names, phase by phase."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from canter.core import determinism, seeds
from canter.core.batches import MicroBatch
from canter.core.seeds import StepSeeds
from canter.data.source import Source
from canter.execution.eager import EagerExecutor
from canter.execution.executor import Executor
from canter.execution.failures import Failures
from canter.execution.fallback import Fallback
from canter.execution.planner import Planner
from canter.step import StepOutput, StepRequest, Totals

log = logging.getLogger("canter")


class Runner:
    def __init__(
        self,
        eager: list[EagerExecutor],
        planner: Planner,
        failures: Failures,
        step_seeds: StepSeeds,
        model_lock: Any,
        show_status: Callable[[str], None],
    ) -> None:
        """`eager` has an executor for each phase."""
        self.eager, self.planner, self.plan, self.failures = eager, planner, planner.plan, failures
        self.progress, self.seeds, self.model_lock = planner.progress, step_seeds, model_lock
        self.show_status = show_status
        self.graph: list[Executor] = []  # made when they are first needed, since they import the compiler

    def executors(self) -> Sequence[Executor]:
        """One for each phase."""
        while self.plan.tier != "eager" and not self.graph:
            fallback = Fallback(self.plan, self.progress, self.show_status)
            with fallback.guarding(rehearse=None):
                from canter.execution.graphs.executor import GraphExecutor

                self.graph = [GraphExecutor(each, fallback, self.seeds) for each in self.eager]
        return self.eager if self.plan.tier == "eager" else self.graph

    def close(self) -> None:
        for executor in self.graph:
            executor.close()

    def burst(
        self, source: Source, request: StepRequest, most: int, after_step: Callable[[int], bool]
    ) -> StepOutput | None:
        """Up to `most` steps of a graph back to back, and the last one's output. None if they cannot run so."""
        self.planner.update()
        if self.plan.tier == "eager" or len(self.eager) > 1:
            return None
        most = min(most, self.planner.steps_until_change() or most)
        with self.model_lock, seeds.lock, self._strictness():
            output = self.executors()[0].train_burst(source, request, most, after_step)
            if output is not None and output.failed:
                self.failures.skip_or_raise(self.eager[0], output, self._carrying(0, source.take(1)))
        return output

    def step(self, micro_batches: Sequence[MicroBatch | None], request: StepRequest) -> StepOutput | None:
        """One step: an update by each phase that is due. None if it was not finite, and was skipped."""
        due = [at for at, each in enumerate(self.eager) if (self.progress.step + 1) % each.phase.every == 0]
        self.planner.see_batches(micro_batches)
        with self.model_lock, seeds.lock:
            outputs = self._run_phases(due, micro_batches, request)
        if outputs is None:
            return None
        self.failures.note_success()
        for at, output in zip(due, outputs):
            self.eager[at].take_up(output.parts)
        return outputs[0] if len(outputs) == 1 else _joined(outputs)

    def _run_phases(
        self, due: list[int], micro_batches: Sequence[MicroBatch | None], request: StepRequest
    ) -> list[StepOutput] | None:
        request.lap(None)
        seed, outputs = self.seeds.for_step(self.progress.attempts), []
        undo = self.failures.prepare_undo([self.eager[at] for at in due[:-1]])
        for order, at in enumerate(due):
            seed, own = seeds.derive(seed, order) if order else seed, self._carrying(at, micro_batches)
            try:
                with self._strictness():
                    output = self.executors()[at].train_step(own, request, seed)
            except RuntimeError as error:
                if not (self._is_strict and (operation := determinism.operation_without_kernel(error))):
                    raise
                undo()
                self.plan.note_inexact(operation)
                log.info("%s", self.plan.reason)
                return self._run_phases(due, micro_batches, request)
            if output.failed:
                undo()
                self.failures.skip_or_raise(self.eager[at], output, own)
                return None
            outputs.append(output)
        return outputs

    @property
    def _is_strict(self) -> bool:
        return self.planner.config.exact and not self.plan.inexact

    def _strictness(self) -> Any:
        """Only steps are held to it, so a hook may use any operation."""
        return determinism.strictly() if self._is_strict else nullcontext()

    def _carrying(self, at: int, micro_batches: Sequence[MicroBatch | None]) -> Sequence[MicroBatch | None]:
        carry = self.eager[at].phase.carry
        return [each and carry.onto(each) for each in micro_batches] if carry.is_used else micro_batches


def _joined(outputs: list[StepOutput]) -> StepOutput:
    """Of several phases, or of none: hooks are told the sum of the losses, and see what the last phase saw."""
    rows = outputs[0].totals.rows if outputs else 0
    totals = Totals(sum(output.totals.mean for output in outputs), 1, rows, loss_is_sum=False)
    return StepOutput(totals, True, outputs[-1].for_hooks if outputs else {}, [])

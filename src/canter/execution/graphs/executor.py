"""Runs the step as a graph. Whatever cannot safely be one is handed to the eager executor."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from canter import step
from canter.core import seeds
from canter.core.batches import MicroBatch
from canter.core.seeds import StepSeeds
from canter.data.rows import Arrays
from canter.data.source import Source
from canter.execution.eager import EagerExecutor, EagerModel, EagerOptimizer
from canter.execution.fallback import Fallback
from canter.execution.graphs import traces
from canter.execution.graphs.burst import Burst
from canter.execution.graphs.dry_runs import DryRuns
from canter.execution.graphs.programs import Call
from canter.execution.graphs.step_graphs import GraphCache, StepGraphs
from canter.optim.stepping import why_no_rule
from canter.step import MicroBatchOutput, StepConfig, StepOutput, StepRequest, Totals, Verdict


class GraphExecutor:
    def __init__(
        self, eager: EagerExecutor, caches: dict[str, GraphCache], fallback: Fallback, step_seeds: StepSeeds
    ) -> None:
        self.eager, self.phase, self.config = eager, eager.phase, eager.config
        self.fallback, self.plan, self.progress, self.seeds = fallback, fallback.plan, fallback.progress, step_seeds
        if self.phase.name not in caches:
            caches[self.phase.name] = GraphCache(self.phase, self.config, eager.model.sums)
        self.graphs = StepGraphs(eager, caches[self.phase.name], self.plan, self.progress, fallback.show_status)
        self.dry_runs = DryRuns(self.graphs)
        self.cursor = torch.zeros((), dtype=torch.int64, device=self.config.device)
        self.burst: Burst | None = None  # the latest, which may still hold
        self.first_half_ran = False  # in this step, as a graph
        # `self.failures[0]` is true after a step that was not finite. On a CPU it is read with no call into torch.
        failures = eager.optimizer.failures
        self.failures = failures.view(1).numpy().data if failures.is_cpu else (0,)

    def forward(self, micro_batch: MicroBatch, with_loss: bool) -> Any:
        """A pass over the data is too short to repay a graph of its own."""
        return self.eager.forward(micro_batch, with_loss)

    # The whole step as one graph.

    def _is_one_graph(self, request: StepRequest) -> bool:
        """Whether nothing need come between backward and the update."""
        config = self.config
        python_in_between = config.combines_micro_batches or request.on_grads or request.stopwatch
        may_skip = config.skips_nonfinite or config.scales_loss
        return not python_in_between and not may_skip and why_no_rule(self.phase.optimizer) is None

    def train_step(self, micro_batches: Sequence[MicroBatch | None], request: StepRequest, seed: int) -> StepOutput:
        self.burst, self.first_half_ran = None, False
        if not self._is_one_graph(request):
            return self.eager.train_step(micro_batches, request, seed, self._first_half, self._second_half)
        (micro_batch,) = micro_batches
        assert micro_batch is not None  # there is one process
        call = None
        with self._preparing(lambda: micro_batch):
            call = self._checked_whole(micro_batch, request)
        if call is None:
            return self.eager.train_step(micro_batches, request, seed)
        seeds.seed_all(seed, self.config.device)
        with torch.no_grad():
            return self._output(call, call.run(), micro_batch.rows)

    def _checked_whole(self, micro_batch: MicroBatch, request: StepRequest) -> Call | None:
        captured = self.graphs.capture(micro_batch, request)
        call = None if captured is None else self.graphs.whole(captured)
        if captured is None or call is None or not self.dry_runs.whole(call, captured, micro_batch, []):
            return None
        self.graphs.update.adopt(call.program.returned["used"])
        self.eager.optimizer.zero_grad()  # a graph leaves no gradients, and a hook must not find an earlier step's
        return call

    def _output(self, call: Call, outputs: Any, rows: int) -> StepOutput:
        if self.config.device.type != "cpu":  # the next replay would overwrite them
            outputs = [output.clone() for output in outputs]
        results, number = call.program.unflatten(outputs), self.config.number
        totals = Totals(number(results["total"]), number(results["count"]), rows, loss_is_sum=False)
        part = MicroBatchOutput({}, False, results["for_hooks"], results["output_kind"])
        return StepOutput(totals, self._succeeded(), results["for_hooks"], [part])

    def _succeeded(self) -> bool:
        """As far as is known: a GPU that runs ahead is asked later."""
        return not (self.config.waits and self.eager.optimizer.failures)

    # Many whole steps, with next to no Python between them.

    def train_burst(
        self, source: Source, request: StepRequest, most: int, after_step: Callable[[int], bool]
    ) -> StepOutput | None:
        if not (isinstance(source, Arrays) and source.can_burst and self._is_one_graph(request)):
            return None
        burst, self.burst = self.burst, None
        with self._preparing(source.peek):
            holds = burst and self.dry_runs.steps_until_due(burst.call) > 0 and burst.still_holds(source, request)
            self.burst = burst if holds else self._checked_burst(source, request)
        return None if self.burst is None else self._run_burst(self.burst, source, most, after_step)

    def _checked_burst(self, source: Arrays, request: StepRequest) -> Burst | None:
        micro_batch = source.peek()
        captured = self.graphs.capture(micro_batch, request)
        if captured is None or any(captured.varying):
            return None
        burst = Burst(self.graphs, captured, source, self.cursor)
        burst.go_to(source.position)
        if not self.dry_runs.whole(burst.call, captured, micro_batch, [self.cursor]):
            return None
        burst.adopt()
        self.eager.optimizer.zero_grad()
        return burst

    def _run_burst(self, burst: Burst, source: Arrays, most: int, after_step: Callable[[int], bool]) -> StepOutput:
        steps = min(most, burst.steps_from(source.position), self.dry_runs.steps_until_due(burst.call))
        run, rows, draws, failures = burst.call.run, burst.rows, burst.call.program.random, self.failures
        progress, first, scheduled = self.progress, self.progress.step, self.phase.schedule.each_step
        try:
            with torch.no_grad():
                burst.go_to(source.position)
                for _ in range(max(1, steps)):
                    if draws:
                        seeds.seed_torch(self.seeds.for_step(progress.attempts), self.config.device)
                    outputs = run()
                    if failures[0] or not after_step(rows) or (scheduled and not burst.take_up_schedule()):
                        break
        finally:
            source.skip(progress.step - first)
            source.expect(0)
        return self._output(burst.call, outputs, rows)

    # The step in two halves. Each stands in for the function of `step` that it is a trace of.

    def _first_half(
        self, model: EagerModel, config: StepConfig, request: StepRequest, micro_batch: MicroBatch, is_last: bool
    ) -> MicroBatchOutput:
        call: Call | None = None
        params: list[Tensor] = []
        if self.plan.compiled:
            with self._preparing(lambda: micro_batch):
                call, params = self._checked_first_half(micro_batch, request, is_last)
        if call is None:
            return step.forward_and_backward(model, config, request, micro_batch, is_last)

        def receive(grad: Tensor, at: int) -> None:
            _add_to_grad(params[at], grad, may_keep=False)  # the graph may use that memory again
            model.reducer.deliver(params[at])

        with torch.no_grad(), traces.delivering(receive):
            results, taken = call.program.unflatten(call.run()), set()
            for p, grad in zip(params, results["grads"]):
                if grad is not None:
                    _add_to_grad(p, grad, may_keep=grad.data_ptr() not in taken)  # two gradients may be one tensor
                    taken.add(grad.data_ptr())
        self.first_half_ran = True
        return results["output"]

    def _checked_first_half(
        self, micro_batch: MicroBatch, request: StepRequest, is_last: bool
    ) -> tuple[Call | None, list[Tensor]]:
        captured = self.graphs.capture(micro_batch, request)
        if captured is None:
            return None, []
        params, sent_alone = captured.params, set(map(id, self.eager.model.reducer.large if is_last else ()))
        call = self.graphs.first_half(captured, early=[at for at, p in enumerate(params) if id(p) in sent_alone])
        return call if call and self.dry_runs.first_half(call, captured, micro_batch) else None, params

    def _second_half(
        self, optimizer: EagerOptimizer, config: StepConfig, request: StepRequest, totals: Totals
    ) -> Verdict:
        # Several processes must round alike, so their update is a graph in all of them or in none.
        wanted = optimizer.all_compiled if config.world.size > 1 else self.plan.compiled and self.first_half_ran
        call, params = None, [p for p in self.phase.params() if p.grad is not None] if wanted else []
        if params and why_no_rule(self.phase.optimizer) is None and not config.sharded:
            with self._preparing(None):
                call = self._checked_second_half(params, totals)
        if call is None:
            return step.clip_and_update(optimizer, config, request, totals)
        with torch.no_grad():
            applied = call.program.unflatten(call.run())
        return Verdict(bool(applied) if config.waits else applied, self._succeeded())

    def _checked_second_half(self, params: list[Tensor], totals: Totals) -> Call | None:
        call = self.graphs.second_half(params, totals)
        if call is None or not self.dry_runs.second_half(call, params, totals):
            return None
        self.graphs.update.adopt([True] * len(params))
        return call

    @contextmanager
    def _preparing(self, micro_batch: Callable[[], MicroBatch] | None) -> Iterator[None]:
        """Around finding and checking a graph. A failure ends the block, and the plan is then eager."""
        seconds, built = self.progress.interval.seconds, self.graphs.cache.programs.built
        began, programs_before, checking_before = time.perf_counter(), len(built), seconds.get("check", 0.0)
        with self.fallback.guarding(None if micro_batch is None else lambda: self.eager.model.rehearse(micro_batch())):
            yield
        if len(built) > programs_before or not self.plan.compiled:
            checking = seconds.get("check", 0.0) - checking_before
            self.progress.spend("compile", time.perf_counter() - began - checking)
            self.fallback.show_status("")


def _add_to_grad(param: Tensor, grad: Tensor, may_keep: bool) -> None:
    if param.grad is not None:
        param.grad.add_(grad)
    else:
        param.grad = grad if may_keep else grad.clone()

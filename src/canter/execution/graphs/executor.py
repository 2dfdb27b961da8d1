"""Runs the step as a graph. Whatever cannot safely be one is handed to `pieces/`, or to the eager executor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from canter import step
from canter.core import devices, nested, seeds
from canter.core.batches import MicroBatch
from canter.core.seeds import StepSeeds
from canter.data.rows import Arrays
from canter.data.source import Source
from canter.execution.eager import EagerExecutor, EagerModel, EagerOptimizer
from canter.execution.fallback import Fallback, raise_the_plain_error
from canter.execution.graphs import traces
from canter.execution.graphs.burst import Burst
from canter.execution.graphs.dry_runs import DryRuns
from canter.execution.graphs.programs import Call
from canter.execution.graphs.step_graphs import StepGraphs
from canter.execution.pieces.interception import Pieces
from canter.optim.stepping import why_no_rule
from canter.step import MicroBatchOutput, StepConfig, StepOutput, StepRequest, Totals, Verdict


class GraphExecutor:
    def __init__(self, eager: EagerExecutor, fallback: Fallback, step_seeds: StepSeeds) -> None:
        self.eager, self.phase, self.config = eager, eager.phase, eager.config
        self.fallback, self.plan, self.progress, self.seeds = fallback, fallback.plan, fallback.progress, step_seeds
        self.graphs = StepGraphs(eager, self.plan, self.progress, fallback.show_status)
        self.dry_runs, self.pieces = DryRuns(self.graphs), Pieces(self.graphs, fallback)
        self.cursor = torch.zeros((), dtype=torch.int64, device=self.config.device)
        self.burst: Burst | None = None  # the latest, which may still hold
        self.first_half_ran = False  # in this step, as a graph
        # `self.failures[0]` is true after a step that was not finite. On a CPU it is read with no call into torch.
        failures = eager.optimizer.failures
        self.failures = failures.view(1).numpy().data if failures.is_cpu else (0,)

    def close(self) -> None:
        self.graphs.programs.close()

    # The whole step as one graph.

    def _is_one_graph(self, request: StepRequest) -> bool:
        """Whether nothing need come between backward and the update."""
        config = self.config
        python_in_between = config.combines_micro_batches or request.on_grads or request.stopwatch
        may_skip = config.skips_nonfinite or config.scales_loss
        return not (python_in_between or may_skip or self.plan.refusal or self._updates_eagerly())

    def _updates_eagerly(self) -> bool:
        """A graph's running sums and rates are in float64."""
        return bool(why_no_rule(self.phase.optimizer)) or devices.widest(self.config.device) != torch.float64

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
            return self.eager.train_step(micro_batches, request, seed, self._without_a_graph)
        seeds.seed_torch(seed, self.config.device)
        return self._output(call, self._run(call, micro_batch), micro_batch.rows)

    def _checked_whole(self, micro_batch: MicroBatch, request: StepRequest) -> Call | None:
        captured = self.graphs.capture(micro_batch, request)
        call = None if captured is None else self.graphs.whole(captured)
        if captured is None or call is None or not self.dry_runs.whole(call, captured, micro_batch, []):
            return None
        self.graphs.update.adopt(call.trace.returned["used"])
        self.eager.optimizer.zero_grad()  # a graph leaves no gradients, and a hook must not find an earlier step's
        return call

    def _run(self, call: Call, micro_batch: MicroBatch) -> Any:
        try:
            with torch.no_grad():
                return call.run()
        except Exception:  # as for a label out of range, of which an eager step says more
            raise_the_plain_error(lambda: self.eager.model.rehearse(micro_batch))
            raise

    def _output(self, call: Call, outputs: Any, rows: int) -> StepOutput:
        total, count = map(self.config.number, self._lasting(outputs[:2]))
        part = self._part(call, outputs)
        return StepOutput(Totals(total, count, rows, loss_is_sum=False), self._succeeded(), part.for_hooks, [part])

    def _part(self, call: Call, outputs: Any) -> MicroBatchOutput:
        part = call.trace.returned["part"]
        if not part.for_hooks and part.carry is None:
            return part
        for_hooks, carry = nested.with_tensors((part.for_hooks, part.carry), self._lasting(outputs[2:]))
        return MicroBatchOutput({}, False, for_hooks, part.facts, carry)

    def _lasting(self, outputs: Any) -> Any:
        """On a GPU, the next replay would overwrite them."""
        return outputs if self.config.device.type == "cpu" else map(Tensor.clone, outputs)

    def _succeeded(self) -> bool:
        """As far as is known: a GPU that runs ahead is asked later."""
        return not (self.config.waits and self.eager.optimizer.failures.item())

    # Many whole steps, with next to no Python between them.

    def train_burst(
        self, source: Source, request: StepRequest, most: int, after_step: Callable[[int], bool]
    ) -> StepOutput | None:
        if not (isinstance(source, Arrays) and source.can_burst and self._is_one_graph(request)):
            return None
        burst, self.burst = self.burst, None
        with self._preparing(lambda: self._peek(source)):
            holds = burst and self.dry_runs.steps_until_due(burst.call) > 0 and burst.still_holds(source, request)
            self.burst = burst if holds else self._checked_burst(source, request)
        return None if self.burst is None else self._run_burst(self.burst, source, most, after_step)

    def _peek(self, source: Arrays, ahead: int = 0) -> MicroBatch:
        return self.phase.carry.onto(source.peek(ahead))

    def _checked_burst(self, source: Arrays, request: StepRequest) -> Burst | None:
        micro_batch = self._peek(source)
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
        run, rows, failures, carries = burst.call.run, burst.rows, self.failures, self.phase.carry.is_used
        hands_on = carries or bool(self.eager.model.sums.needs)
        draws = burst.call.trace.random or hands_on  # so may a metric
        progress, first, scheduled = self.progress, self.progress.step, self.phase.schedule.each_step
        outputs = None
        try:
            with torch.no_grad():
                burst.go_to(source.position)
                for _ in range(max(1, steps)):
                    if draws:
                        seeds.seed_torch(self.seeds.for_step(progress.attempts), self.config.device)
                    outputs = None
                    outputs = burst.run_with_carry() if carries else run()
                    if failures[0]:
                        break
                    if hands_on:
                        self.eager.take_up([self._part(burst.call, outputs)])
                    if not after_step(rows) or (scheduled and not burst.take_up_schedule()):
                        break
        except Exception:
            if outputs is None:
                raise_the_plain_error(lambda: self.eager.model.rehearse(self._peek(source, progress.step - first)))
            raise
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
        if self.plan.tier != "eager" and not self.plan.refusal:
            with self._preparing(lambda: micro_batch):
                call, params = self._checked_first_half(micro_batch, request, is_last)
        if call is None:
            return self._without_a_graph(model, config, request, micro_batch, is_last)

        def receive(grad: Tensor, at: int) -> None:
            _add_to_grad(params[at], grad, may_keep=False)  # the graph may use that memory again
            model.reducer.deliver(params[at])

        with torch.no_grad(), traces.delivering(receive):
            results, taken = call.trace.unflatten(self._run(call, micro_batch)), set()
            for p, grad in zip(params, results["grads"]):
                if grad is not None:
                    _add_to_grad(p, grad, may_keep=grad.data_ptr() not in taken)  # two gradients may be one tensor
                    taken.add(grad.data_ptr())
        self.first_half_ran = True
        return results["output"]

    def _without_a_graph(self, *arguments: Any) -> MicroBatchOutput:
        in_pieces = self.plan.refusal and self.plan.tier != "eager"
        return (self.pieces if in_pieces else step).forward_and_backward(*arguments)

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
        """A listing of this half would be the eager update over again, so only native code is built for it."""
        # Several processes must round alike, so their update is a graph in all of them or in none.
        wanted = optimizer.all_compiled if config.world.size > 1 else self.plan.compiled and self.first_half_ran
        call, params = None, [p for p in self.phase.params() if p.grad is not None] if wanted else []
        if params and not self._updates_eagerly() and not config.sharded:
            with self._preparing(None):
                call = self._checked_second_half(params, totals)
        if call is None:
            return step.clip_and_update(optimizer, config, request, totals)
        with torch.no_grad():
            applied, _, norm, _ = call.trace.unflatten(call.run())
        return Verdict(bool(applied) if config.waits else applied, self._succeeded(), config.number(norm))

    def _checked_second_half(self, params: list[Tensor], totals: Totals) -> Call | None:
        call = self.graphs.second_half(params, totals)
        if call is None or not self.dry_runs.second_half(call, params, totals):
            return None
        self.graphs.update.adopt([True] * len(params))
        return call

    @contextmanager
    def _preparing(self, micro_batch: Callable[[], MicroBatch] | None) -> Iterator[None]:
        """Around finding and checking a graph. A failure ends the block, and changes the plan."""
        rehearse = None if micro_batch is None else lambda: self.eager.model.rehearse(micro_batch())
        with self.graphs.timed(), self.fallback.guarding(rehearse):
            yield


def _add_to_grad(param: Tensor, grad: Tensor, may_keep: bool) -> None:
    if param.grad is not None:
        param.grad.add_(grad)
    else:
        param.grad = grad if may_keep else grad.clone()

"""The check of a step's graphs: a dry run of each beside the plain step, on the batch in hand."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from canter import step
from canter.core import nested, seeds
from canter.core.batches import MicroBatch
from canter.core.snapshot import Snapshot
from canter.execution.eager import EagerExecutor
from canter.execution.graphs import check, traces
from canter.execution.graphs.check import Noise, Results
from canter.execution.graphs.programs import Call
from canter.execution.graphs.step_graphs import StepGraphs
from canter.execution.graphs.traces import CapturedStep
from canter.kernels.draws import Draws
from canter.metrics.sums import Sums, count_of, total_of
from canter.optim.joint import members
from canter.private.eager import plain_name
from canter.step import MicroBatchOutput, StepRequest, Totals

_PLAIN_SUMS = ("total", "count", "norms", "steps")


class DryRuns:
    """Each method returns whether the call may now run, and raises `Disagreement` if it never may."""

    def __init__(self, graphs: StepGraphs) -> None:
        eager = graphs.eager
        self.graphs, self.phase, self.plan, self.progress = graphs, graphs.phase, graphs.plan, graphs.progress
        self.config = replace(graphs.config, waits=True, fast_kernels=False)
        self.plain = EagerExecutor(self.phase, self.config, eager.model.sums, self.plan, eager.optimizer.stale)

    def steps_until_due(self, call: Call) -> int:
        """How many steps may run before its next check."""
        return self.graphs.checks().steps_until_due(call)

    def whole(self, call: Call, captured: CapturedStep, micro_batch: MicroBatch, more: list[Tensor]) -> bool:
        """`more` is what else the graph writes to."""
        if self.steps_until_due(call) > 0:
            return True
        update, plain, traced = self.graphs.update, self.plain, {}
        state = self._named(captured.match.held) | named_sums(plain.model.sums.sums)
        with_gradient = [at for at, used in enumerate(call.trace.returned["used"]) if used]
        params, states = [captured.params[at] for at in with_gradient], [update.states[at] for at in with_gradient]

        def results(total: Any, states: list[dict[str, Any]], for_hooks: dict[str, Any], carry: Any) -> Results:
            handed_on = _named_needs(for_hooks | {"carry": carry})
            return {"the loss": _scalar(total)} | state | self._named_state(params, states) | handed_on

        def run_graph() -> Results:
            traced.update(_dry_run(call))
            return results(traced["total"], states, traced["part"].for_hooks, traced["part"].carry)

        def run_plain(noise: Noise) -> Results | None:
            backward = partial(self._plain_backward, captured, Draws.of(traced["draws"]), noise)
            request = StepRequest(needs=captured.request.needs)
            output = step.train_step(plain.model, plain.optimizer, self.config, request, [micro_batch], backward)
            if output.failed or not output.totals.count:
                return None
            return results(output.totals.total, self._states(params), output.for_hooks, output.parts[0].carry)

        tensors = [*state.values(), *nested.tensors((micro_batch, update.states)), *more]
        return self._agree(call, tensors, run_graph, run_plain)

    def first_half(self, call: Call, captured: CapturedStep, micro_batch: MicroBatch) -> bool:
        if self.steps_until_due(call) > 0:
            return True
        held, traced = self._named(captured.match.held), {}
        names = [f"the gradient of {name}" for name in self._named(captured.params)]

        def results(output: MicroBatchOutput, grads: list[Any]) -> Results:
            by_name = {name: grad for name, grad in zip(names, grads) if grad is not None}
            sums = named_sums({key: _scalar(value) for key, value in output.sums.items()})
            return sums | by_name | held | _named_needs(output.for_hooks | {"carry": output.carry})

        def run_graph() -> Results:
            early: dict[int, Tensor] = {}
            with traces.delivering(lambda grad, at: early.update({at: grad.clone()})):
                traced.update(_dry_run(call))
            return results(traced["output"], [early.get(at, grad) for at, grad in enumerate(traced["grads"])])

        def run_plain(noise: Noise) -> Results | None:
            arguments = self.plain.model, self.config, captured.request._replace(stopwatch=None), micro_batch, False
            output = self._plain_backward(captured, Draws.of(traced["draws"]), noise, *arguments)
            numbers = [_scalar(total_of(output.sums, captured.name)), *self.plain.optimizer.grads()]
            if self.config.scales_loss:  # near its limit, fp16 may overflow in one and not in the other
                numbers += nested.tensors(traced["grads"])
            if not count_of(output.sums, captured.name) or not all(each.isfinite().all() for each in numbers):
                return None
            return results(output, [p.grad for p in captured.params])

        return self._agree(call, [*held.values(), *nested.tensors(micro_batch)], run_graph, run_plain)

    def second_half(self, call: Call, params: list[Tensor], totals: Totals) -> bool:
        if self.steps_until_due(call) > 0:
            return True
        weights, grads, states = self._named(params), [p.grad for p in params], self.graphs.update.states
        totals = totals._replace(total=float(totals.total), count=float(totals.count))

        def run_graph() -> Results:
            _dry_run(call)
            return weights | self._named_state(params, states)

        def run_plain(noise: Noise) -> Results | None:
            for p, grad in zip(params, grads):
                p.grad = grad
            noise.add_to_gradients(self.plain.optimizer.grads())
            if not step.clip_and_update(self.plain.optimizer, self.config, StepRequest(), totals).applied:
                return None
            return weights | self._named_state(params, self._states(params))

        return self._agree(call, [*params, *nested.tensors((grads, states))], run_graph, run_plain)

    def _plain_backward(self, captured: CapturedStep, draws: Draws, noise: Noise, *arguments: Any) -> MicroBatchOutput:
        """`step.forward_and_backward`, with the graph's random draws."""
        weights: list[Tensor] = [tensor for tensor in captured.match.held if isinstance(tensor, nn.Parameter)]
        with noise.on_weights(weights), draws.repeated(), torch.enable_grad():
            output = step.forward_and_backward(*arguments)
        noise.add_to_gradients(self.plain.optimizer.grads())
        return output

    def _agree(self, call: Call, tensors: list[Tensor], run_graph: Any, run_plain: Any) -> bool:
        """`tensors` are all that either run may change."""
        failures = self.graphs.eager.optimizer.failures
        if failures:  # an earlier step has failed on a GPU, and the graph would do nothing
            return False
        model, device = self.phase.loss_fn.model, self.config.device
        grads = [(p, p.grad) for p in (*model.parameters(), *self.phase.params())]
        rounding = check.rounding_of(call.trace, device)
        snapshot = Snapshot([*tensors, *model.buffers(), failures], members(self.phase.optimizer))

        def dry(run: Callable[..., Any], *args: Any) -> Any:
            for p, _ in grads:
                p.grad = None
            with seeds.torch_borrowed(device):
                return run(*args)

        try:
            # What the user has compiled is no reference either.
            with self.progress.spending("check"), torch.compiler.set_stance("force_eager"):
                could_tell = check.compare(snapshot, partial(dry, run_graph), partial(dry, run_plain), rounding)
        finally:
            for p, grad in grads:
                p.grad = grad
        if could_tell:
            self.graphs.checks().note(call)
        return could_tell

    def _states(self, params: list[Tensor]) -> list[dict[str, Any]]:
        """The optimizer's own entries for each."""
        known = {id(p): state for each in members(self.phase.optimizer) for p, state in each.state.items()}
        return [known.get(id(p), {}) for p in params]

    def _named(self, tensors: list[Tensor]) -> Results:
        return named(self.phase.loss_fn.model, tensors)

    def _named_state(self, params: list[Tensor], states: list[dict[str, Any]]) -> Results:
        each = zip(self._named(params), states)
        return {f"the {key} of {name}": t for name, state in each for key, t in state.items() if isinstance(t, Tensor)}


def named(model: nn.Module, tensors: list[Tensor]) -> Results:
    names = {id(t): plain_name(name) for name, t in [*model.named_parameters(), *model.named_buffers()]}
    return {repr(names[id(t)]) if id(t) in names else f"tensor {at} of the step": t for at, t in enumerate(tensors)}


def _dry_run(call: Call) -> Any:
    return call.trace.unflatten(call.dry_run())


def _scalar(value: Any) -> Tensor:
    return torch.as_tensor(value, device="cpu", dtype=None if isinstance(value, Tensor) else torch.float64).double()


def named_sums(sums: Sums) -> Results:
    def name(key: str) -> str:
        kind, figure = key.split(":", 1)
        return f"the {kind} of {figure!r}" if kind in _PLAIN_SUMS else f"{check.COUNTS}{figure!r} ({kind})"

    return {name(key): value for key, value in sums.items()}


def _named_needs(for_hooks: dict[str, Any]) -> Results:
    """What hooks and other people's metrics get."""
    return {
        f"tensor {at} of the {need}": tensor
        for need, value in for_hooks.items()
        for at, tensor in enumerate(nested.tensors(value))
    }

"""One phase's graphs: captures the one that holds for a batch, and ties its programs to the step's tensors."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.core import nested
from canter.core.batches import MicroBatch
from canter.core.errors import CompileError
from canter.core.progress import Progress
from canter.core.tensors import has_lazy_layers, running_statistics
from canter.execution.eager import EagerExecutor
from canter.execution.executor import BoundPhase
from canter.execution.graphs import shapes, traces
from canter.execution.graphs.capture import Capture, Match
from canter.execution.graphs.programs import Call, Inputs, ProgramCache
from canter.execution.graphs.traces import CapturedStep
from canter.execution.graphs.update import GraphUpdate, Numbers
from canter.execution.plan import Plan
from canter.hooks import needs
from canter.metrics.sums import MetricSums, as_double, count_of
from canter.optim.stepping import needs_closure
from canter.private import dynamo
from canter.step import StepConfig, StepRequest, Totals

_MOST_GRAPHS = 12


class GraphCache:
    """What a phase keeps from fit to fit, so that nothing is compiled twice."""

    def __init__(self, phase: BoundPhase, config: StepConfig, sums: MetricSums) -> None:
        self.capture = Capture(partial(_forward_and_measure, phase, config, sums))
        self.programs = ProgramCache(config.device)
        self.update = GraphUpdate(phase.optimizer, config.device)
        self.floats, self.totals = Numbers(config.device), Numbers(config.device)


def _forward_and_measure(
    phase: BoundPhase, config: StepConfig, sums: MetricSums, batch: Any, told_rows: int | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What Dynamo captures: the fields of a `LossOutput`, and the sums. Every number in them is a tensor."""
    with config.autocast():
        result = phase.loss_fn(MicroBatch(batch, told_rows), training=True)
    zero = torch.zeros((), dtype=torch.float64, device=result.loss.device)
    measured = {key: zero + value for key, value in sums.measure(result, phase.name, as_double).items()}
    fields = {
        "loss": result.loss,
        "count": count_of(measured, phase.name),
        "output": result.output if isinstance(result.output, (Tensor, tuple, list, dict)) else None,
        "target": result.target,
        "summed": result.summed,
        "facts": result.facts.output,
    }
    return fields, measured


class StepGraphs:
    """Each method raises if the step cannot be a graph, and returns None if just this batch should run eagerly."""

    def __init__(
        self,
        eager: EagerExecutor,
        cache: GraphCache,
        plan: Plan,
        progress: Progress,
        show_status: Callable[[str], None],
    ) -> None:
        self.eager, self.phase, self.config = eager, eager.phase, eager.config
        self.cache, self.update = cache, cache.update
        self.plan, self.progress, self.show_status = plan, progress, show_status
        self.statistics: set[int] = set()
        self.modules: list[torch.nn.Module] = []  # empty until lazy layers have made their weights

    def capture(self, micro_batch: MicroBatch, request: StepRequest) -> CapturedStep | None:
        """The graph of model and loss that holds for this batch."""
        loss_fn, is_first = self.phase.loss_fn, not self.modules
        if is_first and not has_lazy_layers(loss_fn.model):
            self.statistics = set(map(id, running_statistics(loss_fn.model)))
            self.modules = list(loss_fn.model.modules())
        self.refuse_what_guards_miss()
        if not self.modules:
            return None
        for leaf in nested.leaves(micro_batch.batch):
            is_plain = type(leaf) is Tensor and leaf.layout == torch.strided and leaf.is_leaf
            if leaf is not None and not is_plain:
                raise CompileError(f"a batch holds a {type(leaf).__name__} that is not a plain tensor")
        batch = nested.on_tensors(lambda tensor: tensor.detach().contiguous(), micro_batch.batch)
        batches_so_far = (self.progress.step + 1) * self.config.accumulate
        varying = shapes.varying(self.plan.memory_of(self.phase.name), nested.tensors(batch), batches_so_far)
        if varying is None:
            return None
        if loss_fn.needs_eager_call:
            self.eager.model.rehearse(micro_batch)
        if loss_fn.needs_eager_call:
            return None

        probe = needs.track_inputs(MicroBatch(batch), request.needs).batch
        for tensor, dims in zip(nested.tensors(probe), varying):
            dynamo.mark_sizes(tensor, dims)
        if not self.cache.programs.built:
            self.show_status("compiling")
        match = self.cache.capture(probe, micro_batch.told_rows)
        self.eager.optimizer.stale.verify(self.phase.optimizer, used=match.held)
        if any(tensor.grad_fn is not None for tensor in match.held):
            raise CompileError("the model holds a tensor that was computed from a parameter before the step")
        own = set(map(id, self.phase.params()))
        trained = [at for at, tensor in enumerate(match.held) if id(tensor) in own]
        statistics = [at for at, tensor in enumerate(match.held) if id(tensor) in self.statistics]
        return CapturedStep(self.phase.name, match, self.config, request, batch, varying, trained, statistics)

    def refuse_what_guards_miss(self) -> None:
        """Raise on what would make a graph wrong without tripping one of Dynamo's guards."""
        if needs_closure(self.phase.optimizer):
            raise CompileError(f"{type(self.phase.optimizer).__name__} evaluates the loss many times within a step")
        if self.config.sharded:
            raise CompileError("the model is sharded")
        if torch.is_autocast_enabled(self.config.device.type) or torch.is_anomaly_enabled():
            raise CompileError("fit was called under autocast (use precision= instead) or anomaly detection")
        if hook := dynamo.hidden_hook(self.modules, self.phase.params()):
            raise CompileError(f"there is {hook}")

    def model_inputs(self, match: Match, loss_scale: float) -> dict[str, Any]:
        return {"held": match.held, "floats": self.cache.floats.set([*match.floats, loss_scale])}

    def update_inputs(self, params: list[Tensor]) -> dict[str, Any]:
        states = self.update.prepare(params)
        return {"states": states, "numbers": self.update.numbers.tensor, "failures": self.eager.optimizer.failures}

    def whole(self, captured: CapturedStep, gather: Any = None, order: Any = None, **data: Any) -> Call | None:
        """The whole step: on the captured batch, or on what `gather(order, kept)` takes from `data`."""
        match, sums = captured.match, self.eager.model.sums
        kept = self.model_inputs(match, captured.request.loss_scale) | self.update_inputs(captured.params) | data
        kept["sums"] = {key: sums.slot(key, match.graph.shapes[id(value)]) for key, value in match.returned[1].items()}

        def trace(captured: CapturedStep, fresh: Any, kept: dict[str, Any]) -> Any:
            return traces.whole(captured, self.update, fresh if gather is None else gather(fresh, kept), kept)

        gathered_rows = None if gather is None else MicroBatch(captured.batch).rows
        key = ("whole", gathered_rows, self.update.switches, self.update.group_numbers)
        fresh = captured.batch if gather is None else order
        return self._bind(key, trace, captured, fresh, kept, replay=not any(captured.varying))

    def first_half(self, captured: CapturedStep, early: list[int]) -> Call | None:
        def trace(captured: CapturedStep, batch: Any, kept: dict[str, Any]) -> Any:
            return traces.first_half(captured, early, batch, kept)

        kept = self.model_inputs(captured.match, captured.request.loss_scale)
        return self._bind(("first half", *early), trace, captured, captured.batch, kept, replay=False)

    def second_half(self, params: list[Tensor], totals: Totals) -> Call | None:
        kept = self.update_inputs(params) | {"params": params}
        pair = [totals.total, totals.count]
        numbers = torch.stack(pair) if isinstance(totals.total, Tensor) else self.cache.totals.set(pair)
        key = ("second half", self.update.switches, self.update.group_numbers)
        trace = partial(traces.second_half, self.config, self.update)
        return self.cache.programs.bind(key, trace, Inputs(([p.grad for p in params], numbers), kept), self._announce)

    def _bind(self, key: Any, trace: Any, captured: CapturedStep, fresh: Any, kept: Any, replay: bool) -> Call | None:
        key += captured.key()
        inputs = Inputs(fresh, kept, captured.varying if any(captured.varying) else None)
        examples = partial(self._examples, captured)
        try:
            return self.cache.programs.bind(key, partial(trace, captured), inputs, examples, replay)
        except traces.LayoutMatters:
            as_it_is = replace(captured, changes_layouts=False)
        return self.cache.programs.bind(key, partial(trace, as_it_is), inputs, examples, replay)

    def _announce(self, examples: list[Tensor]) -> list[Tensor]:
        self.show_status("compiling")
        return examples

    def _examples(self, captured: CapturedStep, fresh: list[Tensor]) -> list[Tensor]:
        """Sizes steer the compiler, so a graph is always built for the sizes at which the run first met it."""
        varying = captured.varying if any(captured.varying) else [[] for _ in fresh]
        met = self.plan.memory_of(captured.name).setdefault("graphs", {})
        fixed = [shapes.fixed(tensor, dims) for tensor, dims in zip(fresh, varying)]
        name = f"{captured.match.graph.digest} {captured.match.constants} {captured.trained} {fixed}"
        if name not in met and len(met) >= _MOST_GRAPHS:
            raise CompileError(f"the model or its settings changed often enough to need over {_MOST_GRAPHS} graphs")
        sizes = met.setdefault(name, [list(tensor.shape) for tensor in fresh])
        return self._announce([t.new_empty(size) if dims else t for t, size, dims in zip(fresh, sizes, varying)])

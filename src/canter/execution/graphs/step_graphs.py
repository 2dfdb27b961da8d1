"""One phase's graphs: captures the one that holds for a batch, and ties its programs to the step's tensors."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.core import devices, nested
from canter.core.batches import MicroBatch
from canter.core.errors import CompileError
from canter.core.progress import Progress
from canter.core.tensors import has_lazy_layers, running_statistics
from canter.execution import shapes
from canter.execution.eager import EagerExecutor
from canter.execution.graphs import shared, traces
from canter.execution.graphs.capture import Match, refuse_computed, refuse_hidden_tensors
from canter.execution.graphs.check import Schedule
from canter.execution.graphs.programs import Call, Job, Programs, Tier
from canter.execution.graphs.traces import CapturedStep
from canter.execution.graphs.update import GraphUpdate, Numbers
from canter.execution.plan import Plan
from canter.hooks import needs
from canter.losses.function import LossFn
from canter.metrics.sums import MetricSums, as_wide, count_of
from canter.optim.stepping import needs_closure
from canter.private import dynamo
from canter.step import StepConfig, StepRequest, Totals


def forward_and_measure(
    given: MicroBatch, loss_fn: LossFn, name: str, config: StepConfig, sums: MetricSums, training: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What Dynamo captures: the fields of a `LossOutput`, and the sums. Every number in them is a tensor."""
    # The loss may ask for gradients in its inputs, as a physics-informed one does. Dynamo allows that only on a copy.
    batch = nested.on_tensors(lambda t: t.detach() if t.is_floating_point() and not t.requires_grad else t, given.batch)
    with config.autocast():
        result = loss_fn(MicroBatch(batch, given.told_rows, given.weights, given.carry), training)
    zero = torch.zeros((), dtype=devices.widest(result.loss.device), device=result.loss.device)
    measured = {key: zero + value for key, value in sums.measure(result, name, as_wide).items()}
    fields = {
        "loss": result.loss,
        "count": count_of(measured, name),
        "output": result.output if isinstance(result.output, (Tensor, tuple, list, dict)) else None,
        "target": result.target,
        "summed": result.summed,
        "facts": result.facts.plain(),
        "carry": result.carry,
    }
    return fields, measured


def plain_batch(batch: MicroBatch) -> MicroBatch:
    """The batch as a graph takes it. Raises if it cannot."""
    refuse_hidden_tensors(batch, "a batch")
    if not all(tensor.is_leaf for tensor in nested.tensors(batch)):
        raise CompileError("a batch holds a tensor that was computed from one that needs gradients")
    return nested.on_tensors(lambda tensor: tensor.detach().contiguous(), batch)


def slots(sums: MetricSums, match: Match) -> dict[str, Tensor]:
    """The running sums to which a graph of `forward_and_measure` adds."""
    return {key: sums.slot(key, match.graph.shapes[id(value)]) for key, value in match.returned[1].items()}


def refuse_surroundings(config: StepConfig) -> None:
    if config.sharded:
        raise CompileError("the model is sharded")
    if torch.is_autocast_enabled(config.device.type) or torch.is_anomaly_enabled():
        raise CompileError("fit was called under autocast (use precision= instead) or anomaly detection")


def tier_of(plan: Plan) -> Tier:
    compiler_works = plan.native_from is not None
    return Tier(plan.compiled, compiler_works, compiler_works)


class StepGraphs:
    """Each method raises if the step cannot be a graph, and returns None if just this batch should run eagerly."""

    def __init__(
        self, eager: EagerExecutor, plan: Plan, progress: Progress, show_status: Callable[[str], None]
    ) -> None:
        self.eager, self.phase, self.config = eager, eager.phase, eager.config
        self.plan, self.progress, self.show_status = plan, progress, show_status
        device = self.config.device
        self.shared = shared.of(self.phase.loss_fn.model)
        self.programs = Programs(self.shared.programs, device, self.announce)
        self.update = GraphUpdate(self.phase.optimizer, device)
        self.floats, self.totals = Numbers(device), Numbers(device)
        self.statistics: set[int] = set()
        self.modules: list[torch.nn.Module] = []  # empty until lazy layers have made their weights
        self.is_building = False

    def announce(self) -> None:
        self.is_building = True
        self.show_status("compiling" if self.plan.compiled else "tracing")

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Around finding a graph. If one is built, that time is counted apart."""
        seconds = self.progress.interval.seconds
        began, checking_before = time.perf_counter(), seconds.get("check", 0.0)
        try:
            yield
        finally:
            if self.is_building:
                checking = seconds.get("check", 0.0) - checking_before
                self.progress.spend("compile", time.perf_counter() - began - checking)
                self.is_building = False
                self.show_status("")

    def checks(self) -> Schedule:
        """It is saved with the run."""
        return Schedule(self.plan.memory_of(self.phase.name).setdefault("checks", {}), self.progress.step + 1)

    def capture(self, micro_batch: MicroBatch, request: StepRequest) -> CapturedStep | None:
        """The graph of model and loss that holds for this batch."""
        loss_fn, is_first = self.phase.loss_fn, not self.modules
        if is_first and not has_lazy_layers(loss_fn.model):
            self.statistics = set(map(id, running_statistics(loss_fn.model)))
            self.modules = list(loss_fn.model.modules())
        self.refuse_what_guards_miss()
        if not self.modules or (loss_fn.carries and micro_batch.carry is None):  # an epoch's one such step
            return None
        batch = plain_batch(micro_batch)
        batches_so_far = (self.progress.step + 1) * self.config.accumulate
        varying = shapes.varying(self.plan.memory_of(self.phase.name), batch, batches_so_far)
        if varying is None:
            return None
        if loss_fn.needs_eager_call:
            self.eager.model.rehearse(micro_batch)
        if loss_fn.needs_eager_call:
            return None

        probe = needs.track_inputs(batch, request.needs)
        for tensor, dims in zip(nested.tensors(probe), varying):
            dynamo.mark_sizes(tensor, dims)
        if not self.programs.bindings:
            self.announce()
        match = self.match(probe, varying)
        held = match.held
        self.eager.optimizer.stale.verify(self.phase.optimizer, used=held)
        refuse_computed(held)
        own = set(map(id, self.phase.params()))
        trained = [at for at, tensor in enumerate(held) if id(tensor) in own]
        statistics = [at for at, tensor in enumerate(held) if id(tensor) in self.statistics]
        return CapturedStep(self.phase.name, match, self.config, request, batch, varying, trained, statistics)

    def match(self, batch: MicroBatch, varying: list[list[int]]) -> Match:
        context = self.phase.loss_fn, self.phase.name, self.config, self.eager.model.sums
        return self.shared.capture(forward_and_measure, self.phase.name, varying)(batch, *context, True)

    def refuse_what_guards_miss(self) -> None:
        """Raise on what would make a graph wrong without tripping one of Dynamo's guards."""
        if needs_closure(self.phase.optimizer):
            raise CompileError(f"{type(self.phase.optimizer).__name__} evaluates the loss many times within a step")
        refuse_surroundings(self.config)
        dynamo.refuse_hidden_hooks(self.modules, self.phase.params())

    def model_inputs(self, match: Match, loss_scale: float) -> dict[str, Any]:
        return {"held": match.held, "floats": self.floats.set([*match.floats, loss_scale])}

    def update_inputs(self, params: list[Tensor]) -> dict[str, Any]:
        states = self.update.prepare(params)
        return {"states": states, "numbers": self.update.numbers.tensor, "failures": self.eager.optimizer.failures}

    def whole(self, captured: CapturedStep, gather: Any = None, order: Any = None, **data: Any) -> Call | None:
        """The whole step: on the captured batch, or on what `gather(order, kept)` takes from `data`."""
        kept = self.model_inputs(captured.match, captured.request.loss_scale) | self.update_inputs(captured.params)
        sums, of_norm = self.eager.model.sums, [f"{kind}:{captured.name}" for kind in ("norms", "steps")]
        kept |= data | {
            "sums": slots(sums, captured.match) | {key: sums.slot(key) for key in of_norm if self.config.clip}
        }

        def trace(fresh: Any, kept: dict[str, Any], changes_layouts: bool) -> Any:
            batch = fresh if gather is None else gather(fresh, kept)
            return traces.whole(captured, self.update, batch, kept, changes_layouts)

        gathered = None if gather is None else nested.sketch(captured.batch)
        fresh = captured.batch if gather is None else order
        return self._call(("whole", gathered, self.update.key), trace, captured, fresh, kept, not any(captured.varying))

    def first_half(self, captured: CapturedStep, early: list[int]) -> Call | None:
        trace = partial(traces.first_half, captured, early)
        kept = self.model_inputs(captured.match, captured.request.loss_scale)
        return self._call(("first half", *early), trace, captured, captured.batch, kept, replay=False)

    def second_half(self, params: list[Tensor], totals: Totals) -> Call | None:
        kept = self.update_inputs(params) | {"params": params}
        pair = [totals.total, totals.count]
        is_on_device = isinstance(totals.total, Tensor)
        numbers = (
            torch.stack([totals.total, torch.zeros_like(totals.total) + totals.count])
            if is_on_device
            else self.totals.set(pair)
        )
        trace = partial(traces.second_half, self.config, self.update)
        job = Job(("second half", self.update.key, self.config.clip), trace, ([p.grad for p in params], numbers), kept)
        return self.programs.call(job, Tier(native=True))

    def _call(self, key: Any, trace: Any, captured: CapturedStep, fresh: Any, kept: Any, replay: bool) -> Call | None:
        varying = captured.varying if any(captured.varying) else None
        name = f"{captured.match.graph.digest} {captured.match.constants} {captured.trained}"
        sizes = partial(shapes.first_met, self.plan.memory_of(captured.name), name, varying)
        job = Job(key + captured.key(), trace, fresh, kept, varying, sizes, replay)
        return self.programs.call(job, tier_of(self.plan))

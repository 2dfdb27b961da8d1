"""Graphs of a forward without gradients: with the loss and the metrics for `evaluate`, or bare for `predict`."""

import math
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from canter.core import nested, seeds
from canter.core.batches import MicroBatch
from canter.core.snapshot import Snapshot
from canter.execution import shapes
from canter.execution.eager import EagerExecutor
from canter.execution.graphs import check, shared
from canter.execution.graphs.capture import Match, refuse_hidden_tensors
from canter.execution.graphs.check import Noise, Results, Schedule
from canter.execution.graphs.dry_runs import named_sums
from canter.execution.graphs.programs import Call, Job, Programs, Tier
from canter.execution.graphs.step_graphs import forward_and_measure, plain_batch, refuse_surroundings, slots
from canter.execution.graphs.traces import as_plain_would_lie, rewriting
from canter.execution.graphs.update import Numbers
from canter.kernels.draws import Draws
from canter.kernels.modes import Rewrites
from canter.losses.criterion import ClassFacts
from canter.losses.function import LossFn
from canter.losses.results import LossOutput
from canter.metrics.sums import MetricSums, count_of, only_if, total_of
from canter.private import dynamo, tracing
from canter.step import StepConfig


class Pass(Protocol):
    """Where a pass over data stands."""

    tier: str
    batches: int  # so far
    memory: dict[str, Any]  # of the sizes that it has met
    is_watched: bool
    compiler_works: bool  # on the training step, in a child process
    nothing_intervenes: bool  # no code of the user's runs between batches, so guards that have held still do

    def schedule(self) -> tuple[dict[str, list[int]], int]: ...


def _forward(micro_batch: MicroBatch, loss_fn: LossFn, config: StepConfig) -> Any:
    with config.autocast():
        return loss_fn.predict(micro_batch.batch)


def _trace(
    match: Match, name: str | None, is_watched: bool, batch: Any, kept: dict[str, Any], changes_layouts: bool
) -> dict[str, Any]:
    """`name` is the loss's, if there is one. "total" is NaN if the batch must be run again, eagerly, to see why."""
    rewrites = Rewrites(kept["floats"].device, changes_layouts)
    with rewriting(rewrites), rewrites.functions:
        returned = match.run(nested.leaves(batch), kept["held"], kept["floats"].unbind(), match.constants)
    if name is None:
        total, shown = kept["floats"].new_zeros(()), as_plain_would_lie(match, returned)
        return {"total": rewrites.bounds.poison(total), "shown": shown, "draws": rewrites.draws.outputs()}
    sums = returned[1]
    total = rewrites.bounds.poison(total_of(sums, name))
    for key, value in only_if((total == total) & (count_of(sums, name) > 0), sums).items():
        kept["sums"][key].add_(value)
    shown = as_plain_would_lie(match, returned)[0] if is_watched else None
    return {"total": total, "shown": shown, "draws": rewrites.draws.outputs()}


class ReadingGraphs:
    def __init__(self, eager: EagerExecutor) -> None:
        self.eager, self.phase, self.config = eager, eager.phase, eager.config
        self.shared = shared.of(self.phase.loss_fn.model)
        self.programs = Programs(self.shared.programs, self.config.device, announce=lambda: None)
        self.floats = Numbers(self.config.device)
        self.start()

    def start(self) -> None:
        self.latest: tuple[Any, Call] | None = None  # with the sizes that it is for

    def checked_call(self, now: Pass, micro_batch: MicroBatch, sums: MetricSums | None) -> Call | None:
        """Raises if there can be no graph. None if just this batch should run eagerly."""
        fresh, schedule = nested.tensors(micro_batch), Schedule(*now.schedule())
        sizes = [(tensor.shape, tensor.stride()) for tensor in fresh]
        if self.latest and self.latest[0] == sizes and schedule.steps_until_due(call := self.latest[1]) > 0:
            return call.binding.on(fresh)
        with seeds.lock:  # as in a step. Capturing and tracing change settings that all threads share
            found = self._find(now, micro_batch, sums, schedule)
        if found is not None and now.nothing_intervenes and all(tensor.is_contiguous() for tensor in fresh):
            self.latest = sizes, found
        return found

    def _find(self, now: Pass, micro_batch: MicroBatch, sums: MetricSums | None, schedule: Schedule) -> Call | None:
        loss_fn, batch = self.phase.loss_fn, plain_batch(micro_batch)
        refuse_surroundings(self.config)
        dynamo.refuse_hidden_hooks([], [])
        varying = shapes.varying(now.memory, batch, now.batches)
        loss_is_not_ready = loss_fn.needs_eager_call or (loss_fn.carries and batch.carry is None)
        if varying is None or (sums is not None and loss_is_not_ready):
            return None
        for tensor, dims in zip(nested.tensors(batch), varying):
            dynamo.mark_sizes(tensor, dims)
        if sums is None:
            match = self.shared.capture(_forward, "", varying)(batch, loss_fn, self.config)
            refuse_hidden_tensors(match.returned, "the model's output")
        else:
            context = loss_fn, self.phase.name, self.config, sums, False
            match = self.shared.capture(forward_and_measure, f"reading {self.phase.name}", varying)(batch, *context)

        kept = {"held": match.held, "floats": self.floats.set(match.floats), "sums": slots(sums, match) if sums else {}}
        trace = partial(_trace, match, self.phase.name if sums else None, now.is_watched)
        met = partial(shapes.first_met, now.memory, f"{match.graph.digest} {match.constants}", varying)
        job = Job(("reading", match.key, now.is_watched), trace, batch, kept, varying, met)
        is_native, compiler_works = now.tier == "native", now.compiler_works
        found = self.programs.call(
            job, Tier(is_native and not compiler_works, compiler_works, is_native and compiler_works)
        )
        if found is None:
            return None
        if schedule.steps_until_due(found) <= 0:
            if not self._agrees(found, match, micro_batch, sums):
                return None
            schedule.note(found)
        return found

    def run(self, call: Call, with_loss: bool) -> Any:
        """A `LossOutput` or None, or without the loss the model's output. NotImplemented if it must be run eagerly."""
        try:
            outputs = call.run()
        except (IndexError, RuntimeError):  # as for a label out of range, of which an eager pass says more
            return NotImplemented
        if math.isnan(outputs[0].item()):
            return NotImplemented
        shown = call.trace.returned["shown"]
        shown = shown if shown is None else nested.with_tensors(shown, outputs[1:])
        return LossOutput(**shown | {"facts": ClassFacts.of(shown["facts"])}) if with_loss and shown else shown

    def _agrees(self, call: Call, match: Match, micro_batch: MicroBatch, sums: MetricSums | None) -> bool:
        weights: list[Tensor] = [tensor for tensor in match.held if isinstance(tensor, nn.Parameter)]
        others = [tensor for tensor in match.held if not isinstance(tensor, nn.Parameter)]
        running, device, traced = named_sums(sums.sums if sums else {}), self.config.device, {}

        def results(output: Any) -> Results:
            return running | {f"tensor {at} of the output": t for at, t in enumerate(nested.tensors(output))}

        def run_graph() -> Results:
            with seeds.torch_borrowed(device):
                traced.update(call.trace.unflatten(call.dry_run()))
            shown = traced["shown"]
            return results(shown and (shown["output"], shown["carry"]) if sums else shown)

        def run_plain(noise: Noise) -> Results | None:
            before = Snapshot(weights if noise.size else ())  # most checks need no noise, and so no copy of these
            try:
                with noise.on_weights(weights), seeds.torch_borrowed(device), Draws.of(traced["draws"]).repeated():
                    result = self.eager.forward(micro_batch, with_loss=sums is not None)
            finally:
                before.restore()
            if sums is None:
                return None if traced["total"].isnan() else results(result)
            measured = sums.measure(result, self.phase.name, Tensor.item)
            if not count_of(measured, self.phase.name) > 0 or math.isnan(total_of(measured, self.phase.name)):
                return None
            sums.add(measured)
            shown = traced["shown"]
            return results(shown and (None if shown["output"] is None else result.output, result.carry))

        snapshot = Snapshot([*others, *running.values(), *nested.tensors(micro_batch)])
        with tracing.aside_from_autograd(weights), torch.compiler.set_stance("force_eager"):
            return check.compare(snapshot, run_graph, run_plain, check.rounding_of(call.trace, device))

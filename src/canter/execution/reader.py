"""Runs one phase's model over data without training it, in the tier that ends the passes soonest."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from canter.core import devices
from canter.core.batches import MicroBatch
from canter.core.tensors import has_lazy_layers
from canter.data.source import Source
from canter.execution import cost, rule, shapes
from canter.execution.eager import EagerExecutor
from canter.execution.fallback import diagnose, warn_of_bug
from canter.execution.plan import TIERS, Plan
from canter.losses.carry import Carry
from canter.losses.results import LossOutput
from canter.metrics.sums import MetricSums, count_of, total_of
from canter.private.inductor import has_compiler

_FEW_BATCHES = 32  # fewer are read eagerly, even where `compile` names a tier


class Validations(NamedTuple):
    """Of a run."""

    planned: float
    so_far: Callable[[], int]


class Reader:
    """For one call of `evaluate` or `predict`, or for all the validations of a fit.

    Each pass follows the same rule from its first batch on. What a fit's passes learn is saved with the plan.
    """

    def __init__(self, eager: EagerExecutor, plan: Plan, mode: bool | str, validations: Validations | None) -> None:
        self.eager, self.phase, self.plan, self.mode, self.validations = eager, eager.phase, plan, mode, validations
        self.graphs: Any = None  # made when they are first needed, since they import the compiler
        self.learnt: dict[str, Any] = {}  # the tier that has failed, and when each graph is next to be checked

    @cached_property
    def _highest_allowed(self) -> str:
        may_trace = self.mode is not False and (self.mode != "auto" or self.eager.config.device.type == "cpu")
        if not may_trace or devices.widest(self.eager.config.device) != torch.float64 or self.phase.loss_fn.needs_grad:
            return "eager"
        return "native" if self.mode != "traced" and has_compiler() else "traced"

    @property
    def highest(self) -> str:
        return self.learnt.get("highest", self._highest_allowed)

    def schedule(self) -> tuple[dict[str, list[int]], int]:
        """Of the checks, and the number of this batch among those of all passes."""
        return self.learnt.setdefault("checks", {}), self.earlier_batches + self.batches

    def start(self, source: Source, is_watched: bool, is_streamed: bool = False) -> None:
        """Before each pass. `is_watched`: someone wants each batch's outputs. `is_streamed`: the caller gets them."""
        self.carry = Carry(self.phase.loss_fn.loss, self.eager.config.device)
        self.tier, self.batches, self.length = "eager", 0, source.length
        self.first_look = shapes.batches_to_see(source)
        self.earlier_batches = 0
        if self.validations is not None:
            self.learnt = self.plan.memory_of(self.phase.name).setdefault("validation", {})
            self.earlier_batches = self.validations.so_far() * (source.length or _FEW_BATCHES)
        self.memory: dict[str, Any] = {}
        self.is_watched = is_watched or self.carry.is_used
        self.compiler_works = self.validations is not None and self.plan.native_from is not None
        if self.graphs is not None:
            self.graphs.start()
        self.nothing_intervenes = not (source.may_draw or is_watched or is_streamed)

    def close(self) -> None:
        if self.graphs is not None:
            self.graphs.programs.close()

    def add_batch(self, micro_batch: MicroBatch, sums: MetricSums) -> LossOutput | None:
        """Add its loss and canter's metrics to the sums. Unless the pass is watched, the result may be None."""
        micro_batch = self.carry.onto(micro_batch)
        result = self._by_graph(micro_batch, sums)
        if result is NotImplemented:
            result = self.eager.forward(micro_batch, with_loss=True)
            name, config = self.phase.name, self.eager.config
            measured = sums.measure(result, name, config.number)
            total, count = config.read(total_of(measured, name), count_of(measured, name))
            if math.isnan(total):  # on a GPU, that is how a label out of range shows
                measured = sums.measure(result, name, Tensor.item)
            if count > 0:
                sums.add(measured)
        if result is not None:
            self.carry.keep(result.carry)
        return result

    def predict(self, micro_batch: MicroBatch) -> Any:
        found = self._by_graph(micro_batch, None)
        return self.eager.forward(micro_batch, with_loss=False) if found is NotImplemented else found

    def _by_graph(self, micro_batch: MicroBatch, sums: MetricSums | None) -> Any:
        """NotImplemented if this batch is to run eagerly."""
        self.batches += 1
        if self.highest == "eager":
            return NotImplemented
        if self.batches <= self.first_look:
            shapes.note(self.memory, micro_batch.data_tensors())
        # A stream of unknown length is taken to go on for as long again as it has so far.
        if self.batches == self.first_look or (self.length is None and self.batches.bit_count() == 1):
            self.tier = self._best_tier(micro_batch) if self.batches >= self.first_look else "eager"
        if self.tier == "eager":
            return NotImplemented
        try:
            if self.graphs is None:
                from canter.execution.graphs.reading import ReadingGraphs

                self.graphs = ReadingGraphs(self.eager)
            call = self.graphs.checked_call(self, micro_batch, sums)
        except Exception as error:
            self._give_up(error, micro_batch, sums)
            return NotImplemented
        return NotImplemented if call is None else self.graphs.run(call, sums is not None)

    def _best_tier(self, micro_batch: MicroBatch) -> str:
        model, passes = self.phase.loss_fn.model, self.validations.planned if self.validations else 1
        batches = (self.length or self.batches) * passes
        if batches < _FEW_BATCHES or has_lazy_layers(model):
            return "eager"
        if self.mode != "auto":
            return self.highest
        times = rule.of_reading(cost.of_reading(model, micro_batch), any(self.memory.get("varying", ())))
        return rule.best_tier(times, batches, self.highest)

    def _give_up(self, error: Exception, micro_batch: MicroBatch, sums: MetricSums | None) -> None:
        cause, blame = diagnose(error)
        self.tier = self.learnt["highest"] = "eager" if blame == "model" else TIERS[TIERS.index(self.tier) - 1]
        if blame == "canter":
            self.eager.forward(micro_batch, with_loss=sums is not None)  # it raises if the batch is at fault
            if not self.phase.loss_fn.has_loss_in_eval_mode:
                self.tier = self.learnt["highest"] = "eager"
                return
            warn_of_bug(f"A pass over data cannot be compiled: {cause}", error)
        if blame == "check":
            self.plan.add_remark(f"A graph for {'evaluation' if sums else 'prediction'} was dropped: {cause}.")

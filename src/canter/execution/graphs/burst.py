"""Steps that gather their own batches from arrays, and so can run back to back on one check of the guards."""

from typing import Any

import torch
from torch import Tensor

from canter.core import nested
from canter.core.batches import MicroBatch
from canter.data.rows import Arrays
from canter.execution.graphs.capture import Match, kind_of
from canter.execution.graphs.step_graphs import StepGraphs, tier_of
from canter.execution.graphs.traces import CapturedStep
from canter.optim.joint import members
from canter.optim.scheduling import objects_of
from canter.private.inductor import computed_once
from canter.step import StepRequest


class Burst:
    def __init__(self, graphs: StepGraphs, captured: CapturedStep, source: Arrays, cursor: Tensor) -> None:
        """`cursor` is where in the epoch's order the next batch starts. The graph moves it on."""
        self.graphs, self.captured, self.cursor = graphs, captured, cursor
        self.cuts, self.columns, self.rows = source.cuts, source.columns, captured.batch.rows
        self.carry, data = graphs.phase.carry, {"arrays": self.columns.arrays, "weights": source.weights}
        call = graphs.whole(captured, self._gather, (self.cuts.index, captured.batch.carry), cursor=cursor, **data)
        assert call is not None  # no size varies
        self.call, self.switches = call, graphs.update.switches
        self.depends_on: tuple[Any, ...] | None = None  # None until it may run, and if it holds for one step only

    def _gather(self, fresh: tuple[Tensor, Any], kept: dict[str, Any]) -> MicroBatch:
        (order, carry), weights = fresh, kept["weights"]
        index = order.index_select(0, kept["cursor"] + torch.arange(self.rows, device=order.device))
        kept["cursor"].add_(self.rows)
        gathered = (
            self.columns.gather(index, kept["arrays"]),
            None if weights is None else weights.index_select(0, index),
        )
        batch, weights = nested.on_tensors(computed_once, gathered)
        return MicroBatch(batch, None, weights, carry)

    def run_with_carry(self) -> Any:
        if not self.carry.has_begun:  # the call has the carry that an epoch starts from
            return self.call.run()
        return self.call.binding.on([self.cuts.index, *nested.tensors(self.carry.value)]).run()

    def adopt(self) -> None:
        """Once it is known that this graph may run. An optimizer's first step differs from all later ones."""
        is_first_step = self.graphs.update.adopt(self.call.trace.returned["used"])
        carry_changes_form = _form(self.captured.batch.carry) != _form(self.call.trace.returned["part"].carry)
        self.depends_on = None if is_first_step or carry_changes_form else self._dependencies(self.captured.match)

    def _dependencies(self, match: Match) -> tuple[Any, ...]:
        """This also writes the present rates and floats to where the graph reads them."""
        graphs, update = self.graphs, self.graphs.update
        states = [tensor for state in update.prepare(self.captured.params) for tensor in state.values()]
        numbers = update.numbers.tensor, graphs.model_inputs(match, self.captured.request.loss_scale)["floats"]
        tensors = [(id(t), t.data_ptr()) for t in (*match.held, *states, *graphs.phase.params(), *numbers)]
        return match.key, update.key, tier_of(graphs.plan), tensors

    def still_holds(self, source: Arrays, request: StepRequest) -> bool:
        """Whether this very call is still the step, whatever a hook has done."""
        if self.depends_on is None or source.cuts is not self.cuts or request.needs != self.captured.request.needs:
            return False
        self.graphs.refuse_what_guards_miss()
        return (
            self._dependencies(self.graphs.match(self.captured.match.batch, self.captured.varying)) == self.depends_on
        )

    def go_to(self, position: int) -> None:
        self.cursor.fill_(position * self.rows)

    def steps_from(self, position: int) -> int:
        """How many steps can run from this batch on."""
        if self.depends_on is None or self._reads_what_each_step_changes():
            return 1
        return self.cuts.even - position

    def _reads_what_each_step_changes(self) -> bool:
        """A loss may read the step's number or the rate. Those change with no hook in between."""
        phase = self.graphs.phase
        changing = [self.graphs.progress, *objects_of(phase.schedule), *members(phase.optimizer)]
        changing += phase.optimizer.param_groups
        return not self.captured.match.graph.kinds_read.isdisjoint(map(kind_of, changing))

    def take_up_schedule(self) -> bool:
        """After a schedule has set new rates. False if the settings now call for another graph."""
        return self.graphs.update.read() == self.switches


def _form(carry: Any) -> Any:
    return nested.on_tensors(lambda tensor: (tensor.dtype, tuple(tensor.shape)), carry)

"""Steps that gather their own batches from arrays, and so can run back to back on one check of the guards."""

from typing import Any

import torch
from torch import Tensor

from canter import nested
from canter.batches import Share
from canter.compiled import private
from canter.compiled.graphs import Graphs
from canter.compiled.programs import Model
from canter.data.rows import Arrays


class Burst:
    def __init__(self, graphs: Graphs, model: Model, source: Arrays, cursor: Tensor) -> None:
        self.graphs, self.model, self.cursor = graphs, model, cursor
        self.cuts, self.columns, self.rows = source.cuts, source.columns, Share(model.batch).rows
        call = graphs.whole(model, self._gather, self.cuts.index, cursor=cursor, arrays=self.columns.arrays)
        assert call is not None  # no size varies
        self.call, self.program, self.run, self.switches = call, call.program, call.run, graphs.rule.switches
        lost = graphs.learner.lost
        self.failed = lost.view(1).numpy().data if lost.is_cpu else (0,)  # [0] is true after a non-finite step

    def adopt(self) -> None:
        """Once it is known that this graph may run."""
        self.first = self.graphs.rule.adopt(self.program.returned["used"])  # new state holds for one step only
        self.bound = None if self.first else self._look(self.model.found)

    def _gather(self, order: Tensor, kept: dict[str, Any]) -> Any:
        index = order[kept["cursor"] + torch.arange(self.rows, device=order.device)]
        kept["cursor"].add_(self.rows)
        return nested.on_tensors(private.computed_once, self.columns.gather(index, kept["arrays"]))

    def _look(self, found: Any) -> tuple[Any, ...]:
        graphs, rule = self.graphs, self.graphs.rule
        states = [tensor for state in rule.prepare(self.model.params) for tensor in state.values()]
        numbers = rule.numbers.tensor, graphs.model_inputs(found)["floats"]
        tensors = [(id(t), t.data_ptr()) for t in (*found.held, *states, *graphs.learner.params(), *numbers)]
        return found.graph, found.constants, rule.switches, rule.homes, tensors

    def holds(self, source: Arrays, needs: frozenset[str]) -> bool:
        """Whether this very call is still the step, whatever a hook has done."""
        if self.first or source.cuts is not self.cuts or needs != self.model.turn.needs:
            return False
        self.graphs.refuse_hidden()
        return self._look(self.graphs.capture(self.model.found.batch)) == self.bound

    def go_to(self, position: int) -> None:
        self.cursor.fill_(position * self.rows)

    def steps_from(self, position: int) -> int:
        """How many steps can run from this batch on."""
        return 1 if self.first or self.model.found.graph.reads_progress else self.cuts.even - position

    def refresh(self) -> bool:
        """Take up a schedule's new numbers. False if they call for another graph."""
        return self.graphs.rule.read() == self.switches

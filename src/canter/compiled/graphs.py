"""A learner's graphs: finds the one that holds for a batch, and builds each program once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter import nested, seeds, state
from canter.batches import Share
from canter.compiled import private, programs, shapes
from canter.compiled.programs import Model
from canter.compiled.replay import Replay
from canter.compiled.update import Numbers, Update
from canter.errors import CompileError
from canter.metrics.tally import as_double
from canter.plan import Plan
from canter.recipe import Turn
from canter.step import Learner

_MOST_GRAPHS = 12


@dataclass
class Call:
    """A program, tied to the tensors that it is to run on."""

    program: private.Program
    run: Callable[[], Any]
    inputs: list[Tensor]


class Graphs:
    """Each method raises if the step cannot be a graph, and returns None if just this batch should run eagerly."""

    def __init__(self, learner: Learner, plan: Plan) -> None:
        self.learner, self.plan, self.recipe = learner, plan, learner.recipe
        self.status: Callable[[str], None] = lambda doing: None
        self.capture: Any = None
        self.built: dict[Hashable, tuple[private.Program, Replay]] = {}
        self.rule = Update(learner.optimizer, self.recipe.device)
        self.floats, self.totals = Numbers(self.recipe.device), Numbers(self.recipe.device)
        self.statistics = set(map(id, state.statistics(learner.scorer.model)))
        self.modules = list(learner.scorer.model.modules())

    def _captured(self, batch: Any, told_rows: int | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What Dynamo traces. Every number that it returns is a tensor."""
        outcome, sums = self.learner.score(Share(batch, told_rows), as_double)
        zero = torch.zeros((), dtype=torch.float64, device=outcome.loss.device)
        sums = {key: zero + value for key, value in sums.items()}
        fields = {"loss": outcome.loss, "weight": sums[self.learner.count], "summed": outcome.summed}
        fields["facts"] = outcome.facts.output
        shown = isinstance(outcome.output, (Tensor, tuple, list, dict))
        return fields | {"output": outcome.output if shown else None, "target": outcome.target}, sums

    def find(self, share: Share, turn: Turn) -> Model | None:
        self.refuse_hidden()
        batch, scorer = share.batch, self.learner.scorer
        if self.capture is None and state.is_lazy(scorer.model):
            return None
        for leaf in nested.leaves(batch):
            if not (leaf is None or (type(leaf) is Tensor and leaf.layout == torch.strided and leaf.is_leaf)):
                raise CompileError(f"a batch holds a {type(leaf).__name__} that is not a plain tensor")
        batch = nested.on_tensors(lambda tensor: tensor.detach().contiguous(), batch)
        memory = self.plan.memory.setdefault(self.learner.name, {})
        varying = shapes.varying(memory, nested.tensors(batch), turn.step * self.recipe.accumulate)
        if varying is None:
            return None
        probe = turn.watched(batch)
        for tensor, dims in zip(nested.tensors(probe), varying):
            private.mark_sizes(tensor, dims)
        if self.capture is None:
            from canter.compiled.capture import Capture

            self.status("compiling")
            self.capture = Capture(self._captured)
        if scorer.unsettled:
            self.rehearse(share)
            if scorer.unsettled:
                return None
        found, own = self.capture(probe, share.told_rows), set(map(id, self.learner.params()))
        self.learner.refuse_stale_optimizer(found.held)
        if any(tensor.grad_fn is not None for tensor in found.held):
            raise CompileError("the model holds a tensor that was computed from a parameter before the step")
        trained = [at for at, tensor in enumerate(found.held) if id(tensor) in own]
        statistics = [at for at, tensor in enumerate(found.held) if id(tensor) in self.statistics]
        return Model(found, batch, varying, trained, statistics, turn, self.recipe.device, self.learner.name)

    def rehearse(self, share: Share) -> None:
        """An eager forward that leaves no trace."""
        with state.buffers_kept(self.learner.scorer.model), seeds.borrowed(self.recipe.device):
            self.learner.score(share._replace(batch=nested.on_tensors(Tensor.clone, share.batch)))

    def refuse_hidden(self) -> None:
        """Raise on what would make a graph wrong without tripping a guard."""
        if self.learner.needs_closure:
            raise CompileError(f"{type(self.learner.optimizer).__name__} evaluates the loss many times within a step")
        if self.recipe.sharded:
            raise CompileError("the model is sharded")
        if torch.is_autocast_enabled(self.recipe.device.type) or torch.is_anomaly_enabled():
            raise CompileError("fit was called under autocast (use precision= instead) or anomaly detection")
        if hook := private.hidden_hook(self.modules, self.learner.params()):
            raise CompileError(f"there is {hook}")

    def model_inputs(self, found: Any) -> dict[str, Any]:
        return {"held": found.held, "floats": self.floats.set([*found.floats, self.recipe.scaler.scale])}

    def update_inputs(self, params: list[Tensor]) -> dict[str, Any]:
        return {"states": self.rule.prepare(params), "numbers": self.rule.numbers.tensor, "lost": self.learner.lost}

    def whole(self, model: Model, gather: Any = None, order: Any = None, **data: Any) -> Call | None:
        """The whole step, on the model's batch or on what `gather(order, kept)` takes from `data`."""
        found, slot = model.found, self.recipe.tally.slot
        kept = self.model_inputs(found) | self.update_inputs(model.params) | data
        kept["sums"] = {key: slot(key, found.graph.shapes[id(value)]) for key, value in found.returned[1].items()}
        fn = partial(programs.whole, model, self.rule, self.recipe.clip, gather or (lambda batch, kept: batch))
        key = ("whole", gather and Share(model.batch).rows, self.rule.switches, self.rule.homes)
        return self._bind(key, fn, order if gather else model.batch, kept, model, replay=not any(model.varying))

    def gradients(self, model: Model, early: list[int]) -> Call | None:
        fn = partial(programs.gradients, model, early)
        return self._bind(("gradients", *early), fn, model.batch, self.model_inputs(model.found), model)

    def update(self, params: list[Tensor], total: Any, count: Any) -> Call | None:
        kept = self.update_inputs(params) | {"params": params}
        totals = torch.stack([total, count]) if isinstance(total, Tensor) else self.totals.set([total, count])

        def fn(fresh: Any, kept: dict[str, Any]) -> Tensor:
            grads, (total, count) = fresh
            return programs.update(self.rule, self.recipe.clip, kept["params"], grads, total, count, kept)

        return self._bind(("update", self.rule.switches, self.rule.homes), fn, ([p.grad for p in params], totals), kept)

    def _bind(
        self, key: Any, fn: Any, fresh: Any, kept: Any, model: Model | None = None, replay: bool = False
    ) -> Call | None:
        """`fn(fresh, kept)` as a call. `fresh` tensors are new at each step; `kept` ones stay where they are."""
        new, old = nested.tensors(fresh), nested.tensors(kept)
        varying = model.varying if model is not None and any(model.varying) else [[] for _ in new]
        key += tuple((t.dtype, shapes.fixed(t, dims), not dims and t.stride()) for t, dims in zip(new, varying))
        key += tuple([(t.dtype, t.shape, t.stride()) for t in old]) + (() if model is None else model.key())
        if key not in self.built:
            examples = new if model is None else self._examples(model, new, varying)
            program = self._build(fn, (fresh, kept), [*examples, *old], varying, model)
            self.built[key] = program, Replay(program.run)
        program, replayer = self.built[key]
        if not program.fits(new):
            return None
        replay = replay and self.recipe.device.type == "cuda"
        return Call(program, replayer.bind(new, old) if replay else partial(program.run, *new, *old), [*new, *old])

    def _examples(self, model: Model, batch: list[Tensor], varying: list[list[int]]) -> list[Tensor]:
        """Sizes steer the compiler, so a graph is always built for the sizes at which the run first met it."""
        met = self.plan.memory[model.name].setdefault("graphs", {})
        fixed = [shapes.fixed(tensor, dims) for tensor, dims in zip(batch, varying)]
        name = f"{model.found.graph.digest} {model.found.constants} {model.trained} {fixed}"
        if name not in met and len(met) >= _MOST_GRAPHS:
            raise CompileError(f"the model or its settings changed often enough to need over {_MOST_GRAPHS} graphs")
        sizes = met.setdefault(name, [list(tensor.shape) for tensor in batch])
        return [tensor.new_empty(size) if dims else tensor for tensor, size, dims in zip(batch, sizes, varying)]

    def _build(self, fn: Any, layout: Any, examples: Any, varying: Any, model: Model | None) -> private.Program:
        def traced(*tensors: Tensor) -> Any:
            return fn(*nested.with_tensors(layout, tensors))

        self.status("compiling")
        with private.quietly(), seeds.borrowed(self.recipe.device):
            try:
                program = private.Program(traced, examples, varying)
            except programs.LayoutMatters:
                assert model is not None
                model.layouts = False
                program = private.Program(traced, examples, varying)
        self.status("")
        return program

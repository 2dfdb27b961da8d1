"""A `Learner` that runs its step as a graph while the plan says so, and eagerly whenever that is not safe."""

import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter import nested, seeds
from canter.compiled import private, programs, shapes
from canter.compiled.replay import Replay
from canter.compiled.update import Numbers, Update, obstacle
from canter.data.orders import Cuts
from canter.data.rows import Arrays
from canter.distributed.reducer import Reducer
from canter.errors import CompileError
from canter.plan import Plan
from canter.progress import Progress
from canter.recipe import Turn
from canter.step import Learner, Pass, Result
from canter.tally import as_double

_MOST_GRAPHS = 12
log = logging.getLogger("canter")


@dataclass
class Burst:
    """Steps that gather their own batches, and can run back to back on one check of the guards."""

    run: Callable[[], Any]
    result: Callable[[Any], Result]
    refresh: Callable[[], bool]  # takes up a schedule's new numbers; false if they call for another graph
    holds: Callable[[], bool]
    failed: Any  # its first element is true after a non-finite step
    cuts: Cuts
    needs: frozenset[str]
    rows: int
    random: bool
    first: bool  # the optimizer's state is new, which holds for one step only
    steps: int = 0


class CompiledLearner(Learner):
    def __init__(self, *args: Any, plan: Plan, strict: bool, progress: Progress) -> None:
        super().__init__(*args)
        self.plan, self.strict, self.progress = plan, strict, progress
        self.status: Callable[[str], None] = lambda doing: None
        self.capture: Any = None
        self.programs: dict[Hashable, tuple[private.Program, Replay]] = {}
        self.rule, self.floats = Update(self.optimizer, self.recipe.device), Numbers(self.recipe.device)
        self.totals = Numbers(self.recipe.device)
        self.cursor = torch.zeros((), dtype=torch.int64, device=self.recipe.device)
        self.latest: Burst | None = None
        self.modules: list[Any] = []
        self.ran_graph = self.declined = False

    @property
    def memory(self) -> dict[str, Any]:
        return self.plan.memory.setdefault(self.name, {})

    # The step

    def burst(self, source: Any, turn: Turn) -> Burst | None:
        if not (self._fuses(turn) and isinstance(source, Arrays) and source.transform is None):
            return None
        cuts = source.cuts
        if source.position >= cuts.even or not source.columns.resident:
            return None
        with self._or_eager(lambda: source.columns.gather(cuts.index[: cuts.bounds[1]])):
            burst = self.latest
            if burst is None or burst.cuts is not cuts or burst.needs != turn.needs or not burst.holds():
                burst = self.latest = self._new_burst(source, turn)
            if burst is not None:
                self.cursor.fill_(source.position * burst.rows)
                burst.steps = 1 if burst.first else cuts.even - source.position
            return burst
        return None

    def _new_burst(self, source: Arrays, turn: Turn) -> Burst | None:
        cuts, columns, rows = source.cuts, source.columns, int(source.cuts.bounds[1])

        def gather(order: Tensor, kept: dict[str, Any]) -> Any:
            index = order[kept["cursor"] + torch.arange(rows, device=order.device)]
            kept["cursor"].add_(rows)
            return nested.on_tensors(private.computed_once, columns.gather(index, kept["arrays"]))

        found = self._find(columns.gather(cuts.index[:rows]), turn)
        if found is None or any(found[2]):
            return None
        program, run, first = self._whole(found, gather, cuts.index, {"cursor": self.cursor, "arrays": columns.arrays})
        then, params, rule = found[0].found, self.params(), self.rule
        trained, switches, before = rule.params, rule.switches, None

        def look(now: Any) -> tuple[Any, ...]:
            states = [tensor for state in rule.prepare(trained) for tensor in state.values()]
            tensors = [*now.held, *states, *self.params(), rule.numbers.tensor, self._kept(now)["floats"]]
            return now.graph, now.constants, rule.switches, rule.homes, [(id(t), t.data_ptr()) for t in tensors]

        def holds() -> bool:
            """Whether these very calls are still the step, whatever a hook has done."""
            self._refuse_hidden(params, [])
            return not first and look(self.capture(then.batch)) == before

        before = None if first else look(then)
        failed = self.lost.view(1).numpy().data if self.lost.is_cpu else (0,)
        result = partial(self._result, program, rows)
        return Burst(
            run, result, lambda: rule.read() == switches, holds, failed, cuts, turn.needs, rows, program.random, first
        )

    def update(self, batches: list[Any], turn: Turn) -> Result:
        self.ran_graph, self.declined, self.latest = False, False, None
        if not self.plan.compiled:
            return self.tuning.on_few_threads(super().update, batches, turn)
        run = None
        if self._fuses(turn):
            with self._or_eager(lambda: batches[0]):
                if (model := self._find(batches[0], turn)) is not None:
                    program, run, _ = self._whole(model, lambda batch, kept: batch, model[1], {})
            self.declined = run is None
        if run is None:
            return super().update(batches, turn)
        with torch.no_grad():
            result = self._result(program, nested.rows(batches[0]), run())
        result.seen = turn.collect([result.seen], self.name)
        return result

    def backward(self, batch: Any, turn: Turn, reducer: Reducer | None) -> Pass:
        run = None
        if self.plan.compiled and not self.declined:
            with self._or_eager(lambda: batch):
                if (found := self._find(batch, turn)) is not None:
                    model, batch, varying = found
                    held = model.found.held
                    params = [held[at] for at in model.trained]
                    early = [at for at, p in enumerate(params) if reducer and any(p is q for q in reducer.large)]
                    fn = partial(programs.gradients, model, early)
                    program, run = self._bind(
                        ("gradients", tuple(early)), fn, batch, self._kept(model.found), model, varying
                    )
        if run is None:
            return super().backward(batch, turn, reducer)

        def receive(grad: Tensor, at: int) -> None:
            assert reducer is not None
            p = params[at]
            p.grad = grad.clone() if p.grad is None else p.grad.add_(grad)  # the graph may reuse its own memory
            reducer.deliver(p)

        programs.receivers[:] = [receive]
        with torch.no_grad():
            outputs = program.unflatten(run())
            for p, grad in zip(params, outputs["grads"]):
                if grad is not None:
                    p.grad = grad if p.grad is None else p.grad.add_(grad)
        programs.receivers.clear()
        self.ran_graph = True
        turn.lap("backward")
        return outputs["pass"]

    def apply(self, result: Result, again: Callable[[], Result]) -> Any:
        run = None
        params = [p for p in self.params() if p.grad is not None]
        if self.ran_graph and params and obstacle(self.optimizer) is None:
            with self._or_eager(None):
                kept = self._updating(params) | {"params": params}
                known = not isinstance(result.total, Tensor)
                totals = (
                    self.totals.set([result.total, result.count])
                    if known
                    else torch.stack([result.total, result.count])
                )

                def update(fresh: Any, kept: dict[str, Any]) -> Any:
                    return programs.update(self.rule, self.recipe.clip, kept["params"], fresh[0], *fresh[1], kept)

                program, run = self._bind(
                    ("update", *self._rule_key()), update, ([p.grad for p in params], totals), kept
                )
                self.rule.adopt([True] * len(params))
        if run is None:
            return super().apply(result, again)
        with torch.no_grad():
            applied = self.recipe.known(program.unflatten(run()))
        result.failed = self.recipe.waits and bool(self.lost)
        return applied

    def explain(self, batches: list[Any]) -> None:
        for batch in batches if self.plan.compiled and self.recipe.device.type == "cpu" else ():
            if batch is not None:
                self._rehearse(batch)

    def _rehearse(self, batch: Any) -> None:
        """An eager forward that leaves the buffers alone, for the sake of the error that it may raise."""
        buffers = [(buffer, buffer.clone()) for buffer in self.scorer.model.buffers()]
        try:
            self.score(batch)
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)

    def _fuses(self, turn: Turn) -> bool:
        """Whether nothing need come between backward and the update."""
        apart = turn.weighted or turn.on_grads or turn.stopwatch or self.recipe.scaler.active or turn.may_skip
        return self.plan.compiled and not apart and obstacle(self.optimizer) is None

    def _result(self, program: private.Program, rows: int, outputs: Any) -> Result:
        done = program.unflatten(
            outputs if self.lost.is_cpu else [each.clone() for each in outputs]
        )  # a replay reuses them
        total, count = self.recipe.known(done["total"]), self.recipe.known(done["count"])
        return Result(total, count, rows, seen=done["seen"], failed=self.recipe.waits and bool(self.lost))

    # Finding and building graphs

    def _captured(self, batch: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What Dynamo traces. Every number that it returns is a tensor."""
        outcome, sums = self.score(batch, as_double)
        zero = torch.zeros((), dtype=torch.float64, device=outcome.loss.device)
        sums = {key: zero + value for key, value in sums.items()}
        fields = {"loss": outcome.loss, "weight": sums[self.count], "summed": outcome.summed}
        shown = isinstance(outcome.output, (Tensor, tuple, list, dict))
        return fields | {"output": outcome.output if shown else None, "target": outcome.target}, sums

    def _find(self, batch: Any, turn: Turn) -> tuple[programs.Model, Any, list[list[int]]] | None:
        """The graph that holds now, the batch as it takes it, and its varying sizes. None if this batch runs eagerly."""
        params = self.params()
        self._refuse_hidden(params, nested.leaves(batch))
        batch = nested.on_tensors(lambda tensor: tensor.detach().contiguous(), batch)
        varying = shapes.varying(self.memory, nested.tensors(batch), turn.step * self.recipe.accumulate)
        if varying is None:
            return None
        probe = turn.watched(batch)
        for tensor, dims in zip(nested.tensors(probe), varying):
            private.mark_sizes(tensor, dims)
        if self.capture is None:
            from canter.compiled.capture import Capture

            self.status("compiling")
            self.capture = Capture(self._captured)
        found = self.capture(probe)
        own = set(map(id, params))
        trained = [at for at, tensor in enumerate(found.held) if id(tensor) in own]
        return programs.Model(found, trained, turn, self.recipe.device, self.name), batch, varying

    def _refuse_hidden(self, params: list[Tensor], leaves: list[Any]) -> None:
        """Raise on what would make a graph wrong without tripping a guard."""
        if self.needs_closure:
            raise CompileError(f"{type(self.optimizer).__name__} evaluates the loss again and again within a step")
        if self.recipe.sharded:
            raise CompileError("the model is sharded")
        if torch.is_autocast_enabled(self.recipe.device.type) or torch.is_anomaly_enabled():
            raise CompileError("fit was called under autocast (use precision= instead) or anomaly detection")
        self.modules = self.modules or list(self.scorer.model.modules())
        if hook := private.hidden_hook(self.modules, params):
            raise CompileError(f"there is {hook}")
        for leaf in leaves:
            if not (leaf is None or (type(leaf) is Tensor and leaf.layout == torch.strided and leaf.is_leaf)):
                raise CompileError(f"a batch holds a {type(leaf).__name__} that is not a plain tensor")

    def _kept(self, found: Any) -> dict[str, Any]:
        return {"held": found.held, "floats": self.floats.set([*found.floats, self.recipe.scaler.scale])}

    def _updating(self, params: list[Tensor]) -> dict[str, Any]:
        return {"states": self.rule.prepare(params), "numbers": self.rule.numbers.tensor, "lost": self.lost}

    def _rule_key(self) -> tuple[Any, ...]:
        return self.rule.switches, self.rule.homes, self.recipe.clip

    def _whole(self, found: Any, gather: Any, fresh: Any, more: dict[str, Any]) -> tuple[private.Program, Any, bool]:
        model, _, varying = found
        kept, graph = self._kept(model.found), model.found.graph
        kept |= self._updating([kept["held"][at] for at in model.trained]) | more
        kept["sums"] = {
            key: self.recipe.tally.slot(key, graph.shapes[id(t)]) for key, t in model.found.returned[1].items()
        }
        fn = partial(programs.whole, model, self.rule, self.recipe.clip, gather)
        key = ("whole", tuple(t.shape for t in model.found.leaves) if more else (), *self._rule_key())
        program, run = self._bind(key, fn, fresh, kept, model, [] if more else varying, replay=not any(varying))
        return program, run, run is not None and self.rule.adopt(program.returned["used"])

    def _bind(
        self, key: tuple[Any, ...], fn: Any, fresh: Any, kept: dict[str, Any], model: programs.Model | None = None,
        varying: list[list[int]] | None = None, replay: bool = False,
    ) -> tuple[private.Program, Callable[[], Any] | None]:  # fmt: skip
        """The program for `fn(fresh, kept)`, built if need be, and a call of it on these tensors, if they fit."""
        new, old = nested.tensors(fresh), nested.tensors(kept)
        dims = varying or [[] for _ in new]
        layouts = [
            (t.dtype, *((tuple(-1 if d in v else n for d, n in enumerate(t.shape)),) if v else (t.shape, t.stride())))
            for t, v in zip(new, dims)
        ]
        key += (*layouts, *[(t.shape, t.stride(), t.dtype) for t in old])
        if model is not None:
            turn = model.turn
            key += (
                model.found.graph,
                model.found.constants,
                tuple(model.trained),
                turn.needs,
                turn.weighted,
                not turn.stopwatch,
            )
        if key not in self.programs:
            program = self._build(fn, (fresh, kept), new, old, model, dims)
            self.programs[key] = program, Replay(program.run)
        program, replayer = self.programs[key]
        if not program.fits(new):
            return program, None
        return program, replayer.bind(new, old) if replay and self.lost.is_cuda else partial(program.run, *new, *old)

    def _build(
        self, fn: Any, inputs: Any, new: list[Tensor], old: list[Tensor], model: programs.Model | None, varying: Any
    ) -> private.Program:
        if model is not None:
            # Sizes steer the compiler, so a graph is always built for the sizes at which the run first met it.
            graphs = self.memory.setdefault("graphs", {})
            fixed = [[n for d, n in enumerate(t.shape) if d not in dims] for t, dims in zip(new, varying)]
            name = f"{model.found.graph.digest} {model.found.constants} {model.trained} {varying} {fixed}"
            if name not in graphs and len(graphs) >= _MOST_GRAPHS:
                raise CompileError(f"the model or its settings changed often enough to need over {_MOST_GRAPHS} graphs")
            sizes = graphs.setdefault(name, [list(tensor.shape) for tensor in new])
            new = [tensor.new_empty(size) if dims else tensor for tensor, size, dims in zip(new, sizes, varying)]

        def traced(*tensors: Tensor) -> Any:
            rest = iter(tensors)
            return fn(*nested.on_tensors(lambda _: next(rest), inputs))

        self.status("compiling")
        with private.quietly(), seeds.borrowed(self.recipe.device):
            try:
                program = private.Program(traced, [*new, *old], varying)
            except programs.LayoutMatters:
                assert model is not None
                model.layouts = False
                program = private.Program(traced, [*new, *old], varying)
        self.status("")
        return program

    @contextmanager
    def _or_eager(self, batch: Callable[[], Any] | None) -> Iterator[None]:
        """Around finding a graph, which changes nothing: on any failure the run goes on eagerly, or says why not."""
        began, known = time.perf_counter(), len(self.programs)
        try:
            yield
        except Exception as error:
            self.status("")
            reason = _cause(error)
            if self.strict and batch is not None and private.own_error(error):
                self._rehearse(batch())
            if self.strict:
                raise CompileError(
                    f'The step cannot be compiled: {reason}. Use compile="auto" to run it eagerly.'
                ) from error
            self.plan.choose(False, f"Eager, because the step cannot be compiled: {reason}.")
            log.info(self.plan.reason)
        if len(self.programs) > known or not self.plan.compiled:
            self.progress.window.spend("compile", time.perf_counter() - began)


def _cause(error: BaseException) -> str:
    """One line for a person."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, CompileError):
            return str(inner)
        inner = getattr(inner, "inner_exception", None) or inner.__cause__ or inner.__context__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    places = [line for line in lines if line.startswith('File "') and "/torch/" not in line and "/canter/" not in line]
    return lines[0][:200].rstrip(".") + (f" ({places[-1]})" if places else "")

"""A `Learner` that runs its step as a graph while the plan says so, and eagerly whenever that is not safe."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from canter import optimizers
from canter.batches import Share
from canter.compiled import private, programs
from canter.compiled.burst import Burst
from canter.compiled.check import Disagreement
from canter.compiled.graphs import Call, Graphs
from canter.compiled.trials import Trials
from canter.compiled.update import obstacle
from canter.data.rows import Arrays
from canter.data.source import Source
from canter.distributed.reducer import Reducer
from canter.errors import CompileError
from canter.plan import Plan
from canter.progress import Progress
from canter.recipe import Turn
from canter.step import Learner, Pass, Result, StaleOptimizer

_OURS = re.compile(r"[/\\](site-packages[/\\](torch|canter)|src[/\\]canter)[/\\]")
log = logging.getLogger("canter")


class CompiledLearner(Learner):
    def __init__(self, *args: Any, plan: Plan, strict: bool, progress: Progress) -> None:
        super().__init__(*args)
        self.plan, self.strict, self.progress = plan, strict, progress
        self.graphs = Graphs(self, plan)
        self.trials = Trials(self, self.graphs.rule, plan, progress)
        self.cursor = torch.zeros((), dtype=torch.int64, device=self.recipe.device)
        self.latest: Burst | None = None
        self.ran_graph = self.declined = False

    def _fuses(self, turn: Turn) -> bool:
        """Whether nothing need come between backward and the update."""
        apart = turn.weighted or turn.on_grads or turn.stopwatch or self.recipe.scaler.active or turn.may_skip
        return self.plan.compiled and not apart and obstacle(self.optimizer) is None

    def burst(self, source: Source, turn: Turn) -> Burst | None:
        """A way to run the next steps with no Python between them, if there is one."""
        if not (self._fuses(turn) and isinstance(source, Arrays) and source.can_burst):
            return None
        with self._or_eager(source.peek):
            burst, self.latest = self.latest, None
            if burst is not None and self.trials.steps_until_due(burst.call, turn.step) > 0:
                self.latest = burst if burst.holds(source, turn.needs) else None
            self.latest = self.latest or self._new_burst(source, turn)
            return self.latest
        return None

    def _new_burst(self, source: Arrays, turn: Turn) -> Burst | None:
        model = self.graphs.find(share := source.peek(), turn)
        if model is None or any(model.varying):
            return None
        burst = Burst(self.graphs, model, source, self.cursor)
        burst.go_to(source.position)
        if not self.trials.whole(burst.call, model, share, [self.cursor]):
            return None
        burst.adopt()
        optimizers.zero_grad(self.optimizer)  # a graph leaves no gradients, and a hook must not find an earlier step's
        return burst

    def update(self, shares: list[Any], turn: Turn) -> Result:
        self.ran_graph, self.declined, self.latest = False, False, None
        call = None
        if self._fuses(turn):
            with self._or_eager(lambda: shares[0]):
                call = self._checked_whole(shares[0], turn)
            self.declined = call is None
        if call is None:
            return super().update(shares, turn)
        with torch.no_grad():
            return self.result(call.program, call.run(), shares[0].rows, turn)

    def _checked_whole(self, share: Share, turn: Turn) -> Call | None:
        model = self.graphs.find(share, turn)
        call = None if model is None else self.graphs.whole(model)
        if model is None or call is None or not self.trials.whole(call, model, share, []):
            return None
        self.graphs.rule.adopt(call.program.returned["used"])
        optimizers.zero_grad(self.optimizer)
        return call

    def result(self, program: private.Program, outputs: Any, rows: int, turn: Turn) -> Result:
        """Of a whole step. On a GPU, the next replay would overwrite its outputs."""
        done = program.unflatten(outputs if self.lost.is_cpu else [output.clone() for output in outputs])
        total, count = self.recipe.known(done["total"]), self.recipe.known(done["count"])
        failed = self.recipe.waits and bool(self.lost)
        return Result(total, count, rows, seen=turn.collect([done["seen"]], done["kind"], self.name), failed=failed)

    def backward(self, share: Share, turn: Turn, reducer: Reducer | None) -> Pass:
        call = None
        if self.plan.compiled and not self.declined:
            with self._or_eager(lambda: share):
                if model := self.graphs.find(share, turn):
                    params, large = model.params, set(map(id, reducer.large if reducer else ()))
                    found = self.graphs.gradients(model, [at for at, p in enumerate(params) if id(p) in large])
                    call = found if found and self.trials.gradients(found, model, share) else None
        if call is None:
            return super().backward(share, turn, reducer)

        def receive(grad: Tensor, at: int) -> None:
            assert reducer is not None
            _accumulate(params[at], grad, own=False)  # the graph may use that memory again
            reducer.deliver(params[at])

        with torch.no_grad(), programs.delivering(receive):
            outputs, taken = call.program.unflatten(call.run()), set()
            for p, grad in zip(params, outputs["grads"]):
                if grad is not None:
                    _accumulate(p, grad, own=grad.data_ptr() not in taken)
                    taken.add(grad.data_ptr())
        self.ran_graph = True
        turn.lap("backward")
        return outputs["pass"]

    def prefers_graph(self) -> bool:
        return self.plan.compiled and (self.ran_graph or self.recipe.world.size > 1)

    def apply(self, result: Result, again: Callable[[], Result]) -> Any:
        call, params = None, [p for p in self.params() if p.grad is not None] if result.in_graph else []
        if params and obstacle(self.optimizer) is None and not self.recipe.sharded:
            with self._or_eager(None):
                found = self.graphs.update(params, result.total, result.count)
                if found and self.trials.update(found, params, result, self.progress.step + 1):
                    self.graphs.rule.adopt([True] * len(params))
                    call = found
        if call is None:
            return super().apply(result, again)
        with torch.no_grad():
            applied = call.program.unflatten(call.run())
        result.failed = self.recipe.waits and bool(self.lost)
        return bool(applied) if self.recipe.waits else applied

    def explain(self, shares: list[Any]) -> None:
        """After a failed step, raise the error that eager PyTorch would have raised, if there is one."""
        for share in shares if self.plan.compiled and self.lost.is_cpu else ():
            if share is not None:
                self.graphs.rehearse(share)

    @contextmanager
    def _or_eager(self, share: Callable[[], Share] | None) -> Iterator[None]:
        """Around finding and checking a graph, which changes nothing. On a failure, go on eagerly or say why."""
        window = self.progress.window
        began, known, checking = time.perf_counter(), len(self.graphs.built), window.seconds.get("check", 0.0)
        try:
            yield
        except StaleOptimizer:
            raise
        except Exception as error:
            self.graphs.status("")
            dropped = isinstance(error, Disagreement)
            what = f"graph was dropped at step {self.progress.step + 1:,}" if dropped else "step cannot be compiled"
            if self.strict:
                if share is not None and (private.own_error(error) or self.trials.plain_raised):
                    self.explain([share()])
                mend = 'Use compile="auto" to run it eagerly.'
                raise CompileError(f"The {what}: {_cause(error)}. {mend}") from error
            self.plan.choose(False, f"Eager, because the {what}: {_cause(error)}.")
            self.plan.dropped = dropped
            log.info("%s", self.plan.reason)
        if len(self.graphs.built) > known or not self.plan.compiled:
            window.spend("compile", time.perf_counter() - began - (window.seconds.get("check", 0.0) - checking))


def _accumulate(param: Tensor, grad: Tensor, own: bool) -> None:
    param.grad = param.grad.add_(grad) if param.grad is not None else grad if own else grad.clone()


def _cause(error: BaseException) -> str:
    """One line for a person."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, CompileError):
            return str(inner)
        inner = getattr(inner, "inner_exception", None) or inner.__cause__ or inner.__context__
    if "RecompileLimit" in type(error).__name__:
        return "the model or loss reads a Python value that keeps changing"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    places = [line for line in lines if line.startswith('File "') and not _OURS.search(line)]
    named = re.search(r"the function `(\w+)`", str(error))
    return lines[0][:200].rstrip(".") + (f": {named[1]}" if named else "") + (f" ({places[-1]})" if places else "")

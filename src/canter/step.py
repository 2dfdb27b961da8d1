"""One step: forward and backward on each micro-batch, then clip, check and update.

The three functions at the top are the step's maths. `Learner` runs them eagerly. `canter.compiled` captures
the very same functions into a graph, so they take tensors or plain numbers alike and never branch on a value.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from canter import nested, optimizers, seeds, state, tally
from canter.compiled import private
from canter.distributed.reducer import Reducer
from canter.objective import Objective, Outcome, Scorer
from canter.recipe import Recipe, Turn
from canter.rewrites.eager import Tuning
from canter.tally import Sums


@dataclass
class Pass:
    """What forward and backward leave, besides gradients."""

    sums: Sums = field(default_factory=dict)
    summed: bool = False
    seen: dict[str, Any] = field(default_factory=dict)  # what hooks and outside metrics asked to see


def differentiate(
    score: Callable[[Any], tuple[Outcome, Sums]], batch: Any, turn: Turn, scale: Any, params: list[Tensor] | None
) -> Pass:
    """Add one batch's gradients to `.grad`. In a step of several batches, a mean's are weighted by its count."""
    outcome, sums = score(batch)
    loss, outputs = outcome.loss, nested.tensors(outcome.output) if "output_grads" in turn.needs else []
    if not loss.requires_grad:
        raise ValueError("The loss does not depend on a trainable parameter. Is all frozen, or the loss detached?")
    for output in outputs:
        if output.requires_grad:
            output.retain_grad()
    if turn.weighted and not outcome.summed:
        scale = scale * outcome.weight
    private.backward(loss, turn.first_gradient(loss, scale), params)
    seen = {"batch": batch, "output": outcome.output, "target": outcome.target}
    if "output_grads" in turn.needs:
        seen["output_grads"] = nested.on_tensors(lambda t: t.grad if t.retains_grad else None, outcome.output)
    if "input_grads" in turn.needs:
        inputs = batch[:-1] if isinstance(batch, (tuple, list)) and len(batch) > 1 else batch
        grads = nested.on_tensors(lambda t: t.grad, inputs)
        seen["input_grads"] = grads[0] if isinstance(grads, (tuple, list)) and len(grads) == 1 else grads
    return Pass(sums, outcome.summed, {need: nested.handed_out(seen[need]) for need in turn.needs})


def clip(grads: list[Tensor], limit: float | None, checksum: Callable[[list[Tensor]], Any]) -> Any:
    """Scale the gradients down to a joint norm of `limit`. The number returned is finite only if they all were."""
    if limit is None or not grads:
        return checksum(grads)
    norm = optimizers.joint_norm(grads)
    optimizers.multiply(grads, (limit / (norm + 1e-6)).clamp(max=1))
    return norm


def admit(check: Any, count: Any, lost: Any) -> tuple[Any, Any]:
    """Whether to apply an update, and the number of updates `lost` since one was not finite.

    A batch that counts nothing adds nothing. After a non-finite step nothing more is applied, so a GPU
    can run on until the host next looks, and the host can still tell which step it was.
    """
    sound = ((abs(check) < math.inf) | (count == 0)) & (lost == 0)
    return sound & (count > 0), lost + 1 - sound * 1


def only_if(condition: Any, sums: Sums) -> Sums:
    if isinstance(condition, Tensor):
        return {key: torch.where(condition, value, 0) for key, value in sums.items()}
    return sums if condition else {}


@dataclass
class Result:
    """One update, over all its batches on all processes."""

    total: Any
    count: Any
    rows: int
    summed: bool = False
    seen: dict[str, Any] = field(default_factory=dict)
    in_graph: bool = False
    failed: bool = False  # the loss or a gradient is known not to be finite

    @property
    def loss(self) -> Any:
        return self.total / (self.count + (self.count == 0))


class Learner:
    """One loss and its optimizer. A trainer has one, or one for each phase."""

    def __init__(self, name: str, scorer: Scorer, optimizer: Optimizer, recipe: Recipe, alone: bool) -> None:
        self.name, self.scorer, self.optimizer, self.recipe, self.alone = name, scorer, optimizer, recipe, alone
        self.total, self.count = f"total:{name}", f"count:{name}"
        self.needs_closure = optimizers.needs_closure(optimizer)
        self.takes_closure = self.needs_closure or optimizers.may_want_closure(optimizer)
        self.lost = torch.zeros((), dtype=torch.int64, device=recipe.device)
        self.tuning = Tuning(scorer.model, recipe.device)

    def params(self) -> list[Tensor]:
        return [p for p in state.parameters(self.optimizer) if p.requires_grad]

    def score(self, batch: Any, number: Callable[[Tensor], Any] | None = None) -> tuple[Outcome, Sums]:
        with self.recipe.autocast():
            outcome = self.scorer(batch, training=True)
        return outcome, self.recipe.tally.measure(outcome, self.name, number or self.recipe.known)

    def update(self, batches: list[Any], turn: Turn) -> Result:
        """One update from this process's share of a step's batches."""
        sums, result = self.gradients(batches, turn)
        if turn.on_grads is not None:
            turn.on_grads(self, result)
        applied = self.apply(result, lambda: self._evaluate_again(batches, turn))
        self.recipe.tally.add(only_if(applied, sums))
        turn.lap("update")
        return result

    def gradients(self, batches: list[Any], turn: Turn) -> tuple[Sums, Result]:
        """Leave in `.grad` the gradient of the loss over all the step's batches, on all processes."""
        recipe = self.recipe
        for p in state.parameters(self.optimizer):
            p.grad = None
        reducer = Reducer(recipe.world, self.params(), recipe.sharded) if recipe.world.size > 1 else None
        sums: Sums = {}
        passes, rows = [], 0
        for index, batch in enumerate(batches, 1):
            if batch is not None:
                passes.append(self.backward(turn.watched(batch), turn, reducer if index == len(batches) else None))
                sums = tally.add(sums, only_if(recipe.known(passes[-1].sums[self.count]) != 0, passes[-1].sums))
                rows += nested.rows(batch)
            elif recipe.sharded:  # every process must take part in FSDP's exchanges
                self.score(turn.spare())[0].loss.backward(torch.zeros((), device=recipe.device))
        total, count = recipe.known(sums.get(self.total, 0.0)), recipe.known(sums.get(self.count, 0))
        tallies: list[Any] = [total, count, rows, any(done.summed for done in passes), not self.prefers_graph()]
        total, count, rows, summed, eager = tallies if reducer is None else reducer.finish(tallies)
        seen = turn.collect([done.seen for done in passes], self.name)
        if turn.weighted or recipe.scaler.active:
            scale = recipe.scaler.scale * (count + (count == 0) if turn.weighted and not summed else 1)
            optimizers.multiply(self._grads(), recipe.shards / scale)
            for need in turn.needs & {"input_grads", "output_grads"}:
                seen[need] = nested.on_tensors(lambda grad: (grad.double() / scale).to(grad.dtype), seen[need])
        return sums, Result(total, count, int(rows), bool(summed), seen, not eager)

    def backward(self, batch: Any, turn: Turn, reducer: Reducer | None) -> Pass:
        score = self._score_with_others if turn.weighted and isinstance(self.scorer.loss, Objective) else self.score
        with self.tuning, nullcontext() if reducer is None else reducer.overlapping():
            try:
                done = differentiate(
                    score, batch, turn, self.recipe.scaler.scale, None if self.alone else self.params()
                )
            except Exception as error:
                self.scorer.annotate(error, batch)
                raise
        turn.lap("backward")
        return done

    def _score_with_others(self, batch: Any) -> tuple[Outcome, Sums]:
        """An objective's 0/0 would spread NaN over the other batches' gradients. torch's own losses give zeros."""
        outcome, sums = self.score(batch)
        if not outcome.weight:
            outcome.loss = self.params()[0].sum() * 0
        return outcome, sums

    def apply(self, result: Result, again: Callable[[], Result]) -> Any:
        """Clip and, if all is finite, update. Returns whether it updated."""
        check = result.total + self.recipe.known(clip(self._grads(), self.recipe.clip, optimizers.checksum))
        if isinstance(check, Tensor):  # on a GPU, which is not waited for
            applied, lost = admit(check, result.count, self.lost)
            self.lost.copy_(lost)
            optimizers.step(self.optimizer, unless=~applied)
            return applied
        applied, result.failed = admit(check, result.count, 0)
        if applied and self.takes_closure:
            self.optimizer.step(self._closure(result, again))
        elif applied:
            optimizers.step(self.optimizer)
        return applied

    def _closure(self, first: Result, again: Callable[[], Result]) -> Any:
        """Its first call is answered from the work in hand, unless the optimizer has changed something by then."""

        def look() -> list[Any]:
            return [(id(t), private.version(t)) for t in (*self.params(), *self._grads())]

        unused = [look()]

        def closure() -> Tensor:
            with torch.enable_grad():
                result = first if unused and unused.pop() == look() else again()
            return torch.tensor(result.total if result.summed else result.loss, dtype=torch.float64)

        return closure

    def _grads(self) -> list[Tensor]:
        return [p.grad for p in state.parameters(self.optimizer) if p.grad is not None]

    def _evaluate_again(self, batches: list[Any], turn: Turn) -> Result:
        """For L-BFGS: the same batches and the same random numbers, at the weights that it is trying."""
        seeds.seed_all(turn.seed, self.recipe.device)
        _, result = self.gradients(batches, turn.quiet())
        clip(self._grads(), self.recipe.clip, optimizers.checksum)
        return result

    def prefers_graph(self) -> bool:
        """Whether `apply` would run as a graph. All processes must round alike, so it does only if all would."""
        return False

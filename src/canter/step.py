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

from canter import batches, nested, optimizers, seeds, state
from canter.batches import Share
from canter.compiled import private
from canter.distributed.reducer import Reducer
from canter.losses.objective import Outcome, Scorer
from canter.metrics import tally
from canter.metrics.tally import Sums
from canter.recipe import Recipe, Turn
from canter.rewrites.eager import FastProducts


@dataclass
class Pass:
    """What forward and backward leave, besides gradients."""

    sums: Sums = field(default_factory=dict)
    summed: bool = False
    seen: dict[str, Any] = field(default_factory=dict)  # what hooks and outside metrics asked to see
    kind: str | None = None  # what the loss showed the output to be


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
    loss.backward(turn.first_gradient(loss, scale), inputs=params)
    seen = {"batch": batch, "output": outcome.output, "target": outcome.target}
    if "output_grads" in turn.needs:
        seen["output_grads"] = nested.on_tensors(_gradient, outcome.output)
    if "input_grads" in turn.needs:
        inputs = batch[:-1] if batches.has_target(batch) else batch
        grads = nested.on_tensors(_gradient, inputs)
        seen["input_grads"] = grads[0] if isinstance(grads, (tuple, list)) and len(grads) == 1 else grads
    seen = {need: nested.handed_out(seen[need]) for need in sorted(turn.needs)}
    return Pass(sums, outcome.summed, seen, outcome.facts.output)


def _gradient(tensor: Tensor) -> Tensor | None:
    if not tensor.requires_grad:
        return None
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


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


class StaleOptimizer(ValueError):
    """The optimizer was built on layers that have since been replaced."""


class Learner:
    """One loss and its optimizer. A trainer has one, or one for each phase."""

    def __init__(self, name: str, scorer: Scorer, optimizer: Optimizer, recipe: Recipe, alone: bool) -> None:
        self.name, self.scorer, self.optimizer, self.recipe, self.alone = name, scorer, optimizer, recipe, alone
        self.total, self.count = f"total:{name}", f"count:{name}"
        self.needs_closure = optimizers.needs_closure(optimizer)
        self.takes_closure = self.needs_closure or optimizers.may_want_closure(optimizer)
        self.lost = torch.zeros((), dtype=torch.int64, device=recipe.device)
        self.products = FastProducts(scorer.model, recipe.device, recipe.tunes)
        self.on_loss: Callable[[Tensor], None] | None = None  # the planner's, until it has seen what a step is made of
        self.outsiders: list[Tensor] = []  # parameters that the optimizer holds and the model does not
        self.unheld: list[str] = []  # the model's that need gradients, and that no optimizer holds

    def params(self) -> list[Tensor]:
        return [p for p in state.parameters(self.optimizer) if p.requires_grad]

    def grads(self) -> list[Tensor]:
        return [p.grad for p in state.parameters(self.optimizer) if p.grad is not None]

    def score(self, share: Share, number: Callable[[Tensor], Any] | None = None) -> tuple[Outcome, Sums]:
        with self.recipe.autocast():
            outcome = self.scorer(share, training=True)
        return outcome, self.recipe.tally.measure(outcome, self.name, number or self.recipe.known)

    def refuse_stale_optimizer(self, used: list[Tensor]) -> None:
        """`used` are tensors that the loss depends on."""
        if self.outsiders and self.unheld and not set(map(id, self.outsiders)) <= set(map(id, used)):
            raise StaleOptimizer(
                f"The optimizer holds weights that are not the model's and that the loss does not use, while no "
                f"optimizer holds the model's {', '.join(self.unheld[:4])}. If a layer was replaced, build the "
                "optimizer after that, or give it the new weights with add_param_group."
            )

    def update(self, shares: list[Any], turn: Turn) -> Result:
        """One update from this process's share of a step's batches."""
        sums, result = self.gradients(shares, turn)
        if turn.on_grads is not None:
            turn.on_grads(self, result)
        applied = self.apply(result, lambda: self._evaluate_again(shares, turn))
        self.recipe.tally.add(only_if(applied, sums))
        turn.lap("update")
        return result

    def gradients(self, shares: list[Any], turn: Turn) -> tuple[Sums, Result]:
        """Leave in `.grad` the gradient of the loss over all the step's batches, on all processes."""
        recipe = self.recipe
        optimizers.zero_grad(self.optimizer)
        reducer = Reducer(recipe.world, self.params(), recipe.sharded) if recipe.world.size > 1 else None
        sums: Sums = {}
        passes, rows = [], 0
        for index, share in enumerate(shares, 1):
            if share is not None:
                passes.append(self.backward(share, turn, reducer if index == len(shares) else None))
                sums = tally.add(sums, only_if(recipe.known(passes[-1].sums[self.count]) != 0, passes[-1].sums))
                rows += share.rows
            elif recipe.sharded:  # every process must take part in FSDP's exchanges
                self.score(turn.spare())[0].loss.backward(torch.zeros((), device=recipe.device))
        total, count = recipe.known(sums.get(self.total, 0.0)), recipe.known(sums.get(self.count, 0))
        tallies: list[Any] = [total, count, rows, any(done.summed for done in passes), not self.prefers_graph()]
        total, count, rows, summed, eager = tallies if reducer is None else reducer.finish(tallies)
        if self.outsiders and count:
            self.refuse_stale_optimizer([p for p in self.outsiders if p.grad is not None])
        seen = turn.collect([done.seen for done in passes], passes[0].kind if passes else None, self.name)
        if turn.weighted or recipe.scaler.active:
            scale = recipe.scaler.scale * (count + (count == 0) if turn.weighted and not summed else 1)
            optimizers.multiply(self.grads(), recipe.shards / scale)
            for need in turn.needs & {"input_grads", "output_grads"}:
                seen[need] = nested.on_tensors(lambda grad: (grad.double() / scale).to(grad.dtype), seen[need])
        return sums, Result(total, count, int(rows), bool(summed), seen, not eager)

    def backward(self, share: Share, turn: Turn, reducer: Reducer | None) -> Pass:
        def score(batch: Any) -> tuple[Outcome, Sums]:
            outcome, sums = self.score(Share(batch, share.told_rows))
            if self.on_loss is not None:
                self.on_loss(outcome.loss)
            if turn.weighted and not outcome.weight:  # its 0/0 would spread NaN over the other batches' gradients
                outcome.loss = outcome.loss.nan_to_num(0) if self.recipe.sharded else self.params()[0].sum() * 0
            return outcome, sums

        scale, only = self.recipe.scaler.scale, None if self.alone else self.params()
        with self.products.on(share.rows), nullcontext() if reducer is None else reducer.overlapping():
            try:
                done = differentiate(score, turn.watched(share.batch), turn, scale, only)
            except Exception as error:
                self.scorer.annotate(error, share.batch)
                raise
        turn.lap("backward")
        return done

    def apply(self, result: Result, again: Callable[[], Result]) -> Any:
        """Clip and, if all is finite, update. Returns whether it updated."""
        check = result.total + self.recipe.known(clip(self.grads(), self.recipe.clip, optimizers.checksum))
        if isinstance(check, Tensor):  # on a GPU, which is not waited for
            applied, lost = admit(check, result.count, self.lost)
            self.lost.copy_(lost)
            optimizers.step(self.optimizer, self.recipe.tunes, unless=~applied)
            return applied
        applied, result.failed = admit(check, result.count, 0)
        if applied and self.takes_closure:
            self.optimizer.step(self._closure(result, again))
        elif applied:
            optimizers.step(self.optimizer, self.recipe.tunes)
        return applied

    def _closure(self, first: Result, again: Callable[[], Result]) -> Any:
        """Its first call is answered from the work in hand, unless the optimizer has changed something by then."""

        def look() -> list[Any]:
            return [(id(t), private.version(t)) for t in (*self.params(), *self.grads())]

        unused = [look()]

        def closure() -> Tensor:
            with torch.enable_grad():
                result = first if unused and unused.pop() == look() else again()
            return torch.tensor(result.total if result.summed else result.loss, dtype=torch.float64)

        return closure

    def _evaluate_again(self, shares: list[Any], turn: Turn) -> Result:
        """For L-BFGS: the same batches and the same random numbers, at the weights that it is trying."""
        seeds.seed_all(turn.seed, self.recipe.device)
        _, result = self.gradients(shares, turn.quiet())
        clip(self.grads(), self.recipe.clip, optimizers.checksum)
        return result

    def prefers_graph(self) -> bool:
        """Whether `apply` would run as a graph. All processes must round alike, so it does only if all would."""
        return False

"""The check of graphs: when each is due, and a dry run of it beside the plain step on the batch in hand."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from canter import nested, seeds
from canter.batches import Share
from canter.compiled import check, programs
from canter.compiled.check import Noise, Results
from canter.compiled.graphs import Call
from canter.compiled.programs import Model
from canter.compiled.update import Update
from canter.distributed.world import World
from canter.plan import Plan
from canter.progress import Progress
from canter.rewrites.draws import Draws
from canter.snapshot import Snapshot
from canter.state import plain_name
from canter.step import Learner, Result

FIRST_WAIT, GROWTH = 16, 4  # a graph is checked in its first step, and 16, 64, 256, ... steps after that
_TF32 = 2**-10  # the rounding that a GPU's fp32 convolutions have by default


class Trials:
    """Each method returns whether the call may now run, and raises `Disagreement` if it never may."""

    def __init__(self, learner: Learner, rule: Update, plan: Plan, progress: Progress) -> None:
        self.learner, self.rule, self.plan, self.progress = learner, rule, plan, progress
        alone = replace(learner.recipe, world=World(learner.recipe.device), waits=True, tunes=False)
        self.plain = Learner(learner.name, learner.scorer, learner.optimizer, alone, learner.alone)
        self.plain_raised = False  # the latest check ended in an error of the user's own code

    def _steps(self) -> dict[str, list[int]]:
        """For each graph, the steps of its first check and of its next. They are saved with the run."""
        return self.plan.memory.setdefault(self.learner.name, {}).setdefault("checks", {})

    def steps_until_due(self, call: Call, step: int) -> int:
        return self._steps().get(call.program.digest, [0, 0])[1] - step

    def _passes(self, call: Call, step: int, tensors: list[Tensor], graph: Any, plain: Any) -> bool:
        if self.learner.lost:  # an earlier step has failed on a GPU, and the graph would do nothing
            return False
        began, recipe, model = time.perf_counter(), self.learner.recipe, self.learner.scorer.model
        grads = [(p, p.grad) for p in model.parameters()] + [(p, p.grad) for p in self.learner.params()]
        rounding = max(call.program.rounding, 0 if recipe.device.type == "cpu" else _TF32)
        snapshot = Snapshot([*tensors, *model.buffers(), self.learner.lost], [self.learner.optimizer])

        def from_no_gradients(run: Callable[..., Any]) -> Callable[..., Any]:
            def dry(*args: Any) -> Any:
                for p, _ in grads:
                    p.grad = None
                with seeds.torch_borrowed(recipe.device):
                    return run(*args)

            return dry

        try:
            with torch.compiler.set_stance("force_eager"):  # what the user has compiled is no reference either
                told = check.compare(snapshot, from_no_gradients(graph), from_no_gradients(plain), rounding)
        finally:
            for p, grad in grads:
                p.grad = grad
            self.progress.window.spend("check", time.perf_counter() - began)
        if told:
            first = self._steps().get(call.program.digest, [step])[0]
            self._steps()[call.program.digest] = [first, step + max(FIRST_WAIT, (GROWTH - 1) * (step - first))]
        return told

    def _named(self, tensors: list[Tensor]) -> Results:
        model = self.learner.scorer.model
        names = {id(t): plain_name(name) for name, t in [*model.named_parameters(), *model.named_buffers()]}
        return {repr(names[id(t)]) if id(t) in names else f"tensor {at} of the step": t for at, t in enumerate(tensors)}

    def _optimizer_state(self, params: list[Tensor], states: list[dict[str, Any]]) -> Results:
        named = zip(self._named(params), states)
        return {f"the {key} of {name}": t for name, state in named for key, t in state.items() if isinstance(t, Tensor)}

    def _plain_gradients(self, model: Model, share: Share, draws: Draws, noise: Noise) -> tuple[Any, Result]:
        weights: list[Tensor] = [tensor for tensor in model.found.held if isinstance(tensor, nn.Parameter)]
        turn = replace(model.turn, on_grads=None, stopwatch=None, outputs=[])
        self.plain_raised = True
        with noise.on_weights(weights), draws.repeated(), torch.enable_grad():
            done = self.plain.backward(share, turn, None)
        self.plain_raised = False
        noise.add_to_gradients(self.plain.grads())
        return done.sums, Result(done.sums[self.plain.total], done.sums[self.plain.count], 0, seen=done.seen)

    def whole(self, call: Call, model: Model, share: Share, more: list[Tensor]) -> bool:
        """`more` is what else the graph writes to."""
        if self.steps_until_due(call, model.turn.step) > 0:
            return True
        held, tally, done = model.found.held, self.learner.recipe.tally, {}
        state = self._named(held) | _sums(tally.sums)
        with_gradient = [at for at, used in enumerate(call.program.returned["used"]) if used]
        params, states = [model.params[at] for at in with_gradient], [self.rule.states[at] for at in with_gradient]

        def graph() -> Results:
            done.update(_dry_run(call))
            return {"the loss": done["total"]} | state | self._optimizer_state(params, states) | _seen(done["seen"])

        def plain(noise: Noise) -> Results | None:
            sums, result = self._plain_gradients(model, share, Draws.of(done["draws"]), noise)
            if not self.plain.apply(result, lambda: result):
                return None
            tally.add(sums)
            own = self._optimizer_state(params, [self.learner.optimizer.state.get(p, {}) for p in params])
            return {"the loss": _scalar(result.total)} | state | own | _seen(result.seen)

        tensors = [*state.values(), *nested.tensors((share.batch, self.rule.states)), *more]
        return self._passes(call, model.turn.step, tensors, graph, plain)

    def gradients(self, call: Call, model: Model, share: Share) -> bool:
        if self.steps_until_due(call, model.turn.step) > 0:
            return True
        held, done = self._named(model.found.held), {}
        names = [f"the gradient of {name}" for name in self._named(model.params)]

        def results(sums: Any, grads: list[Any], seen: Any) -> Results:
            found = {name: grad for name, grad in zip(names, grads) if grad is not None}
            return _sums({key: _scalar(value) for key, value in sums.items()}) | found | held | _seen(seen)

        def graph() -> Results:
            early: dict[int, Tensor] = {}
            with programs.delivering(lambda grad, at: early.update({at: grad.clone()})):
                done.update(_dry_run(call))
            grads = [early.get(at, grad) for at, grad in enumerate(done["grads"])]
            return results(done["pass"].sums, grads, done["pass"].seen)

        def plain(noise: Noise) -> Results | None:
            sums, result = self._plain_gradients(model, share, Draws.of(done["draws"]), noise)
            # Near its limit, fp16 may overflow in one and not in the other.
            ours = nested.tensors(done["grads"]) if self.learner.recipe.scaler.active else []
            finite = all(t.isfinite().all() for t in [_scalar(result.total), *self.plain.grads(), *ours])
            return results(sums, [p.grad for p in model.params], result.seen) if finite and result.count else None

        return self._passes(call, model.turn.step, [*held.values(), *nested.tensors(share.batch)], graph, plain)

    def update(self, call: Call, params: list[Tensor], result: Result, step: int) -> bool:
        if self.steps_until_due(call, step) > 0:
            return True
        weights, grads = self._named(params), [p.grad for p in params]

        def graph() -> Results:
            _dry_run(call)
            return weights | self._optimizer_state(params, self.rule.states)

        def plain(noise: Noise) -> Results | None:
            for p, grad in zip(params, grads):
                p.grad = grad
            noise.add_to_gradients(self.plain.grads())
            known = Result(float(result.total), float(result.count), 0)
            if not self.plain.apply(known, lambda: known):
                return None
            return weights | self._optimizer_state(params, [self.learner.optimizer.state[p] for p in params])

        return self._passes(call, step, [*params, *nested.tensors((grads, self.rule.states))], graph, plain)


def _dry_run(call: Call) -> Any:
    """Scratch memory is spoilt before and after, so a graph that reads it too early or keeps it too long is found."""
    call.program.spoil_scratch()
    with torch.no_grad():
        outputs = call.program.run(*call.inputs)
    call.program.spoil_scratch()
    return call.program.unflatten(outputs)


def _scalar(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64)


def _sums(sums: dict[str, Tensor]) -> Results:
    def name(key: str) -> str:
        kind, figure = key.split(":", 1)
        return f"the {kind} of {figure!r}" if kind in ("total", "count") else f"{check.COUNTS}{figure!r} ({kind})"

    return {name(key): value for key, value in sums.items()}


def _seen(seen: dict[str, Any]) -> Results:
    """What hooks and other people's metrics get."""
    return {
        f"tensor {at} of the {need}": t for need, value in seen.items() for at, t in enumerate(nested.tensors(value))
    }

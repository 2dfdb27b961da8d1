"""Runs steps one after another, and keeps the books: seeds, counts, schedules, and what to do when one fails."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from canter import modes, nested, optimizers, seeds
from canter.compiled.burst import Burst
from canter.compiled.learner import CompiledLearner
from canter.data.source import Source
from canter.errors import NonFiniteError
from canter.hooks.base import Hooks
from canter.interrupts import Halt
from canter.progress import Progress
from canter.recipe import Recipe, Stopwatch, Turn
from canter.schedules import Schedule
from canter.snapshot import Snapshot
from canter.state import copy_buffers, plain_name, statistics
from canter.step import Learner, Result

_MOST_SKIPS_IN_A_ROW = 1000
_LOOK_EVERY = 0.25  # seconds between looks at a GPU that is not waited for


@dataclass(frozen=True)
class Part:
    """A phase as it runs."""

    learner: CompiledLearner
    schedule: Schedule
    every: int


@dataclass
class Stepper:
    parts: list[Part]
    recipe: Recipe
    progress: Progress
    hooks: Hooks
    halt: Halt
    seed: int
    skip: bool  # whether a non-finite step is skipped or an error
    profile: bool
    replan: Callable[[], None]
    review: Callable[[bool], None]  # takes up what hooks have changed; told whether an epoch is beginning
    lazy_seed: int | None  # for the step in which lazy layers make their weights
    looked: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        recipe = self.recipe
        # Running ahead of a GPU is part of the compiled path there, which only compile=True picks.
        ahead = recipe.device.type == "cuda" and all(
            p.learner.strict and not p.learner.takes_closure for p in self.parts
        )
        recipe.waits = not ahead or self.skip or recipe.scaler.active or recipe.world.size > 1
        self.scheduled = any(part.schedule.each_step for part in self.parts)
        self.streams = {use: seeds.derive(self.seed, use, recipe.world.rank) for use in seeds.Use}
        # A failed step must not leave its NaN in BatchNorm's statistics, nor a skipped one anything in any buffer.
        model = self.parts[0].learner.scorer.model
        self.lock = modes.lock(model)
        self.fragile = statistics(model) if recipe.waits else []
        if self.skip or recipe.scaler.active:
            self.fragile = list(model.buffers())
        self.followers = [hook.follow for hook in self.hooks.by_call["follow"]]

    def run(self, source: Source, most: int) -> None:
        """Up to `most` steps, with no hook due before the last. It returns early at an epoch's end or a halt."""
        progress, alone = self.progress, self.recipe.world.size == 1
        began, goal = time.perf_counter(), progress.step + most
        self.rates_noted = False
        self.review(source.position == 0)
        source.expect(most * self.recipe.accumulate)
        try:
            while progress.step < goal and not source.over and not (alone and self.halt.asked):
                self.replan()
                hooked = bool(self.hooks.per_step) and self.hooks.steps_until_due(progress.step) == 1
                turn = self._turn(source, hooked)
                result = self._advance(source, turn, goal - progress.step, hooked)
                for output, target, kind, name in turn.outputs if result is not None else ():
                    self.recipe.tally.add_outputs(output, target, kind, name)
                if hooked and result is not None:
                    progress.owed = True
                    self._call("on_step", self.hooks.due("on_step", progress.step), result)
        finally:
            progress.window.spend("train", time.perf_counter() - began)
        if time.monotonic() > self.looked + _LOOK_EVERY:
            self.look()

    def _advance(self, source: Source, turn: Turn, most: int, hooked: bool) -> Result | None:
        """One step, or as many compiled ones as can run back to back."""
        learner = self.parts[0].learner
        if len(self.parts) == 1 and learner.plan.compiled:
            with self.lock, seeds.lock:
                if (burst := learner.burst(source, turn)) is not None:
                    quiet = (self.hooks.steps_until_due(self.progress.step) or most + 1) - 1
                    unchecked = learner.trials.steps_until_due(burst.call, turn.step)
                    return self._run_burst(
                        burst, source, turn, 1 if hooked or turn.needs else min(most, quiet, unchecked)
                    )
        began = time.perf_counter()
        try:
            shares = source.take(self.recipe.accumulate)
        except Exception as error:
            if self.recipe.world.size == 1 and self.halt.explains(error):
                return None
            raise
        self.progress.window.spend("data", time.perf_counter() - began)
        with self.lock, seeds.lock:
            return self._step(shares, turn) if shares else None

    def _turn(self, source: Source, hooked: bool) -> Turn:
        recipe, step = self.recipe, self.progress.step + 1
        turn = Turn(self._seed(), recipe.accumulate > 1 or recipe.world.size > 1, step, self.skip, spare=source.spare)
        if hooked:
            turn.needs = self.hooks.needs(step)
            if due := self.hooks.due("on_grads", step):
                turn.on_grads = partial(self._show_grads, due)
        if recipe.tally.needs_outputs:
            turn.needs |= {"output", "target"}
        if self.profile:
            turn.stopwatch = Stopwatch(self.progress.window, recipe.device)
        return turn

    def _seed(self, use: seeds.Use = seeds.Use.STEP) -> int:
        return seeds.derive(self.streams[use] + self.progress.attempts)

    def _step(self, shares: list[Any], turn: Turn) -> Result | None:
        """One pass through the phases that are due. None if the step was skipped."""
        turn.lap(None)
        self._note_rates()
        results = []
        due = [part for part in self.parts if (self.progress.step + 1) % part.every == 0]
        undo = self._way_back([part.learner for part in due[:-1]])
        if self.lazy_seed is not None:
            turn.seed, self.lazy_seed = self.lazy_seed, None
        for index, part in enumerate(due):
            turn.seed = seeds.derive(turn.seed, index) if index else turn.seed
            seeds.seed_all(turn.seed, self.recipe.device)
            results.append(part.learner.update(shares, turn))
            if results[-1].failed:
                undo()
                self._fail(part.learner, results[-1], shares)
                return None
        self.recipe.scaler.note(overflowed=False)
        self._finish(results[0].rows if results else 0, due)
        if len(results) == 1:
            return results[0]
        return Result(sum(r.loss for r in results), 1, 0, seen=results[-1].seen if results else {})

    def _way_back(self, earlier: list[CompiledLearner]) -> Callable[[], None]:
        """A function that undoes the step if a phase fails: the buffers, and the updates of the `earlier` phases."""
        if not earlier or not self.recipe.waits:
            return copy_buffers(self.fragile)
        tally = self.recipe.tally
        params = [p for learner in earlier for p in learner.params()]
        snapshot = Snapshot([*params, *self.fragile, *tally.sums.values()], [learner.optimizer for learner in earlier])

        def undo() -> None:
            tally.clear_sums()  # the earlier phases may have added new ones
            snapshot.restore()

        return undo

    def _run_burst(self, burst: Burst, source: Any, turn: Turn, most: int) -> Result:
        """Compiled steps back to back. Returns the last one's result."""
        learner, progress, halt, device = self.parts[0].learner, self.progress, self.halt, self.recipe.device
        run, failed, start = burst.run, burst.failed, progress.step
        try:
            with torch.no_grad():
                burst.go_to(source.position)
                for _ in range(min(most, burst.steps_from(source.position))):
                    if burst.program.random:
                        seeds.seed_torch(self._seed(), device)
                    outputs = run()
                    if failed[0]:
                        break
                    self._note_rates()
                    self._finish(burst.rows, self.parts)
                    if halt.asked or (self.scheduled and not burst.refresh()):
                        break
        finally:
            source.skip(progress.step - start)
            source.expect(0)
        result = learner.result(burst.program, outputs, burst.rows, turn)
        if result.failed:
            self._fail(learner, result, source.take(1))
        return result

    def _note_rates(self) -> None:
        """Within one `run`, only a per-step schedule changes them."""
        if self.rates_noted and not self.scheduled:
            return
        self.progress.rates, self.rates_noted = {}, True
        for part in self.parts:
            self.progress.rates |= optimizers.rates(part.learner.optimizer, part.learner.name)

    def _finish(self, rows: int, parts: list[Part]) -> None:
        progress = self.progress
        progress.step += 1
        progress.attempts += 1
        progress.samples += rows
        progress.streak = 0
        progress.window.steps += 1
        progress.window.samples += rows
        for part in parts:
            if part.schedule.each_step:
                part.schedule.after_step(progress)
        for follow in self.followers:
            follow()

    def _fail(self, learner: CompiledLearner, result: Result, shares: list[Any]) -> None:
        progress, scaler, total = self.progress, self.recipe.scaler, float(result.total)
        learner.lost.zero_()
        learner.explain(shares)
        overflowed = scaler.active and not math.isnan(total) and scaler.scale > 2**-24
        progress.attempts += 1
        progress.streak += 1
        if not (overflowed or self.skip) or progress.streak > _MOST_SKIPS_IN_A_ROW:
            what = "A gradient" if math.isfinite(total) else f"The loss ({total})"
            error = self._error(what, learner, progress.step + 1)
            for at, tensor in ((at, t) for share in shares for at, t in enumerate(nested.tensors(share))):
                if not tensor.is_sparse and len(found := (~tensor.isfinite()).nonzero()):
                    error.add_note(f"Tensor {at} of the batch is itself not finite, at {found[0].tolist()}.")
            raise error
        progress.window.skipped += 1
        if overflowed:
            scaler.note(overflowed=True)

    def _error(self, what: str, learner: Learner, step: int) -> NonFiniteError:
        phase = "" if learner.alone else f" in phase {learner.name!r}"
        mend = f"So were the {_MOST_SKIPS_IN_A_ROW} before it." if self.skip else 'Or pass fit(nonfinite="skip").'
        return NonFiniteError(
            f"{what} is not finite at step {step}{phase}. "
            f"Look for NaN in the data, lower the rate, or set clip=. {mend}"
        )

    def look(self) -> None:
        """Wait for the GPU, and raise if a step failed there since the last look."""
        began = time.perf_counter()
        for part in () if self.recipe.waits else self.parts:
            if lost := int(part.learner.lost):
                part.learner.lost.zero_()
                self.progress.step = (self.progress.step // part.every - lost + 1) * part.every - 1
                raise self._error("The loss or a gradient", part.learner, self.progress.step + 1)
        self.looked = time.monotonic()
        self.progress.window.spend("train", time.perf_counter() - began)

    def _show_grads(self, hooks: list[Any], learner: Learner, result: Result) -> None:
        own = {id(p) for p in learner.params()}
        named = learner.scorer.model.named_parameters()
        grads = {plain_name(name): p.grad for name, p in named if id(p) in own and p.grad is not None}
        with torch.no_grad():
            self._call("on_grads", hooks, result, step=self.progress.step + 1, grads=grads, phase=learner.name)

    def _call(self, call: str, hooks: list[Any], result: Result, **fields: Any) -> None:
        rates = self.progress.rates
        self.seed_hooks()
        self.hooks.call(
            call, hooks, loss=result.loss, lr=next(iter(rates.values()), None), rates=rates, **result.seen, **fields
        )

    def seed_hooks(self) -> None:
        """Hooks draw from a stream of their own, so what they draw is repeatable and changes no step."""
        seeds.seed_all(self._seed(seeds.Use.HOOK), self.recipe.device)

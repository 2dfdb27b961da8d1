"""Passes over data that change nothing: validation, `evaluate` and `predict`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from canter import modes, nested, seeds
from canter.data.source import Source
from canter.history import Figures
from canter.hooks.base import Hooks
from canter.objective import Scorer
from canter.recipe import Recipe
from canter.rewrites.eager import Tuning
from canter.step import only_if
from canter.tally import Tally


@contextmanager
def _untouched(model: nn.Module, source: Source, recipe: Recipe, needs_grad: bool) -> Iterator[Tuning]:
    """The model draws the same numbers on every pass, and nothing shows afterwards that there was one."""
    source.start(0)
    source.expect(source.length or 0)
    tuning = Tuning(model, recipe.device)
    with modes.kept(model), seeds.borrowed(recipe.device), tuning.session(), torch.set_grad_enabled(needs_grad):
        model.eval()
        seeds.seed_all(source.context.seed_for(seeds.Use.EVAL, recipe.world.rank), recipe.device)
        try:
            yield tuning
        finally:
            if recipe.sharded:
                from canter.distributed import sharding

                sharding.release(model)


def _shares(source: Source, recipe: Recipe, idle: Callable[[Any], Any]) -> Iterator[Any]:
    """This process's share of each batch, or None."""
    while not source.over:
        for batch in source.take(1):
            if batch is None and recipe.sharded:  # every process must take part in FSDP's exchanges
                idle(source.spare())
            yield batch


def evaluate(
    scorers: dict[str, Scorer], source: Source, recipe: Recipe, tally: Tally, hooks: Hooks, give_up: Callable[[], Any]
) -> Figures | None:
    """The mean losses and the metrics. None if `give_up` came true on the way."""

    def score(batch: Any) -> dict[str, Any]:
        try:
            with recipe.autocast(), tuning:
                return {name: scorer(batch, training=False) for name, scorer in scorers.items()}
        except Exception as error:
            next(iter(scorers.values())).annotate(error, batch)
            raise

    began, rows = time.perf_counter(), 0
    tally.clear()
    needs_grad = any(scorer.needs_grad for scorer in scorers.values())
    with _untouched(next(iter(scorers.values())).model, source, recipe, needs_grad) as tuning:
        for batch in _shares(source, recipe, score):
            if recipe.world.size == 1 and give_up():
                return None
            if batch is None:
                continue
            rows += nested.rows(batch)
            for name, outcome in tuning.on_few_threads(score, batch).items():
                sums = tally.measure(outcome, name, recipe.known)
                tally.add(only_if(sums[f"count:{name}"] > 0, sums))
                tally.add_outputs(outcome.output, outcome.target, name)
                if hooks.by_call["on_eval_batch"]:
                    output, loss = nested.handed_out((outcome.output, outcome.loss))
                    hooks.call("on_eval_batch", batch=batch, output=output, target=outcome.target, loss=loss)
    figures = tally.figures(recipe.world, list(scorers))
    if "loss" not in figures:
        raise ValueError("The data has nothing to count: every label is ignored, or every weight is 0.")
    figures.seconds_per_sample = (time.perf_counter() - began) / max(1, sum(recipe.world.gather(rows)))
    return figures


def predict(scorer: Scorer, source: Source, recipe: Recipe) -> Any:
    """The model's outputs on the CPU, in input order."""

    def forward(batch: Any) -> Any:
        try:
            with recipe.autocast(), tuning:
                output = scorer.forward(batch)
        except Exception as error:
            scorer.annotate(error, batch, predicting=True)
            raise
        if getattr(output, "past_key_values", None) is not None:  # a language model's cache has no rows
            output = type(output)(**{key: value for key, value in output.items() if key != "past_key_values"})
        return nested.on_tensors(to_host, output)

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        dtype = torch.float32 if tensor.dtype == recipe.dtype else tensor.dtype  # autocast's type is not the caller's
        return tensor.detach().to("cpu", dtype).contiguous()

    with _untouched(scorer.model, source, recipe, scorer.needs_grad) as tuning:
        own = [
            None if batch is None else (nested.rows(batch), tuning.on_few_threads(forward, batch))
            for batch in _shares(source, recipe, forward)
        ]
    sizes, outputs = zip(*(part for parts in zip(*recipe.world.gather(own)) for part in parts if part is not None))
    return nested.join(list(outputs), list(sizes))

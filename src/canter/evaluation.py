"""Passes over data that change nothing: validation, `evaluate` and `predict`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from canter import nested, seeds, state
from canter.batches import Share
from canter.data.source import Source
from canter.data.streams import Stream
from canter.history import Figures
from canter.hooks.base import Hooks
from canter.interrupts import Halt
from canter.losses.objective import Scorer
from canter.metrics.tally import Tally
from canter.recipe import Recipe
from canter.rewrites.eager import FastProducts


@contextmanager
def _same_draws(model: nn.Module, source: Source, recipe: Recipe, training: bool) -> Iterator[None]:
    """Every pass draws the same numbers. Outside a fit, other threads keep the streams that the data does not need."""
    seed, device = source.context.seed_for(seeds.Use.EVAL, recipe.world.rank), recipe.device
    if state.is_lazy(model):  # its weights are to come from the user's own seed
        yield
    elif training or source.may_draw:
        with seeds.borrowed(device):
            seeds.seed_all(seed, device)
            yield
    else:
        with seeds.lock, seeds.torch_borrowed(device):
            seeds.seed_torch(seed, device)
            yield


@contextmanager
def _reading(model: nn.Module, source: Source, recipe: Recipe, needs_grad: bool) -> Iterator[FastProducts]:
    source.start(0)
    source.expect(source.length or 0)
    products = FastProducts(model, recipe.device, recipe.tunes)
    with products.session(), torch.set_grad_enabled(needs_grad):
        try:
            yield products
        finally:
            if recipe.sharded:
                from canter.distributed import sharding

                sharding.release(model)


def _shares(source: Source, recipe: Recipe, idle: Callable[[Share], Any]) -> Iterator[Share | None]:
    """This process's share of each batch, or None."""
    while not source.over:
        for share in source.take(1):
            if share is None and recipe.sharded:  # every process must take part in FSDP's exchanges
                idle(source.spare())
            yield share


def evaluate(
    scorers: dict[str, Scorer], source: Source, recipe: Recipe, tally: Tally, hooks: Hooks, halt: Halt | None
) -> Figures | None:
    """The mean losses and the metrics. In a fit, which has a `halt`, None if a signal came on the way."""

    def score(share: Share) -> dict[str, Any]:
        try:
            with recipe.autocast(), products.on(share.rows):
                return {name: scorer(share, training=False) for name, scorer in scorers.items()}
        except Exception as error:
            next(iter(scorers.values())).annotate(error, share.batch)
            raise

    def add(share: Share) -> None:
        for name, outcome in score(share).items():
            sums = tally.measure(outcome, name, Tensor.item)
            if sums[f"count:{name}"] > 0:
                tally.add(sums)
            tally.add_outputs(outcome.output, outcome.target, outcome.facts.output, name)
            if hooks.by_call["on_eval_batch"]:
                output, loss = nested.handed_out((outcome.output, outcome.loss))
                hooks.call("on_eval_batch", batch=share.batch, output=output, target=outcome.target, loss=loss)

    began, rows, model = time.perf_counter(), 0, next(iter(scorers.values())).model
    needs_grad = any(scorer.needs_grad for scorer in scorers.values())
    may_leave = halt if recipe.world.size == 1 else None
    tally.clear()
    with _same_draws(model, source, recipe, halt is not None), _reading(model, source, recipe, needs_grad) as products:
        try:
            for share in _shares(source, recipe, score):
                if may_leave and may_leave.signal:
                    return None
                if share is not None:
                    rows += share.rows
                    add(share)
        except Exception as error:
            if may_leave and may_leave.explains(error):
                return None
            raise
    figures = tally.figures(recipe.world, list(scorers))
    tally.clear()
    if "loss" not in figures:
        raise ValueError("The data has nothing to count: every label is ignored, or every weight is 0.")
    figures.seconds_per_sample = (time.perf_counter() - began) / max(1, sum(recipe.world.gather(rows)))
    return figures


def predict(scorer: Scorer, source: Source, recipe: Recipe) -> Any:
    """The model's outputs on the CPU, in input order."""

    def forward(share: Share) -> Any:
        try:
            with recipe.autocast(), products.on(share.rows):
                output = scorer.forward(share.batch)
        except Exception as error:
            scorer.annotate(error, share.batch, predicting=True)
            raise
        if getattr(output, "past_key_values", None) is not None:  # a language model's cache has no rows
            output = type(output)(**{key: value for key, value in output.items() if key != "past_key_values"})
        return nested.on_tensors(to_host, output)

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        dtype = torch.float32 if tensor.dtype == recipe.dtype else tensor.dtype  # autocast's type is not the caller's
        return tensor.detach().to("cpu", dtype, copy=isinstance(source, Stream))  # a stream may fill one buffer anew

    with _reading(scorer.model, source, recipe, scorer.needs_grad) as products:
        order = source.row_order()
        own = [None if share is None else (share.rows, forward(share)) for share in _shares(source, recipe, forward)]
    sizes, outputs = zip(*(part for parts in zip(*recipe.world.gather(own)) for part in parts if part is not None))
    return nested.join(list(outputs), list(sizes), order)

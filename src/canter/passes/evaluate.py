"""Validation and `evaluate`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from canter.core import nested, seeds
from canter.core.batches import MicroBatch
from canter.core.signals import StopRequest
from canter.core.tensors import has_lazy_layers
from canter.data import classes
from canter.data.source import Source
from canter.execution.reader import Reader
from canter.history.records import Figures
from canter.hooks import needs
from canter.hooks.base import Hooks
from canter.metrics.sums import MetricSums
from canter.passes import walk
from canter.step import StepConfig


def evaluate(
    readers: Sequence[Reader],
    source: Source,
    config: StepConfig,
    sums: MetricSums,
    hooks: Hooks,
    stop: StopRequest | None,
    split: str | None,
) -> Figures | None:
    """The mean losses and the metrics. In a fit, which has a `stop`, None if a signal came on the way."""
    began, rows, model = time.perf_counter(), 0, readers[0].phase.loss_fn.model
    may_stop = stop if config.world.size == 1 else None  # the other processes would wait for this one
    sums.clear()
    is_watched = bool(sums.needs or hooks.by_call["on_eval_batch"])

    def go_through(spare: MicroBatch) -> None:
        for reader in readers:
            reader.eager.forward(spare, with_loss=True)

    with _same_draws(model, source, config, in_fit=stop is not None), walk.running(readers, config):
        walk.start(readers, source, is_watched)
        try:
            for micro_batch in walk.micro_batches(source, config, go_through):
                if may_stop and may_stop.signal:
                    return None
                if micro_batch is not None:
                    if not rows:
                        _check_numbering(readers[0], source, micro_batch)
                    rows += micro_batch.rows
                    for reader in readers:
                        _add_batch(reader, micro_batch, sums, hooks, split)
        except Exception as error:
            if may_stop and may_stop.explains(error):
                return None
            raise
    figures = sums.figures(config.world.gather, [reader.phase.name for reader in readers])
    sums.clear()
    if "loss" not in figures:
        what = f"Split {split!r}" if split else "The data"
        raise ValueError(f"{what} has nothing to count: every label is ignored, or every weight is 0.")
    figures.seconds_per_sample = (time.perf_counter() - began) / max(1, sum(config.world.gather(rows)))
    return figures


def _check_numbering(reader: Reader, source: Source, first: MicroBatch) -> None:
    """Where training gave no names, images that lack a class would have other numbers than the model has learnt."""
    names = [] if source.context.classes else classes.numbered_by_sorting(source.data)
    if not names or not reader.phase.loss_fn.has_criterion or reader.eager.config.sharded:
        return
    scored = reader.eager.forward(first, with_loss=True).facts.classes
    if scored is not None and scored > len(names):
        raise ValueError(
            f"The model scores {scored} classes, but these images have {len(names)}, and no training data has named "
            "them. Read the images with classes=[...], in the order of the model's scores."
        )


def _add_batch(reader: Reader, micro_batch: MicroBatch, sums: MetricSums, hooks: Hooks, split: str | None) -> None:
    name, result = reader.phase.name, reader.add_batch(micro_batch, sums)
    if result is None:
        return
    if sums.needs:
        seen = needs.take_needs(micro_batch, result.output, result.target, sums.needs)
        sums.add_outputs(seen, result.facts.plain(), name)
    if hooks.by_call["on_eval_batch"]:
        output, loss = nested.handed_out((result.output, result.loss))
        hooks.call(
            "on_eval_batch", batch=micro_batch.batch, output=output, target=result.target, loss=loss, split=split
        )


@contextmanager
def _same_draws(model: nn.Module, source: Source, config: StepConfig, in_fit: bool) -> Iterator[None]:
    """Every pass draws the same numbers. Outside a fit, other threads keep the streams that the data does not need."""
    seed, device = source.context.seed_for(seeds.Use.EVAL, config.world.rank), config.device
    if has_lazy_layers(model):  # its weights are to come from the user's own seed
        yield
    elif in_fit or source.may_draw:
        with seeds.borrowed(device):
            seeds.seed_all(seed)
            seeds.seed_device(seed, device)
            yield
    else:
        with seeds.lock, seeds.torch_borrowed(device):
            seeds.seed_torch(seed, device)
            yield

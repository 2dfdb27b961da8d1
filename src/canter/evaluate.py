"""Passes over data that change nothing: validation, `evaluate` and `predict`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from canter.core import nested, seeds
from canter.core.batches import MicroBatch
from canter.core.signals import StopRequest
from canter.core.tensors import has_lazy_layers
from canter.data.source import Source
from canter.data.streams import Stream
from canter.execution.reader import Reader
from canter.history.records import Figures
from canter.hooks.base import Hooks
from canter.kernels import eager as eager_kernels
from canter.metrics.sums import MetricSums
from canter.step import StepConfig


def evaluate(
    readers: Sequence[Reader],
    source: Source,
    config: StepConfig,
    sums: MetricSums,
    hooks: Hooks,
    stop: StopRequest | None,
) -> Figures | None:
    """The mean losses and the metrics. In a fit, which has a `stop`, None if a signal came on the way."""
    began, rows, model = time.perf_counter(), 0, readers[0].phase.loss_fn.model
    may_stop = stop if config.world.size == 1 else None  # the other processes would wait for this one
    sums.clear()
    is_watched = bool(sums.needs or hooks.by_call["on_eval_batch"])
    with _same_draws(model, source, config, in_fit=stop is not None), _reading(readers, source, config, is_watched):
        try:
            for micro_batch in _micro_batches(readers, source, config, with_loss=True):
                if may_stop and may_stop.signal:
                    return None
                if micro_batch is not None:
                    rows += micro_batch.rows
                    for reader in readers:
                        _add_batch(reader, micro_batch, sums, hooks)
        except Exception as error:
            if may_stop and may_stop.explains(error):
                return None
            raise
    figures = sums.figures(config.world.gather, [reader.phase.name for reader in readers])
    sums.clear()
    if "loss" not in figures:
        raise ValueError("The data has nothing to count: every label is ignored, or every weight is 0.")
    figures.seconds_per_sample = (time.perf_counter() - began) / max(1, sum(config.world.gather(rows)))
    return figures


def _add_batch(reader: Reader, micro_batch: MicroBatch, sums: MetricSums, hooks: Hooks) -> None:
    name, result = reader.phase.name, reader.add_batch(micro_batch, sums)
    if result is None:
        return
    sums.add_outputs(result.output, result.target, result.facts.output, name)
    if hooks.by_call["on_eval_batch"]:
        output, loss = nested.handed_out((result.output, result.loss))
        hooks.call("on_eval_batch", batch=micro_batch.batch, output=output, target=result.target, loss=loss)


def predict(reader: Reader, source: Source, config: StepConfig) -> Any:
    """The model's outputs on the CPU, in input order."""

    def to_host(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.dtype == config.autocast_dtype else tensor.dtype  # not autocast's type
        return tensor.detach().to("cpu", dtype, copy=isinstance(source, Stream))  # a stream may fill one buffer anew

    def rows_and_output(micro_batch: MicroBatch) -> tuple[int, Any]:
        return micro_batch.rows, nested.on_tensors(to_host, reader.predict(micro_batch))

    with _reading([reader], source, config, is_watched=False):
        order, micro_batches = source.row_order(), _micro_batches([reader], source, config, with_loss=False)
        own = [None if micro_batch is None else rows_and_output(micro_batch) for micro_batch in micro_batches]
    by_batch = zip(*config.world.gather(own))
    sizes, outputs = zip(*(part for of_processes in by_batch for part in of_processes if part is not None))
    return nested.join(list(outputs), list(sizes), order)


@contextmanager
def _same_draws(model: nn.Module, source: Source, config: StepConfig, in_fit: bool) -> Iterator[None]:
    """Every pass draws the same numbers. Outside a fit, other threads keep the streams that the data does not need."""
    seed, device = source.context.seed_for(seeds.Use.EVAL, config.world.rank), config.device
    if has_lazy_layers(model):  # its weights are to come from the user's own seed
        yield
    elif in_fit or source.may_draw:
        with seeds.borrowed(device):
            seeds.seed_all(seed, device)
            yield
    else:
        with seeds.lock, seeds.torch_borrowed(device):
            seeds.seed_torch(seed, device)
            yield


@contextmanager
def _reading(readers: Sequence[Reader], source: Source, config: StepConfig, is_watched: bool) -> Iterator[None]:
    source.start(0)
    source.expect(source.length or 0)
    for reader in readers:
        reader.start(source, is_watched)
    loss_fns = [reader.phase.loss_fn for reader in readers]
    with eager_kernels.session(), torch.set_grad_enabled(any(loss_fn.needs_grad for loss_fn in loss_fns)):
        try:
            yield
        finally:
            if config.sharded:
                from canter.distributed import sharding

                sharding.release(loss_fns[0].model)


def _micro_batches(
    readers: Sequence[Reader], source: Source, config: StepConfig, with_loss: bool
) -> Iterator[MicroBatch | None]:
    """This process's part of each batch, or None where it has no rows of one."""
    while not source.over:
        for micro_batch in source.take(1):
            if micro_batch is None and config.sharded:  # every process must take part in FSDP's exchanges
                for reader in readers:
                    reader.eager.forward(source.spare(), with_loss)
            yield micro_batch

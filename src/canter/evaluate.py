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
from canter.execution.executor import Executor
from canter.history.records import Figures
from canter.hooks.base import Hooks
from canter.kernels import eager as eager_kernels
from canter.metrics.sums import MetricSums, count_of
from canter.step import StepConfig


def evaluate(
    executors: Sequence[Executor],
    source: Source,
    config: StepConfig,
    sums: MetricSums,
    hooks: Hooks,
    stop: StopRequest | None,
) -> Figures | None:
    """The mean losses and the metrics. In a fit, which has a `stop`, None if a signal came on the way."""
    began, rows, model = time.perf_counter(), 0, executors[0].phase.loss_fn.model
    may_stop = stop if config.world.size == 1 else None  # the other processes would wait for this one
    sums.clear()
    with _same_draws(model, source, config, in_fit=stop is not None), _reading(executors, source, config):
        try:
            for micro_batch in _micro_batches(executors, source, config, with_loss=True):
                if may_stop and may_stop.signal:
                    return None
                if micro_batch is not None:
                    rows += micro_batch.rows
                    for executor in executors:
                        _add_batch(executor, micro_batch, sums, hooks)
        except Exception as error:
            if may_stop and may_stop.explains(error):
                return None
            raise
    figures = sums.figures(config.world.gather, [executor.phase.name for executor in executors])
    sums.clear()
    if "loss" not in figures:
        raise ValueError("The data has nothing to count: every label is ignored, or every weight is 0.")
    figures.seconds_per_sample = (time.perf_counter() - began) / max(1, sum(config.world.gather(rows)))
    return figures


def _add_batch(executor: Executor, micro_batch: MicroBatch, sums: MetricSums, hooks: Hooks) -> None:
    name, result = executor.phase.name, executor.forward(micro_batch, with_loss=True)
    measured = sums.measure(result, name, Tensor.item)
    if count_of(measured, name) > 0:
        sums.add(measured)
    sums.add_outputs(result.output, result.target, result.facts.output, name)
    if hooks.by_call["on_eval_batch"]:
        output, loss = nested.handed_out((result.output, result.loss))
        hooks.call("on_eval_batch", batch=micro_batch.batch, output=output, target=result.target, loss=loss)


def predict(executor: Executor, source: Source, config: StepConfig) -> Any:
    """The model's outputs on the CPU, in input order."""

    def to_host(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.dtype == config.autocast_dtype else tensor.dtype  # not autocast's type
        return tensor.detach().to("cpu", dtype, copy=isinstance(source, Stream))  # a stream may fill one buffer anew

    def rows_and_output(micro_batch: MicroBatch) -> tuple[int, Any]:
        output = executor.forward(micro_batch, with_loss=False)
        if getattr(output, "past_key_values", None) is not None:  # a language model's cache has no rows
            output = type(output)(**{key: value for key, value in output.items() if key != "past_key_values"})
        return micro_batch.rows, nested.on_tensors(to_host, output)

    with _reading([executor], source, config):
        order, micro_batches = source.row_order(), _micro_batches([executor], source, config, with_loss=False)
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
def _reading(executors: Sequence[Executor], source: Source, config: StepConfig) -> Iterator[None]:
    source.start(0)
    source.expect(source.length or 0)
    loss_fns = [executor.phase.loss_fn for executor in executors]
    with eager_kernels.session(), torch.set_grad_enabled(any(loss_fn.needs_grad for loss_fn in loss_fns)):
        try:
            yield
        finally:
            if config.sharded:
                from canter.distributed import sharding

                sharding.release(loss_fns[0].model)


def _micro_batches(
    executors: Sequence[Executor], source: Source, config: StepConfig, with_loss: bool
) -> Iterator[MicroBatch | None]:
    """This process's part of each batch, or None where it has no rows of one."""
    while not source.over:
        for micro_batch in source.take(1):
            if micro_batch is None and config.sharded:  # every process must take part in FSDP's exchanges
                for executor in executors:
                    executor.forward(source.spare(), with_loss)
            yield micro_batch

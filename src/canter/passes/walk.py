"""What every pass over data has: its start, the settings that it runs under, and its batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from canter.core.batches import MicroBatch
from canter.data.source import Source
from canter.execution.reader import Reader
from canter.kernels import eager as eager_kernels
from canter.step import StepConfig


def start(readers: Sequence[Reader], source: Source, is_watched: bool, is_streamed: bool = False) -> None:
    source.start(0)
    source.expect(0 if is_streamed else source.length or 0)
    for reader in readers:
        reader.start(source, is_watched, is_streamed)


@contextmanager
def running(readers: Sequence[Reader], config: StepConfig) -> Iterator[None]:
    loss_fns = [reader.phase.loss_fn for reader in readers]
    with eager_kernels.session(), torch.set_grad_enabled(any(loss_fn.needs_grad for loss_fn in loss_fns)):
        try:
            yield
        finally:
            if config.sharded:
                from canter.distributed import sharding

                sharding.release(loss_fns[0].model)


def micro_batches(
    source: Source, config: StepConfig, go_through: Callable[[MicroBatch], Any]
) -> Iterator[MicroBatch | None]:
    """This process's part of each batch, or None where it has no rows of one.

    Every process must take part in a sharded model's exchanges, so one with no rows is to `go_through` a spare batch.
    """
    while not source.over:
        for micro_batch in source.take(1):
            if micro_batch is None and config.sharded:
                go_through(source.spare())
            yield micro_batch

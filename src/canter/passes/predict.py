"""`predict`: the model's outputs on the CPU, in the data's order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from canter.core import nested
from canter.core.batches import MicroBatch
from canter.data.rows import Rows
from canter.data.source import Source
from canter.execution.reader import Reader
from canter.passes import walk
from canter.passes.inputs import Inputs
from canter.passes.outputs import Outputs, host_copy
from canter.step import StepConfig

Part = tuple[int, Any]  # a number of rows, and the model's output for them

_SENT_TOGETHER = 32  # batches whose outputs several processes exchange at once


def all_at_once(reader: Reader, source: Source, config: StepConfig, inputs: Inputs) -> Any:
    walk.start([reader], source, is_watched=False)
    with walk.running([reader], config):
        rows = len(source.cuts.index) if isinstance(source, Rows) else 0
        outputs = Outputs(rows, source.row_order(), config.autocast_dtype)
        for parts in _by_batch(reader, source, config, inputs, _SENT_TOGETHER):
            for part in parts:
                outputs.add(*part)
    return outputs.joined()


def batch_by_batch(
    reader: Reader, source: Source, config: StepConfig, inputs: Inputs, evaluating: Callable[[], AbstractContextManager]
) -> Iterator[Any]:
    """Between batches the model, its modes and autograd are the caller's."""
    walk.start([reader], source, is_watched=False, is_streamed=True)
    if source.row_order() is not None:
        raise ValueError("With stream=True, rows come as the loader gives them. Give it no sampler that reorders them.")

    def stream() -> Iterator[Any]:
        batches = _by_batch(reader, source, config, inputs, together=1)
        try:
            while True:
                with evaluating(), walk.running([reader], config):
                    parts = next(batches, None)
                if parts is None:
                    return
                sizes, outputs = map(list, zip(*parts))
                yield _on_host(outputs[0], config) if len(outputs) == 1 else nested.join(outputs, sizes)
        finally:
            source.close()

    return stream()


def _by_batch(
    reader: Reader, source: Source, config: StepConfig, inputs: Inputs, together: int
) -> Iterator[list[Part]]:
    """For each batch, the part of every process that had rows of it."""

    def only_inputs(micro_batch: MicroBatch) -> MicroBatch:
        batch = inputs.of(micro_batch.batch)
        return micro_batch if batch is micro_batch.batch else MicroBatch(batch)

    def own_part(micro_batch: MicroBatch | None) -> Part | None:
        return None if micro_batch is None else (micro_batch.rows, reader.predict(only_inputs(micro_batch)))

    own = map(own_part, walk.micro_batches(source, config, lambda each: reader.predict(only_inputs(each))))
    if config.world.size == 1:
        yield from ([part] for part in own if part is not None)
        return
    while some := [_on_host(part, config) for part in islice(own, together)]:
        for of_processes in zip(*config.world.gather(some)):
            yield [part for part in of_processes if part is not None]


def _on_host(output: Any, config: StepConfig) -> Any:
    return nested.on_tensors(lambda tensor: host_copy(tensor, config.autocast_dtype), output)

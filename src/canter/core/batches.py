"""The parts of a batch: its inputs, its target, and how many rows it has."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from canter.core import nested

NO_TENSOR = -1


class MicroBatch(NamedTuple):
    """What goes through the model at once: one process's part of one batch."""

    batch: Any
    told_rows: int | None = None  # set where the data source knows the rows, and the batch's shapes say otherwise
    weights: Tensor | None = None  # one for each row
    carry: Any = None  # what the objective handed on from the batch before

    def data_tensors(self) -> list[Tensor]:
        """Those that come from the data, in the order that they have among all of its tensors."""
        return nested.tensors(self.batch) + ([] if self.weights is None else [self.weights])

    @property
    def rows(self) -> int:
        """For counting samples. A loss is weighted by `rows_for_loss`, which never falls back on anything."""
        known = self.told_rows or rows(self.batch)
        return known if known is not None else next((len(t) for t in nested.tensors(self.batch) if t.dim()), 1)


def has_target(batch: Any) -> bool:
    """A tuple or list of two or more elements ends in its target."""
    return isinstance(batch, (tuple, list)) and len(batch) > 1


def inputs_of(batch: Any) -> Any:
    return tuple(batch[:-1]) if has_target(batch) else batch


def target_of(batch: Any) -> Any:
    return batch[-1] if has_target(batch) else None


def form(batch: Any) -> list[int]:
    """How many dimensions each part of a batch that ends in a target has."""
    return [part.dim() if isinstance(part, Tensor) else NO_TENSOR for part in batch] if has_target(batch) else []


def rows(batch: Any) -> int | None:
    """How many rows a batch has by its shapes, or None if they leave that open."""
    if isinstance(batch, Tensor):
        return batch.shape[0] if batch.dim() else 1
    if type(batch) in (tuple, list) and batch and isinstance(batch[-1], Tensor) and batch[-1].dim():
        return batch[-1].shape[0]
    sizes = _possible_rows(batch, whole=True)
    if sizes is None:  # it holds no array
        return 1
    if len(sizes) == 1:
        return sizes[0]
    return rows(batch["labels"]) if isinstance(batch, Mapping) and isinstance(batch.get("labels"), Tensor) else None


def rows_for_loss(micro_batch: MicroBatch) -> int:
    batch, weights = micro_batch.batch, micro_batch.weights
    count = (micro_batch.told_rows or rows(batch)) if weights is None else weights.shape[0]
    if count is None:
        raise ValueError(
            f"The loss is a mean over the batch's rows, but the shapes in {nested.sketch(batch)} do not say how many "
            "it has. Return canter.Loss(mean, weight=rows) from a canter.Objective."
        )
    return count


def collated(batch: Any, count: int, certain: bool = True) -> MicroBatch:
    """The batch that `count` rows of a data set were collated into. Unless `certain`, it may be a short last one."""
    if rows(batch) == count:
        return MicroBatch(batch)
    sizes = _possible_rows(batch, whole=True) or []
    tables = [tensor for tensor in nested.tensors(batch) if tensor.dim() > 1]
    if count in sizes or (tables and all(tensor.shape[1] == count for tensor in tables)):
        return MicroBatch(batch, count)
    # Shapes that agree on another number show that the collate function has dropped or added rows.
    return MicroBatch(batch, count if certain and len(sizes) != 1 else None)


def _possible_rows(value: Any, whole: bool = False) -> list[int] | None:
    """The numbers of rows that all of `value` agrees with. None if it agrees with any."""
    if isinstance(value, Tensor):
        return [value.shape[0]] if value.dim() else None
    if isinstance(value, (int, float, str)):
        return None
    if isinstance(value, PackedSequence):
        return [int(value.batch_sizes[0])]
    if hasattr(value, "num_graphs"):
        return [value.num_graphs]
    fields = nested.children(value)
    if fields is None:
        return None
    common = None
    for sizes in map(_possible_rows, fields):
        if sizes is not None:
            common = sizes if common is None else [size for size in common if size in sizes]
    if whole or type(value) not in (tuple, list):
        return common
    # Inside a batch, a list may have an item for each row, as a detector's images do, or hold several arrays.
    if common is None or any(isinstance(item, Mapping) for item in value):
        return [len(value)]
    return common if len(value) in common else [len(value), *common]

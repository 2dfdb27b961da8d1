"""Lays a model's outputs end to end, in little more memory than the result takes."""

import math
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core import nested

_GROWTH = 8  # a buffer that is too small grows by at least one part in this many


def host_copy(tensor: Tensor, narrow: torch.dtype | None) -> Tensor:
    """A view would keep alive all that it is a view of. `narrow` is autocast's type, which becomes float32."""
    return tensor.detach().to("cpu", _dtype(tensor, narrow), copy=True)


def _dtype(tensor: Tensor, narrow: torch.dtype | None) -> torch.dtype:
    return torch.float32 if tensor.dtype == narrow else tensor.dtype


class _Column:
    """One leaf of every output. Tensors that have a row for each of the batch's go straight into the result."""

    def __init__(self, first: Any, outputs: "Outputs") -> None:
        self.outputs, self.parts, self.filled = outputs, list[Any](), 0
        self.is_regular = (
            type(first) is Tensor and first.layout == torch.strided and first.dim() > 0 and first.numel() > 0
        )
        if self.is_regular:
            self.row, self.dtype = first.shape[1:], _dtype(first, outputs.narrow)
            self.row_bytes = math.prod(self.row) * self.dtype.itemsize
            self.is_regular = len(first) == outputs.sizes[0]
        if self.is_regular:
            self.memory = np.empty(max(outputs.rows, 1) * self.row_bytes, np.uint8)
            self._view_memory()

    def _view_memory(self) -> None:
        self.buffer = torch.from_numpy(self.memory).view(self.dtype).view(-1, *self.row)

    def _resize(self, rows: int) -> None:
        """NumPy has the system move a large block's pages, where torch would copy them."""
        del self.buffer
        self.memory.resize(rows * self.row_bytes, refcheck=False)
        self._view_memory()

    def add(self, leaf: Any, rows: int) -> None:
        if self.is_regular and not self._fits(leaf, rows):
            self.parts, self.is_regular = self.by_batch(), False
            del self.buffer, self.memory
        if not self.is_regular:
            self.parts.append(host_copy(leaf, self.outputs.narrow) if isinstance(leaf, Tensor) else leaf)
            return
        start, self.filled, places = self.filled, self.filled + rows, self.outputs.places
        if self.filled > len(self.buffer):
            self._resize(self.filled + self.filled // _GROWTH)
        if places is None:
            self.buffer[start : self.filled] = leaf.detach()
        else:
            self.buffer[places[start : self.filled]] = leaf.detach().to("cpu", self.dtype)

    def _fits(self, leaf: Any, rows: int) -> bool:
        places = self.outputs.places
        if not isinstance(leaf, Tensor) or (places is not None and self.filled + rows > len(places)):
            return False
        was_squeezed = rows == 1 and leaf.shape == self.row
        return (leaf.shape == (rows, *self.row) or was_squeezed) and _dtype(leaf, self.outputs.narrow) == self.dtype

    def by_batch(self) -> list[Any]:
        if not self.is_regular:
            return self.parts
        places, sizes = self.outputs.places, self.outputs.sizes
        filled = self.buffer[: self.filled].clone() if places is None else self.buffer[places[: self.filled]]
        return list(filled.split([size for size, end in zip(sizes, accumulate(sizes)) if end <= self.filled]))

    def joined(self) -> Any:
        order = self.outputs.order
        if not self.is_regular or (order is not None and len(order) != self.filled):
            return nested.join(self.by_batch(), self.outputs.sizes, order)
        self._resize(self.filled)
        return self.buffer


class Outputs:
    def __init__(self, rows: int, order: Tensor | None, narrow: torch.dtype | None) -> None:
        """`rows` are expected, or 0 if that is unknown. `order` puts them back in the data's order."""
        self.rows, self.order, self.narrow = rows, order, narrow
        self.places = None if order is None else order.argsort()  # where each row goes, as it comes
        self.sizes: list[int] = []
        self.nesting: Any = None
        self.columns: list[_Column] | None = None  # None once whole outputs are kept, since their nesting varies
        self.whole: list[Any] = []

    def add(self, rows: int, output: Any) -> None:
        leaves = nested.leaves(output)
        self.sizes.append(rows)
        if len(self.sizes) == 1 and not _may_list_rows(output, rows):
            self.nesting, self.columns = nested.apply(lambda _: 0, output), [_Column(leaf, self) for leaf in leaves]
        if self.columns is not None and len(leaves) != len(self.columns):
            by_batch = zip(*(column.by_batch() for column in self.columns))
            self.whole, self.columns = [nested.refill(self.nesting, each) for each in by_batch], None
        if self.columns is None:
            self.whole.append(nested.on_tensors(lambda tensor: host_copy(tensor, self.narrow), output))
        for column, leaf in zip(self.columns or (), leaves):
            column.add(leaf, rows)

    def joined(self) -> Any:
        if self.columns is None:
            return nested.join(self.whole, self.sizes, self.order)
        columns, self.columns = self.columns, None  # they refer back to this, which would keep the result alive
        return nested.refill(self.nesting, [column.joined() for column in columns])


def _may_list_rows(output: Any, rows: int) -> bool:
    """Whether it holds a list that may have an item for each row, as a detector's output has."""
    if isinstance(output, list) and (len(output) == rows or not nested.tensors(output)):
        return True
    return not isinstance(output, Tensor) and any(_may_list_rows(item, rows) for item in nested.children(output) or ())

"""Rows as bytes, and back. Each leaf of a row has a column: its bytes end to end, and what form each row's have."""

import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from canter.core import nested
from canter.data.collate import is_numbers
from canter.data.columns import as_tensor, unmasked

Form = tuple[str, str, tuple[int, ...]]  # the kind of object, its type of number, and its shape
Runs = list[tuple[Form, int]]  # each form, and for how many rows in a row it holds


def split(row: Any, leaves: list[Any]) -> Any:
    """Adds the row's leaves to the list, and returns its nesting, with None for each."""
    if isinstance(row, Mapping):
        return {key: split(item, leaves) for key, item in row.items()}
    if isinstance(row, tuple) or (isinstance(row, list) and not is_numbers(row) and not _is_words(row)):
        return _like(row, [split(item, leaves) for item in row])
    leaves.append(row)
    return None


def _like(container: Any, items: list[Any]) -> Any:
    if hasattr(container, "_fields"):
        return type(container)(*items)
    return items if type(container) is list else tuple(items)


def _is_words(leaf: Any) -> bool:
    return isinstance(leaf, list) and bool(leaf) and all(isinstance(item, str) for item in leaf)


def _fill(nesting: Any, leaves: Any) -> Any:
    if isinstance(nesting, dict):
        return {key: _fill(item, leaves) for key, item in nesting.items()}
    return next(leaves) if nesting is None else _like(nesting, [_fill(item, leaves) for item in nesting])


def _in_tuples(nesting: Any) -> Any:
    """As a batch of such rows has it. Among arrays, a list would be one."""
    if isinstance(nesting, dict):
        return {key: _in_tuples(item) for key, item in nesting.items()}
    return nesting and _like(tuple(nesting) if type(nesting) is list else nesting, list(map(_in_tuples, nesting)))


def _encode(leaf: Any) -> tuple[Form, bytes]:
    if isinstance(leaf, (str, PathLike)) or _is_words(leaf):
        text = json.dumps(leaf, default=fspath).encode()
        return ("text", "uint8", (len(text),)), text
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
        kind, tensor = "tensor", leaf.detach().cpu()
    elif isinstance(leaf, (np.ndarray, np.generic, list, int, float)) and np.asarray(leaf).dtype.kind in "biufc":
        array = np.asarray(unmasked(leaf, "A row"))
        kind = "array" if isinstance(leaf, (np.ndarray, np.generic)) else "plain"
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    else:
        raise TypeError(f"A cache holds tensors, arrays, numbers and text, but a row has a {type(leaf).__name__}.")
    raw = tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    return (kind, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)), raw


@dataclass
class Chunk:
    """Some rows in a row. Both lists have an item for each column."""

    rows: int
    forms: list[Runs]
    data: list[bytes]

    @staticmethod
    def of(rows: Mapping[int, Any], nesting: Any) -> "Chunk":
        """`rows` are by their numbers."""
        encoded = []
        for number, row in rows.items():
            leaves: list[Any] = []
            if split(_in_order(row, nesting), leaves) != nesting:
                raise ValueError(
                    f"Rows in a cache must have the same parts, but row {number} is {nested.sketch(row)}, unlike the "
                    "first. A tensor, or a list of numbers or words, may differ in length: stack a list of tensors."
                )
            encoded.append(list(map(_encode, leaves)))
        columns = list(zip(*encoded))
        forms = [extended([], [(form, 1) for form, _ in column]) for column in columns]
        return Chunk(len(rows), forms, [b"".join(raw for _, raw in column) for column in columns])

    def checksum(self) -> int:
        return zlib.crc32(b"".join([repr(self.forms).encode(), *self.data]))


def _in_order(row: Any, nesting: Any) -> Any:
    """Its dicts have their keys in the order of the first row's."""
    if isinstance(row, Mapping) and isinstance(nesting, dict) and row.keys() == nesting.keys():
        return {key: _in_order(row[key], item) for key, item in nesting.items()}
    if type(row) is type(nesting) and isinstance(row, (tuple, list)) and len(row) == len(nesting):
        return _like(row, list(map(_in_order, row, nesting)))
    return row


def extended(runs: Runs, more: Runs) -> Runs:
    for form, count in more:
        if runs and runs[-1][0] == form:
            count += runs.pop()[1]
        runs.append((form, count))
    return runs


class Column:
    def __init__(self, data: np.ndarray, runs: Runs) -> None:
        self.data, self.forms = data, list(dict.fromkeys(form for form, _ in runs))
        self.sizes = [math.prod(shape) * getattr(torch, dtype).itemsize for _, dtype, shape in self.forms]  # in bytes
        self.is_even = len(self.forms) == 1
        if not self.is_even:
            numbers = {form: at for at, form in enumerate(self.forms)}
            self.form_of_row = np.repeat([numbers[form] for form, _ in runs], [count for _, count in runs])
            self.starts = np.cumsum([0, *np.array(self.sizes)[self.form_of_row]])

    def whole(self, rows: int) -> Tensor | None:
        """As one array, if it is one."""
        (kind, dtype, shape), size = self.forms[0], self.sizes[0]
        if not self.is_even or kind == "text" or not size:
            return None
        return as_tensor(self.data).view(getattr(torch, dtype)).view(rows, *shape)

    def row(self, number: int) -> Any:
        at = 0 if self.is_even else self.form_of_row[number]
        (kind, dtype, shape), size = self.forms[at], self.sizes[at]
        start = number * size if self.is_even else self.starts[number]
        raw = np.array(self.data[start : start + size])  # a copy, which a collate function may write to
        if kind == "text":
            return json.loads(raw.tobytes())
        element = getattr(torch, dtype)
        tensor = torch.from_numpy(raw).view(element) if size else torch.empty(0, dtype=element)
        tensor = tensor.view(shape)
        return tensor if kind == "tensor" else tensor.numpy()[()] if kind == "array" else tensor.tolist()


class CachedRows(Dataset[Any]):
    def __init__(self, nesting: Any, columns: list[Column], rows: int) -> None:
        self.nesting, self.columns, self.rows = nesting, columns, rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, number: int) -> Any:
        return _fill(self.nesting, (column.row(number) for column in self.columns))

    def arrays(self) -> Any:
        """The same rows as arrays, or None if they differ in form or hold text."""
        wholes = [column.whole(self.rows) for column in self.columns]
        return None if any(each is None for each in wholes) else _fill(_in_tuples(self.nesting), iter(wholes))

"""Short descriptions of data, to notice when a run is given other data than it began with."""

import zlib
from collections.abc import Mapping
from numbers import Real
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core import nested
from canter.data.columns import headings_of, is_array
from canter.private.eager import hugging_face_checksum

_ITEM_BYTES = 64  # what a Python object counts for in a budget
_DEPTH = 5
_BLOCK = 1 << 22


def _crc(value: Any, crc: int) -> int:
    if isinstance(value, Tensor):
        dense = value.detach().cpu().to_dense().contiguous()
        return zlib.crc32(
            dense.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data, crc
        )
    if is_array(value):
        array = np.ascontiguousarray(value.toarray() if hasattr(value, "toarray") else value)
        return of_batch(array.tolist(), crc) if array.dtype.kind in "OT" else zlib.crc32(array.tobytes(), crc)
    plain = isinstance(value, (str, bytes, int, float, PurePath))
    return zlib.crc32((repr(value) if plain else type(value).__name__).encode(), crc)


def of_batch(batch: Any, crc: int = 0) -> int:
    for leaf in nested.leaves(batch):
        crc = _crc(leaf, crc)
    return crc


def _of_array(array: Any, budget: int, crc: int) -> int:
    """All rows if they fit the budget; else evenly spaced ones."""
    if isinstance(array, Tensor) and array.layout != torch.strided:
        array = array.to_sparse_coo().coalesce()
        return _of_array(array.values(), budget, _of_array(array.indices().t(), budget, crc))
    row_bytes = max(1, np.prod(array.shape[1:], dtype=int) * 4)
    stride = max(1, -(-row_bytes * array.shape[0] // budget))
    span = stride * max(1, _BLOCK // row_bytes)
    for start in range(0, array.shape[0], span):
        crc = _crc(array[start : start + span : stride], crc)
    return crc


def of_arrays(arrays: list[Any], budget: int) -> str:
    crc = 0
    for array in arrays:
        crc = _of_array(array, budget, crc)
    return f"{', '.join('×'.join(map(str, array.shape)) for array in arrays)}, checksum {crc:08x}"


def of_dataset(dataset: Any, budget: int) -> str:
    """Its kind, its length, and the per-row arrays, tables and lists that it holds. No row is fetched."""
    crc = _of_contents(dataset, len(dataset), budget, 0, _DEPTH)
    return f"{type(dataset).__name__} of {len(dataset)}, checksum {crc:08x}"


def is_opaque(dataset: Any) -> bool:
    return not _of_contents(dataset, len(dataset), 1, 0, _DEPTH)


def _of_contents(value: Any, rows: int, budget: int, crc: int, depth: int) -> int:
    """What has an entry for each row counts, or more, as a table that the rows are picked from has."""
    if (headings := headings_of(value)) is not None:
        columns = [part for _, part in value.items()] if hasattr(value, "iloc") else [value[name] for name in headings]
        for column in columns if value.shape[0] >= rows else ():
            crc = _of_contents(column, rows, budget, crc, depth)
        return crc
    if is_array(value):
        if hasattr(value, "tocsr"):
            value = value.tocsr()
        elif hasattr(value, "to_numpy"):  # a column of a table
            value = np.asarray(value)
        objects = getattr(getattr(value, "dtype", None), "kind", "") == "O"
        budget = max(1, budget * 4 // _ITEM_BYTES) if objects else budget
        return _of_array(value, budget, crc) if value.shape and value.shape[0] >= rows else crc
    if isinstance(value, (list, tuple, range)) and (
        len(value) == rows or (len(value) > rows and isinstance(value, list))
    ):
        return _of_items(value, budget, crc)
    if isinstance(checksum := hugging_face_checksum(value), str):
        return _crc(checksum, crc)
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, Mapping):  # such as a tokenizer's result
        parts = [part for key, part in value.items() if isinstance(key, str)] if len(value) <= 64 else []
    elif hasattr(value, "__getitem__") and hasattr(value, "__len__") and hasattr(value, "__dict__"):
        parts, rows = [*vars(value).values(), *getattr(value, "datasets", ())], len(value)
    else:
        return crc
    for part in parts if depth else ():
        crc = _of_contents(part, rows, budget, crc, depth - 1)
    return crc


def _of_items(items: Any, budget: int, crc: int) -> int:
    """All of a list's items if they fit the budget; else evenly spaced ones."""
    size = sum(getattr(leaf, "nbytes", 0) + 4 * _ITEM_BYTES for leaf in nested.leaves(items[0])) if items else 0
    return of_batch(list(items[:: max(1, size * len(items) // budget)]), crc)


def of_sampler(loader: Any) -> dict[str, str]:
    """Which rows a loader's sampler draws from, if it holds them: two folds of one data set differ only in this."""
    batcher = getattr(loader, "batch_sampler", None)
    sampler = getattr(batcher, "sampler", batcher) if batcher is not None else getattr(loader, "sampler", None)
    held = [sampler, *getattr(sampler, "__dict__", {}).values()]
    crc = 0
    for value in held:
        if value is getattr(loader, "dataset", None) or not isinstance(value, (list, tuple, range, np.ndarray, Tensor)):
            continue
        numbers = _flat_numbers(value)
        if numbers.size and numbers.dtype.kind in "biu":
            crc = _crc(np.sort(numbers.astype(np.int64)), crc)  # a sampler may shuffle its own list in place
        elif numbers.size and numbers.dtype.kind == "f":
            crc = _crc(numbers.astype(np.float64), crc)
    return {"data.sampler": f"checksum {crc:08x}"} if crc else {}


def _flat_numbers(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", torch.float64 if value.is_floating_point() else torch.int64).flatten().numpy()
    if isinstance(value, np.ndarray):
        return value.ravel()
    is_flat = len(value) > 0 and isinstance(value[0], Real)
    leaves = list(value) if is_flat else nested.leaves(list(value))
    return np.array(leaves if set(map(type, leaves)) <= {int, float, np.int32, np.int64, np.float64} else [])

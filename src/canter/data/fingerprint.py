"""Short descriptions of data, to notice when a run is given other data than it began with."""

import zlib
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter import nested
from canter.data.columns import is_array

_SAMPLED_ITEMS = 4096
_BLOCK = 1 << 22


def _crc(value: Any, crc: int) -> int:
    if isinstance(value, Tensor):
        dense = value.detach().cpu().to_dense().contiguous()
        return zlib.crc32(
            dense.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data, crc
        )
    if is_array(value) and (array := np.ascontiguousarray(value)).dtype.kind in "biufc":
        return zlib.crc32(array.tobytes(), crc)
    plain = isinstance(value, (str, bytes, int, float, PurePath))
    return zlib.crc32((repr(value) if plain else type(value).__name__).encode(), crc)


def of_batch(batch: Any, crc: int = 0) -> int:
    for leaf in nested.leaves(batch):
        crc = _crc(leaf, crc)
    return crc


def _of_array(array: Any, budget: int, crc: int) -> int:
    """All rows if they fit the budget; else evenly spaced ones."""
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
    """Its kind, its length, and the per-row arrays and lists that it holds. No row is fetched."""
    return (
        f"{type(dataset).__name__} of {len(dataset)}, checksum {_of_contents(dataset, len(dataset), budget, 0, 4):08x}"
    )


def is_opaque(dataset: Any) -> bool:
    return not _of_contents(dataset, len(dataset), 1, 0, 4)


def _of_contents(value: Any, rows: int, budget: int, crc: int, depth: int) -> int:
    if is_array(value):
        return _of_array(value, budget, crc) if value.shape[:1] == (rows,) else crc
    if isinstance(value, (list, tuple, range)) and len(value) == rows:
        return of_batch(list(value[:: max(1, rows // _SAMPLED_ITEMS)]), crc)
    if hasattr(value, "_fingerprint"):  # a Hugging Face dataset
        return _crc(value._fingerprint, crc)
    if depth and isinstance(value, tuple):
        parts: Sequence[Any] = value
    elif depth and hasattr(value, "__getitem__") and hasattr(value, "__len__") and hasattr(value, "__dict__"):
        parts, rows = [*vars(value).values(), *getattr(value, "datasets", ())], len(value)
    else:
        return crc
    for part in parts:
        crc = _of_contents(part, rows, budget, crc, depth - 1)
    return crc

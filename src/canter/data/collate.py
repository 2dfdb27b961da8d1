"""Turns a list of rows into a batch."""

from collections.abc import Mapping
from functools import reduce
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from canter.data.columns import unmasked


def collate(rows: list[Any], pad: Any = None) -> Any:
    """As torch's default, except that a list of numbers is a vector, and that sequences can be padded."""
    first = rows[0]
    if isinstance(first, Mapping):
        if odd := next((row for row in rows if row.keys() != first.keys()), None):
            raise ValueError(f"Rows differ in their keys: {list(first)} and {list(odd)}.")
        return {key: collate([row[key] for row in rows], _pad_for(pad, key)) for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and not is_numbers(first)):
        fields = [collate(list(field), _pad_for(pad, at)) for at, field in enumerate(zip(*rows, strict=True))]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if not isinstance(first, (Tensor, np.ndarray, list)):
        return default_collate(rows) if isinstance(first, (Number, np.generic)) and not isinstance(first, str) else rows
    if _are_like_arrays(rows) and _holds((stacked := _stacked(rows)).dtype, pad):
        return stacked
    items = [row if isinstance(row, Tensor) else torch.from_numpy(np.array(unmasked(row, "A row"))) for row in rows]
    if any(item.dtype != items[0].dtype for item in items) or not _holds(items[0].dtype, pad):
        kinds = [item.dtype for item in items if item.numel()] or [items[0].dtype]  # an empty list has no type
        dtype = reduce(torch.promote_types, kinds)
        dtype = dtype if _holds(dtype, pad) else torch.promote_types(dtype, torch.tensor(pad).dtype)
        items = [item.to(dtype) for item in items]
    other = next((item.shape for item in items if item.shape != items[0].shape), None)
    if other is None:
        return default_collate(items)
    if other[1:] != items[0].shape[1:]:
        raise ValueError(f"Rows differ in shape: {tuple(items[0].shape)} and {tuple(other)}. Resize them to one.")
    if pad is None:
        raise ValueError(
            f"Rows differ in shape: {tuple(items[0].shape)} and {tuple(other)}. "
            "Pad them with canter.Batches(rows, size, pad=0), or give it a collate function."
        )
    return pad_sequence(items, batch_first=True, padding_value=pad)


def as_torch_does(rows: Any) -> Any:
    """What `default_collate` gives. That makes a tensor of each NumPy row, which takes several times as long."""
    if all(type(row) is tuple and len(row) == len(rows[0]) for row in rows):
        return [as_torch_does(field) for field in zip(*rows)]
    return _stacked(rows) if _are_like_arrays(rows) else default_collate(rows)


def _are_like_arrays(rows: Any) -> bool:
    first = rows[0]
    if type(first) is not np.ndarray or first.dtype.kind not in "biuf" or not first.dtype.isnative:
        return False
    return all(type(row) is np.ndarray and row.shape == first.shape and row.dtype == first.dtype for row in rows)


def _stacked(rows: Any) -> Tensor:
    return torch.from_numpy(np.array(rows, order="C"))


def _holds(dtype: torch.dtype, pad: Any) -> bool:
    """Whether this type can hold the padding, as bytes cannot hold -100."""
    if not isinstance(pad, (int, float)) or dtype.is_floating_point or dtype.is_complex:
        return True
    least, greatest = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return least <= pad <= greatest and pad == int(pad)


def is_numbers(values: list[Any]) -> bool:
    if values and isinstance(values[0], list):
        return all(isinstance(value, list) for value in values) and is_numbers(values[0])
    return not values or isinstance(values[0], Number)


def _pad_for(pad: Any, key: Any) -> Any:
    return pad.get(key) if isinstance(pad, Mapping) else pad[key] if isinstance(pad, (tuple, list)) else pad

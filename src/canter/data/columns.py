"""Arrays as users hold them, gathered a batch at a time and never copied whole on the host."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter import nested

_WIDENED = (torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint32, torch.uint64)


@dataclass(frozen=True)
class Placement:
    """Where batches go, and the model's floating type."""

    device: torch.device
    dtype: torch.dtype | None

    def dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        return (self.dtype or dtype) if dtype.is_floating_point else torch.int64 if dtype in _WIDENED else dtype

    def put(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            dtype = self.dtype_for(leaf.dtype)
            if leaf.device == self.device:
                return leaf if leaf.dtype == dtype else leaf.to(dtype)
            if leaf.is_cpu and self.device.type == "cuda" and not leaf.is_sparse:
                return leaf.pin_memory().to(self.device, non_blocking=True).to(dtype)  # the host runs ahead
            return leaf.to(self.device, dtype)
        if is_array(leaf):
            array = np.asarray(leaf)
            return self.put(_tensor(array)) if array.dtype.kind in "biufc" else leaf
        return leaf.to(self.device) if hasattr(leaf, "to") else leaf


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def holds_arrays(data: Any) -> bool:
    return is_array(data) or isinstance(data, (tuple, Mapping))


def _viewable(array: np.ndarray) -> bool:
    return array.dtype.isnative and all(step >= 0 and step % array.itemsize == 0 for step in array.strides)


def _tensor(array: np.ndarray) -> Tensor:
    if not _viewable(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory, which is only ever read here
        return torch.from_numpy(array)


class _Frame:
    """A pandas frame whose columns lie apart in memory."""

    def __init__(self, columns: list[np.ndarray]) -> None:
        self.columns, self.shape = columns, (len(columns[0]), len(columns))

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.stack([column[index] for column in self.columns], 1)


def _numbers(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "isna") and values.ndim == 1 and values.dtype.kind != "f" and values.isna().any():
        raise ValueError(f"{name} has missing values. Fill them or drop those rows.")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths. Use canter.Batches(rows, size, pad=0).") from error
    if array.dtype.kind == "O" and all(isinstance(v, (int, float, np.number, np.bool_)) for v in array.flat):
        array = np.array(array.tolist())
    if array.dtype.kind not in "biufc":
        example = next((v for v in array.flat if not isinstance(v, (int, float))), "")
        raise ValueError(
            f"{name} holds text or other objects (such as {example!r:.60}). "
            "Encode it as numbers, as pandas.get_dummies or .cat.codes does."
        )
    return array


def _column(values: Any, name: str) -> Any:
    if hasattr(values, "columns") and hasattr(values, "iloc"):
        parts = [_numbers(part, f"Column {label!r} of {name}") for label, part in values.items()]
        if not parts:
            raise ValueError(f"{name} has no columns.")
        whole = values.iloc[:2].to_numpy()
        if not np.may_share_memory(whole, parts[0]):
            return _Frame(parts)
    if isinstance(values, list) and values and isinstance(values[0], Tensor):
        raise ValueError(
            f"{name} is a list of tensors. Stack them, or make rows: canter.Batches(list(zip(x, y)), size, pad=0)."
        )
    array = values.detach() if isinstance(values, Tensor) else _numbers(values, name)
    if not array.ndim:
        raise ValueError(f"{name} is a single value, not an array of rows.")
    return _tensor(array) if isinstance(array, np.ndarray) and _viewable(array) else array


class Columns:
    """One array, or tuples and dicts of them, with the same number of rows."""

    def __init__(self, data: Any, placement: Placement, precut: bool = False) -> None:
        self.placement = placement
        given: dict[str, Any] = {}
        self.layout = self._find(data, "data", given)
        self.arrays = [_column(values, name) for name, values in given.items()]
        if not self.arrays:
            raise ValueError("The data is empty: it has no arrays.")
        lead = [tuple(array.shape[: 1 + precut]) for array in self.arrays]
        if len(set(lead)) > 1 or len(lead[0]) != 1 + precut:
            found = ", ".join(f"{name} has {' × '.join(map(str, sizes))}" for name, sizes in zip(given, lead))
            raise ValueError(f"The arrays must have the same length{' as steps × batch' * precut}, but {found}.")
        _check_indexes({name: values.index for name, values in given.items() if _labelled(values)})
        self.headings = {name: list(v.columns) for name, v in given.items() if hasattr(v, "iloc") and v.ndim == 2}
        self.cut = lead[0][1] if precut else None
        if precut:
            self.arrays = [array.reshape(-1, *array.shape[2:]) for array in self.arrays]
        self.flat = type(self.layout) is tuple and not any(self.layout)
        self.host = self.arrays
        self.row_bytes = max(1, sum(array[:1].nbytes for array in self.arrays))

    def _find(self, data: Any, name: str, given: dict[str, Any]) -> Any:
        if isinstance(data, Mapping):
            return {key: self._find(item, f"{name}[{key!r}]", given) for key, item in data.items()}
        if isinstance(data, tuple):
            items = [self._find(item, f"{name}[{index}]", given) for index, item in enumerate(data)]
            return type(data)(*items) if hasattr(data, "_fields") else tuple(items)
        given[name] = data
        return None

    def __len__(self) -> int:
        return self.arrays[0].shape[0]

    @property
    def resident(self) -> bool:
        """Whether every array is a tensor on the model's device, where a compiled step can gather from it."""
        return all(isinstance(array, Tensor) and array.device == self.placement.device for array in self.arrays)

    @property
    def starts_with_floats(self) -> bool:
        return self.placement.put(self.host[0][:1]).is_floating_point()

    def keep_on_device(self) -> None:
        """Move the arrays to a GPU if they take under a quarter of its memory."""
        device = self.placement.device
        if device.type == "cuda":
            size = self.row_bytes * len(self)
            if size < min(
                torch.cuda.get_device_properties(device).total_memory / 4, torch.cuda.mem_get_info(device)[0] / 2
            ):
                self.arrays = [(a if isinstance(a, Tensor) else _tensor(a[:])).to(device) for a in self.arrays]

    def gather(self, index: Tensor, arrays: list[Any] | None = None) -> Any:
        """The batch of these rows. The compiled step calls this too, with its own stand-ins for the arrays."""
        parts = [_rows(array, index) for array in arrays or self.arrays]
        return self.batch(map(self.placement.put, parts))

    def batch(self, parts: Iterable[Tensor]) -> Any:
        return tuple(parts) if self.flat else nested.refill(self.layout, parts)

    def label_range(self) -> tuple[float, float] | None:
        """The least and greatest target, if each row has just one."""
        if (
            not isinstance(self.layout, tuple)
            or self.layout[-1] is not None
            or self.host[-1].shape[1:] not in ((), (1,))
        ):
            return None
        labels = self.host[-1][:]
        if isinstance(labels, Tensor) and (labels.is_complex() or labels.dtype in _WIDENED[3:]):
            return None
        return labels.min().item(), labels.max().item()


def _rows(array: Any, index: Tensor) -> Any:
    if isinstance(array, Tensor):
        return array.index_select(0, index if index.device == array.device else index.to(array.device))
    return np.ascontiguousarray(array[index.numpy()])


def _labelled(values: Any) -> bool:
    """Whether it has a pandas index that says more than each row's position."""
    return hasattr(values, "iloc") and not values.index.equals(sys.modules["pandas"].RangeIndex(len(values)))


def _check_indexes(indexes: dict[str, Any]) -> None:
    """Rows pair by position. If two pandas indexes pair them otherwise, one of the two was not meant."""
    names = list(indexes)
    for name in names[1:]:
        first, other = indexes[names[0]], indexes[name]
        if not first.equals(other) and first.sort_values().equals(other.sort_values()):
            raise ValueError(
                f"{names[0]} and {name} have the same pandas index in different orders. "
                "Align them with y.loc[x.index], or pair them by position with y.to_numpy()."
            )

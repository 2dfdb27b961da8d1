"""Arrays as users hold them, gathered a batch at a time and never copied whole on the host."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import TensorDataset

from canter.core import batches, devices, nested

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # torch can convert these, and little else
_WIDENED = (torch.int8, torch.int16, torch.int32, *_UNSIGNED)
_SEQUENCES = (np.ndarray, list, tuple, Tensor)
_BLOCK = 1 << 21  # bytes
_MOST_LABELS = 1 << 24  # beyond this, a target's range is not worked out ahead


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
            if leaf.dtype == torch.uint64 and (leaf.to(dtype) < 0).any():
                raise ValueError("The data has a uint64 of 2**63 or more, which torch's int64 cannot hold.")
            if leaf.device == self.device:
                return leaf if leaf.dtype == dtype else leaf.to(dtype)
            return devices.send(leaf, self.device, dtype)
        if is_array(leaf):
            array = leaf.toarray() if _is_scipy(leaf) else np.asarray(unmasked(leaf, "A batch"))
            return self.put(as_tensor(array)) if array.dtype.kind in "biufc" else leaf
        return leaf.to(self.device) if hasattr(leaf, "to") else leaf

    def put_for_good(self, array: Any) -> Tensor:
        """By blocks, so that the host holds no copy of it all. Whole numbers are widened as they are gathered."""
        rows, whole = max(1, _BLOCK // max(1, _row_bytes(array))), None
        for start in range(0, array.shape[0], rows):
            block = array[start : start + rows]
            block = block if isinstance(block, Tensor) else as_tensor(block)
            block = self.on_host().put(block) if block.is_floating_point() or block.dtype in _UNSIGNED else block
            whole = block.new_empty(array.shape, device=self.device) if whole is None else whole
            whole[start : start + rows] = block
        return torch.empty(array.shape, device=self.device) if whole is None else whole

    def on_host(self) -> "Placement":
        return Placement(devices.CPU, self.dtype)

    def put_batch(self, batch: Any) -> Any:
        """One that the user's code has made."""
        if self.device.type == "cpu":
            return nested.apply(self.put, batch)
        target = batch.get("labels") if isinstance(batch, Mapping) else batches.target_of(batch)

        def put(leaf: Any) -> Any:
            if isinstance(leaf, PackedSequence):  # torch wants its batch sizes on the host
                indices = (each if each is None else self.put(each) for each in leaf[2:])
                return PackedSequence(self.put(leaf.data), leaf.batch_sizes, *indices)
            if isinstance(leaf, Tensor) and leaf.dtype == torch.int32 and leaf is not target:  # as GPU kernels may need
                return leaf if leaf.device == self.device else devices.send(leaf, self.device, leaf.dtype)
            return self.put(leaf)

        return nested.apply(put, batch, whole=(Tensor, PackedSequence))


def is_array(value: Any) -> bool:
    is_dense = hasattr(value, "__array__") and (hasattr(value, "shape") or hasattr(value, "null_count"))
    return is_dense or _is_scipy(value)


def _is_scipy(value: Any) -> bool:
    return type(value).__module__.startswith("scipy.sparse")


def headings_of(value: Any) -> list[Any] | None:
    """The names of the columns of a pandas, polars or Arrow table."""
    if not is_array(value) or not hasattr(value, "columns"):
        return None
    return list(value.column_names if hasattr(value, "column_names") else value.columns)


def unmasked(values: Any, name: str) -> Any:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked values. Fill them with .filled(value), or drop those rows.")
    return values


def label_range(labels: Any) -> tuple[float, float] | None:
    """The least and greatest of an array's values, unless it is too large or of a kind that holds no labels."""
    if not isinstance(labels, (Tensor, np.ndarray)) or not 0 < math.prod(labels.shape) <= _MOST_LABELS:
        return None
    labels = labels.detach() if isinstance(labels, Tensor) else as_tensor(labels)
    if labels.is_complex() or labels.layout != torch.strided:
        return None
    least, greatest = (labels.long() if labels.dtype in _UNSIGNED else labels).aminmax()
    return least.item(), greatest.item()


def holds_arrays(data: Any) -> bool:
    return is_array(data) or isinstance(data, (tuple, Mapping))


def _viewable(array: np.ndarray) -> bool:
    return array.dtype.isnative and all(step >= 0 and step % array.itemsize == 0 for step in array.strides)


def as_tensor(array: np.ndarray) -> Tensor:
    if not _viewable(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory, which is only ever read here
        return torch.from_numpy(array)


class _Frame:
    """A table whose columns lie apart in memory."""

    def __init__(self, columns: list[np.ndarray]) -> None:
        self.columns, self.shape = columns, (len(columns[0]), len(columns))

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.stack([column[index] for column in self.columns], 1)


class _Sparse:
    """A SciPy matrix. Only the rows of a batch are made dense."""

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.shape = matrix.tocsr(), matrix.shape

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.matrix[index].toarray()


class _Vectors:
    """A column in which each value is an array."""

    def __init__(self, values: np.ndarray, name: str) -> None:
        shapes = {np.shape(unmasked(value, name)) for value in values}
        if len(shapes) > 1:
            raise ValueError(f"{name} has rows of different lengths. Use canter.Batches(rows, size, pad=0).")
        self.values, self.shape = values, (len(values), *shapes.pop())
        self.dtype = np.result_type(*{as_numbers(value, name).dtype for value in values})

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.array([np.asarray(value) for value in self.values[index]], self.dtype)


def _lacks_values(values: Any) -> bool:
    """pandas marks a missing float as NaN, which is found when the loss is."""
    if hasattr(values, "isna"):
        return values.ndim == 1 and values.dtype.kind != "f" and values.isna().any()
    missing = getattr(values, "null_count", 0)  # polars and Arrow
    return bool(missing() if callable(missing) else missing)


def as_numbers(values: Any, name: str, vectors: bool = False) -> Any:
    if _lacks_values(values):
        raise ValueError(f"{name} has missing values. Fill them or drop those rows.")
    if isinstance(values, list) and values and isinstance(values[0], np.ma.MaskedArray):
        values = [unmasked(row, name) for row in values]
    try:
        array = np.asarray(unmasked(values, name))
    except ValueError as error:
        if isinstance(values, np.ma.MaskedArray):
            raise
        raise ValueError(f"{name} has rows of different lengths. Use canter.Batches(rows, size, pad=0).") from error
    if array.dtype.kind == "O" and all(isinstance(v, (int, float, np.number, np.bool_)) for v in array.flat):
        array = np.array(array.tolist())
    if vectors and array.dtype.kind == "O" and array.ndim == 1 and all(isinstance(v, _SEQUENCES) for v in array):
        return _Vectors(array, name)
    if array.dtype.kind not in "biufc":
        example = next((v for v in array.flat if not isinstance(v, (int, float))), "")
        raise ValueError(
            f"{name} holds text or other objects (such as {example!r:.60}). "
            "Encode it as numbers, as pandas.get_dummies or .cat.codes does."
        )
    return array


def _column(values: Any, name: str) -> Any:
    if _is_scipy(values):
        return _Sparse(values)
    if (headings := headings_of(values)) is not None:
        is_pandas = hasattr(values, "iloc")
        named = values.items() if is_pandas else ((label, values[label]) for label in headings)
        parts = [as_numbers(part, f"Column {label!r} of {name}") for label, part in named]
        if not parts:
            raise ValueError(f"{name} has no columns.")
        if not is_pandas or not np.may_share_memory(values.iloc[:2].to_numpy(), parts[0]):
            return _Frame(parts)
    if isinstance(values, list) and values and isinstance(values[0], Tensor):
        raise ValueError(
            f"{name} is a list of tensors. Stack them, or make rows: canter.Batches(list(zip(x, y)), size, pad=0)."
        )
    array = values.detach() if isinstance(values, Tensor) else as_numbers(values, name, vectors=True)
    if not array.shape:
        raise ValueError(f"{name} is a single value, not an array of rows.")
    array = as_tensor(array) if isinstance(array, np.ndarray) and _viewable(array) else array
    if isinstance(array, Tensor) and array.layout != torch.strided:
        return array.to_sparse_coo().coalesce()  # the one sparse layout from which rows can be picked
    return array.cpu().numpy() if isinstance(array, Tensor) and array.dtype in _UNSIGNED else array


class Columns:
    """One array, or tuples and dicts of them, with the same number of rows."""

    def __init__(self, data: Any, placement: Placement, precut: bool = False) -> None:
        self.placement, self.data = placement, data
        self._read(precut)

    def refresh(self) -> None:
        """Between epochs, a `TensorDataset` may have been given other tensors."""
        if isinstance(self.data, TensorDataset) and self.data.tensors is not self.given:
            self._read(precut=False)
            self.keep_on_device()

    def _read(self, precut: bool) -> None:
        self.given = self.data.tensors if isinstance(self.data, TensorDataset) else self.data
        data = tuple(self.given) if isinstance(self.data, TensorDataset) else self.given
        given: dict[str, Any] = {}
        self.structure = self._find(data, "data", given)
        self.arrays = [_column(values, name) for name, values in given.items()]
        if not self.arrays:
            raise ValueError("The data is empty: it has no arrays.")
        lead = [tuple(array.shape[: 1 + precut]) for array in self.arrays]
        if len(set(lead)) > 1 or len(lead[0]) != 1 + precut:
            found = ", ".join(f"{name} has {' × '.join(map(str, sizes))}" for name, sizes in zip(given, lead))
            raise ValueError(f"The arrays must have the same length{' as steps × batch' * precut}, but {found}.")
        check_indexes({name: values.index for name, values in given.items() if hasattr(values, "iloc")})
        # A lone input is named as the first of a tuple, so that `predict` and `fit` agree.
        places = {name: name if isinstance(data, tuple) else name.replace("data", "data[0]", 1) for name in given}
        self.headings = {places[name]: heads for name, values in given.items() if (heads := headings_of(values))}
        self.cut = lead[0][1] if precut else None
        if precut:
            self.arrays = [array.reshape(-1, *array.shape[2:]) for array in self.arrays]
        self.flat = type(self.structure) is tuple and not any(self.structure)
        self.host = self.arrays
        self.row_bytes = max(1, sum(_row_bytes(array) for array in self.arrays))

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
        return all(isinstance(a, Tensor) and a.device == self.placement.device and not a.is_sparse for a in self.arrays)

    def keep_on_device(self) -> None:
        """Move the arrays to a GPU that has room for them. Floats go in the model's type."""
        device = self.placement.device
        if device.type != "cpu" and devices.has_room_for(self.row_bytes * len(self), device):
            stays = [isinstance(a, Tensor) and (a.is_sparse or a.device == device) for a in self.arrays]
            self.arrays = [a if stay else self.placement.put_for_good(a) for a, stay in zip(self.arrays, stays)]

    def gather(self, index: Tensor, arrays: list[Any] | None = None) -> Any:
        """The batch of these rows. The compiled step calls this too, with its own stand-ins for the arrays."""
        parts = [_rows(array, index) for array in arrays or self.arrays]
        return self.batch(map(self.placement.put, parts))

    def batch(self, parts: Iterable[Tensor]) -> Any:
        return tuple(parts) if self.flat else nested.refill(self.structure, parts)

    def label_range(self) -> tuple[float, float] | None:
        ends_in_target = isinstance(self.structure, tuple) and self.structure[-1] is None
        if not ends_in_target:
            return None
        target = self.host[-1]
        return label_range(target[:] if isinstance(target, _Frame) and target.shape[1] == 1 else target)


def _row_bytes(array: Any) -> int:
    return math.prod(array.shape[1:]) * (array.element_size() if isinstance(array, Tensor) else array[:1].itemsize)


def _rows(array: Any, index: Tensor) -> Any:
    if isinstance(array, Tensor):
        return array.index_select(0, index if index.device == array.device else index.to(array.device))
    return np.ascontiguousarray(array[index.cpu().numpy()])


def check_indexes(indexes: dict[str, Any]) -> None:
    """Rows pair by position. If two pandas indexes pair them otherwise, one of the two was not meant."""
    names = list(indexes)
    for name in names[1:]:
        first, other = indexes[names[0]], indexes[name]
        if not first.equals(other) and first.sort_values().equals(other.sort_values()):
            raise ValueError(
                f"{names[0]} and {name} have the same pandas index in different orders. "
                "Align them with y.loc[x.index], or pair them by position with y.to_numpy()."
            )


def first_table(rows: Any) -> Any:
    """The first part of the data that is a pandas frame or series, if any is."""
    parts = rows.values() if isinstance(rows, Mapping) else rows if isinstance(rows, tuple) else (rows,)
    return next((each for each in parts if hasattr(each, "iloc")), None)


def check_index_of(name: str, given: Any, rows: Any) -> None:
    """`given` has a value for each row of the data."""
    if hasattr(given, "iloc") and (table := first_table(rows)) is not None:
        check_indexes({"The data": table.index, name: given.index})

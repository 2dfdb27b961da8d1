"""Data on its way to a worker. Its large arrays travel apart, as NumPy's, which joblib shares and does not copy."""

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from canter.data.cache.identity import Identity
from canter.data.columns import as_tensor

LARGE = 1 << 18  # bytes
_IN_NUMPY = (
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32,
    torch.float64,
)  # fmt: skip


class Parcel:
    def __init__(self, content: Any, is_a_copy: bool = False) -> None:
        self.content = content
        # A worker gets a new copy for each run. In the sweep's own process, the data's generators are put back.
        self.rewind = Identity(None if is_a_copy else content, reads_arrays=False).remember_generators()
        self.packed: tuple[bytes, list[np.ndarray]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """It is packed once, so joblib sees the same arrays in every task."""
        if self.packed is None:
            file = io.BytesIO()
            packer = _Packer(file)
            packer.dump(self.content)
            self.packed = file.getvalue(), packer.arrays
        return _unpack, self.packed


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.arrays: list[np.ndarray] = []
        self.places: dict[int, tuple[int, Any]] = {}  # by id, with the object, which keeps that id its own

    def persistent_id(self, value: Any) -> tuple[int, bool] | None:
        is_tensor = type(value) is Tensor and value.is_cpu and value.layout == torch.strided and not value.requires_grad
        is_array = type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject
        if not ((is_tensor and value.dtype in _IN_NUMPY) or is_array) or value.nbytes <= LARGE:
            return None
        if id(value) not in self.places:
            self.places[id(value)] = len(self.arrays), value
            self.arrays.append(value.numpy() if is_tensor else value)
        return self.places[id(value)][0], is_tensor


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, arrays: list[np.ndarray]) -> None:
        super().__init__(io.BytesIO(packed))
        self.arrays = arrays

    def persistent_load(self, place: tuple[int, bool]) -> Any:
        array, is_tensor = self.arrays[place[0]], place[1]
        return as_tensor(array) if is_tensor else array


def _unpack(packed: bytes, arrays: list[np.ndarray]) -> Parcel:
    return Parcel(_Unpacker(packed, arrays).load(), is_a_copy=True)

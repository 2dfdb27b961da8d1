"""`Batches(subset=)`: some of the rows, picked by number and not copied."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.data.columns import check_index_of


def read(given: Any, data: Any, rows: int, name: str = "subset") -> Tensor:
    """Row numbers, from row numbers or from a boolean for each row."""
    index = np.asarray(given.cpu() if isinstance(given, Tensor) else given)
    if index.dtype == bool and index.shape == (rows,):
        check_index_of(name, given, data)
        index = np.flatnonzero(index)
    if not index.size:
        raise ValueError(f"{name} has no rows.")
    if index.dtype.kind not in "iu" or index.ndim != 1 or index.min() < 0 or index.max() >= rows:
        raise ValueError(f"{name} must be row numbers from 0 to {rows - 1}, or a boolean for each of the {rows} rows.")
    return torch.from_numpy(index.astype(np.int64))

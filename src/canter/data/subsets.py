"""`Batches(subset=)`: some of the rows, picked by number and not copied."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.data.columns import check_index_of, first_table


def read(given: Any, data: Any, rows: int, name: str = "subset") -> Tensor:
    """Row numbers, from row numbers or from a boolean for each row."""
    index = np.asarray(given.cpu() if isinstance(given, Tensor) else given)
    if index.dtype == bool and index.shape == (rows,):
        check_index_of(name, given, data)
        index = np.flatnonzero(index)
    table = first_table(data) if hasattr(given, "get_indexer") else None  # as a pandas Index has
    if table is not None and not np.array_equal(table.index, np.arange(rows)):
        raise ValueError(
            f"{name} is a pandas Index, but the data's index is not its row numbers. For the rows with those labels "
            "give data.index.isin(labels), and for row numbers an array."
        )
    if not index.size:
        raise ValueError(f"{name} has no rows.")
    if index.dtype.kind not in "iu" or index.ndim != 1 or index.min() < 0 or index.max() >= rows:
        raise ValueError(f"{name} must be row numbers from 0 to {rows - 1}, or a boolean for each of the {rows} rows.")
    return torch.from_numpy(index.astype(np.int64))

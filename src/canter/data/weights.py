"""`Batches(weights=)`, as users hold them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.data.columns import as_numbers, check_index_of


def read(given: Any, rows: Any, count: int) -> Tensor:
    """One float64 for each of the `count` rows, on the CPU."""
    if isinstance(given, Tensor):
        weights = given.detach().to("cpu", torch.float64)
    else:
        weights = torch.from_numpy(np.array(as_numbers(given, "weights"), np.float64))
    if weights.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"weights needs one number for each of the {count} rows, but has shape {tuple(weights.shape)}."
        )
    weights = weights.reshape(count).contiguous()
    for fault, found in (("is missing or not finite", ~weights.isfinite()), ("is negative", weights < 0)):
        if found.any():
            row = int(found.nonzero()[0])
            raise ValueError(f"The weight of row {row} {fault} ({weights[row]:g}). weights must be 0 or more.")
    if count and not weights.any():
        raise ValueError("All the weights are zero, so no row would count.")
    check_index_of("weights", given, rows)
    return weights

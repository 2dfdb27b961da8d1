"""Which sizes of a batch vary. What has been seen is saved with the run, so a resumed one builds the same graphs."""

from typing import Any

from torch import Tensor

_ODD_STEPS = 64  # short batches run eagerly until there have been this many, and they are over a 16th of all


def varying(memory: dict[str, Any], tensors: list[Tensor], batches: int) -> list[list[int]] | None:
    """For each tensor, the dimensions to treat as symbolic. None if this batch should run eagerly."""
    shapes = [list(tensor.shape) for tensor in tensors]
    usual = memory.setdefault("shapes", shapes)
    if list(map(len, shapes)) != list(map(len, usual)):
        return [[] for _ in shapes]
    dims = memory.setdefault("varying", [[] for _ in shapes])
    if shapes == usual and not any(dims):
        return dims
    for known, shape, first in zip(dims, shapes, usual):
        known[:] = [dim for dim in range(1, len(shape)) if dim in known or shape[dim] != first[dim]]
    odd = [shape[:1] != first[:1] for shape, first in zip(shapes, usual)]
    if any(odd):
        memory["odd"] = memory.get("odd", 0) + 1
        if memory["odd"] < max(_ODD_STEPS, batches / 16):
            return None
        dims = [[0, *known] if differs else known for known, differs in zip(dims, odd)]
    # torch treats a size of 1 apart, since it broadcasts.
    return None if any(shape[dim] < 2 for known, shape in zip(dims, shapes) for dim in known) else dims


def fixed(tensor: Tensor, varying: list[int]) -> tuple[int, ...]:
    """Its shape, with -1 for each size that varies."""
    return tuple(-1 if dim in varying else size for dim, size in enumerate(tensor.shape))

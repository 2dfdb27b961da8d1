"""Which sizes of a batch vary. What has been seen is saved with the run, so a resumed one builds the same graphs."""

from typing import Any

from torch import Tensor

from canter.core import nested
from canter.core.batches import MicroBatch
from canter.core.errors import CompileError
from canter.data.rows import Arrays
from canter.data.source import Source

_ODD_STEPS = 64  # short batches run eagerly until there have been this many, and they are over a 16th of all
_MOST_GRAPHS = 12


def is_plain_arrays(source: Source) -> bool:
    """Whether its batches are rows of arrays as they stand, with no code of the user's in between."""
    return isinstance(source, Arrays) and source.transform is None


def batches_to_see(source: Source) -> int:
    """Before a first graph is built. Had their sizes varied, one for a single size would have been built in vain."""
    return 1 if is_plain_arrays(source) else 4


def note(memory: dict[str, Any], tensors: list[Tensor], first_dim: int = 1) -> list[list[int]] | None:
    """For each tensor, the dimensions from `first_dim` on that have varied. None for a batch of another kind."""
    shapes = [[] if tensor.is_nested else list(tensor.shape) for tensor in tensors]
    usual = memory.setdefault("shapes", shapes)
    if list(map(len, shapes)) != list(map(len, usual)):
        return None
    dims = memory.setdefault("varying", [[] for _ in shapes])
    for known, shape, first in zip(dims, shapes, usual) if shapes != usual else ():
        known[:] = [dim for dim in range(first_dim, len(shape)) if dim in known or shape[dim] != first[dim]]
    return dims


def varying(memory: dict[str, Any], micro_batch: MicroBatch, batches: int) -> list[list[int]] | None:
    """For each tensor, the dimensions to treat as symbolic. None if this batch should run eagerly."""
    dims = _varying(memory, micro_batch.data_tensors(), batches)
    return dims if dims is None or micro_batch.carry is None else dims + [[] for _ in nested.tensors(micro_batch.carry)]


def _varying(memory: dict[str, Any], tensors: list[Tensor], batches: int) -> list[list[int]] | None:
    dims = note(memory, tensors)
    if dims is None:
        return [[] for _ in tensors]
    odd = [list(tensor.shape[:1]) != first[:1] for tensor, first in zip(tensors, memory["shapes"])]
    if any(odd):
        memory["odd"] = memory.get("odd", 0) + 1
        if memory["odd"] < max(_ODD_STEPS, batches / 16):
            return None
        dims = [[0, *known] if differs else known for known, differs in zip(dims, odd)]
    return dims if can_be_symbolic(tensors, dims) else None


def can_be_symbolic(tensors: list[Tensor], dims: list[list[int]]) -> bool:
    """torch treats a size of 1 apart, since it broadcasts."""
    return all(tensor.shape[dim] > 1 for known, tensor in zip(dims, tensors) for dim in known)


def first_met(
    memory: dict[str, Any], name: str, dims: list[list[int]] | None, tensors: list[Tensor]
) -> list[list[int]]:
    """Sizes steer the rewrites and the compiler, so a graph is always built for those at which the run first met it."""
    met = memory.setdefault("graphs", {})
    name += f" {[fixed(tensor, each) for tensor, each in zip(tensors, dims or [[] for _ in tensors])]}"
    if name not in met and len(met) >= _MOST_GRAPHS:
        raise CompileError(f"the model or its settings changed often enough to need over {_MOST_GRAPHS} graphs")
    return met.setdefault(name, [list(tensor.shape) for tensor in tensors])


def fixed(tensor: Tensor, varying: list[int]) -> tuple[int, ...]:
    """Its shape, with -1 for each size that varies."""
    return tuple(-1 if dim in varying else size for dim, size in enumerate(tensor.shape))

"""Sums in a graph."""

from typing import Any

import torch
from torch import Tensor


def checksum(grads: list[Tensor]) -> Any:
    """A number that is finite if all the gradients are."""
    return sum(grad.sum(dtype=torch.promote_types(grad.dtype, torch.float32)) for grad in grads)

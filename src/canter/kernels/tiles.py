"""A matrix product as multiply-and-sum over several rows at once.

The compiler puts the rows' sums in one loop, so they stay in registers and share each load. That is as fast as a
library on matrices that fit the cache, with no call, no packing, and any layout for the left one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.kernels.processor import LANES
from canter.private.inductor import computed_once

_HEIGHTS = (8, 7, 6, 5, 4)


def height(rows: int) -> int:
    """How many rows to take at once, or 0 if no such number divides them."""
    return rows if rows <= _HEIGHTS[0] else next((each for each in _HEIGHTS if rows % each == 0), 0)


def product(a: Tensor, b: Tensor, terms: int = 1) -> Tensor:
    """`a @ b` for operands that lie in memory, summed over this many dimensions."""
    at = -1 - terms
    rows = a.shape[at]
    if not height(rows):
        whole = F.pad(a, (0, 0) * terms + (0, -rows % _HEIGHTS[0]))
        return product(computed_once(whole), b, terms)[..., :rows, :]
    blocks = a.unflatten(at, (-1, height(rows))).unsqueeze(-1).unbind(at - 1)
    sums = torch.cat([(row * b.unsqueeze(at - 1)).sum(tuple(range(at, -1))) for row in blocks], -1)
    return sums.view(*sums.shape[:-2], rows, -1)


def _cycles(a: Tensor, b: Tensor) -> float:
    """Roughly, with vectors along the rows of `b`. Transposing takes a cycle for each element."""
    return a.numel() * -(-b.shape[-1] // LANES) * 0.6 + (b.stride(-1) != 1) * b.numel()


def oriented(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, whichever way round is fastest."""
    results = a.numel() // a.shape[-1] * b.shape[-1]
    straight, turned = _cycles(a, b), _cycles(b.mT, a.mT) + results
    dots = results * (a.shape[-1] / LANES * 0.6 + 12) if a.stride(-1) == b.stride(-2) == 1 else float("inf")
    if dots < min(straight, turned):
        return product(_stored(a), _stored(b)).contiguous()
    if straight <= turned:
        return product(_stored(a), _stored(b.contiguous())).contiguous()
    return computed_once(product(_stored(b.mT), _stored(a.mT.contiguous())).mT.contiguous())


def _stored(tensor: Tensor) -> Tensor:
    return computed_once(tensor if tensor.mT.is_contiguous() else tensor.contiguous())

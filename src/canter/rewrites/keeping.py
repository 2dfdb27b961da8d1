"""Layers that need help to stay channels-last in eager steps. A mix of layouts takes several times as long."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _is_last(x: Tensor) -> bool:
    return x.dim() in (3, 4) and x.stride(1) == 1 and not x.is_contiguous()


def _batch_norm(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch knows the layout only in four dimensions."""
    return F.batch_norm(x.unsqueeze(2), *args, **kwargs).squeeze(2) if x.dim() == 3 and _is_last(x) else NotImplemented


def _group_norm(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch's channels-last kernel is imprecise far from zero, and crashes if its input needs no gradient."""
    if not _is_last(x):
        return NotImplemented
    return F.group_norm(x.contiguous(), *args, **kwargs).movedim(1, -1).contiguous().movedim(-1, 1)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Any:
    """Over all positions. It is the gradient of torch's own that has the other layout."""
    dims = list(dim) if isinstance(dim, (tuple, list)) else [dim]
    if others or not _is_last(x) or sorted(d % x.dim() if type(d) is int else 0 for d in dims) != [*range(2, x.dim())]:
        return NotImplemented
    mean = x.movedim(1, -1).mean([*range(1, x.dim() - 1)])
    return mean.view(*mean.shape, *[1] * len(dims)).clone() if keepdim else mean


def _pool(dims: tuple[int, ...], x: Tensor, output_size: Any) -> Any:
    whole = output_size == 1 or (isinstance(output_size, (tuple, list)) and list(output_size) == [1] * len(dims))
    return _mean(x, dims, True) if whole and x.dim() == 2 + len(dims) else NotImplemented


REWRITES: dict[Any, Any] = {
    F.batch_norm: _batch_norm,
    F.group_norm: _group_norm,
    F.adaptive_avg_pool1d: partial(_pool, (2,)),
    F.adaptive_avg_pool2d: partial(_pool, (2, 3)),
    Tensor.mean: _mean,
    torch.mean: _mean,
}

"""Layers that, in eager steps, would leave channels-last. Their neighbours would then take several times as long."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _is_last(x: Tensor) -> bool:
    return x.dim() in (3, 4) and x.stride(1) == 1 and not x.is_contiguous()


def _as_image(norm: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch knows the layout only in four dimensions."""
    return norm(x.unsqueeze(2), *args, **kwargs).squeeze(2) if x.dim() == 3 and _is_last(x) else NotImplemented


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
    F.batch_norm: partial(_as_image, F.batch_norm),
    F.group_norm: partial(_as_image, F.group_norm),
    F.adaptive_avg_pool1d: partial(_pool, (2,)),
    F.adaptive_avg_pool2d: partial(_pool, (2, 3)),
    Tensor.mean: _mean,
    torch.mean: _mean,
}

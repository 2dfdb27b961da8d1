"""BatchNorm on channels-last images, with its sums taken for all channels at once.

The compiler would give each thread some of the channels, and so have every thread fetch every row.
"""

from typing import Any

import torch
from torch import Tensor, float32

from canter.private.dispatch import TRACED_BATCH_NORM
from canter.private.inductor import computed_once
from canter.private.tracing import size_hint

_LARGE = 1 << 18


def _suits(x: Tensor, training: bool) -> bool:
    dense = x.is_cpu and x.dim() > 2 and x.dtype == float32 and size_hint(x.stride(1)) == 1
    return training and dense and size_hint(x.numel()) >= _LARGE


def _by_row(x: Tensor) -> Tensor:
    return computed_once(x.sum(-2).contiguous()).flatten(0, -2)


def forward(
    x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float, eps: float
) -> Any:
    if not _suits(x, training):
        return NotImplemented
    x = x.movedim(1, -1)
    width, count = x.shape[-2], x.numel() // x.shape[-1]
    offsets = x - x[..., :1, :]  # from a value of its own row, so that a large mean costs no precision
    sums, squares = _by_row(offsets), _by_row(offsets * offsets)
    means = computed_once(x[..., 0, :].flatten(0, -2) + sums / width)
    mean = means.mean(0)
    spread = (squares - sums * sums / width + width * (means - mean).square()).sum(0)
    scale = computed_once((spread / count + eps).rsqrt())
    for running, value in ((running_mean, mean), (running_var, spread / (count - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + value * momentum)
    y = (x - mean) * (scale if weight is None else computed_once(scale * weight))
    return (y if bias is None else y + bias).movedim(-1, 1), mean, scale


def backward(
    grad: Tensor, x: Tensor, weight: Any, running_mean: Any, running_var: Any, mean: Tensor, scale: Tensor,
    training: bool, eps: float, wanted: list[bool],
) -> Any:  # fmt: skip
    if not _suits(x, training):
        return NotImplemented
    grad, centred, count = grad.movedim(1, -1), x.movedim(1, -1) - mean, x.numel() // x.shape[1]
    d_bias, d_weight = _by_row(grad).sum(0), _by_row(grad * centred).sum(0) * scale
    d_x = (grad - d_bias / count - centred * computed_once(d_weight * scale / count)).movedim(-1, 1)
    d_x = d_x * (scale if weight is None else scale * weight).view(-1, *[1] * (x.dim() - 2))
    return tuple(value if on else None for value, on in zip((d_x, d_weight, d_bias), wanted))


TABLE = {
    torch.ops.aten.native_batch_norm.default: forward,
    TRACED_BATCH_NORM: forward,
    torch.ops.aten.native_batch_norm_backward.default: backward,
}

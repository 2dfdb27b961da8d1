"""BatchNorm on channels-last images, with its sums taken in two stages.

The compiler would give each thread some of the channels, and so have every thread fetch every row. torch's own kernel
adds all the rows up one by one, which is imprecise far from zero.
"""

from typing import Any

import torch
from torch import Tensor, float32

from canter.private import tracing
from canter.private.dispatch import TRACED_BATCH_NORM
from canter.private.inductor import computed_once
from canter.private.tracing import size_hint

aten = torch.ops.aten
_LARGE = 1 << 18  # elements
_MANY = 1 << 12  # values of one channel


def _suits(x: Tensor, training: bool) -> bool:
    if not (training and x.is_cpu and x.dim() > 2 and x.dtype == float32 and size_hint(x.stride(1)) == 1):
        return False
    return size_hint(x.numel()) >= (_LARGE if tracing.is_native() else _MANY * size_hint(x.shape[1]))


def _by_row(x: Tensor) -> Tensor:
    return computed_once(x.sum(-2).contiguous()).flatten(0, -2)


def _as_table(x: Tensor) -> Tensor:
    """For torch's kernels: with each place in an image's row as channels of its own, their sums are short."""
    return x.reshape(-1, x.shape[-2] * x.shape[-1])


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """For each of some equal parts of the values, by channel: the mean, and the variance."""
    if not tracing.is_native():
        means, variances = aten.batch_norm_update_stats(_as_table(x), None, None, 0.0)
        return means.view(x.shape[-2:]), variances.view(x.shape[-2:])
    offsets = x - x[..., :1, :]  # from a value of its own row, so that a large mean costs no precision
    shifts, squares = _by_row(offsets) / x.shape[-2], _by_row(offsets * offsets) / x.shape[-2]
    return computed_once(x[..., 0, :].flatten(0, -2) + shifts), squares - shifts * shifts


def forward(
    x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float, eps: float
) -> Any:
    if not _suits(x, training):
        return NotImplemented
    count, (means, variances) = x.numel() // x.shape[1], _parts(x.movedim(1, -1))
    mean = means.mean(0)
    variance = (variances + (means - mean).square()).mean(0)
    scale = computed_once((variance + eps).rsqrt())
    for running, value in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + value * momentum)
    if not tracing.is_native():  # given the statistics, torch's kernel is precise, and makes one pass
        return aten.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0], mean, scale
    y = (x.movedim(1, -1) - mean) * (scale if weight is None else computed_once(scale * weight))
    return (y if bias is None else y + bias).movedim(-1, 1), mean, scale


def backward(
    grad: Tensor, x: Tensor, weight: Any, running_mean: Any, running_var: Any, mean: Tensor, scale: Tensor,
    training: bool, eps: float, wanted: list[bool],
) -> Any:  # fmt: skip
    if not _suits(x, training):
        return NotImplemented
    grad, x, count = grad.movedim(1, -1), x.movedim(1, -1), x.numel() // x.shape[1]
    gain = scale if weight is None else scale * weight
    if tracing.is_native():
        d_bias, d_weight = _by_row(grad).sum(0), _by_row(grad * (x - mean)).sum(0) * scale
        d_x = (grad - d_bias / count - (x - mean) * computed_once(d_weight * scale / count)) * gain
    else:
        means, scales = mean.repeat(x.shape[-2]), scale.repeat(x.shape[-2])
        _, *sums = aten.native_batch_norm_backward(
            _as_table(grad),
            _as_table(x),
            torch.ones_like(scales),
            None,
            None,
            means,
            scales,
            True,
            eps,
            [False, True, True],
        )
        d_weight, d_bias = (each.view(x.shape[-2:]).sum(0) for each in sums)
        slope = d_weight * scale * gain / -count
        offset = d_bias * gain / -count - mean * slope
        d_x = torch.addcmul(torch.addcmul(offset, x, slope), grad, gain)
    return tuple(value if on else None for value, on in zip((d_x.movedim(-1, 1), d_weight, d_bias), wanted))


TABLE = {
    aten.native_batch_norm.default: forward,
    TRACED_BATCH_NORM: forward,
    aten.native_batch_norm_backward.default: backward,
}

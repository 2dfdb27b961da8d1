"""A depthwise convolution of channels-last images, as a sum of shifted copies, each scaled by channel.

That is a few operations for each element, in loops that the compiler vectorises and fuses with their neighbours.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.private.inductor import computed_once
from canter.private.tracing import is_channels_last

aten = torch.ops.aten
_WIDEST = 9  # places in the window


def _suits(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, transposed: bool, groups: int) -> bool:
    if not (x.dim() == 4 and x.is_cpu and x.dtype == torch.float32 and is_channels_last(x)) or transposed:
        return False
    is_depthwise = groups == x.shape[1] == weight.shape[0] > 1 and weight[0].numel() <= _WIDEST
    is_dense = max(*stride, *dilation) == 1 and padding[0] < weight.shape[2] and padding[-1] < weight.shape[3]
    return is_depthwise and is_dense and all(isinstance(size, int) for size in x.shape)


def _shifted(x: Tensor, weight: Tensor, above: int, left: int) -> list[Tensor]:
    """For each place in the window, what lies there for every output. The channels come last."""
    x = computed_once(F.pad(x.movedim(1, -1), (0, 0, left, left, above, above)).contiguous())
    height, width = weight.shape[2:]
    rows, columns = x.shape[1] - height + 1, x.shape[2] - width + 1
    return [x[:, i : i + rows, j : j + columns] for i in range(height) for j in range(width)]


def _weighted_sum(shifted: list[Tensor], weight: Tensor) -> Tensor:
    first, *rest = map(torch.mul, shifted, computed_once(weight.flatten(1).t().contiguous()))
    return sum(rest, first)


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _: Any,
    groups: int,
) -> Any:
    if not _suits(x, weight, stride, padding, dilation, transposed, groups):
        return NotImplemented
    y = _weighted_sum(_shifted(x, weight, padding[0], padding[-1]), weight)
    return computed_once((y if bias is None else y + bias).contiguous()).movedim(-1, 1)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias_size: Any, stride: Any, padding: Any, dilation: Any, transposed: bool,
    _: Any, groups: int, wanted: list[bool],
) -> Any:  # fmt: skip
    if not _suits(x, weight, stride, padding, dilation, transposed, groups):
        return NotImplemented
    # One padded copy of the gradient serves both: each input meets the outputs that its window reached.
    around = _shifted(grad, weight, weight.shape[2] - 1 - padding[0], weight.shape[3] - 1 - padding[-1])[::-1]
    d_x = computed_once(_weighted_sum(around, weight).contiguous()).movedim(-1, 1)
    by_row = torch.stack([(each * x.movedim(1, -1)).sum(2) for each in around], 2)
    d_weight, d_bias = by_row.sum((0, 1)).t().reshape(weight.shape), grad.sum((0, 2, 3))
    return tuple(value if on else None for value, on in zip((d_x, d_weight, d_bias), wanted))


TABLE = {aten.convolution.default: forward, aten.convolution_backward.default: backward}

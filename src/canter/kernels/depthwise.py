"""A depthwise convolution of channels-last images, as a sum of shifted copies, each scaled by channel.

That is a few operations for each element, in loops that the compiler vectorises and fuses with their neighbours.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.kernels.convolution import Convolution, as_table
from canter.private.inductor import computed_once
from canter.private.tracing import is_channels_last

_WIDEST = 9  # places in the window


def _suits(conv: Convolution) -> bool:
    x, weight, (above, left) = conv.x, conv.weight, conv.padding
    if not is_channels_last(x):
        return False
    is_depthwise = conv.groups == x.shape[1] == weight.shape[0] > 1 and weight[0].numel() <= _WIDEST
    return is_depthwise and conv.stride == (1, 1) and above < weight.shape[2] and left < weight.shape[3]


def _shifted(x: Tensor, weight: Tensor, above: int, left: int) -> list[Tensor]:
    """For each place in the window, what lies there for every output. The channels come last."""
    x = computed_once(F.pad(x.movedim(1, -1), (0, 0, left, left, above, above)).contiguous())
    height, width = weight.shape[2:]
    rows, columns = x.shape[1] - height + 1, x.shape[2] - width + 1
    return [x[:, i : i + rows, j : j + columns] for i in range(height) for j in range(width)]


def _weighted_sum(shifted: list[Tensor], weight: Tensor) -> Tensor:
    first, *rest = map(torch.mul, shifted, computed_once(weight.flatten(1).t().contiguous()))
    return sum(rest, first)


def forward(conv: Convolution, bias: Any) -> Tensor:
    y = _weighted_sum(_shifted(conv.x, conv.weight, *conv.padding), conv.weight)
    return computed_once((y if bias is None else y + bias).contiguous()).movedim(-1, 1)


def backward(conv: Convolution, grad: Tensor, wanted: list[bool]) -> Any:
    x, weight, (above, left) = conv.x, conv.weight, conv.padding
    # One padded copy of the gradient serves both: each input meets the outputs that its window reached.
    around = _shifted(grad, weight, weight.shape[2] - 1 - above, weight.shape[3] - 1 - left)[::-1]
    d_x = computed_once(_weighted_sum(around, weight).contiguous()).movedim(-1, 1)
    by_row = torch.stack([(each * x.movedim(1, -1)).sum(2) for each in around], 2)
    d_weight, d_bias = by_row.sum((0, 1)).t().reshape(weight.shape), grad.sum((0, 2, 3))
    return tuple(value if on else None for value, on in zip((d_x, d_weight, d_bias), wanted))


TABLE = as_table(_suits, forward, backward)

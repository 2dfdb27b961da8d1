"""A convolution of an image with few channels, as products of its patches. oneDNN is slow on those."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, float32

from canter.kernels import processor, tiles
from canter.private.inductor import computed_once
from canter.private.tracing import is_channels_last

_FEW, _WIDEST = 3, 7


def _suits(x: Tensor, weight: Tensor, dilation: list[int], transposed: bool, groups: int) -> bool:
    plain = x.dim() == 4 and x.is_cpu and x.dtype == float32 and groups == max(dilation) == 1 and not transposed
    if not (plain and all(isinstance(size, int) for size in x.shape) and x.numel() and is_channels_last(x)):
        return False
    narrow = x.shape[1] <= _FEW and weight.shape[3] <= _WIDEST
    return narrow and weight.shape[0] >= processor.LANES and processor.TILES_PAY


def _patches(x: Tensor, weight: Tensor, stride: list[int], padding: list[int]) -> Tensor:
    """By image, row and column; then by channel, and row and column of the window."""
    x = computed_once(F.pad(x, (padding[-1], padding[-1], padding[0], padding[0])).contiguous())
    return x.unfold(2, weight.shape[2], stride[0]).unfold(3, weight.shape[3], stride[-1]).movedim(1, 3)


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
    if not _suits(x, weight, dilation, transposed, groups):
        return NotImplemented
    patches = _patches(x, weight, stride, padding)
    if not tiles.height(patches.shape[2]):
        return NotImplemented
    y = tiles.product(patches, computed_once(weight.movedim(0, -1).contiguous()), 3)
    return (y if bias is None else y + bias).movedim(-1, 1)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias_size: Any, stride: Any, padding: Any, dilation: Any, transposed: bool,
    _: Any, groups: int, wanted: list[bool],
) -> Any:  # fmt: skip
    if wanted[0] or not _suits(x, weight, dilation, transposed, groups):
        return NotImplemented
    grad = computed_once(grad.movedim(1, -1).contiguous())
    by_image = tiles.product(_patches(x, weight, stride, padding).permute(0, 3, 4, 5, 1, 2), grad[:, None, None], 2)
    d_weight, d_bias = by_image.sum(0).movedim(-1, 0), computed_once(grad.sum((1, 2))).sum(0)
    return None, d_weight if wanted[1] else None, d_bias if wanted[2] else None


TABLE = {torch.ops.aten.convolution.default: forward, torch.ops.aten.convolution_backward.default: backward}

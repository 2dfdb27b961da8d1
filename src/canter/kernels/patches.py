"""A convolution of an image with few channels, as products of its patches. oneDNN is slow on those."""

from typing import Any

from torch import Tensor

from canter.kernels import processor, tiles
from canter.kernels.convolution import Convolution, as_table
from canter.private.inductor import computed_once
from canter.private.tracing import is_channels_last

_FEW, _WIDEST = 3, 7


def _suits(conv: Convolution) -> bool:
    x, weight = conv.x, conv.weight
    if not (conv.groups == 1 and x.numel() and is_channels_last(x)):
        return False
    narrow = x.shape[1] <= _FEW and weight.shape[3] <= _WIDEST
    return narrow and weight.shape[0] >= processor.LANES and processor.TILES_PAY


def _patches(conv: Convolution) -> Tensor:
    """By image, row and column; then by channel, and row and column of the window."""
    return conv.windows(computed_once(conv.padded().contiguous())).movedim(1, 3)


def forward(conv: Convolution, bias: Any) -> Any:
    patches = _patches(conv)
    if not tiles.height(patches.shape[2]):
        return NotImplemented
    y = tiles.product(patches, computed_once(conv.weight.movedim(0, -1).contiguous()), 3)
    return (y if bias is None else y + bias).movedim(-1, 1)


def backward(conv: Convolution, grad: Tensor, wanted: list[bool]) -> Any:
    if wanted[0]:
        return NotImplemented
    grad = computed_once(grad.movedim(1, -1).contiguous())
    by_image = tiles.product(_patches(conv).permute(0, 3, 4, 5, 1, 2), grad[:, None, None], 2)
    d_weight, d_bias = by_image.sum(0).movedim(-1, 0), computed_once(grad.sum((1, 2))).sum(0)
    return None, d_weight if wanted[1] else None, d_bias if wanted[2] else None


TABLE = as_table(_suits, forward, backward)

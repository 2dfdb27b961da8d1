"""A convolution with little arithmetic, as at batch 1, as one matrix product. oneDNN's set-up would take longer."""

from typing import Any

import torch
from torch import Tensor

from canter.kernels import stock
from canter.kernels.convolution import Convolution, as_table
from canter.private import tracing
from canter.private.inductor import computed_once
from canter.private.tracing import size_hint

aten = torch.ops.aten
SMALL = 1 << 18  # multiplications


def work(x: Tensor, weight: Tensor, padding: Any) -> int:
    """The multiplications of a convolution with a stride of 1. `padding` is as torch's functions take it."""
    places = size_hint(x.shape[0])
    for dim, (size, window) in enumerate(zip(x.shape[2:], weight.shape[2:])):
        if isinstance(padding, str):
            added = 0 if padding == "valid" else window - 1
        else:
            added = 2 * (padding if isinstance(padding, int) else padding[dim % len(padding)])
        places *= size_hint(size) + added - window + 1
    return places * weight.numel()


def _suits(conv: Convolution) -> bool:
    return conv.groups == 1 and conv.x.is_contiguous() and 0 < work(conv.x, conv.weight, conv.padding) < SMALL


def _patches(conv: Convolution) -> Tensor:
    """By channel and place in the window; then by image, row and column."""
    padded = computed_once(conv.padded()) if any(conv.padding) else conv.x
    return computed_once(conv.windows(padded).permute(1, 4, 5, 0, 2, 3).contiguous())


def _times(a: Tensor, b: Tensor) -> Tensor:
    is_thin = tracing.is_native() and 1 in (*a.shape, b.shape[1])  # such a product fuses with its neighbours
    return (a[:, :, None] * b).sum(1) if is_thin else a @ b


def forward(conv: Convolution, bias: Any) -> Tensor:
    weight, patches = conv.weight, _patches(conv)
    y = _times(weight.flatten(1), patches.view(weight[0].numel(), -1))
    y = y if bias is None else y + bias[:, None]
    return y.view(-1, *patches.shape[3:]).transpose(0, 1).contiguous()


def backward(conv: Convolution, grad: Tensor, wanted: list[bool]) -> Any:
    x, weight = conv.x, conv.weight
    rows, size = computed_once(grad.transpose(0, 1).flatten(1)), weight[0].numel()
    d_x = d_weight = None
    if wanted[0]:
        d_patches = _times(weight.flatten(1).t(), rows).view(size, len(x), -1).transpose(0, 1)
        if x.shape[2:] == weight.shape[2:] and not any(conv.padding):  # the one patch is the image
            d_x = d_patches.reshape(x.shape)
        else:
            fold = stock.FOLD if tracing.is_native() else aten.col2im
            d_x = fold(d_patches, x.shape[2:], weight.shape[2:], [1, 1], conv.padding, conv.stride)
    if wanted[1]:
        d_weight = _times(rows, _patches(conv).view(size, -1).t()).view(weight.shape)
    return d_x, d_weight, rows.sum(1) if wanted[2] else None


TABLE = as_table(_suits, forward, backward)

"""A convolution with little arithmetic, as at batch 1, as one matrix product. oneDNN's set-up would take longer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.kernels import stock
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
            places *= size_hint(size) - (window - 1) * (padding == "valid")
        else:
            places *= (
                size_hint(size)
                - window
                + 1
                + 2 * (padding if isinstance(padding, int) else padding[dim % len(padding)])
            )
    return places * weight.numel()


def _suits(x: Tensor, weight: Tensor, padding: Any, dilation: list[int], transposed: bool, groups: int) -> bool:
    if not (x.is_cpu and x.dim() == 4 and x.dtype == torch.float32 and all(isinstance(n, int) for n in x.shape)):
        return False
    return (
        groups == max(dilation) == 1 and not transposed and x.is_contiguous() and 0 < work(x, weight, padding) < SMALL
    )


def _pair(values: list[int]) -> list[int]:
    return [values[0], values[-1]]


def _patches(x: Tensor, weight: Tensor, stride: list[int], padding: list[int]) -> Tensor:
    """By channel and place in the window; then by image, row and column."""
    x = computed_once(F.pad(x, (padding[-1], padding[-1], padding[0], padding[0]))) if any(padding) else x
    windows = x.unfold(2, weight.shape[2], stride[0]).unfold(3, weight.shape[3], stride[-1])
    return computed_once(windows.permute(1, 4, 5, 0, 2, 3).contiguous())


def _times(a: Tensor, b: Tensor) -> Tensor:
    is_thin = tracing.is_native() and 1 in (*a.shape, b.shape[1])  # such a product fuses with its neighbours
    return (a[:, :, None] * b).sum(1) if is_thin else a @ b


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
    if not _suits(x, weight, padding, dilation, transposed, groups):
        return NotImplemented
    patches = _patches(x, weight, stride, padding)
    y = _times(weight.flatten(1), patches.view(weight[0].numel(), -1))
    y = y if bias is None else y + bias[:, None]
    return y.view(-1, *patches.shape[3:]).transpose(0, 1).contiguous()


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias_size: Any, stride: Any, padding: Any, dilation: Any, transposed: bool,
    _: Any, groups: int, wanted: list[bool],
) -> Any:  # fmt: skip
    if not _suits(x, weight, padding, dilation, transposed, groups):
        return NotImplemented
    rows, size = computed_once(grad.transpose(0, 1).flatten(1)), weight[0].numel()
    d_x = d_weight = None
    if wanted[0]:
        d_patches = _times(weight.flatten(1).t(), rows).view(size, len(x), -1).transpose(0, 1)
        if x.shape[2:] == weight.shape[2:] and not any(padding):  # the one patch is the image
            d_x = d_patches.reshape(x.shape)
        else:
            fold = stock.FOLD if tracing.is_native() else aten.col2im
            d_x = fold(d_patches, x.shape[2:], weight.shape[2:], [1, 1], _pair(padding), _pair(stride))
    if wanted[1]:
        d_weight = _times(rows, _patches(x, weight, stride, padding).view(size, -1).t()).view(weight.shape)
    return d_x, d_weight, rows.sum(1) if wanted[2] else None


TABLE = {aten.convolution.default: forward, aten.convolution_backward.default: backward}

"""Max pooling over windows that do not overlap. Its backward is then a comparison, with no scatter."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.private.inductor import computed_once
from canter.private.tracing import size_hint

_WIDEST = 16  # elements in a window


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, height: int, width: int) -> Tensor:
        rows, columns = x.shape[2] // height, x.shape[3] // width
        windows = x[:, :, : rows * height, : columns * width].permute(0, 2, 3, 1)
        best, *others = (windows[:, i::height, j::width] for i in range(height) for j in range(width))
        place = torch.zeros_like(best)
        for at, other in enumerate(others, 1):
            place = torch.where(other > best, at, place)  # as in torch, the first of equals gets the gradient
            best = torch.maximum(best, other)
        place, best = computed_once(place.contiguous()), computed_once(best.contiguous())
        ctx.spread = partial(_spread, place, height, width, x.shape[2] - rows * height, x.shape[3] - columns * width)
        return best.permute(0, 3, 1, 2).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.spread(grad.permute(0, 2, 3, 1)), None, None


def _spread(place: Tensor, height: int, width: int, spare_rows: int, spare_columns: int, grad: Tensor) -> Tensor:
    batch, rows, columns, channels = place.shape
    places = torch.arange(height * width, device=grad.device).to(place.dtype).view(height, 1, width, 1)
    grad = computed_once(grad.contiguous())
    spread = torch.where(place[:, :, None, :, None] == places, grad[:, :, None, :, None], 0)
    whole = computed_once(spread.contiguous()).view(batch, rows * height, columns * width, channels)
    if spare_rows or spare_columns:
        whole = torch.nn.functional.pad(whole, (0, 0, 0, spare_columns, 0, spare_rows))
    return whole.permute(0, 3, 1, 2)


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def max_pool2d(
    x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:  # fmt: skip
    window = _pair(kernel_size)
    tiles = _pair(stride or window) == window and _pair(padding) == (0, 0) and _pair(dilation) == (1, 1)
    if not tiles or ceil_mode or return_indices or x.dim() != 4 or window[0] * window[1] > _WIDEST:
        return NotImplemented
    is_channels_last = x.is_floating_point() and size_hint(x.stride(1)) == 1
    return _Pool.apply(x, *window) if is_channels_last else NotImplemented


def max_pool1d(x: Tensor, kernel_size: Any, stride: Any = None, *args: Any, **kwargs: Any) -> Any:
    if x.dim() != 3:
        return NotImplemented
    sizes = (1, _pair(kernel_size)[0]), (1, _pair(stride or kernel_size)[0])
    pooled = max_pool2d(x.unsqueeze(2), *sizes, *args, **kwargs)
    return pooled if pooled is NotImplemented else pooled.squeeze(2)


TABLE = {torch.nn.functional.max_pool2d: max_pool2d, torch.nn.functional.max_pool1d: max_pool1d}

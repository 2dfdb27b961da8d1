"""Convolutions run channels-last, which is the layout that oneDNN and cuDNN work in."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.core.errors import call_user
from canter.kernels.group_norm import group_norm
from canter.kernels.small_convolutions import SMALL, work
from canter.private import tracing
from canter.private.eager import write_count

_READS_LAYOUT = (Tensor.as_strided, torch.as_strided, Tensor.stride, Tensor.data_ptr, torch.view_as_complex)
_VIEWS = (Tensor.view, Tensor.view_as, Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten, Tensor.contiguous)


def _channels_last(x: Tensor) -> Tensor:
    """With one channel both layouts are the same memory, and only the stride of that dimension tells them apart."""
    if x.shape[1] == 1:
        return x.contiguous().squeeze(1).unsqueeze(3).permute(0, 3, 1, 2)
    return x.contiguous(memory_format=torch.channels_last)


def _repays_the_change(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, *_: Any, **__: Any
) -> bool:
    suits = x.dim() == weight.dim() and x.dtype != torch.float64 and (x.is_cpu or x.dim() == 4)
    return suits and not tracing.is_mapped() and work(x, weight, padding) >= SMALL


def _conv1d(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    """As a convolution of an image with one row."""
    stride, dilation = ((1, value if isinstance(value, int) else value[0]) for value in (stride, dilation))
    if not isinstance(padding, str):
        padding = (0, padding if isinstance(padding, int) else padding[0])
    wide = _channels_last(x.unsqueeze(2))
    return torch.conv2d(wide, weight.unsqueeze(2), bias, stride, padding, dilation, groups).squeeze(2)


class ChannelsLast:
    """If `allowed`, convolutions give channels-last outputs, and a `.view` that their layout forbids copies.

    That is safe unless the model reads strides, or writes through a view. `is_safe` says whether it did.
    """

    def __init__(self, allowed: bool = True) -> None:
        self.allowed = allowed
        self.changed = False  # some tensor now lies otherwise than it would in plain PyTorch
        self.reads_layout = False
        self.views: list[tuple[Tensor, int]] = []  # each with its count of writes

    def _changes(self, args: Any, kwargs: dict[str, Any]) -> bool:
        suits = self.allowed and len(args) > 1 and _repays_the_change(*args, **kwargs)
        self.changed |= suits
        return suits

    def conv2d(self, *args: Any, **kwargs: Any) -> Any:
        return (
            torch.conv2d(_channels_last(args[0]), *args[1:], **kwargs)
            if self._changes(args, kwargs)
            else NotImplemented
        )

    def conv1d(self, *args: Any, **kwargs: Any) -> Any:
        return _conv1d(*args, **kwargs) if self._changes(args, kwargs) else NotImplemented

    def group_norm(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.changed:
            return NotImplemented
        if tracing.is_native():
            return group_norm(x, *args, **kwargs)
        return call_user(F.group_norm, x.contiguous(), *args, **kwargs)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Any other function of the model's."""
        if func is F.batch_norm and args and args[0].dim() == 3 and not args[0].is_contiguous():
            # torch's result is contiguous, but a traced one keeps the layout of its input.
            if not self.allowed:
                return call_user(func, *args, **kwargs).contiguous()
            self.changed = True
        self.reads_layout |= func in _READS_LAYOUT
        if func not in _VIEWS or not self.changed or args[0].dim() < 2:
            return call_user(func, *args, **kwargs)
        if func is Tensor.view_as:
            func = Tensor.reshape_as
        elif func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        result = call_user(func, *args, **kwargs)
        self.views += [(tensor, write_count(tensor)) for tensor in (args[0], result)]
        return result

    def is_safe(self) -> bool:
        return not self.reads_layout and all(write_count(tensor) == count for tensor, count in self.views)

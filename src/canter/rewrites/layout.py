"""Convolutions run channels-last, which is the layout that oneDNN and cuDNN work in."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from canter.compiled import private

_LARGE = 1 << 18  # the multiplications from which a convolution repays the change
_READS_LAYOUT = (Tensor.as_strided, torch.as_strided, Tensor.stride, Tensor.data_ptr, torch.view_as_complex)
_VIEWS = (Tensor.view, Tensor.view_as, Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten, Tensor.contiguous)


def _channels_last(x: Tensor) -> Tensor:
    """With one channel both layouts are the same memory, and only the stride of that dimension tells them apart."""
    if x.shape[1] == 1:
        return x.contiguous().squeeze(1).unsqueeze(3).permute(0, 3, 1, 2)
    return x.contiguous(memory_format=torch.channels_last)


def _work(x: Tensor, weight: Tensor) -> int:
    """A convolution's multiplications, or 0 if its layout is best left alone."""
    suits = x.dim() == weight.dim() and x.dtype != torch.float64 and (x.is_cpu or x.dim() == 4)
    if not suits or private.is_mapped():
        return 0
    return private.size_hint(x.numel()) * weight.numel() // max(1, private.size_hint(x.shape[1]))


def _conv2d(x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    return torch.conv2d(_channels_last(x), weight, *args, **kwargs)


def _conv1d(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    stride, dilation = ((1, value if isinstance(value, int) else value[0]) for value in (stride, dilation))
    if not isinstance(padding, str):
        padding = (0, padding if isinstance(padding, int) else padding[0])
    wide = _channels_last(x.unsqueeze(2))
    return torch.conv2d(wide, weight.unsqueeze(2), bias, stride, padding, dilation, groups).squeeze(2)


_CONVOLUTIONS: dict[Any, Callable[..., Any]] = {torch.conv2d: _conv2d, torch.conv1d: _conv1d}


class Layouts(TorchFunctionMode):
    """While `active`, convolutions give channels-last outputs, and a `.view` that their layout forbids copies.

    That is safe unless the model reads strides, or writes through a view. `safe()` says whether it did.
    `more` are other rewrites, and `after` are some that apply only from the first such convolution on.
    """

    def __init__(self, active: bool, more: dict[Any, Any], after: dict[Any, Any]) -> None:
        super().__init__()
        self.active, self.more, self.after = active, more, after
        self.convolves = self.reads_layout = False
        self.views: list[tuple[Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rewrite = kwargs or {}, self.more.get(func) or (self.convolves and self.after.get(func))
        if func in _CONVOLUTIONS and len(args) > 1 and _work(args[0], args[1]) >= _LARGE:
            self.convolves, rewrite = True, _CONVOLUTIONS[func]
        if self.active and rewrite and args and (result := rewrite(*args, **kwargs)) is not NotImplemented:
            return result
        if func is F.batch_norm and args and args[0].dim() == 3 and not args[0].is_contiguous():
            if not self.active:  # torch's result is contiguous, but a traced one keeps the layout of its input
                return func(*args, **kwargs).contiguous()
            self.convolves = True
        self.reads_layout |= func in _READS_LAYOUT
        if func not in _VIEWS or not self.convolves or args[0].dim() < 2:
            return func(*args, **kwargs)
        if self.active and func is Tensor.view_as:
            result = args[0].reshape_as(*args[1:], **kwargs)
        elif self.active and func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            result = args[0].reshape(*args[1:])
        else:
            result = func(*args, **kwargs)
        self.views += [(tensor, private.version(tensor)) for tensor in (args[0], result)]
        return result

    def safe(self) -> bool:
        return not self.reads_layout and all(private.version(t) == version for t, version in self.views)

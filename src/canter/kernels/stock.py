"""Operations that keep torch's own CPU kernel in a graph.

The compiler would write them as gathers and scatters of single elements, which take 2 to 10 times as long.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.core import nested
from canter.core.errors import CompileError, call_user
from canter.private import tracing
from canter.private.tracing import is_channels_last, size_hint

aten = torch.ops.aten
_LARGE = 1 << 13  # elements from which a call of its own is repaid
_library = torch.library.Library("canter", "FRAGMENT")


def _is_large(x: Tensor) -> bool:
    return x.is_cpu and x.is_floating_point() and size_hint(x.numel()) >= _LARGE


def _is_large_image(x: Tensor) -> bool:
    return _is_large(x) and x.dim() == 4 and x.shape[1] > 1 and is_channels_last(x)


def _run(op: Any, image: int, *args: Any, **kwargs: Any) -> Any:
    """Results lie as the image does, on which torch's real and traced kernels do not always agree."""
    last = args[image].dim() == 4 and is_channels_last(args[image])

    def laid_out(result: Tensor) -> Tensor:
        return (
            result.contiguous(memory_format=torch.channels_last) if last and result.dim() == 4 else result.contiguous()
        )

    return nested.on_tensors(laid_out, op(*args, **kwargs))


def _hidden(name: str, suits: Callable[[Tensor], bool], image: int = 0, flag: int | None = None) -> dict[Any, Any]:
    """A rewrite to the same operation under a name that the compiler does not know.

    It applies if argument `image` suits, and argument `flag` is true.
    """
    op = getattr(aten, name).default
    _library.define(name + tracing.signature(op))
    for device in ("CPU", "Meta"):
        _library.impl(name, partial(_run, op, image), device)
    twin = getattr(torch.ops.canter, name).default

    def rewrite(*args: Any, **kwargs: Any) -> Any:
        return twin(*args, **kwargs) if suits(args[image]) and (flag is None or args[flag]) else NotImplemented

    return {op: rewrite}


MAX_POOLING = _hidden("max_pool2d_with_indices", _is_large_image)
MAX_POOLING |= _hidden("max_pool2d_with_indices_backward", _is_large_image, image=1)

UNFOLDING = _hidden("im2col", _is_large) | _hidden("col2im", _is_large) | _hidden("unfold_backward", _is_large)
FOLD = torch.ops.canter.col2im

# The compiler's backward of an average divides by the wrong number where a last window is cut short.
RESAMPLING = _hidden("avg_pool2d_backward", lambda x: x.is_cpu, image=1, flag=5)
RESAMPLING |= _hidden("avg_pool3d_backward", lambda x: x.is_cpu, image=1, flag=5)
# Under a fractional scale, torch's kernels take shortcuts that the compiler's version does not.
for _name in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d"):
    for _way in ("", "_backward"):
        RESAMPLING |= _hidden(f"upsample_{_name}{_way}", lambda x: x.is_cpu and x.is_floating_point())


def cat(tensors: list[Tensor], dim: int = 0) -> Any:
    """One tensor, joined to nothing or to an empty vector, as a language model's new cache is.

    The compiler would keep that tensor's layout, where the traced views need the join's.
    """
    rest = [tensor for tensor in tensors if tensor.dim() != 1 or size_hint(tensor.numel()) != 0]
    if len(rest) != 1 or rest[0].is_contiguous() or (len(tensors) == 1 and is_channels_last(rest[0])):
        return NotImplemented
    return rest[0].contiguous().to(reduce(torch.promote_types, [tensor.dtype for tensor in tensors]))


def interpolate(x: Tensor, size: Any = None, scale_factor: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Tracing would take it apart before any rewrite saw it. Only that works on sizes that vary."""
    numbers = [*x.shape, *nested.leaves((size, scale_factor))]
    if not any(isinstance(number, (torch.SymInt, torch.SymFloat, Tensor)) for number in numbers):
        with tracing.undecomposed():
            return call_user(F.interpolate, x, size, scale_factor, *args, **kwargs)
    if any(isinstance(scale, float) and scale > 1 and scale % 1 for scale in nested.leaves(scale_factor)):
        raise CompileError("the model enlarges inputs of many sizes by a fractional scale")
    return NotImplemented

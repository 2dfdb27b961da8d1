"""GroupNorm on channels-last images. torch's own kernel for them is imprecise far from zero, and can crash."""

from typing import Any

from torch import Tensor, float32, promote_types
from torch.autograd import Function

from canter.private.inductor import computed_once
from canter.private.tracing import size_hint


def group_norm(x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    if x.dim() < 3 or size_hint(x.stride(1)) != 1 or x.shape[1] % num_groups:
        return NotImplemented
    rows, positions = x.movedim(1, -1).to(promote_types(x.dtype, float32)), list(range(1, x.dim() - 1))

    def group_means(values: Tensor) -> Tensor:
        groups = values.mean(positions, keepdim=True).unflatten(-1, (num_groups, -1))
        return _Stored.apply(_Stored.apply(groups).mean(-1, keepdim=True).expand_as(groups).flatten(-2))

    centred = rows - group_means(rows)
    scale = (group_means(centred * centred) + eps).rsqrt()
    y = centred * _Stored.apply(scale if weight is None else scale * weight)
    return (y if bias is None else y + bias).to(x.dtype).movedim(-1, 1)


class _Stored(Function):
    """Keeps the work on a small tensor, and on its gradient, out of the loops over a large one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return computed_once(x.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return computed_once(grad.contiguous())

"""Results that are best kept in memory, where the compiler would work them out again inside each later loop."""

from typing import Any

from torch import Tensor

from canter.private.inductor import computed_once
from canter.private.tracing import size_hint


def filter_gradient(grads: Any, grad_output: Tensor, x: Tensor, weight: Tensor, *_: Any) -> Any:
    """Stored in the weight's layout, a convolution's gradient does not slow the update down with strided reads."""
    d_input, d_weight, d_bias = grads
    if d_weight is None or not weight.is_contiguous():
        return grads
    return d_input, computed_once(d_weight.contiguous()), d_bias


def transposition(copy: Tensor, x: Tensor) -> Tensor:
    """The compiler vectorises a transposition only if it has not been fused with a flattening."""
    transposes = x.dim() > 2 and size_hint(x.stride(-1)) > size_hint(copy.stride(-1)) == 1
    return computed_once(copy) if transposes and copy.is_contiguous() else copy

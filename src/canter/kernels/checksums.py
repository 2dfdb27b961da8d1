"""The check that all gradients are finite, in a graph."""

import math
from typing import Any

import torch
from torch import Tensor

from canter.backends import direct
from canter.private import operators, tracing
from canter.private.eager import write_count
from canter.private.tracing import size_hint

_SMALL = 1 << 15  # elements up to which a call of torch takes longer than writing them again


@direct.operation("find_non_finite(Tensor(a!) found, Tensor[] tensors) -> ()")
def _find_non_finite(found: Tensor, tensors: list[Tensor]) -> None:
    operators.find_non_finite(found, tensors)


def _total(tensor: Tensor) -> Tensor:
    return tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))


class Checksums:
    """A weight's gradient is mostly a product of two far smaller matrices, whose magnitudes bound it.

    Checking those spares a pass over the gradient, and at batch 1 lets it go into the update without being stored.
    """

    def __init__(self) -> None:
        self.factors: dict[int, tuple[Tensor, ...]] = {}  # by its memory: a result, and what bounds it

    def table(self) -> dict[Any, Any]:
        return {torch.ops.aten.mm.default: self._note_product}

    def _note_product(self, product: Tensor, a: Tensor, b: Tensor) -> Tensor:
        small = (2 if tracing.is_native() else 8) * size_hint(a.numel() + b.numel()) < size_hint(product.numel())
        if small and product.dtype in (torch.float32, torch.float64):
            self.note_bounded(product, a, b)
        return product

    def note_bounded(self, result: Tensor, *factors: Tensor) -> Tensor:
        """No element of `result` is greater than the product of the factors' summed magnitudes."""
        self.factors[tracing.memory(result)] = result, *factors
        return result

    def _one(self, grad: Tensor) -> Tensor:
        result, *factors = self.factors.get(tracing.memory(grad), (grad,))
        if not factors or write_count(result) or write_count(grad):
            return _total(grad)
        return math.prod((_total(factor.abs()) for factor in factors[1:]), start=_total(factors[0].abs()))

    def __call__(self, grads: list[Tensor]) -> Any:
        """In a listing, one call looks at all the small ones."""
        small = [
            grad for grad in grads if direct.is_listed(grad) and grad.is_floating_point() and grad.numel() <= _SMALL
        ]
        checksum = sum(self._one(grad) for grad in grads if not any(grad is each for each in small))
        if not small:
            return checksum
        found = torch.empty((), dtype=torch.float32, device="cpu").copy_(torch.zeros((), device="cpu"))
        _find_non_finite(found, small)
        return checksum + 1 / (1 - found)

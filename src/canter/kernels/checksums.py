"""The check that all gradients are finite, in a graph."""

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
        self.factors: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def table(self) -> dict[Any, Any]:
        return {torch.ops.aten.mm.default: self._note_product}

    def _note_product(self, product: Tensor, a: Tensor, b: Tensor) -> Tensor:
        small = 2 * size_hint(a.numel() + b.numel()) < size_hint(product.numel())
        if small and product.dtype in (torch.float32, torch.float64):
            self.factors[tracing.memory(product)] = product, a, b
        return product

    def _one(self, grad: Tensor) -> Tensor:
        product, a, b = self.factors.get(tracing.memory(grad), (None, grad, grad))
        if product is None or write_count(product) or write_count(grad):
            return _total(grad)
        return _total(a.abs()) * _total(b.abs())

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

"""The check that all gradients are finite, in a graph."""

from typing import Any

import torch
from torch import Tensor

from canter.compiled import private


def _total(tensor: Tensor) -> Tensor:
    return tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))


class Checksums:
    """A weight's gradient is mostly a product of two far smaller matrices, whose magnitudes bound it.

    Checking those spares a pass over the gradient, and at batch 1 lets it go into the update without being stored.
    """

    def __init__(self) -> None:
        self.factors: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def note(self, product: Tensor, a: Tensor, b: Tensor) -> None:
        small = 2 * private.size_hint(a.numel() + b.numel()) < private.size_hint(product.numel())
        if small and product.dtype in (torch.float32, torch.float64):
            self.factors[private.memory(product)] = product, a, b

    def _one(self, grad: Tensor) -> Tensor:
        product, a, b = self.factors.get(private.memory(grad), (None, grad, grad))
        if product is None or private.version(product) or private.version(grad):
            return _total(grad)
        return _total(a.abs()) * _total(b.abs())

    def __call__(self, grads: list[Tensor]) -> Any:
        return sum(map(self._one, grads))

"""Arithmetic on all the gradients at once. They may be sparse, complex or sharded."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from canter.core.tensors import is_sharded, local_part
from canter.private.eager import multiply_all


def _values(grad: Tensor) -> Tensor:
    grad = grad.coalesce().values() if grad.is_sparse else grad
    return torch.view_as_real(grad) if grad.is_complex() else grad


def checksum(grads: list[Tensor]) -> Any:
    """A number that is finite if all the gradients are."""
    if not grads or (grads[0].is_cpu and all(type(g) is Tensor for g in grads)):
        totals = [grad.sum(dtype=torch.float32) if grad.dtype is torch.float16 else grad.sum() for grad in grads]
        return abs(sum([total.item() for total in totals]))
    return joint_norm(grads)


def joint_norm(grads: list[Tensor]) -> Tensor:
    groups = [[_values(g) for g in grads if is_sharded(g) == sharded] for sharded in (False, True)]
    norms: list[Any] = [torch.nn.utils.get_total_norm(group) for group in groups if group]
    norms = [norm.full_tensor() if is_sharded(norm) else norm for norm in norms]
    return norms[0] if len(norms) == 1 else torch.hypot(*norms)


def multiply(grads: list[Any], factor: Any) -> None:
    grads = list(map(local_part, grads))
    alike = all(type(grad) is Tensor and not grad.is_sparse and grad.dtype == grads[0].dtype for grad in grads)
    if grads and alike and not grads[0].is_cpu:
        with suppress(AttributeError):
            return multiply_all(grads, factor)
    for grad in grads:
        grad.mul_(factor)

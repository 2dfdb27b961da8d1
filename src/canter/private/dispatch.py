"""Watches ATen's operations as they run. Private names are read on import, so only graphs import this."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from canter.core import nested

TRACED_BATCH_NORM = torch.ops.aten._native_batch_norm_legit.default


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True


def written(op: Any, args: Any, result: Any) -> list[Tensor]:
    """The tensors that a call of an operation made or wrote to."""
    changed = [value for value, kind in zip(args, op._schema.arguments) if kind.is_write]
    return list({id(tensor): tensor for tensor in nested.tensors([result, changed])}.values())

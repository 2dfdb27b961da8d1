"""What a step or a pass is made of, read off what plain PyTorch has left behind."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from canter.core import nested
from canter.core.batches import MicroBatch
from canter.private.eager import output_bytes, result_shape

_VIEWS = ("TBackward", "Transpose", "View", "Permute", "Expand", "Squeeze", "Unsqueeze", "Unsafe", "Alias", "Reshape")
_LAYERS = ("Convolution", "mmBackward", "MmBackward", "Attention", "Embedding", "AccumulateGrad")
_MOST_CALLS = 15  # for each parameter, in a recurrent model


@dataclass
class Cost:
    calls: int  # of torch's operations
    bytes: int  # read and written by all but products and library layers, which no tier speeds up much
    flops: int  # in those
    rewritten: bool = False  # it has convolutions or dropout, which run faster even on torch's own kernels


def of_step(loss: Tensor, model: nn.Module) -> Cost:
    """Of one forward and backward, from autograd's graph."""
    waiting, seen, moved, products, parameters = [loss.grad_fn], {loss.grad_fn}, 0, 0, 0
    while waiting:
        node = waiting.pop()
        if node is None:
            continue
        name, fresh = node.name(), {before for before, _ in node.next_functions} - seen
        if "AccumulateGrad" in name:
            parameters += 1
        if not name.startswith(_VIEWS) and "Rnn" not in name:
            passes_over_result = 2 if any(layer in name for layer in _LAYERS) else 5
            moved += output_bytes(node) * passes_over_result
        products += _multiplications(node, name)
        waiting += fresh
        seen |= fresh
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        # Most of that is in the loop over time, which native code runs no faster than a listing.
        return Cost(min(4 * len(seen), _MOST_CALLS * parameters), moved // 4, 6 * products, rewritten=True)
    drops = any(isinstance(module, nn.Dropout) and module.training and module.p > 0 for module in model.modules())
    convolves = any("Convolution" in node.name() for node in seen if node is not None)
    return Cost(4 * len(seen), moved, 6 * products, rewritten=drops or convolves)


def _multiplications(node: Any, name: str) -> int:
    """In the forward of a product or a library layer. Only operands that need gradients show their shapes."""
    if not any(layer in name for layer in ("mmBackward", "MmBackward", "Convolution", "Attention", "Rnn")):
        return 0
    result = result_shape(node, 0)
    operands = [None if before is None else result_shape(before, at) for before, at in node.next_functions]
    if "Convolution" in name:
        return math.prod(result) * math.prod(operands[1][1:] if operands[1] else result[1:2])
    if "Attention" in name:
        return 2 * math.prod(result) * (operands[1] or result)[-2]
    if "Rnn" in name:
        return math.prod(result[:-1]) * sum(math.prod(weight) for weight in operands[1:3] if weight)
    left, right = operands[-2:]
    return math.prod(result) * (left[-1] if left else right[-2] if right else 1)


def of_reading(model: nn.Module, micro_batch: MicroBatch) -> Cost:
    """Of one forward without gradients, which leaves nothing to read. So this is rough, and mostly too low."""
    layers = [module for module in model.modules() if next(module.children(), None) is None]
    widening = sum(16 if isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) else 0 for layer in layers)
    inputs = sum(tensor.numel() for tensor in nested.tensors(micro_batch.batch))
    weights = sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
    return Cost(25 + 2 * len(layers), 8 * inputs * (1 + 4 * widening), 2 * micro_batch.rows * weights, widening > 0)

"""What a hook names in its `needs`, taken from a micro-batch as it goes forward and backward."""

from typing import Any

import torch
from torch import Tensor

from canter.core import batches, devices, nested
from canter.core.batches import MicroBatch

GRADIENT_NEEDS = frozenset({"input_grads", "output_grads"})


def track_inputs(micro_batch: MicroBatch, needs: frozenset[str]) -> MicroBatch:
    """Before forward: the micro-batch, with its inputs made to collect gradients if those are needed."""
    if "input_grads" not in needs:
        return micro_batch
    batch = micro_batch.batch
    inputs = nested.on_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()), batches.inputs_of(batch))
    return micro_batch._replace(batch=(*inputs, batches.target_of(batch)) if batches.has_target(batch) else inputs)


def track_output(output: Any, needs: frozenset[str]) -> None:
    """Before backward."""
    for tensor in nested.tensors(output) if "output_grads" in needs else ():
        if tensor.requires_grad:
            tensor.retain_grad()


def take_needs(micro_batch: MicroBatch, output: Any, target: Any, needs: frozenset[str]) -> dict[str, Any]:
    """After backward."""
    if not needs:
        return {}
    batch = micro_batch.batch
    found = {"batch": batch, "output": output, "target": target, "weights": micro_batch.weights}
    if "output_grads" in needs:
        found["output_grads"] = nested.on_tensors(_gradient, output)
    if "input_grads" in needs:
        grads = nested.on_tensors(_gradient, batches.inputs_of(batch))
        found["input_grads"] = grads[0] if isinstance(grads, (tuple, list)) and len(grads) == 1 else grads
    return {need: nested.handed_out(found[need]) for need in sorted(needs)}


def _gradient(tensor: Tensor) -> Tensor | None:
    if not tensor.requires_grad:
        return None
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


def join_needs(parts: list[dict[str, Any]], needs: frozenset[str], divisor: Any) -> dict[str, Any]:
    """A step's micro-batches end to end. Gradients are divided by `divisor`, if any, as the parameters' were."""
    if not needs:
        return {}
    if len(parts) == 1:
        joined = dict(parts[0])
    else:
        joined = {need: nested.join([part[need] for part in parts]) if parts else None for need in needs}
    for need in needs & GRADIENT_NEEDS if divisor is not None else ():
        joined[need] = nested.on_tensors(lambda grad: (devices.wide(grad) / divisor).to(grad.dtype), joined[need])
    return joined

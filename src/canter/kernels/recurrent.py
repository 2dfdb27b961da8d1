"""Recurrent layers in a graph, at any length.

On a CPU, a GRU is a `scan`. The rest run best in oneDNN and cuDNN, which torch cannot trace. So each
is one opaque operation, which runs the library's layer and keeps its autograd graph for the matching backward.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.core.errors import call_user
from canter.private import tracing

_waiting: dict[int, tuple[Any, list[Tensor]]] = {}  # outputs and inputs, by the address of the ticket


def _room(kind: str, tensors: list[Tensor], flags: list[int], keep: bool) -> list[Tensor]:
    (x, *hidden), ways = tensors[: 2 + (kind == "lstm")], 1 + flags[2]
    output = x.new_empty(*x.shape[:2], ways * hidden[0].shape[2])
    return [x.new_empty(1), output, *(x.new_empty(state.shape) for state in hidden)]


@torch.library.custom_op("canter::recur", mutates_args=())
def recur(kind: str, tensors: list[Tensor], flags: list[int], keep: bool) -> list[Tensor]:
    """A ticket for backward, the output, and the last states. `tensors` are the input, first states and weights."""
    (biased, depth, both_ways, batch_first), states = flags, 1 + (kind == "lstm")
    with tracing.autograd_on():
        x, *rest = leaves = [tensor.detach().requires_grad_(keep) for tensor in tensors]
        hidden = rest[:states] if kind == "lstm" else rest[0]
        settings = (bool(biased), depth, 0.0, True, bool(both_ways), bool(batch_first))
        outputs = getattr(torch, kind)(x, hidden, rest[states:], *settings)
    ticket = x.new_empty(1)
    if keep:
        _waiting[ticket.data_ptr()] = outputs, leaves
    return [ticket, *(output.detach().clone(memory_format=torch.contiguous_format) for output in outputs)]


@torch.library.custom_op("canter::recur_back", mutates_args=())
def recur_back(ticket: Tensor, grads: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    """`tensors` are named so that the graph keeps them unchanged until here."""
    outputs, leaves = _waiting.pop(ticket.data_ptr())
    with tracing.autograd_on():
        found = torch.autograd.grad(outputs, leaves, grads)
    return [grad.clone(memory_format=torch.contiguous_format) for grad in found]


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(output[0], *inputs[1])


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    ticket, *tensors = ctx.saved_tensors
    return None, recur_back(ticket, [grad.contiguous() for grad in grads[1:]], tensors), None, None


recur.register_fake(_room)
recur_back.register_fake(lambda ticket, grads, tensors: [tensor.new_empty(tensor.shape) for tensor in tensors])
recur.register_autograd(_differentiate, setup_context=_keep)


def _layers(kind: str, x: Tensor, hidden: list[Tensor], weights: list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    """With dropout the layers run one by one, so that the masks between them are the graph's own."""
    biased, depth, dropout, training, both_ways, batch_first = settings
    parts = depth if training and dropout else 1
    rows, each, lasts = len(hidden[0]) // parts, len(weights) // parts, []
    for part in range(parts):
        if part:  # as in torch, the mask is drawn with time first
            x = F.dropout(x.transpose(0, 1), dropout).transpose(0, 1) if batch_first else F.dropout(x, dropout)
        tensors = [x.to(weights[0].dtype), *(h[part * rows : (part + 1) * rows].to(weights[0].dtype) for h in hidden)]
        tensors += weights[part * each : (part + 1) * each]
        keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        _, x, *last = recur(kind, tensors, [int(biased), depth // parts, int(both_ways), int(batch_first)], keep)
        lasts.append(last)
    return x, *(torch.cat(states) for states in zip(*lasts))


# These take the arguments that torch's layers give its own functions. For a packed sequence, the second is a tensor of
# batch sizes, and the rest come one place later.


def gru(x: Tensor, hidden: Any, weights: Any, *settings: Any) -> Any:
    if isinstance(weights, Tensor):
        return call_user(torch.gru, x, hidden, weights, *settings)
    return _layers("gru", x, [hidden], weights, *settings)


def lstm(x: Tensor, hidden: Any, weights: Any, *settings: Any) -> Any:
    if isinstance(hidden, Tensor):
        return call_user(torch.lstm, x, hidden, weights, *settings)
    return _layers("lstm", x, list(hidden), weights, *settings)

"""A GRU on the CPU: a loop over one compiled cell, and one product for all time steps' inputs and weight gradients.

Unrolled, it would take a minute to compile, and again for each length.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.compiled import private
from canter.rewrites.products import repeated


def _gates(from_input: Tensor, from_hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (ir, iz, new), (hr, hz, old) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    reset, update = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    candidate = 2 * (2 * (new + reset * old)).sigmoid() - 1  # tanh, whose own kernel takes several times as long
    return reset, update, candidate, old


def _forward(from_input: Tensor, from_hidden: Tensor, h: Tensor, following: Tensor, *kept: Tensor) -> list[Tensor]:
    _, update, candidate, _ = gates = _gates(from_input, from_hidden)
    for target, value in zip((following, *kept), (candidate + update * (h - candidate), *gates)):
        target.copy_(value)
    return []


def _backward(
    through: Tensor, carried: Tensor, direct: Tensor, h: Tensor, reset: Tensor, update: Tensor, candidate: Tensor,
    old: Tensor, d_input: Tensor, d_hidden: Tensor,
) -> list[Tensor]:  # fmt: skip
    """`through` came back by the next step's product, `carried` by its cell, and `direct` from outside the layer."""
    arriving = through + carried + direct
    d_new = arriving * (1 - update) * (1 - candidate * candidate)
    d_reset, d_update = d_new * old * reset * (1 - reset), arriving * (h - candidate) * update * (1 - update)
    d_input.copy_(torch.cat([d_reset, d_update, d_new], 1))
    d_hidden.copy_(torch.cat([d_reset, d_update, d_new * reset], 1))
    return [arriving * update]


@lru_cache(maxsize=64)
def _kernel(cell: Any, shapes: tuple[torch.Size, ...], dtype: torch.dtype, builder: Any) -> Any:
    """`builder` only keys the cache."""
    examples = [torch.empty(shape, dtype=dtype) for shape in shapes]
    with ThreadPoolExecutor(1) as pool:  # a new thread is free of the modes that the running operation is under
        return pool.submit(private.Program, cell, examples).result().run


def _compiled(cell: Any, args: tuple[Tensor, ...]) -> Any:
    return _kernel(cell, tuple(arg.shape for arg in args), args[0].dtype, private.inductor)


def _scan_room(from_input: Tensor, first: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    steps = from_input.shape[0]
    return first.new_empty(steps + 1, *first.shape), first.new_empty(4, steps, *first.shape)


@torch.library.custom_op("canter::gru_scan", mutates_args=())
def scan(from_input: Tensor, first: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Every state, the first included; and the gates, for backward."""
    states, gates = _scan_room(from_input, first, weight, bias)
    states[0] = first
    at, cell, times = states.unbind(), None, repeated(states[0], weight.t(), bias)
    for given, h, *results in zip(from_input.contiguous().unbind(), at, at[1:], *(gate.unbind() for gate in gates)):
        args = (given, times(h), h, *results)
        cell = cell or _compiled(_forward, args)
        cell(*args)
    return states, gates


def _back_room(direct: Tensor, states: Tensor, gates: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*gates.shape[1:3], weight.shape[0])
    return states.new_empty(shape), states.new_empty(shape), states.new_empty(states.shape[1:])


@torch.library.custom_op("canter::gru_scan_back", mutates_args=())
def scan_back(direct: Tensor, states: Tensor, gates: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of each step's two products, and of the first state."""
    d_input, d_hidden, d_first = _back_room(direct, states, gates, weight)
    steps = zip(*(each.contiguous().unbind() for each in (direct[1:], states, *gates, d_input, d_hidden)))
    through, carried = torch.zeros_like(d_first), torch.zeros_like(d_first)
    cell, times = None, repeated(d_hidden[0], weight, None)
    for step in reversed(list(steps)):
        cell = cell or _compiled(_backward, (through, carried, *step))
        (carried,) = cell(through, carried, *step)
        through = times(step[-1])
    return d_input, d_hidden, torch.add(through + carried, direct[0], out=d_first)


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.biased = inputs[3] is not None
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, inputs[2])


def _differentiate(ctx: Any, direct: Tensor, _: Any) -> tuple[Any, ...]:
    states, gates, weight = ctx.saved_tensors
    d_input, d_hidden, d_first = scan_back(direct.contiguous(), states, gates, weight)
    d_hidden = d_hidden.flatten(0, 1)
    d_weight = (states[:-1].flatten(0, 1).t() @ d_hidden).t()  # this way round, the smaller matrix is transposed
    return d_input, d_first, d_weight, d_hidden.sum(0) if ctx.biased else None


scan.register_fake(_scan_room)
scan_back.register_fake(_back_room)
scan.register_autograd(_differentiate, setup_context=_keep)


def layers(x: Tensor, first: Tensor, weights: list[Any], *settings: Any) -> tuple[Tensor, Tensor]:
    biased, depth, dropout, training, both_ways, batch_first = settings
    ways, each = 2 if both_ways else 1, 4 if biased else 2
    x, last = x.transpose(0, 1) if batch_first else x, []
    for layer in range(depth):
        outputs = []
        for way in range(ways):
            at = layer * ways + way
            w_input, w_hidden, *biases = weights[at * each : (at + 1) * each]
            b_input, b_hidden = biases or (None, None)
            from_input = F.linear((x.flip(0) if way else x).contiguous(), w_input, b_input).to(w_hidden.dtype)
            states, _ = scan(from_input, first[at].to(w_hidden.dtype), w_hidden, b_hidden)
            outputs.append(states[1:].flip(0) if way else states[1:])
            last.append(states[-1])
        x = torch.cat(outputs, 2)
        x = F.dropout(x, dropout, training) if layer < depth - 1 else x
    return x.transpose(0, 1) if batch_first else x, torch.stack(last)

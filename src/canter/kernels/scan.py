"""A GRU or LSTM on a CPU: a loop over one compiled time step, and one product for all inputs and weight gradients.

Unrolled, it would take a minute to compile, and again for each length.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.kernels import bodies, products
from canter.private import inductor


def _tanh(x: Tensor) -> Tensor:
    return 2 * (2 * x).sigmoid() - 1  # its own kernel takes several times as long


def _gru_cell(given: Tensor, product: Tensor, h: Tensor) -> list[Tensor]:
    (ir, iz, new), (hr, hz, old) = given.chunk(3, 1), product.chunk(3, 1)
    candidate = _tanh(new + (ir + hr).sigmoid() * old)
    return [candidate + (iz + hz).sigmoid() * (h - candidate)]


def _lstm_cell(both: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = both.chunk(4, 1)
    c = forget_gate.sigmoid() * c + input_gate.sigmoid() * _tanh(candidate)
    return [output_gate.sigmoid() * _tanh(c), c]


# A cell takes three tensors. A GRU's are the input's product, the state's product and the state. An LSTM needs only
# the sum of the products, and has two states. So the number of states says which it is.
_CELLS: dict[int, Callable[..., list[Tensor]]] = {1: _gru_cell, 2: _lstm_cell}


def _step(fused: bool, weight: Tensor, bias: Tensor, given: Tensor, kept: Tensor, *states: Tensor) -> None:
    """`states` are this step's and the next one's. Unless `fused`, `weight` is already its product with the state."""
    before, after = states[: len(states) // 2], states[len(states) // 2 :]
    product = (products.fused(before[0], weight) if fused else weight) + bias
    kept.copy_(product if len(before) == 1 else product + given)
    for target, value in zip(after, _CELLS[len(before)](*(given, kept, *before)[-3:])):
        target.copy_(value)


def _step_back(fused: bool, states: int, weight: Tensor, direct: Tensor, *tensors: Tensor) -> None:
    """`tensors` are the cell's arguments, and then their gradients. Those of the states go from step to step."""
    leaves, targets = [tensor.detach().requires_grad_() for tensor in tensors[:3]], tensors[3:]
    with torch.enable_grad():
        arriving = [targets[-states] + direct, *targets[4 - states :]]
        grads = list(torch.autograd.grad(_CELLS[states](*leaves), leaves, arriving, materialize_grads=True))
    if fused:
        grads[-states] = grads[-states] + products.fused(grads[-states - 1], weight)
    for target, value in zip(targets, grads):
        target.copy_(value)


def _outside(like: Tensor, weight: Tensor) -> Callable[[Tensor], Tensor] | None:
    """The state's product, unless it is faster as part of the step."""
    return None if products.fuses(like, weight) else products.repeated(like, weight)


def _room(given: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return first.new_empty(first.shape[0], given.shape[0] + 1, *first.shape[1:]), given.new_empty(given.shape)


@torch.library.custom_op("canter::scan", mutates_args=())
def scan(given: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Each state at every time, the first included; and each step's product, for backward."""
    states, kept = _room(given, first, weight, bias)
    states[:, 0] = first
    weight, bias, at = weight.t().contiguous(), bias.contiguous(), [state.unbind() for state in states]
    times, run = _outside(at[0][0], weight), None
    for step in zip(given.contiguous().unbind(), kept.unbind(), *at, *(each[1:] for each in at)):
        tensors = (times(step[2]) if times else weight, bias, *step)
        run = run or bodies.compiled(_step, (not times,), *tensors)
        run(*tensors)
    return states, kept


def _back_room(direct: Tensor, given: Tensor, kept: Tensor, states: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return kept.new_empty(3 - states.shape[0], *kept.shape), states.new_empty(states[:, 0].shape)


@torch.library.custom_op("canter::scan_back", mutates_args=())
def scan_back(direct: Tensor, given: Tensor, kept: Tensor, states: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the products, and of the first states. Of an LSTM's cell states only the last is given out."""
    d_products, d_first = _back_room(direct, given, kept, states, weight)
    d_first[0], d_first[1:] = 0, direct[1:, -1]
    times, run = _outside(kept[0], weight), None
    weight, carried = weight.contiguous(), d_first.unbind()
    columns = (direct[0, 1:], *(given, kept, *states)[-3:], *d_products)
    for step in reversed(list(zip(*(column.contiguous().unbind() for column in columns)))):
        run = run or bodies.compiled(_step_back, (not times, len(states)), weight, *step, *carried)
        run(weight, *step, *carried)
        if times:
            carried[0].add_(times(step[-1]))
    return d_products, d_first


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    (given, _, weight, _), (states, kept) = inputs, output
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(given if states.shape[0] == 1 else kept, kept, states, weight)


def _differentiate(ctx: Any, direct: Tensor, _: Any) -> tuple[Any, ...]:
    d_products, d_first = scan_back(direct.contiguous(), *ctx.saved_tensors)
    d_own, states = d_products[-1].flatten(0, 1), ctx.saved_tensors[2]
    return d_products[0], d_first, d_own.t() @ states[0, :-1].flatten(0, 1), d_own.sum(0)


scan.register_fake(_room)
scan_back.register_fake(_back_room)
scan.register_autograd(_differentiate, setup_context=_keep)
inductor.HAVE_BODIES.update([torch.ops.canter.scan.default, torch.ops.canter.scan_back.default])


def compiled(*tensors: Tensor) -> Tensor:
    return scan(*tensors)[0]


def layers(over_time: Any, x: Tensor, hidden: list[Tensor], weights: list[Any], *settings: Any) -> tuple[Tensor, ...]:
    """As torch's `gru` and `lstm`, where `over_time` gives one layer's states in one direction."""
    biased, depth, dropout, training, both_ways, batch_first = settings
    ways, each = 2 if both_ways else 1, 4 if biased else 2
    x, last = x.transpose(0, 1) if batch_first else x, []
    for layer in range(depth):
        outputs = []
        for way in range(ways):
            at = layer * ways + way
            w_input, w_hidden, *biases = weights[at * each : (at + 1) * each]
            b_input, b_hidden = biases or (None, w_hidden.new_zeros(w_hidden.shape[0]))
            given = F.linear((x.flip(0) if way else x).contiguous(), w_input, b_input).to(w_hidden.dtype)
            first = torch.stack([state[at] for state in hidden]).to(w_hidden.dtype)
            states = over_time(given, first, w_hidden, b_hidden)
            outputs.append(states[0, 1:].flip(0) if way else states[0, 1:])
            last.append(states[:, -1])
        x = torch.cat(outputs, 2)
        x = F.dropout(x, dropout, training) if layer < depth - 1 else x
    return x.transpose(0, 1) if batch_first else x, *(
        torch.stack([each[at] for each in last]) for at in range(len(hidden))
    )

"""A GRU on a CPU: a few calls for each time step, and all else done for all times at once.

Unrolled, it would take a minute to compile, and again for each length. With the input's products i and the state's s:

    reset, update = sigmoid(i + s)      candidate = tanh(i + reset · s)      next = lerp(candidate, state, update)
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.kernels import products

aten = torch.ops.aten


def _empty_results(from_input: Tensor, first: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    times = from_input.shape[0]
    return (
        first.new_empty(times + 1, *first.shape),
        first.new_empty(from_input.shape),
        first.new_empty(times, *first.shape),
    )


@torch.library.custom_op("canter::gru_scan", mutates_args=())
def scan(from_input: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The state at every time, the first included. For backward: both gates and the candidate's s; the candidates."""
    (states, gates, candidates), width = _empty_results(from_input, first), first.shape[1]
    states[0], gates[..., 2 * width :] = first, bias[2 * width :]
    torch.add(from_input[..., : 2 * width], bias[: 2 * width], out=gates[..., : 2 * width])
    candidates.copy_(from_input[..., 2 * width :])
    add_product, by_time = products.repeated(first, weight.t()), states.unbind()
    columns = gates, gates[..., : 2 * width], *gates.chunk(3, 2), candidates
    for state, following, gate, both, reset, update, s, candidate in zip(
        by_time, by_time[1:], *map(torch.unbind, columns)
    ):
        add_product(gate, state)
        both.sigmoid_()
        torch.lerp(candidate.addcmul_(reset, s).tanh_(), state, update, out=following)
    return states, gates, candidates


def _empty_grads(d_states: Tensor, slopes: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return d_states.new_empty(d_states.shape), slopes.new_empty(slopes.shape)


@torch.library.custom_op("canter::gru_scan_back", mutates_args=())
def scan_back(d_states: Tensor, slopes: Tensor, updates: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each state's whole gradient, and those of the state's products. `slopes` are the next state's in those."""
    totals, d_products = _empty_grads(d_states, slopes)
    by_time, flat = totals.copy_(d_states).unbind(), d_products.flatten(2)
    add_product, columns = products.repeated(flat[0], weight), (totals[1:, :, None], slopes, updates, d_products, flat)
    for earlier, total, spread, slope, update, d_product, row in [
        *zip(by_time, by_time[1:], *map(torch.unbind, columns))
    ][::-1]:
        torch.mul(spread, slope, out=d_product)
        add_product(earlier.addcmul_(total, update), row)
    return totals, d_products


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs)


def _differentiate(ctx: Any, d_states: Tensor, *_: Any) -> tuple[Any, ...]:
    states, gates, candidates, *inputs = ctx.saved_tensors
    if torch.is_grad_enabled():
        return _for_second_derivatives(d_states, inputs)
    weight = inputs[2]
    (reset, update, s), earlier = gates.chunk(3, 2), states[:-1]
    # The next state's slope in what goes into the candidate's tanh, and into the two sigmoids.
    in_candidate = aten.tanh_backward(1 - update, candidates)
    in_gates = aten.sigmoid_backward(in_candidate * s, reset), aten.sigmoid_backward(earlier - candidates, update)
    totals, d_products = scan_back(d_states, torch.stack([*in_gates, in_candidate * reset], 2), update, weight)
    d_from_input = torch.cat([d_products[:, :, :2].flatten(2), totals[1:] * in_candidate], 2)
    d_products = d_products.flatten(2).flatten(0, 1)
    return d_from_input, totals[0], d_products.t() @ earlier.flatten(0, 1), d_products.sum(0)


def _for_second_derivatives(d_states: Tensor, inputs: list[Tensor]) -> tuple[Any, ...]:
    """Autograd's own gradients, of the same recurrence unrolled."""
    from_input, first, weight, bias = inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    states = [first]
    for now in from_input:
        (i_reset, i_update, i), (s_reset, s_update, s) = now.chunk(3, 1), F.linear(states[-1], weight, bias).chunk(3, 1)
        states.append((i + (i_reset + s_reset).sigmoid() * s).tanh().lerp(states[-1], (i_update + s_update).sigmoid()))
    return torch.autograd.grad(torch.stack(states), inputs, d_states, create_graph=True)


scan.register_fake(_empty_results)
scan_back.register_fake(_empty_grads)
scan.register_autograd(_differentiate, setup_context=_keep)


def gru(x: Tensor, hidden: Tensor, weights: Any, *settings: Any) -> Any:
    """As `torch.gru`. For a packed sequence, its third argument is a tensor."""
    if isinstance(weights, Tensor) or not x.is_cpu:
        return NotImplemented
    biased, depth, dropout, training, both_ways, batch_first = settings
    ways, each = 2 if both_ways else 1, 4 if biased else 2
    x, last_states = x.transpose(0, 1) if batch_first else x, []
    for layer in range(depth):
        outputs = []
        for backwards in range(ways):
            at = layer * ways + backwards
            w_input, w_state, *biases = weights[at * each : (at + 1) * each]
            b_input, b_state = biases or (None, w_state.new_zeros(w_state.shape[0]))
            from_input = F.linear((x.flip(0) if backwards else x).contiguous(), w_input, b_input).to(w_state.dtype)
            states, *_ = scan(from_input, hidden[at].to(w_state.dtype), w_state, b_state)
            outputs.append(states[1:].flip(0) if backwards else states[1:])
            last_states.append(states[-1])
        x = torch.cat(outputs, 2)
        x = F.dropout(x, dropout, training) if layer < depth - 1 else x
    return x.transpose(0, 1) if batch_first else x, torch.stack(last_states)

"""A GRU on a CPU: a loop over one compiled time step, and one product for all inputs and all weight gradients.

Unrolled, it would take a minute to compile, and again for each length. Here `from_input` is the input's product with
its weights, and `from_state` is the state's.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.backends import program
from canter.kernels import bodies, products


def _tanh(x: Tensor) -> Tensor:
    return 2 * (2 * x).sigmoid() - 1  # its own kernel takes several times as long


def _cell(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    input_reset, input_update, input_new = from_input.chunk(3, 1)
    state_reset, state_update, state_new = from_state.chunk(3, 1)
    candidate = _tanh(input_new + (input_reset + state_reset).sigmoid() * state_new)
    return candidate + (input_update + state_update).sigmoid() * (state - candidate)


def _step(
    fused: bool, weight: Tensor, bias: Tensor, from_input: Tensor, from_state: Tensor, state: Tensor, next_state: Tensor
) -> None:
    """Fills `from_state` and `next_state`. Unless `fused`, `weight` is already its product with the state."""
    from_state.copy_((products.fused(state, weight) if fused else weight) + bias)
    next_state.copy_(_cell(from_input, from_state, state))


def _step_back(fused: bool, weight: Tensor, d_output: Tensor, *tensors: Tensor) -> None:
    """`tensors` are the cell's three arguments, and then their gradients. The state's goes from step to step."""
    arguments = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    d_from_input, d_from_state, d_state = tensors[3:]
    with torch.enable_grad():
        grads = torch.autograd.grad(_cell(*arguments), arguments, d_state + d_output)
    d_from_input.copy_(grads[0])
    d_from_state.copy_(grads[1])
    d_state.copy_(grads[2] + products.fused(grads[1], weight) if fused else grads[2])


def _library_product(like: Tensor, weight: Tensor, native: bool) -> Callable[[Tensor], Tensor] | None:
    """The product with the weight, unless that is faster as part of the step."""
    return None if native and products.fuses(like, weight) else products.repeated(like, weight)


def _empty_results(from_input: Tensor, first: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return first.new_empty(from_input.shape[0] + 1, *first.shape), from_input.new_empty(from_input.shape)


@torch.library.custom_op("canter::gru_scan", mutates_args=())
def scan(from_input: Tensor, first: Tensor, weight: Tensor, bias: Tensor, native: bool) -> tuple[Tensor, Tensor]:
    """The state at every time, the first included; and `from_state` at every time, for backward."""
    states, from_state = _empty_results(from_input, first)
    states[0] = first
    weight, bias, by_time = weight.t().contiguous(), bias.contiguous(), states.unbind()
    multiply, run = _library_product(by_time[0], weight, native), None
    for step in zip(from_input.contiguous().unbind(), from_state.unbind(), by_time, by_time[1:]):
        tensors = (multiply(step[2]) if multiply else weight, bias, *step)
        run = run or bodies.built(_step, (multiply is None,), native, *tensors)
        run(*tensors)
    return states, from_state


def _empty_grads(d_states: Tensor, from_input: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return from_input.new_empty(2, *from_input.shape), d_states.new_empty(d_states.shape[1:])


@torch.library.custom_op("canter::gru_scan_back", mutates_args=())
def scan_back(
    d_states: Tensor, from_input: Tensor, from_state: Tensor, states: Tensor, weight: Tensor, native: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of both products, stacked, and that of the first state."""
    d_products, d_state = _empty_grads(d_states, from_input)
    d_state.zero_()
    multiply, run, weight = _library_product(from_state[0], weight, native), None, weight.contiguous()
    columns = (d_states[1:], from_input, from_state, states, *d_products)
    for step in reversed(list(zip(*(column.contiguous().unbind() for column in columns)))):
        run = run or bodies.built(_step_back, (multiply is None,), native, weight, *step, d_state)
        run(weight, *step, d_state)
        if multiply:
            d_state.add_(multiply(step[-1]))
    return d_products, d_state


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    (from_input, _, weight, *_), (states, from_state) = inputs, output
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(from_input, from_state, states, weight)


def _differentiate(ctx: Any, d_states: Tensor, _: Any) -> tuple[Any, ...]:
    (d_from_input, d_from_state), d_first = scan_back(d_states.contiguous(), *ctx.saved_tensors, True)
    d_from_state, earlier_states = d_from_state.flatten(0, 1), ctx.saved_tensors[2][:-1].flatten(0, 1)
    return d_from_input, d_first, d_from_state.t() @ earlier_states, d_from_state.sum(0), None


scan.register_fake(_empty_results)
scan_back.register_fake(_empty_grads)
scan.register_autograd(_differentiate, setup_context=_keep)
_OPERATIONS = torch.ops.canter.gru_scan.default, torch.ops.canter.gru_scan_back.default
program.HAVE_BODIES.update(_OPERATIONS)
# Both tiers share a captured model, which asks for native time steps. This rewrite asks for listings instead.
TRACED = {op: lambda *args, op=op: op(*args[:-1], False) for op in _OPERATIONS}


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
            states, _ = scan(from_input, hidden[at].to(w_state.dtype), w_state, b_state, True)
            outputs.append(states[1:].flip(0) if backwards else states[1:])
            last_states.append(states[-1])
        x = torch.cat(outputs, 2)
        x = F.dropout(x, dropout, training) if layer < depth - 1 else x
    return x.transpose(0, 1) if batch_first else x, torch.stack(last_states)

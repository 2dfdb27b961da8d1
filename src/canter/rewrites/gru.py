"""A GRU in eager steps. torch's makes some fifty calls for each time step, where a dozen do.

Backward works out every step's slopes at once, so that its loop is left with one multiplication and one product.
"""

from typing import Any

import torch
from torch import Tensor

from canter.compiled import private
from canter.rewrites import products, scan

_SHORTEST = 4  # time steps


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        width = first.shape[2]
        states = first.new_empty(len(given) + 1, *first.shape[1:])
        states[0] = first[0]
        gates, new = given[..., : 2 * width] + bias[: 2 * width], given[..., 2 * width :].contiguous()
        old, times, at = torch.empty_like(new), products.repeated(states[0], weight.t()), states.unbind()
        old_bias, minus_one, columns = bias[2 * width :], bias.new_full((), -1), (gates, *gates.chunk(2, 2), new, old)
        for h, following, both, reset, update, candidate, kept in zip(at, at[1:], *map(torch.unbind, columns)):
            for_gates, for_candidate = times(h).split_with_sizes((2 * width, width), 1)
            both.add_(for_gates).sigmoid_()
            candidate.addcmul_(reset, torch.add(for_candidate, old_bias, out=kept))
            torch.add(minus_one, candidate.add_(candidate).sigmoid_(), alpha=2, out=candidate)  # a faster tanh
            torch.lerp(candidate, h, update, out=following)
        ctx.save_for_backward(given, first, weight, bias, states, gates, new, old)
        return states

    @staticmethod
    def backward(ctx: Any, direct: Tensor) -> tuple[Any, ...]:
        *inputs, states, gates, new, old = ctx.saved_tensors
        if (again := torch.is_grad_enabled()) or private.is_transformed(direct):
            with torch.enable_grad():
                # Views of their own, or what one of them owes to another would be counted twice.
                leaves = [
                    each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in inputs
                ]
                return torch.autograd.grad(_plainly(*leaves), leaves, direct, create_graph=again)
        (reset, update), weight = gates.chunk(2, 2), inputs[2]
        by_new = torch.ops.aten.tanh_backward(1 - update, new)
        slopes = new.new_empty(*new.shape[:2], 3, new.shape[2])
        by_reset, by_update, by_old = slopes.unbind(2)
        torch.mul(by_new, reset, out=by_old)
        torch.ops.aten.sigmoid_backward(by_new * old, reset, grad_input=by_reset)
        torch.ops.aten.sigmoid_backward(states[:-1] - new, update, grad_input=by_update)
        arriving, grads = direct.clone(memory_format=torch.contiguous_format), slopes.flatten(2)
        times, at = products.repeated(grads[0], weight), arriving.unbind()
        steps = zip(at, at[1:], *map(torch.unbind, (arriving[1:, :, None], slopes, grads, update)))
        for before, after, spread, slope, grad, gate in reversed(list(steps)):
            slope.mul_(spread)
            before.addcmul_(after, gate).add_(times(grad))
        d_weight, d_bias = (states[:-1].flatten(0, 1).t() @ grads.flatten(0, 1)).t(), grads.sum((0, 1))
        torch.mul(by_new, arriving[1:], out=by_old)  # the input's share of the candidate passes no reset gate
        return grads, arriving[:1], d_weight, d_bias


def _plainly(given: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """For gradients that are differentiated or mapped over in turn."""
    states = [first[0]]
    for step in given:
        states += scan.gru_cell(step, torch.addmm(bias, states[-1], weight.t()), states[-1])
    return torch.stack(states)


def gru(x: Tensor, hidden: Any, weights: Any, *settings: Any) -> Any:
    """With the arguments that `nn.GRU` gives torch's own function."""
    if isinstance(weights, Tensor) or x.shape[int(settings[-1])] < _SHORTEST or not x.numel():
        return NotImplemented
    plain = x.is_cpu and x.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")
    if not plain or private.is_transformed(x):
        return NotImplemented
    x = x.transpose(0, 1) if settings[-1] else x
    output, last = scan.layers(
        lambda *tensors: _Scan.apply(*tensors)[None], x, [hidden], weights, *settings[:-1], False
    )
    return output.transpose_(0, 1) if settings[-1] else output, last  # as in torch, neither is a view

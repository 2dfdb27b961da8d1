"""GRU and LSTM as a loop over one compiled cell, with one product for all the time steps' inputs and weight gradients.

Unrolled, a recurrent layer takes a minute to compile, and again for each length.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.compiled import private
from canter.rewrites.products import product


def _gru(from_input: Tensor, from_hidden: Tensor, h: Tensor) -> tuple[Tensor, ...]:
    (ir, iz, new), (hr, hz, old) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    candidate = torch.tanh(new + (ir + hr).sigmoid() * old)
    return (candidate + (iz + hz).sigmoid() * (h - candidate),)


def _lstm(from_input: Tensor, from_hidden: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    i, f, g, o = (a + b for a, b in zip(from_input.chunk(4, 1), from_hidden.chunk(4, 1)))
    c = f.sigmoid() * c + i.sigmoid() * torch.tanh(g)
    return o.sigmoid() * torch.tanh(c), c


_CELLS: dict[str, Callable[..., tuple[Tensor, ...]]] = {"gru": _gru, "lstm": _lstm}


def _forward(kind: str, from_input: Tensor, from_hidden: Tensor, kept: Tensor, *states: Tensor) -> list[Tensor]:
    before, after = states[: len(states) // 2], states[len(states) // 2 :]
    kept.copy_(from_hidden)
    for target, value in zip(after, _CELLS[kind](from_input, from_hidden, *before)):
        target.copy_(value)
    return []


def _backward(
    kind: str,
    from_input: Tensor,
    from_hidden: Tensor,
    d_input: Tensor,
    d_hidden: Tensor,
    through: Tensor,
    *rest: Tensor,
) -> list[Tensor]:
    """`through` came back through the next step's product; `carried`, through its cell; `direct`, from outside."""
    before, direct, carried = (rest[at * len(rest) // 3 : (at + 1) * len(rest) // 3] for at in range(3))
    leaves = [tensor.detach().requires_grad_() for tensor in (from_input, from_hidden, *before)]
    arriving = [a + b for a, b in zip(direct, carried)]
    with torch.enable_grad():
        grads = torch.autograd.grad(
            _CELLS[kind](*leaves), leaves, [arriving[0] + through, *arriving[1:]], materialize_grads=True
        )
    d_input.copy_(grads[0])
    d_hidden.copy_(grads[1])
    return [grad.contiguous() for grad in grads[2:]]


@lru_cache(maxsize=64)
def _kernel(
    fn: Any, kind: str, shapes: tuple[torch.Size, ...], dtype: torch.dtype, device: torch.device, builder: Any
) -> Any:
    """`builder` only keys the cache."""
    examples = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
    return private.Program(partial(fn, kind), examples).run


def _call(fn: Any, kind: str, args: tuple[Tensor, ...]) -> Any:
    return _kernel(fn, kind, tuple(arg.shape for arg in args), args[0].dtype, args[0].device, private.inductor)


@torch.library.custom_op("canter::scan", mutates_args=())
def scan(kind: str, from_input: Tensor, first: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """All states, the first included, as parts × (time + 1) × batch × width; and each step's hidden product."""
    states, from_hidden = _scan_shapes(kind, from_input, first, weight, bias)
    states[:, 0] = first
    at, cell, transposed = list(zip(*(part.unbind() for part in states))), None, weight.t()
    for t, (given, kept) in enumerate(zip(from_input.contiguous().unbind(), from_hidden.unbind())):
        args = (given, product(at[t][0], transposed, bias), kept, *at[t], *at[t + 1])
        cell = cell or _call(_forward, kind, args)
        cell(*args)
    return states, from_hidden


def _scan_shapes(
    kind: str, from_input: Tensor, first: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    return first.new_empty(len(first), from_input.shape[0] + 1, *first.shape[1:]), first.new_empty(from_input.shape)


@torch.library.custom_op("canter::scan_back", mutates_args=())
def scan_back(
    kind: str, from_input: Tensor, from_hidden: Tensor, states: Tensor, direct: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of each step's two products, and of the first state."""
    d_input, d_hidden, d_first = _back_shapes(kind, from_input, from_hidden, states, direct, weight)
    at, outside = (list(zip(*(part.unbind() for part in parts.contiguous()))) for parts in (states, direct))
    steps = list(zip(*(tensor.contiguous().unbind() for tensor in (from_input, from_hidden, d_input, d_hidden))))
    through, *carried = states.new_zeros(len(states) + 1, *states.shape[2:]).unbind()
    cell = None
    for t in reversed(range(len(steps))):
        args = (*steps[t], through, *at[t], *outside[t + 1], *carried)
        cell = cell or _call(_backward, kind, args)
        carried = cell(*args)
        through = product(steps[t][3], weight)
    torch.add(torch.stack([carried[0] + through, *carried[1:]]), direct[:, 0], out=d_first)
    return d_input, d_hidden, d_first


def _back_shapes(
    kind: str, from_input: Tensor, from_hidden: Tensor, states: Tensor, direct: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return states.new_empty(from_input.shape), states.new_empty(from_input.shape), states.new_empty(states[:, 0].shape)


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.kind, ctx.biased = inputs[0], inputs[4] is not None
    ctx.save_for_backward(inputs[1], output[1], output[0], inputs[3])


def _differentiate(ctx: Any, direct: Tensor, _: Any) -> tuple[Any, ...]:
    from_input, from_hidden, states, weight = ctx.saved_tensors
    d_input, d_hidden, d_first = scan_back(ctx.kind, from_input, from_hidden, states, direct.contiguous(), weight)
    d_hidden = d_hidden.flatten(0, 1)
    return None, d_input, d_first, d_hidden.t() @ states[0, :-1].flatten(0, 1), d_hidden.sum(0) if ctx.biased else None


scan.register_fake(_scan_shapes)
scan_back.register_fake(_back_shapes)
scan.register_autograd(_differentiate, setup_context=_keep)


def _layers(kind: str, x: Tensor, first: Tensor, weights: list[Tensor], *settings: Any) -> tuple[Tensor, Tensor]:
    biased, layers, dropout, training, both_ways, batch_first = settings
    ways, each = 2 if both_ways else 1, 4 if biased else 2
    x, last = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        outputs = []
        for way in range(ways):
            at = layer * ways + way
            w_input, w_hidden, b_input, b_hidden = (*weights[at * each : (at + 1) * each], None, None)[:4]
            from_input = F.linear((x.flip(0) if way else x).contiguous(), w_input, b_input).to(w_hidden.dtype)
            states, _ = scan(kind, from_input, first[:, at].to(w_hidden.dtype), w_hidden, b_hidden)
            outputs.append(states[0, 1:].flip(0) if way else states[0, 1:])
            last.append(states[:, -1])
        x = torch.cat(outputs, 2)
        x = F.dropout(x, dropout, training) if layer < layers - 1 else x
    return x.transpose(0, 1) if batch_first else x, torch.stack(last, 1)


def gru(x: Tensor, hidden: Any, weights: Any, *settings: Any) -> Any:
    """With the arguments that `nn.GRU` gives torch's own function. Packed sequences are left to that."""
    if isinstance(weights, Tensor):
        return torch.gru(x, hidden, weights, *settings)
    output, last = _layers("gru", x, hidden[None], weights, *settings)
    return output, last[0]


def lstm(x: Tensor, hidden: Any, weights: Any, *settings: Any) -> Any:
    if isinstance(hidden, Tensor) or hidden[0].shape != hidden[1].shape:  # packed, or with a projection
        return torch.lstm(x, hidden, weights, *settings)
    output, last = _layers("lstm", x, torch.stack(list(hidden)), weights, *settings)
    return output, last[0], last[1]

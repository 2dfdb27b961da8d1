"""Optimizers' updates as pure functions, which the compiled step can capture.

A rule takes a parameter `p`, its gradient `g`, its state `s` (the optimizer's own entries, which it
replaces) and the group's settings `h`, and returns the new parameter. In a graph, the numbers in `h`
are tensors, except that zeros stay zeros: a rule may ask `on(h.momentum)`, but no more.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

State = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    update: Callable[[Tensor, Tensor, State, Any], Tensor]
    buffers: Callable[[dict[str, Any]], list[str]]  # the state entries that a group's settings call for
    fused: str | None = None  # torch's kernel for the whole update, if it has one


def on(setting: Any) -> bool:
    return isinstance(setting, Tensor) or bool(setting)


def pick(first: Any, then: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(first, then, otherwise) if isinstance(first, Tensor) else then if first else otherwise


def _decayed(p: Tensor, g: Tensor, h: Any) -> tuple[Tensor, Tensor]:
    g = -g if h.maximize else g
    if not on(h.weight_decay):
        return p, g
    if getattr(h, "decoupled_weight_decay", False):
        return p * (1 - h.lr * h.weight_decay), g
    return p, g + h.weight_decay * p


def _average(s: State, key: str, value: Tensor, decay: Any) -> Tensor:
    s[key] = s[key] * decay + value * (1 - decay)
    return s[key]


def _count(s: State) -> Tensor:
    s["step"] = s["step"] + 1
    return s["step"].double()


def sgd(p: Tensor, g: Tensor, s: State, h: Any) -> Tensor:
    p, g = _decayed(p, g, h)
    if on(h.momentum):
        b = s["momentum_buffer"] * h.momentum
        b = s["momentum_buffer"] = pick(h.first, g, b + (1 - h.dampening) * g) if on(h.dampening) else b + g
        g = g + h.momentum * b if h.nesterov else b
    return p - h.lr * g


def adam(p: Tensor, g: Tensor, s: State, h: Any) -> Tensor:
    p, g = _decayed(p, g, h)
    t, (b1, b2) = _count(s), h.betas
    mean, square = _average(s, "exp_avg", g, b1), _average(s, "exp_avg_sq", g * g, b2)
    if h.amsgrad:
        square = s["max_exp_avg_sq"] = torch.maximum(s["max_exp_avg_sq"], square)
    return p - h.once(h.lr / (1 - b1**t)) * mean / (square.sqrt() * h.once((1 - b2**t).rsqrt()) + h.eps)


def adamax(p: Tensor, g: Tensor, s: State, h: Any) -> Tensor:
    p, g = _decayed(p, g, h)
    t, (b1, b2) = _count(s), h.betas
    s["exp_inf"] = torch.maximum(s["exp_inf"] * b2, g.abs() + h.eps)
    return p - h.once(h.lr / (1 - b1**t)) * _average(s, "exp_avg", g, b1) / s["exp_inf"]


def nadam(p: Tensor, g: Tensor, s: State, h: Any) -> Tensor:
    p, g = _decayed(p, g, h)
    t, (b1, b2) = _count(s), h.betas
    mu, mu_next = (b1 * (1 - 0.5 * 0.96 ** (u * h.momentum_decay)) for u in (t, t + 1))
    s["mu_product"] = (s["mu_product"] * mu).to(s["mu_product"].dtype)
    product = s["mu_product"].double()
    mean, square = _average(s, "exp_avg", g, b1), _average(s, "exp_avg_sq", g * g, b2)
    ahead = h.once(h.lr * (1 - mu) / (1 - product)) * g + h.once(h.lr * mu_next / (1 - product * mu_next)) * mean
    return p - ahead / ((square * h.once(1 / (1 - b2**t))).sqrt() + h.eps)


def radam(p: Tensor, g: Tensor, s: State, h: Any) -> Tensor:
    p, g = _decayed(p, g, h)
    t, (b1, b2) = _count(s), h.betas
    mean, square = _average(s, "exp_avg", g, b1), _average(s, "exp_avg_sq", g * g, b2)
    limit = 2 / (1 - b2) - 1
    rho = limit - 2 * t * b2**t / (1 - b2**t)
    rectified = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho) * (1 - b2**t)).sqrt()
    scale = torch.where(h.once(rho - 5) > 0, h.once(rectified) / (square.sqrt() + h.eps), 1)
    return p - h.once(h.lr / (1 - b1**t)) * mean * scale


def rmsprop(p: Tensor, g: Tensor, s: State, h: Any) -> Tensor:
    p, g = _decayed(p, g, h)
    _count(s)
    square = _average(s, "square_avg", g * g, h.alpha)
    if h.centered:
        square = square - _average(s, "grad_avg", g, h.alpha).square()
    g = g / (square.sqrt() + h.eps)
    if on(h.momentum):
        g = s["momentum_buffer"] = s["momentum_buffer"] * h.momentum + g
    return p - h.lr * g


def adagrad(p: Tensor, g: Tensor, s: State, h: Any) -> Tensor:
    p, g = _decayed(p, g, h)
    s["sum"] = s["sum"] + g * g
    return p - h.once(h.lr / (1 + (_count(s) - 1) * h.lr_decay)) * g / (s["sum"].sqrt() + h.eps)


def adadelta(p: Tensor, g: Tensor, s: State, h: Any) -> Tensor:
    p, g = _decayed(p, g, h)
    _count(s)
    delta = (s["acc_delta"] + h.eps).sqrt() / (_average(s, "square_avg", g * g, h.rho) + h.eps).sqrt() * g
    _average(s, "acc_delta", delta * delta, h.rho)
    return p - h.lr * delta


def rprop(p: Tensor, g: Tensor, s: State, h: Any) -> Tensor:
    g = -g if h.maximize else g
    _count(s)
    agreement, size = g * s["prev"], s["step_size"]
    size = torch.where(agreement > 0, size * h.etas[1], torch.where(agreement < 0, size * h.etas[0], size))
    s["step_size"], s["prev"] = size.clamp(*h.step_sizes), torch.where(agreement < 0, 0, g)
    return p - s["prev"].sign() * s["step_size"]


def initial(key: str, p: Tensor, group: dict[str, Any]) -> Tensor:
    """A state entry as the optimizer itself would start it."""
    if key in ("step", "mu_product"):
        return torch.tensor(float(key == "mu_product"), device=p.device)
    start = {"sum": group.get("initial_accumulator_value"), "step_size": group["lr"]}.get(key) or 0
    return torch.full_like(p, float(start), requires_grad=False)


def _with(always: str, **optional: str) -> Callable[[dict[str, Any]], list[str]]:
    return lambda group: always.split() + [key for setting, key in optional.items() if group[setting]]


_ADAM = Rule(adam, _with("step exp_avg exp_avg_sq", amsgrad="max_exp_avg_sq"), fused="adam")
RULES: dict[type, Rule] = {
    optim.SGD: Rule(sgd, _with("", momentum="momentum_buffer"), fused="sgd"),
    optim.Adam: _ADAM,
    optim.AdamW: _ADAM,
    optim.Adamax: Rule(adamax, _with("step exp_avg exp_inf")),
    optim.NAdam: Rule(nadam, _with("step mu_product exp_avg exp_avg_sq")),
    optim.RAdam: Rule(radam, _with("step exp_avg exp_avg_sq")),
    optim.RMSprop: Rule(rmsprop, _with("step square_avg", momentum="momentum_buffer", centered="grad_avg")),
    optim.Adagrad: Rule(adagrad, _with("step sum"), fused="adagrad"),
    optim.Rprop: Rule(rprop, _with("step prev step_size")),
    optim.Adadelta: Rule(adadelta, _with("step square_avg acc_delta")),
}

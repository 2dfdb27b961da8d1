"""SGD as the classic trainers ran it."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.errors import check_choice
from canter.optim.rules import RULES, Rule, State, initial, pick


def _classic(p: Tensor, g: Tensor, s: State, h: Any) -> Tensor:
    r, m, decay, b = h.lr, h.momentum, h.weight_decay, s["momentum_buffer"]
    if h.rule == "crepe":
        s["momentum_buffer"] = m * b - r * g
        return p * (1 - decay * r) + s["momentum_buffer"]
    p, g = (p, g + decay * p) if h.rule == "torch7" else ((1 - decay) * p, g)
    s["momentum_buffer"] = pick(h.first, g, m * b + (1 - m) * g)
    return p - r * s["momentum_buffer"]


class ClassicSGD(torch.optim.Optimizer):
    """SGD as published recipes ran it. With rate r, momentum m, decay wd and gradient g:

    "torch7"  d = g + wd·p;  b = d at first, then m·b + (1−m)·d;  p −= r·b
    "nnx"     b = g at first, then m·b + (1−m)·g;  p = (1−wd)·p − r·b
    "crepe"   v = m·v − r·g, from v = 0;  p = p·(1 − wd·r) + v
    """

    def __init__(self, params: Any, lr: float, momentum: float = 0, weight_decay: float = 0, rule: str = "torch7"):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "rule": rule})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = self.defaults | param_group
        check_choice("rule", settings["rule"], ("torch7", "nnx", "crepe"))
        for name in ("lr", "momentum", "weight_decay"):
            if not settings[name] >= 0:
                raise ValueError(f"{name} must not be negative, but it is {settings[name]!r}.")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for p in group["params"]:
                    if p.grad is not None:
                        first = "momentum_buffer" not in self.state[p]
                        if first:
                            self.state[p]["momentum_buffer"] = initial("momentum_buffer", p, group)
                        state = dict(self.state[p])
                        p.copy_(_classic(p, p.grad, state, SimpleNamespace(**group, first=first)))
                        self.state[p]["momentum_buffer"].copy_(state["momentum_buffer"])
        return loss


RULES[ClassicSGD] = Rule(_classic, lambda group: ["momentum_buffer"])


def spare_biases(model: nn.Module, *, norms: bool = False) -> list[dict[str, Any]]:
    """Two parameter groups, the second without weight decay: biases and, with `norms`, every other vector too.

    Example: `torch.optim.SGD(spare_biases(model), lr=0.1, weight_decay=5e-4)`.
    """
    decayed: list[Tensor] = []
    spared: list[Tensor] = []
    for name, p in model.named_parameters():
        is_bias = "bias" in name.rpartition(".")[2].split("_")
        (spared if is_bias or (norms and p.dim() <= 1) else decayed).append(p)
    return [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]

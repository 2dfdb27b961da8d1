"""The fused kernels of torch's optimizers, and the hooks that would notice them."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from canter.private.eager import note_stepped

_optimizers = sys.modules[Optimizer.__module__]


def _fused_adam(group: dict[str, Any], params: list[Tensor], states: list[Any], unless: Tensor | None) -> None:
    for state in states if not params[0].is_cpu else ():
        state["step"] = state["step"].to(params[0].device)
    keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
    lists = [[state[key] for state in states if key in state] for key in keys]
    torch._foreach_add_(lists[3], 1)
    kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    beta1, beta2 = map(float, group["betas"])
    with torch.no_grad():
        kernel(params, [p.grad for p in params], *lists, beta1=beta1, beta2=beta2, found_inf=unless, **settings)
    if unless is not None:
        torch._foreach_sub_(lists[3], [unless] * len(params))


def _fused_adagrad(group: dict[str, Any], params: list[Tensor], states: list[Any]) -> None:
    sums, steps = ([state[key] for state in states] for key in ("sum", "step"))
    settings = {key: group[key] for key in ("lr", "lr_decay", "weight_decay", "eps", "maximize")}
    torch._foreach_add_(steps, 1)
    grads: list[Any] = [p.grad for p in params]
    with torch.no_grad():
        torch._fused_adagrad_(params, grads, sums, steps, **settings)


def fused_step(optimizer: Optimizer, unless: Tensor | None) -> None:
    """The kernel that SGD, Adagrad, Adam or AdamW calls with `fused=True`, without the Python around it."""
    for group in optimizer.param_groups:
        params = [p for p in group["params"] if p.grad is not None]
        if params and isinstance(optimizer, torch.optim.Adam):
            _fused_adam(group, params, [optimizer.state[p] for p in params], unless)
        elif params and isinstance(optimizer, torch.optim.Adagrad):
            _fused_adagrad(group, params, [optimizer.state[p] for p in params])
        elif params:
            buffers = [optimizer.state[p]["momentum_buffer"] for p in params] if group["momentum"] else []
            with torch.set_grad_enabled(False):
                torch._fused_sgd_(
                    params, [p.grad for p in params], buffers, lr=group["lr"], weight_decay=group["weight_decay"],
                    momentum=group["momentum"], dampening=group["dampening"], nesterov=group["nesterov"],
                    maximize=group["maximize"], is_first_step=False, found_inf=unless,
                )  # fmt: skip
    note_stepped(optimizer)


def is_observed(optimizer: Optimizer) -> bool:
    """Whether someone has hooked or replaced `step`, so that it must really be called."""
    try:
        hooks = (
            optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks,
            _optimizers._global_optimizer_pre_hooks, _optimizers._global_optimizer_post_hooks,
        )  # fmt: skip
    except AttributeError:
        return True
    own = vars(optimizer).get("step")
    is_a_schedulers_wrapper = getattr(own, "__wrapped__", None) is type(optimizer).step
    return any(hooks) or (own is not None and not is_a_schedulers_wrapper)

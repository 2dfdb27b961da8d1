"""The fused kernels of torch's optimizers, and the hooks that would notice them."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from canter.private.eager import note_stepped

_optimizers = sys.modules[Optimizer.__module__]


def fused_kernel(
    kind: str,
    params: list[Tensor],
    grads: Any,
    state: dict[str, list[Tensor]],
    group: Any,
    unless: Tensor | None = None,
) -> None:
    """What "adam", "adagrad" or "sgd" calls with `fused=True`, once the steps are counted. Gradients must be off."""
    lr, decay, maximize = group["lr"], group["weight_decay"], group["maximize"]
    if kind == "adam":
        kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        kernel(
            params, grads, state["exp_avg"], state["exp_avg_sq"], state.get("max_exp_avg_sq", []), state["step"], lr=lr,
            beta1=float(group["betas"][0]), beta2=float(group["betas"][1]), weight_decay=decay, eps=group["eps"],
            amsgrad=group["amsgrad"], maximize=maximize, found_inf=unless,
        )  # fmt: skip
    elif kind == "adagrad":
        torch._fused_adagrad_(
            params, grads, state["sum"], state["step"], lr=lr, lr_decay=group["lr_decay"], weight_decay=decay,
            eps=group["eps"], maximize=maximize,
        )  # fmt: skip
    else:
        torch._fused_sgd_(
            params, grads, state.get("momentum_buffer", []), lr=lr, weight_decay=decay, momentum=group["momentum"],
            dampening=group["dampening"], nesterov=group["nesterov"], maximize=maximize, is_first_step=False,
            found_inf=unless,
        )  # fmt: skip


@torch.no_grad()
def fused_step(optimizer: Optimizer, kind: str, keys_of: Callable[[Any], list[str]], unless: Tensor | None) -> None:
    """`optimizer.step()` without the Python around its kernel. `keys_of` names the state that a group has."""
    for group in optimizer.param_groups:
        params = [p for p in group["params"] if p.grad is not None]
        if not params:
            continue
        states, keys = [optimizer.state[p] for p in params], keys_of(group)
        for own in states if "step" in keys and not params[0].is_cpu else ():
            own["step"] = own["step"].to(params[0].device)
        state = {key: [own[key] for own in states] for key in keys}
        if "step" in state:
            _count_step(state["step"])
        fused_kernel(kind, params, [p.grad for p in params], state, group, unless)
        if unless is not None and "step" in state:
            torch._foreach_sub_(state["step"], [unless] * len(params))
    note_stepped(optimizer)


def _count_step(counts: list[Tensor]) -> None:
    if counts[0].is_cpu:  # a plain 1 would be made into a tensor anew for each
        torch._foreach_add_(counts, torch.ones((), device="cpu"), alpha=1)
    else:
        torch._foreach_add_(counts, 1)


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

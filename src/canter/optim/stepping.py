"""Calls an optimizer as a plain loop would, or takes its fused kernel where that is the same but for rounding."""

import inspect
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from canter.core import switches
from canter.optim.joint import AnyOptimizer, Joint, members
from canter.optim.rules import RULES
from canter.optim.state import move_state, parameters
from canter.private.eager import write_count
from canter.private.optimizers import fused_step, is_observed

_FUSED_STATE = {optim.SGD: "momentum_buffer", optim.Adam: "exp_avg", optim.AdamW: "exp_avg", optim.Adagrad: "sum"}


@lru_cache
def _closure(step: Any) -> inspect.Parameter | None:
    return inspect.signature(step).parameters.get("closure")


def needs_closure(optimizer: AnyOptimizer) -> bool:
    closure = None if isinstance(optimizer, Joint) else _closure(type(optimizer).step)
    return closure is not None and closure.default is inspect.Parameter.empty


def takes_closure(optimizer: AnyOptimizer) -> bool:
    """Other people's optimizers, such as SAM, often need one that their signature makes optional."""
    if isinstance(optimizer, Joint):
        return False
    foreign = type(optimizer) not in RULES and not type(optimizer).step.__module__.startswith("torch.")
    return needs_closure(optimizer) or (foreign and _closure(type(optimizer).step) is not None)


def write_counts(optimizer: AnyOptimizer) -> list[tuple[int, int]] | None:
    """Changes when a parameter or a gradient does. None if torch cannot tell."""
    tensors = [tensor for p in parameters(optimizer) for tensor in (p, p.grad) if tensor is not None]
    try:
        return [(id(tensor), write_count(tensor)) for tensor in tensors]
    except AttributeError:
        return None


def learning_rates(optimizer: AnyOptimizer, key: str) -> dict[str, float]:
    """The first group's rate under `key`, the second's under "key/1", and so on."""
    groups = optimizer.param_groups
    return {f"{key}/{at}" if at else key: float(g["lr"]) for at, g in enumerate(groups) if g.get("lr") is not None}


def lie_alike(one: Tensor, other: Tensor) -> bool:
    """The stride of a dimension of size 1 means nothing."""
    return one.stride() == other.stride() or (one.is_cpu and one.is_contiguous() and other.is_contiguous())


def _can_fuse(optimizer: Optimizer) -> bool:
    """torch's fused kernels walk memory in step, so each parameter, gradient and buffer must be laid out alike."""
    key = _FUSED_STATE.get(type(optimizer))
    first = parameters(optimizer)[0]
    dtype = first.dtype
    if key is None or dtype not in (torch.float32, torch.float64) or (key == "sum" and not first.is_cpu):
        return False
    for group in optimizer.param_groups:
        chosen = group["foreach"] is not None or group["fused"] is False or group["differentiable"]
        if chosen or group.get("capturable") or isinstance(group["lr"], Tensor):
            return False
        stateless = key == "momentum_buffer" and not group["momentum"]
        for p in group["params"]:
            if (grad := p.grad) is None:
                continue
            if (
                type(grad) is not Tensor
                or grad.device != first.device
                or grad.dtype is not dtype
                or grad.is_sparse
                or not lie_alike(p, grad)
            ):
                return False
            buffer = None if stateless else optimizer.state.get(p, {}).get(key)
            if not stateless and (buffer is None or not lie_alike(p, buffer) or buffer.dtype is not dtype):
                return False
    return True


def _fused_step(optimizer: Optimizer, unless: Tensor | None) -> None:
    rule = RULES[type(optimizer)]
    fused_step(optimizer, str(rule.fused), rule.buffers, unless)


@cache
def _fused_kernel_works(kind: Any, device: torch.device) -> bool:
    """It is reached through torch's private interface, so it is tried once beside the optimizer's own step."""
    ours, theirs = (
        kind([torch.ones(2, dtype=torch.float32, device=device, requires_grad=True)], lr=0.1) for _ in range(2)
    )
    for each in (ours, theirs):
        parameters(each)[0].grad = torch.tensor([1.0, -2.0], dtype=torch.float32, device=device)
    try:
        for each in (ours, theirs, theirs):
            each.step()
        _fused_step(ours, None)
    except (AttributeError, KeyError, RuntimeError, TypeError):
        return False
    return torch.allclose(parameters(ours)[0], parameters(theirs)[0])


def zero_grad(optimizer: AnyOptimizer) -> None:
    for each in members(optimizer):
        if type(each).zero_grad is not Optimizer.zero_grad or "zero_grad" in vars(each):
            each.zero_grad()
            continue
        for p in parameters(each):  # all that torch's own does, in a tenth of the time
            p.grad = None


def step_optimizer(optimizer: AnyOptimizer, may_fuse: bool, unless: Tensor | None = None) -> None:
    """`optimizer.step()`, fused if the user left that open. It is void where `unless` is true."""
    for each in members(optimizer):
        _step(each, may_fuse, unless)


def _step(optimizer: Optimizer, may_fuse: bool, unless: Tensor | None) -> None:
    kind: Any = type(optimizer)
    may_fuse = may_fuse and switches.is_on("fused optimizer") and _can_fuse(optimizer)
    if may_fuse and not is_observed(optimizer) and _fused_kernel_works(kind, parameters(optimizer)[0].device):
        _fused_step(optimizer, None if unless is None else unless.float())
    elif unless is None or not unless:  # this waits for the GPU: the optimizer's own step cannot be made void
        optimizer.step()


def hand_back(optimizer: AnyOptimizer) -> None:
    """Leave the optimizer as its own `step` would have, and drop the last gradients."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            p.grad = None
    move_state(optimizer, may_be_behind=False)


def why_no_rule(optimizer: AnyOptimizer) -> str | None:
    """Why this optimizer's own `step` must run, if it must."""
    if isinstance(optimizer, Joint):
        return next(filter(None, map(why_no_rule, optimizer.members)), None)
    if type(optimizer) not in RULES:
        return f"canter has no captured rule for {type(optimizer).__name__}"
    if is_observed(optimizer):
        return "its step is hooked"
    if "zero_grad" in vars(optimizer):
        return "its zero_grad has been replaced"
    for group in optimizer.param_groups:
        if group.get("differentiable") or any(p.is_complex() for p in group["params"]):
            return "it is differentiable or has complex parameters"
    return None

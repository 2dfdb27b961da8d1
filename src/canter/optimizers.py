"""Eager work on an optimizer and its gradients, in as few kernels as torch offers."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from canter.compiled import private
from canter.rules import RULES
from canter.state import is_sharded, local_part, parameters, steps_to_host

_FUSED_STATE = {optim.SGD: "momentum_buffer", optim.Adam: "exp_avg", optim.AdamW: "exp_avg", optim.Adagrad: "sum"}


def _closure(optimizer: Optimizer) -> inspect.Parameter | None:
    return inspect.signature(type(optimizer).step).parameters.get("closure")


def needs_closure(optimizer: Optimizer) -> bool:
    return (closure := _closure(optimizer)) is not None and closure.default is inspect.Parameter.empty


def may_want_closure(optimizer: Optimizer) -> bool:
    """Other people's optimizers, such as SAM, often need one that their signature makes optional."""
    foreign = type(optimizer) not in RULES and not type(optimizer).step.__module__.startswith("torch.")
    return foreign and _closure(optimizer) is not None


def rates(optimizer: Optimizer, name: str) -> dict[str, float]:
    """ "lr" for a plain trainer's first group; "lr/1" for its second; "lr/NAME" for a phase."""
    key = "lr" if name == "loss" else f"lr/{name}"
    groups = optimizer.param_groups
    return {f"{key}/{at}" if at else key: float(g["lr"]) for at, g in enumerate(groups) if g.get("lr") is not None}


def _values(grad: Tensor) -> Tensor:
    grad = grad.coalesce().values() if grad.is_sparse else grad
    return torch.view_as_real(grad) if grad.is_complex() else grad


def checksum(grads: list[Tensor]) -> Any:
    """A number that is finite if all the gradients are."""
    if not grads or (grads[0].is_cpu and all(type(g) is Tensor for g in grads)):
        return abs(
            sum([(g.sum() if g.dtype is not torch.float16 else g.sum(dtype=torch.float32)).item() for g in grads])
        )
    return joint_norm(grads)


def joint_norm(grads: list[Tensor]) -> Tensor:
    groups = [[_values(g) for g in grads if is_sharded(g) == sharded] for sharded in (False, True)]
    norms: list[Any] = [torch.nn.utils.get_total_norm(group) for group in groups if group]
    norms = [norm.full_tensor() if is_sharded(norm) else norm for norm in norms]
    return norms[0] if len(norms) == 1 else torch.hypot(*norms)


def multiply(grads: list[Any], factor: Any) -> None:
    grads = list(map(local_part, grads))
    if grads and all(type(g) is Tensor and not g.is_sparse and g.dtype == grads[0].dtype for g in grads):
        private.multiply_all(grads, factor)
    else:
        for grad in grads:
            grad.mul_(factor)


def _alike(one: Tensor, other: Tensor) -> bool:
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
            if type(grad) is not Tensor or grad.dtype is not dtype or grad.is_sparse or not _alike(p, grad):
                return False
            buffer = None if stateless else optimizer.state.get(p, {}).get(key)
            if not stateless and (buffer is None or not _alike(p, buffer) or buffer.dtype is not dtype):
                return False
    return True


@cache
def _fused_kernel_works(kind: Any) -> bool:
    """It is reached through torch's private interface, so it is tried once beside the optimizer's own step."""
    ours, theirs = (kind([torch.ones(2, device="cpu", requires_grad=True)], lr=0.1) for _ in range(2))
    for each in (ours, theirs):
        parameters(each)[0].grad = torch.tensor([1.0, -2.0], device="cpu")
    try:
        for each in (ours, theirs, theirs):
            each.step()
        private.fused_step(ours, None)
    except (AttributeError, KeyError, RuntimeError, TypeError):
        return False
    return torch.allclose(parameters(ours)[0], parameters(theirs)[0])


def zero_grad(optimizer: Optimizer) -> None:
    if type(optimizer).zero_grad is not Optimizer.zero_grad or "zero_grad" in vars(optimizer):
        optimizer.zero_grad()
        return
    for p in parameters(optimizer):  # all that torch's own does, in a tenth of the time
        p.grad = None


def step(optimizer: Optimizer, may_fuse: bool, unless: Tensor | None = None) -> None:
    """`optimizer.step()`, fused if the user left that open. On a GPU, only to be void where `unless` is true."""
    kind: Any = type(optimizer)
    may_fuse = may_fuse and (unless is not None or parameters(optimizer)[0].is_cpu) and _can_fuse(optimizer)
    if may_fuse and not private.is_observed(optimizer) and _fused_kernel_works(kind):
        private.fused_step(optimizer, None if unless is None else unless.float())
    elif unless is None or not unless:  # this waits for the GPU: the optimizer's own step cannot be made void
        optimizer.step()


def hand_back(optimizer: Optimizer) -> None:
    """Leave the optimizer as its own `step` would have, and drop the last gradients."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            p.grad = None
    steps_to_host(optimizer)

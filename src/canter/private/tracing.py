"""What rewrites need to know and do while a step is traced."""

import gc
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_MIDDLING = 1024  # a size that calls for no rewrite that is meant for small or for large tensors
_for_inductor = ContextVar("for_inductor", default=False)


@contextmanager
def building_for(native: bool) -> Iterator[None]:
    token = _for_inductor.set(native)
    try:
        yield
    finally:
        _for_inductor.reset(token)


def is_native() -> bool:
    """Whether Inductor is to build what is being traced. Otherwise it will run on torch's own kernels."""
    return _for_inductor.get()


def unwatched() -> Any:
    """A context in which no torch function mode sees a call."""
    return torch._C.DisableTorchFunction()


def memory(tensor: Tensor) -> int:
    """Equal for the views of one tensor, real or traced."""
    return tensor.untyped_storage()._cdata


@contextmanager
def autograd_on() -> Iterator[None]:
    """Inside an operation of ours, where torch has switched autograd off."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.AutogradFunctionality, False), guard(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


@contextmanager
def aside_from_autograd(tensors: list[Tensor]) -> Iterator[None]:
    """For a trial amid the user's forward. Checkpointing does not see it, nor autograd its writes to these tensors."""
    counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with own_hooks, torch.autograd._unsafe_preserve_version_counter(counted):
        yield


def is_mapped() -> bool:
    """Whether this runs under `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def has_dual_numbers() -> bool:
    """Whether this runs under forward-mode differentiation."""
    return torch.autograd.forward_ad._current_level >= 0


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for many tensors, as with `is_grads_batched=True`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def is_channels_last(tensor: Tensor) -> bool:
    """As torch judges it when it picks the layout of a result."""
    return torch._prims_common.suggest_memory_format(tensor) == torch.channels_last


def signature(op: Any) -> str:
    """An operation's schema, without its name."""
    return "(" + str(op._schema).partition("(")[2]


def undecomposed() -> Any:
    """While tracing: dispatch as eager code does, past the decompositions that are written in Python."""
    return torch._C._DisablePythonDispatcher()


def depends_on_data(size: Any) -> bool:
    return not isinstance(size, int) and size.node.hint is None


def size_hint(size: Any) -> int:
    """A size that may be symbolic, as a number to choose a rewrite by. It adds no guard."""
    return size if isinstance(size, int) else _MIDDLING if depends_on_data(size) else size.node.hint


@contextmanager
def quietly() -> Iterator[None]:
    """The compiler logs its failures at length, where canter has the plan. And it makes many objects that all live."""
    before, collecting = logging.root.manager.disable, gc.isenabled()
    logging.disable(logging.ERROR)
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
        if collecting:
            gc.enable()

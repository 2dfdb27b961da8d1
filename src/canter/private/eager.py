"""The private names that eager steps touch. Each caller does without, should one be gone."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

COMPILED_CHILD = "_orig_mod"  # where `torch.compile(module)` keeps the module


def plain_name(name: str) -> str:
    """A key as it would be had the user not called `torch.compile` on the model or a part of it."""
    return ".".join(part for part in name.split(".") if part != COMPILED_CHILD)


def hugging_face_checksum(dataset: Any) -> Any:
    return getattr(dataset, "_fingerprint", None)


def write_count(tensor: Tensor) -> int:
    """Grows with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


def multiply_all(tensors: list[Tensor], factor: Any) -> None:
    """In one kernel, for a GPU."""
    torch._foreach_mul_(tensors, factor)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one kernel, for a GPU."""
    torch._foreach_copy_(targets, sources)


def note_stepped(optimizer: Optimizer) -> None:
    """A scheduler warns if it has not seen `optimizer.step()`, which a fused or compiled update never calls."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def output_bytes(node: Any) -> int:
    """The size of the results of the operation that an autograd node is the backward of."""
    return sum(
        math.prod(each.shape) * each.dtype.itemsize for each in node._input_metadata if not each.is_nested_tensor
    )


def result_shape(node: Any, at: int) -> list[int]:
    """Of one of those results."""
    result = node._input_metadata[at]
    return [] if result.is_nested_tensor else list(result.shape)


def watch_workers() -> None:
    """Have torch put in its handler of SIGCHLD now, and not when the first loader starts its workers."""
    with suppress(AttributeError):
        torch.utils.data._utils.signal_handling._set_SIGCHLD_handler()


class ReplacedKernels:
    """Stand-ins for ATen's CPU kernels. One that returns NotImplemented leaves the call to torch's."""

    def __init__(self, kernels: dict[str, Callable[..., Any]]) -> None:
        self.kernels, self.users, self.lock = kernels, 0, threading.Lock()

    @contextmanager
    def installed(self) -> Iterator[None]:
        def serve(ours: Any, theirs: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
            result = ours(*args, **kwargs)
            return theirs.call_boxed(keys, *args, **kwargs) if result is NotImplemented else result

        with self.lock, warnings.catch_warnings(action="ignore"):  # torch remarks on any replaced kernel
            if not self.users:
                self.library = torch.library.Library("aten", "IMPL")
                for name, ours in self.kernels.items():
                    theirs = torch.library.get_kernel(f"aten::{name}", "CPU")
                    self.library.impl(name, partial(serve, ours, theirs), "CPU", with_keyset=True)
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.library._destroy()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _onednn_linear()(x, weight, bias, "none", (), None)


@cache
def _onednn_linear() -> Any:
    return torch.ops.mkldnn._linear_pointwise.default._op

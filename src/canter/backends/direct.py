"""Operations of canter's own that are written in Python, and that a listing calls with no dispatcher in between."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from canter.private import operators, tracing

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
_library = torch.library.Library("canter", "FRAGMENT")


def operation(schema: str) -> Callable[[Callable[..., None]], Any]:
    """Declares a function that writes to its arguments. It gets `Tensor[] numbers` as a list of Python numbers."""

    def declare(function: Callable[..., None]) -> Any:
        name = _library.define(schema)
        op = getattr(torch.ops.canter, name).default
        names = operators.argument_names(op)

        def on_tensors(*args: Any) -> None:
            function(*([each.item() for each in arg] if name == "numbers" else arg for name, arg in zip(names, args)))

        _library.impl(name, on_tensors, "CPU")
        _library.impl(name, lambda *args: None, "Meta")
        FUNCTIONS[op] = function
        return op

    return declare


def is_listed(tensor: Tensor) -> bool:
    """While tracing: whether operations on this tensor will be run by a listing, on a CPU."""
    return tensor.is_cpu and not tracing.is_native()


@operation("copy_if(Tensor(a!) target, Tensor source, Tensor[] numbers) -> ()")
def _copy_if(target: Tensor, source: Tensor, numbers: list[Any]) -> None:
    if numbers[0]:
        target.copy_(source)


def copy_if(condition: Tensor, target: Tensor, source: Tensor) -> None:
    """While tracing. A listing can branch on the condition, where a kernel must read both tensors."""
    if is_listed(target) and target.dim():
        _copy_if(target, source, [condition])
    else:
        target.copy_(torch.where(condition, source, target))

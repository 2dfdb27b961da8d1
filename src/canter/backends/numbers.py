"""Arithmetic on single numbers, as Python expressions.

A step has dozens of such operations: on the loss, the counts, the rates and the verdict. Each takes torch two
microseconds or more, and Python a fiftieth of that.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from canter.backends.memory import has_fixed_size, value_of
from canter.private import operators

_MOST = 4  # elements of a short vector, such as a metric's total and count
_C_TYPES: dict[torch.dtype, Any] = {
    torch.float64: ctypes.c_double,
    torch.float32: ctypes.c_float,
    torch.int64: ctypes.c_int64,
    torch.bool: ctypes.c_bool,
}

_ANY = {
    "eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}", "gt": "{} > {}", "ge": "{} >= {}",
    "where": "{1} if {0} else {2}", "logical_not": "not {}", "clone": "{}",
}  # fmt: skip
_SUMS = {"add": "{} + {}", "sub": "{} - {}", "rsub": "{1} - {0}", "neg": "-{}", "abs": "abs({})"}
_FLOATS = _ANY | _SUMS | {
    "mul": "{} * {}", "div": "divide({}, {})", "reciprocal": "divide(1, {})", "pow": "power({}, {})",
    "sqrt": "root({})", "rsqrt": "divide(1, root({}))", "_to_copy": "float({})", "copy": "{1}",
}  # fmt: skip
# By the type of the result. Whole numbers are not multiplied, since Python's would not overflow as torch's do.
_FORMULAS = {
    torch.float64: _FLOATS,
    torch.float32: _FLOATS,
    torch.int64: _ANY | _SUMS,
    torch.bool: _ANY | {"bitwise_and": "{} & {}", "bitwise_or": "{} | {}", "bitwise_not": "not {}"},
}


def _as_torch_would(quick: Callable[..., float], exact: Callable[..., Tensor]) -> Callable[..., float]:
    """Python raises where torch gives infinity or NaN."""

    def function(one: float, other: float) -> float:
        try:
            return quick(one, other)
        except (ArithmeticError, ValueError):
            return exact(torch.tensor(one, dtype=torch.float64, device="cpu"), other).item()

    return function


FUNCTIONS = {
    "divide": _as_torch_would(lambda one, other: one / other, torch.div),
    "power": _as_torch_would(math.pow, torch.pow),
    "root": lambda number: math.sqrt(number) if number >= 0 else math.nan,
}


def is_short(value: Any) -> bool:
    """Whether a tensor may be handled as a few Python numbers."""
    if not (isinstance(value, Tensor) and value.is_cpu and value.dtype in _C_TYPES and has_fixed_size(value)):
        return False
    return value.dim() <= 1 and 0 < value.numel() <= _MOST


def cell(tensor: Tensor, at: int) -> Any:
    """One element of a short tensor, whose `.value` is read and set with no call into torch."""
    stride = tensor.stride(0) if tensor.dim() else 0
    found = _C_TYPES[tensor.dtype].from_address(tensor.data_ptr() + at * stride * tensor.element_size())
    found.memory = tensor.untyped_storage()  # which keeps the address valid
    return found


def formulas(node: fx.Node, read: Callable[[Any], list[str] | None]) -> list[str] | None:
    """An expression for each element of the node's result, or None. `read` gives those of an argument, if it can."""
    result, name = value_of(node), operators.name(node.target)
    if not is_short(result):
        return None
    if name == "stack":
        parts: Any = node.args[0]
        each = [read(part) if value_of(part).dtype == result.dtype else None for part in parts]
        return [numbers[0] for numbers in each if numbers] if all(each) else None
    formula = _FORMULAS[result.dtype].get(name.removesuffix("_"))
    has_settings = node.kwargs and name not in ("_to_copy", "clone")
    if formula is None or has_settings or (name == "_to_copy" and not value_of(node.args[0]).is_cpu):
        return None
    if result.dtype == torch.bool and any(
        getattr(value_of(each), "dtype", None) == torch.float32 for each in node.args
    ):
        return None  # torch would round the other side to 32 bits before it compares them
    arguments = [read(argument) for argument in node.args]
    if not all(arguments) or len(arguments) != _arity(formula):
        return None
    return [formula.format(*(each[at % len(each)] for each in arguments if each)) for at in range(result.numel())]


def _arity(formula: str) -> int:
    return 2 if formula == "{1}" else formula.count("{")

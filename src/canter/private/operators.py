"""Facts about ATen's operations, and the quickest way to call each from Python."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
# Besides the pointwise operations, these can fill a tensor that is given to them, if it is contiguous.
_FILL_ROWS = {
    "mm", "addmm", "bmm", "baddbmm", "mv", "sum", "mean", "amax", "argmax", "index_select", "cat", "gelu",
    "gelu_backward", "_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data",
}  # fmt: skip
# For these, torch's Python function takes the operation's own arguments, and parses them faster than the dispatcher.
_FUNCTIONS = _FILL_ROWS - {"_softmax_backward_data"} | {"native_batch_norm", "native_layer_norm", "convolution"}
_METHODS = {"t", "view", "transpose", "permute", "expand", "unsqueeze", "select", "copy_", "fill_", "zero_"}


def is_operation(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def name(op: Any) -> str:
    """Without its overload's, as "add". An operation that is not ATen's keeps its namespace."""
    return op._schema.name.removeprefix("aten::") if is_operation(op) else ""


def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in getattr(op, "tags", ()) or name(op) == "threshold_backward"


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that this call changes."""
    op: Any = node.target
    if not is_operation(op):
        return []
    given = dict(zip(argument_names(op), node.args)) | node.kwargs
    names = [argument.name for argument in op._schema.arguments if argument.is_write]
    if "batch_norm" in name(op) and "backward" not in name(op):  # its schema does not always own up to these
        names += ["running_mean", "running_var"]
    found: list[fx.Node] = []
    fx.map_arg([given.get(each) for each in names], found.append)
    return found


@cache
def function(op: Any) -> Callable[..., Any]:
    """It takes the arguments that `op` has in a graph."""
    if not is_operation(op):
        return op
    if name(op).removesuffix("_") in ("add", "sub", "rsub") and op._overloadname == "Scalar":
        return op._op  # Python's function would take its `alpha` for something else
    in_place = name(op).endswith("_")
    if name(op) in _METHODS or (is_pointwise(op) and in_place):
        return getattr(torch._C.TensorBase, name(op), op._op)
    if name(op) in _FUNCTIONS or is_pointwise(op):
        return getattr(torch._C._VariableFunctions, name(op), op._op)
    return op._op


@cache
def filling(op: Any, is_contiguous: bool) -> tuple[Callable[..., Any], str] | None:
    """A function that writes the result of `op` into a given tensor, and the keyword that takes the tensor."""
    if not (is_contiguous if name(op) in _FILL_ROWS else is_pointwise(op)) or op._schema.is_mutable:
        return None
    own = [(argument.name, argument.type) for argument in op._schema.arguments]
    for overload in op.overloadpacket.overloads():
        twin = getattr(op.overloadpacket, overload)
        *rest, last = twin._schema.arguments
        # torch generates many such overloads, as the operation and then a copy.
        if last.is_out and [(a.name, a.type) for a in rest] == own and torch.Tag.generated not in twin.tags:
            return (twin._op, last.name) if function(op) is op._op else (function(op), "out")
    return None


def without_autograd() -> Any:
    """A context in which calls go straight to their kernels. Unlike inference mode, it makes ordinary tensors."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def find_non_finite(found: Tensor, tensors: list[Tensor]) -> None:
    """Sets `found` to 1 if any of their elements is NaN or infinite."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, _ONE)

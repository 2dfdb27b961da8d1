"""The text of a listing as it is written: its lines, its names, and the ways between numbers and tensors."""

from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from canter.backends import numbers
from canter.backends.memory import Memory, value_of
from canter.private import operators

# These cast a lone number to the other operand's type on each call.
_TAKE_ANY_NUMBER = {
    getattr(torch.ops.aten, name).Tensor for name in ("add", "sub", "mul", "div", "add_", "mul_", "div_")
}


class Known(IntEnum):
    """From when a value, or at least the tensor that will hold it, exists."""

    WRITING = 0
    BINDING = 1
    RUNNING = 2


class Source:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.scope: dict[str, Any] = {"cell": numbers.cell, "without_autograd": operators.without_autograd}
        self.scope |= numbers.FUNCTIONS
        self.binding: list[str] = []
        self.running: list[str] = []
        self.names: dict[fx.Node, str] = {}  # of the variable that holds a node's result
        self.known: dict[fx.Node, Known] = {}
        self.constants: set[fx.Node] = set()  # their values never change
        self.numbers: dict[fx.Node, list[str]] = {}  # the variables of results that Python has worked out
        self.cells: dict[tuple[str, int], str] = {}

    def define(self, node: fx.Node, name: str, known: Known) -> None:
        self.names[node], self.known[node] = name, known

    def assign(self, node: fx.Node, text: str) -> None:
        self.define(node, f"{node.name}_", Known.RUNNING)
        self.running.append(f"{node.name}_ = {text}")

    def named(self, value: Any) -> str:
        """A name under which the listing finds this object."""
        label = getattr(value, "__name__", "") if callable(value) else "tensor" if isinstance(value, Tensor) else ""
        name = f"{label if label.isidentifier() else 'value'}{len(self.scope)}_global"
        self.scope[name] = value
        return name

    def call(self, node: fx.Node) -> str:
        return f"{self.named(operators.function(node.target))}({', '.join(self.arguments(node))})"

    def arguments(self, node: fx.Node) -> list[str]:
        like, args = value_of(node), node.args
        casts = node.target in _TAKE_ANY_NUMBER and not node.kwargs and len(args) == 2
        if casts and like.is_cpu and like.dim() and like.dtype in (torch.float32, torch.float64):
            return [self._as_number_of(like.dtype, argument) or self.text(argument) for argument in args]
        return [*map(self.text, args), *(f"{key}={self.text(value)}" for key, value in node.kwargs.items())]

    def _as_number_of(self, dtype: torch.dtype, argument: Any) -> str | None:
        """A tensor of this type that holds a lone number."""
        if type(argument) in (int, float):
            return self.named(torch.tensor(argument, dtype=torch.float64, device="cpu").to(dtype))
        like = value_of(argument)
        if isinstance(like, Tensor) and not like.dim() and like.dtype != dtype and (read := self.read(argument)):
            return self._stored(read, torch.empty((), dtype=dtype, device="cpu"))
        return None

    def text(self, argument: Any) -> str:
        if isinstance(argument, fx.Node):
            if argument not in self.names:
                self._make_tensor_of_numbers(argument)
            return self.names[argument]
        if isinstance(argument, (list, tuple)):
            items = "".join(f"{self.text(item)}, " for item in argument)
            return f"[{items}]" if isinstance(argument, list) else f"({items})"
        return repr(argument) if argument is None or type(argument) in (int, bool, str) else self.named(argument)

    # Between Python's numbers and tensors.

    def read(self, argument: Any) -> list[str] | None:
        """An expression for each element of a short tensor, or for a number."""
        if not isinstance(argument, fx.Node):
            return [f"({self.text(argument)})"] if type(argument) in (int, float, bool) else None
        like = value_of(argument)
        if argument in self.numbers:
            return self.numbers[argument]
        if isinstance(like, torch.SymInt):
            return [self.names[argument]]
        if not numbers.is_short(like):
            return None
        if argument in self.constants:
            return list(map(self.named, self.scope[self.names[argument]].reshape(-1).tolist()))
        if self.known[argument] < Known.RUNNING:
            return [f"{self.cell(argument, at)}.value" for at in range(like.numel())]
        return [f"{self.names[argument]}.item()"] if like.numel() == 1 else None

    def cell(self, node: fx.Node, at: int) -> str:
        name = self.names[node]
        if (name, at) not in self.cells and self.known[node] == Known.WRITING:
            self.cells[name, at] = self.named(numbers.cell(self.scope[name], at))
        elif (name, at) not in self.cells:
            self.cells[name, at] = f"{name}_cell{at}"
            self.binding.append(f"{name}_cell{at} = cell({name}, {at})")
        return self.cells[name, at]

    def _make_tensor_of_numbers(self, node: fx.Node) -> None:
        like, values = value_of(node), self.numbers[node]
        if not self.memory.blocks[node][0].escapes:
            self.define(node, self._stored(values, empty_like(like)), Known.WRITING)
            return
        is_quick = not like.dim() and like.dtype != torch.float32  # that function would raise on an overflow
        make = partial(torch.scalar_tensor if is_quick else torch.tensor, dtype=like.dtype, device=like.device)
        listed = ", ".join(values)
        self.assign(node, f"{self.named(make)}([{listed}])" if like.dim() else f"{self.named(make)}({listed})")

    def _stored(self, values: list[str], tensor: Tensor) -> str:
        self.running += [f"{self.named(numbers.cell(tensor, at))}.value = {value}" for at, value in enumerate(values)]
        return self.named(tensor)


def empty_like(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)

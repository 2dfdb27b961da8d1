"""The traced tier: a graph written out as one flat Python function, which calls torch's own kernels.

    def bind(weight, bias):                  # once for these tensors
        t = t_(weight)                       # views of them are taken here
        def run(x):                          # for each call
            addmm_(bias, x, t, out=addmm)    # a small result has a fixed place, and so have its views
            clamp_min_(addmm, 0, out=addmm)  # a pointwise result goes over an operand that is no longer needed
            ...

What depends on no input is worked out as the listing is written. Single numbers are left to Python (`numbers.py`).
"""

import operator
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from canter.backends import direct, numbers
from canter.backends.memory import Memory, has_fixed_size, order_in_memory, value_of
from canter.backends.simplify import can_be_listed, simplify
from canter.core import nested
from canter.private import operators

_READ_ONLY_THE_SHAPE = ("ones_like", "zeros_like", "full_like", "new_zeros", "new_ones", "new_full")
_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
# These cast a lone number to the other operand's type on each call.
_TAKE_ANY_NUMBER = {
    getattr(torch.ops.aten, name).Tensor for name in ("add", "sub", "mul", "div", "add_", "mul_", "div_")
}


class Known(IntEnum):
    """From when a value, or at least the tensor that will hold it, exists."""

    WRITING = 0
    BINDING = 1
    RUNNING = 2


class Listing:
    """`bind(*kept)` gives a function of the graph's other inputs. The kept ones are its first."""

    def __init__(self, module: fx.GraphModule, kept: int) -> None:
        self.scratch: list[Tensor] = []
        if not can_be_listed(module.graph):
            self.source, self.bind = module.code, partial(partial, module)
            return
        simplify(module.graph)
        with torch.no_grad():
            writer = _Writer(module, kept)
        self.source, self.scratch = writer.source(), writer.memory.scratch
        exec(compile(self.source, "<canter listing>", "exec"), writer.scope)
        self.bind = writer.scope["bind"]


class _Writer:
    def __init__(self, module: fx.GraphModule, kept: int) -> None:
        self.module, self.memory = module, Memory(module.graph)
        self.scope: dict[str, Any] = {"cell": numbers.cell, "without_autograd": operators.without_autograd}
        self.scope |= numbers.FUNCTIONS
        self.binding: list[str] = []
        self.running: list[str] = []
        self.names: dict[fx.Node, str] = {}  # of the variable that holds a node's result
        self.known: dict[fx.Node, Known] = {}
        self.constants: set[fx.Node] = set()  # their values never change
        self.numbers: dict[fx.Node, list[str]] = {}  # the variables of results that Python has worked out
        self.cells: dict[tuple[str, int], str] = {}

        inputs = module.graph.find_nodes(op="placeholder")
        for at, node in enumerate(inputs):
            self._define(node, f"input{at}", Known.BINDING if at < kept else Known.RUNNING)
        self.kept, self.fresh = ([self.names[node] for node in part] for part in (inputs[:kept], inputs[kept:]))
        last_uses = {argument: node for node in module.graph.nodes for argument in node.all_input_nodes}
        for node in module.graph.nodes:
            if node.op == "output":
                self.running.append(f"return {self._text(node.args[0])}")
            elif node.op != "placeholder":
                self._write(node)
                self.memory.release_after(node)
                spent = [each for each in [*node.all_input_nodes, node] if last_uses.get(each, node) is node]
                self.running += [f"del {each.name}_" for each in spent if self.names.get(each) == f"{each.name}_"]

    def source(self) -> str:
        lines = [f"def bind({', '.join(self.kept)}):", "  with without_autograd():", "    pass"]
        lines += [f"    {line}" for line in self.binding]
        lines += [f"  def run({', '.join(self.fresh)}):", "    with without_autograd():"]
        return "\n".join([*lines, *(f"      {line}" for line in self.running), "  return run"])

    def _write(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            self._define(node, self._named(operator.attrgetter(str(node.target))(self.module)), Known.WRITING)
            self.constants.add(node)
            return
        ways = self._as_view, self._as_constant, self._as_numbers, self._as_direct_call, self._into_a_tensor
        if not any(way(node) for way in ways):
            self._as_call(node)

    # Each way to write a node returns whether it applied.

    def _as_view(self, node: fx.Node) -> bool:
        """A view of a tensor that stays where it is need be taken only once."""
        if not self.memory.is_view(node):
            return False
        call = self._call(node)
        known = max(self.known[argument] for argument in node.all_input_nodes)
        if known == Known.WRITING:
            self._define(node, self._named(eval(call, self.scope)), known)
            self.constants |= {node} if self.constants.issuperset(node.all_input_nodes) else set()
        elif known == Known.BINDING:
            self.binding.append(f"{node.name}_kept = {call}")
            self._define(node, f"{node.name}_kept", known)
        else:
            self._assign(node, call)
        return True

    def _as_constant(self, node: fx.Node) -> bool:
        like, name = value_of(node), operators.name(node.target)
        if not (isinstance(like, Tensor) and has_fixed_size(like) and name) or "::" in name or name in _EMPTY:
            return False
        (block,) = self.memory.blocks[node]
        depends_on_nothing = name in _READ_ONLY_THE_SHAPE or self.constants.issuperset(node.all_input_nodes)
        draws = torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]
        if not depends_on_nothing or draws or block.written or block.escapes or operators.written_by(node):
            return False
        if not self.memory.reserve(like.numel() * like.element_size()):
            return False

        def real(argument: fx.Node) -> Any:
            return self.scope[self.names[argument]] if argument in self.constants else _empty(value_of(argument))

        if not all(each in self.constants or _is_fixed(value_of(each)) for each in node.all_input_nodes):
            return False
        args, kwargs = fx.map_arg((node.args, node.kwargs), real)
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        self._define(node, self._named(_laid_out(result, order_in_memory(like))), Known.WRITING)
        self.constants.add(node)
        return True

    def _as_numbers(self, node: fx.Node) -> bool:
        formulas = numbers.formulas(node, self._read)
        if formulas is None:
            return False
        if operators.written_by(node):
            target: Any = node.args[0]
            if self.known[target] == Known.RUNNING:
                return False
            cells = [f"{self._cell(target, at)}.value" for at in range(len(formulas))]
            self.running.append(f"{', '.join(cells)} = {', '.join(formulas)}")
            self._define(node, self.names[target], self.known[target])
            return True
        if self.memory.blocks[node][0].written:
            return False
        self.numbers[node] = [f"{node.name}_number{at}" for at in range(len(formulas))]
        self.running += [f"{name} = {formula}" for name, formula in zip(self.numbers[node], formulas)]
        return True

    def _as_direct_call(self, node: fx.Node) -> bool:
        if node.target not in direct.FUNCTIONS:
            return False
        texts = []
        for name, argument in zip(operators.argument_names(node.target), node.args):
            if name == "numbers":
                each: Any = argument
                texts.append(f"[{', '.join((self._read(n) or [f'{self._text(n)}.item()'])[0] for n in each)}]")
            else:
                texts.append(self._text(argument))
        self.running.append(f"{self._named(direct.FUNCTIONS[node.target])}({', '.join(texts)})")
        return True

    def _into_a_tensor(self, node: fx.Node) -> bool:
        """With `out=`: over an operand, or at a fixed place."""
        like, name = value_of(node), operators.name(node.target)
        if not isinstance(like, Tensor) or (order := order_in_memory(like)) is None:
            return False
        filling, copies = operators.filling(node.target, order == sorted(order)), name in ("clone", "_to_copy")
        if not (filling or copies or name in _EMPTY):
            return False
        arguments = [] if name in _EMPTY else self._arguments(node)
        spent = self.memory.spent_operand(node) if filling and operators.is_pointwise(node.target) else None
        is_fixed = spent is not None and self.known[spent] == Known.WRITING
        if spent in self.constants or (is_fixed and self.memory.blocks[node][0].escapes):
            spent, is_fixed = None, False
        place = None if is_fixed else self.memory.place(node)
        if place is not None:
            self._define(node, self._named(place), Known.WRITING)
        elif spent is None:
            return False
        elif is_fixed:
            self._define(node, self.names[spent], Known.WRITING)
            self.memory.hand_over(spent, node)
        else:
            self._assign(node, self.names[spent])
        if copies:
            self.running.append(f"{self.names[node]}.copy_({arguments[0]})")
        elif filling:
            function, keyword = filling
            self.running.append(f"{self._named(function)}({', '.join([*arguments, f'{keyword}={self.names[node]}'])})")
        return True

    def _as_call(self, node: fx.Node) -> None:
        call, like, written = self._call(node), value_of(node), operators.written_by(node)
        in_place = isinstance(like, Tensor) and written[:1] == list(node.args[:1]) != []
        if in_place and self.known[written[0]] < Known.RUNNING:
            self.running.append(call)
            self._define(node, self.names[written[0]], self.known[written[0]])
        elif in_place:
            self._assign(node, call)
        elif isinstance(like, (tuple, list)) and any(tensor.dim() > 1 for tensor in nested.tensors(like)):
            self._assign(node, f"list({call})")
            used = {user.args[1] for user in node.users if user.target is operator.getitem}
            for at, part in enumerate(like):
                element = f"{self.names[node]}[{at}]"
                if at in used and (laid_out := self._as_traced(element, part)) != element:
                    self.running.append(f"{element} = {laid_out}")
        else:
            self._assign(node, self._as_traced(call, like))

    def _as_traced(self, text: str, like: Any) -> str:
        """A kernel's result as it lay in the trace. torch's real and traced kernels do not always agree on that."""
        order = order_in_memory(like) if isinstance(like, Tensor) and like.dim() > 1 else None
        if order is None:
            return text
        if order == sorted(order):
            return f"{text}.contiguous()"
        if order == [0, 2, 3, 1]:
            return f"{text}.contiguous(memory_format={self._named(torch.channels_last)})"
        return f"{self._named(_laid_out)}({text}, {order})"

    # Names and arguments.

    def _define(self, node: fx.Node, name: str, known: Known) -> None:
        self.names[node], self.known[node] = name, known

    def _assign(self, node: fx.Node, text: str) -> None:
        self._define(node, f"{node.name}_", Known.RUNNING)
        self.running.append(f"{node.name}_ = {text}")

    def _named(self, value: Any) -> str:
        """A name under which the listing finds this object."""
        label = getattr(value, "__name__", "") if callable(value) else "tensor" if isinstance(value, Tensor) else ""
        name = f"{label if label.isidentifier() else 'value'}{len(self.scope)}_global"
        self.scope[name] = value
        return name

    def _call(self, node: fx.Node) -> str:
        return f"{self._named(operators.function(node.target))}({', '.join(self._arguments(node))})"

    def _arguments(self, node: fx.Node) -> list[str]:
        like, args = value_of(node), node.args
        casts = node.target in _TAKE_ANY_NUMBER and not node.kwargs and len(args) == 2
        if casts and like.is_cpu and like.dim() and like.dtype in (torch.float32, torch.float64):
            return [self._as_number_of(like.dtype, argument) or self._text(argument) for argument in args]
        return [*map(self._text, args), *(f"{key}={self._text(value)}" for key, value in node.kwargs.items())]

    def _as_number_of(self, dtype: torch.dtype, argument: Any) -> str | None:
        """A tensor of this type that holds a lone number."""
        if type(argument) in (int, float):
            return self._named(torch.tensor(argument, dtype=torch.float64, device="cpu").to(dtype))
        like = value_of(argument)
        if isinstance(like, Tensor) and not like.dim() and like.dtype != dtype and (read := self._read(argument)):
            return self._stored(read, torch.empty((), dtype=dtype, device="cpu"))
        return None

    def _text(self, argument: Any) -> str:
        if isinstance(argument, fx.Node):
            if argument not in self.names:
                self._make_tensor_of_numbers(argument)
            return self.names[argument]
        if isinstance(argument, (list, tuple)):
            items = "".join(f"{self._text(item)}, " for item in argument)
            return f"[{items}]" if isinstance(argument, list) else f"({items})"
        return repr(argument) if argument is None or type(argument) in (int, bool, str) else self._named(argument)

    # Between Python's numbers and tensors.

    def _read(self, argument: Any) -> list[str] | None:
        """An expression for each element of a short tensor, or for a number."""
        if not isinstance(argument, fx.Node):
            return [f"({self._text(argument)})"] if type(argument) in (int, float, bool) else None
        like = value_of(argument)
        if argument in self.numbers:
            return self.numbers[argument]
        if isinstance(like, torch.SymInt):
            return [self.names[argument]]
        if not numbers.is_short(like):
            return None
        if argument in self.constants:
            return list(map(self._named, self.scope[self.names[argument]].reshape(-1).tolist()))
        if self.known[argument] < Known.RUNNING:
            return [f"{self._cell(argument, at)}.value" for at in range(like.numel())]
        return [f"{self.names[argument]}.item()"] if like.numel() == 1 else None

    def _cell(self, node: fx.Node, at: int) -> str:
        name = self.names[node]
        if (name, at) not in self.cells and self.known[node] == Known.WRITING:
            self.cells[name, at] = self._named(numbers.cell(self.scope[name], at))
        elif (name, at) not in self.cells:
            self.cells[name, at] = f"{name}_cell{at}"
            self.binding.append(f"{name}_cell{at} = cell({name}, {at})")
        return self.cells[name, at]

    def _make_tensor_of_numbers(self, node: fx.Node) -> None:
        like, values = value_of(node), self.numbers[node]
        if not self.memory.blocks[node][0].escapes:
            self._define(node, self._stored(values, _empty(like)), Known.WRITING)
            return
        is_quick = not like.dim() and like.dtype != torch.float32  # that function would raise on an overflow
        make = partial(torch.scalar_tensor if is_quick else torch.tensor, dtype=like.dtype, device=like.device)
        listed = ", ".join(values)
        self._assign(node, f"{self._named(make)}([{listed}])" if like.dim() else f"{self._named(make)}({listed})")

    def _stored(self, values: list[str], tensor: Tensor) -> str:
        self.running += [f"{self._named(numbers.cell(tensor, at))}.value = {value}" for at, value in enumerate(values)]
        return self._named(tensor)


def _is_fixed(value: Any) -> bool:
    return isinstance(value, Tensor) and has_fixed_size(value)


def _empty(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)


def _laid_out(tensor: Tensor, order: list[int] | None) -> Tensor:
    if order is None or tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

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
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from canter.backends import direct, numbers
from canter.backends.memory import Memory, has_fixed_size, order_in_memory, value_of
from canter.backends.simplify import can_be_listed, simplify
from canter.backends.source import Known, Source, empty_like
from canter.core import nested
from canter.private import operators

_READ_ONLY_THE_SHAPE = ("ones_like", "zeros_like", "full_like", "new_zeros", "new_ones", "new_full")
_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class Listing:
    """`bind(*kept)` gives a function of the graph's other inputs. The kept ones are its first."""

    def __init__(self, module: fx.GraphModule, kept: int) -> None:
        self.scratch: list[Tensor] = []
        if not can_be_listed(module.graph):
            self.bind = partial(partial, module)
            return
        simplify(module.graph)
        with torch.no_grad():
            writer = _Writer(module, kept)
        self.scratch = writer.memory.scratch
        exec(compile(writer.source(), "<canter listing>", "exec"), writer.scope)
        self.bind = writer.scope["bind"]


class _Writer(Source):
    """Writes each node in the first way that applies to it."""

    def __init__(self, module: fx.GraphModule, kept: int) -> None:
        super().__init__(Memory(module.graph))
        self.module = module

        inputs = module.graph.find_nodes(op="placeholder")
        for at, node in enumerate(inputs):
            self.define(node, f"input{at}", Known.BINDING if at < kept else Known.RUNNING)
        self.kept, self.fresh = ([self.names[node] for node in part] for part in (inputs[:kept], inputs[kept:]))
        last_uses = {argument: node for node in module.graph.nodes for argument in node.all_input_nodes}
        for node in module.graph.nodes:
            if node.op == "output":
                self.running.append(f"return {self.text(node.args[0])}")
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
            self.define(node, self.named(operator.attrgetter(str(node.target))(self.module)), Known.WRITING)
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
        call = self.call(node)
        known = max(self.known[argument] for argument in node.all_input_nodes)
        if known == Known.WRITING:
            self.define(node, self.named(eval(call, self.scope)), known)
            self.constants |= {node} if self.constants.issuperset(node.all_input_nodes) else set()
        elif known == Known.BINDING:
            self.binding.append(f"{node.name}_kept = {call}")
            self.define(node, f"{node.name}_kept", known)
        else:
            self.assign(node, call)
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
            return self.scope[self.names[argument]] if argument in self.constants else empty_like(value_of(argument))

        if not all(each in self.constants or _is_fixed(value_of(each)) for each in node.all_input_nodes):
            return False
        args, kwargs = fx.map_arg((node.args, node.kwargs), real)
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        self.define(node, self.named(_laid_out(result, order_in_memory(like))), Known.WRITING)
        self.constants.add(node)
        return True

    def _as_numbers(self, node: fx.Node) -> bool:
        formulas = numbers.formulas(node, self.read)
        if formulas is None:
            return False
        if operators.written_by(node):
            target: Any = node.args[0]
            if self.known[target] == Known.RUNNING:
                return False
            cells = [f"{self.cell(target, at)}.value" for at in range(len(formulas))]
            self.running.append(f"{', '.join(cells)} = {', '.join(formulas)}")
            self.define(node, self.names[target], self.known[target])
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
                texts.append(f"[{', '.join((self.read(n) or [f'{self.text(n)}.item()'])[0] for n in each)}]")
            else:
                texts.append(self.text(argument))
        self.running.append(f"{self.named(direct.FUNCTIONS[node.target])}({', '.join(texts)})")
        return True

    def _into_a_tensor(self, node: fx.Node) -> bool:
        """With `out=`: over an operand, or at a fixed place."""
        like, name = value_of(node), operators.name(node.target)
        if not isinstance(like, Tensor) or (order := order_in_memory(like)) is None:
            return False
        filling, copies = operators.filling(node.target, order == sorted(order)), name in ("clone", "_to_copy")
        if not (filling or copies or name in _EMPTY):
            return False
        arguments = [] if name in _EMPTY else self.arguments(node)
        spent = self.memory.spent_operand(node) if filling and operators.is_pointwise(node.target) else None
        is_fixed = spent is not None and self.known[spent] == Known.WRITING
        if spent in self.constants or (is_fixed and self.memory.blocks[node][0].escapes):
            spent, is_fixed = None, False
        place = None if is_fixed else self.memory.place(node)
        if place is not None:
            self.define(node, self.named(place), Known.WRITING)
        elif spent is None:
            return False
        elif is_fixed:
            self.define(node, self.names[spent], Known.WRITING)
            self.memory.hand_over(spent, node)
        else:
            self.assign(node, self.names[spent])
        if copies:
            self.running.append(f"{self.names[node]}.copy_({arguments[0]})")
        elif filling:
            function, keyword = filling
            self.running.append(f"{self.named(function)}({', '.join([*arguments, f'{keyword}={self.names[node]}'])})")
        return True

    def _as_call(self, node: fx.Node) -> None:
        call, like, written = self.call(node), value_of(node), operators.written_by(node)
        in_place = isinstance(like, Tensor) and written[:1] == list(node.args[:1]) != []
        if in_place and self.known[written[0]] < Known.RUNNING:
            self.running.append(call)
            self.define(node, self.names[written[0]], self.known[written[0]])
        elif in_place:
            self.assign(node, call)
        elif isinstance(like, (tuple, list)) and any(tensor.dim() > 1 for tensor in nested.tensors(like)):
            self.assign(node, f"list({call})")
            used = {user.args[1] for user in node.users if user.target is operator.getitem}
            for at, part in enumerate(like):
                element = f"{self.names[node]}[{at}]"
                if at in used and (laid_out := self._as_traced(element, part)) != element:
                    self.running.append(f"{element} = {laid_out}")
        else:
            self.assign(node, self._as_traced(call, like))

    def _as_traced(self, text: str, like: Any) -> str:
        """A kernel's result as it lay in the trace. torch's real and traced kernels do not always agree on that."""
        order = order_in_memory(like) if isinstance(like, Tensor) and like.dim() > 1 else None
        if order is None:
            return text
        if order == sorted(order):
            return f"{text}.contiguous()"
        if order == [0, 2, 3, 1]:
            return f"{text}.contiguous(memory_format={self.named(torch.channels_last)})"
        return f"{self.named(_laid_out)}({text}, {order})"


def _is_fixed(value: Any) -> bool:
    return isinstance(value, Tensor) and has_fixed_size(value)


def _laid_out(tensor: Tensor, order: list[int] | None) -> Tensor:
    if order is None or tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

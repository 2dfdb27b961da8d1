"""Captures model and loss as a graph, under Dynamo's guards.

A call runs nothing. It checks the guards, and answers with the graph that holds and the tensors that it would read.
"""

import hashlib
import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from canter.backends.memory import order_in_memory
from canter.core import nested
from canter.core.errors import CompileError, call_user
from canter.kernels import registry
from canter.private import dynamo, tracing
from canter.private.tracing import size_hint

# A float that meets only these can be a tensor instead, and then it may change with no new graph.
_ARITHMETIC = {
    operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, operator.pow,
    operator.iadd, operator.isub, operator.imul, operator.itruediv, torch.add, torch.sub, torch.mul, torch.div,
    "add", "sub", "mul", "div", "add_", "sub_", "mul_", "div_",
}  # fmt: skip


def _stays_arithmetic(scalar: fx.Node) -> bool:
    def accepts(user: fx.Node) -> bool:
        if user.target not in _ARITHMETIC or user.kwargs or len(user.args) > 2:
            return False
        if isinstance(dynamo.example(user), Tensor):
            on_tensor = not isinstance(user.target, str) or user.args[0] is not scalar
            return user.target is not operator.pow and on_tensor
        return _stays_arithmetic(user)

    return all(map(accepts, scalar.users))


def kind_of(thing: Any) -> str:
    """What a graph remembers of an object that it has read. Other trainers use the graph on objects of their own."""
    return "param group" if type(thing) is dict and "params" in thing else type(thing).__qualname__


class Graph:
    """One of Dynamo's graphs, with its inputs sorted by kind."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], leaves: list[Any]) -> None:
        self.module = module
        nodes = module.graph.find_nodes(op="placeholder")
        self.arity = len(nodes)
        where = {id(leaf): at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        self.from_batch = {at: where[id(value)] for at, value in enumerate(inputs) if id(value) in where}
        dims = {
            dynamo.symbol(size): (leaf, dim)
            for at, leaf in self.from_batch.items()
            for dim, size in enumerate(dynamo.example(nodes[at]).shape)
        }
        self.sizes: dict[int, tuple[int, int]] = {}  # sizes of the batch that vary
        self.floats: list[int] = []  # Python floats that become tensors
        self.constants: list[int] = []  # other Python numbers: each value gets a program of its own
        self.held: list[int] = []  # parameters, buffers and other tensors
        for at, node in enumerate(nodes):
            name = dynamo.symbol(dynamo.example(node))
            if name is not None and name in dims:
                self.sizes[at] = dims[name]
            elif dynamo.is_float(node) and all(u.target == "item" and _stays_arithmetic(u) for u in node.users):
                self.floats.append(at)
            elif dynamo.is_float(node) or not isinstance(inputs[at], Tensor):
                self.constants += [at] if node.users else []
            elif at not in self.from_batch:
                self.held.append(at)
        self.kinds_read = frozenset(map(kind_of, dynamo.objects_read()))
        self.digest = hashlib.sha256(module.code.encode()).hexdigest()[:16]
        self.is_float = {nodes[at] for at in range(len(nodes)) if dynamo.is_float(nodes[at])}
        (results,) = module.graph.output_node().args
        examples = [dynamo.example(node) for node in results]  # type: ignore[union-attr, arg-type]
        if not all(isinstance(example, Tensor) for example in examples):
            raise CompileError("the loss hands back a Python number that changes from call to call")
        # What a call returns in place of the graph's results, since it runs nothing.
        self.stand_ins = tuple(torch.empty(0, dtype=example.dtype) for example in examples)
        self.shapes = {id(s): tuple(map(size_hint, e.shape)) for s, e in zip(self.stand_ins, examples)}
        self.orders = {id(s): order_in_memory(e) for s, e in zip(self.stand_ins, examples)}
        values = {node: dynamo.example(node) for node in module.graph.nodes}
        self.dtypes = {node: value.dtype for node, value in values.items() if isinstance(value, Tensor)}


class _Float(float):
    """Dynamo hands floats on as tensors, to a graph of an autograd function too, which asks for their value."""

    def item(self) -> float:
        return float(self)


class _Runner(fx.Interpreter):
    """Runs a graph in which floats are numbers or 0-d tensors, keeping each result's type as Python floats left it."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.module)
        self.captured, self.extra_traceback = graph, False

    def run_node(self, node: fx.Node) -> Any:
        if node.target == "item" and node.args[0] in self.captured.is_float:
            value = self.env[node.args[0]]  # type: ignore[index]
            return float(value) if isinstance(value, _Float) else value
        # Tracing goes through torch function modes, to which this loss does not hand on its weights.
        with tracing.unwatched() if node.target is F.l1_loss else nullcontext():
            result = call_user(super().run_node, node)
        if node.target in _ARITHMETIC and node in self.captured.dtypes and isinstance(result, Tensor):
            return result.to(self.captured.dtypes[node])
        return result


@dataclass
class Match:
    """The graph that holds for a batch, its inputs as they are now, and what the captured function returns."""

    graph: Graph
    inputs: Sequence[Any]
    batch: Any
    leaves: list[Any]
    returned: Any

    @property
    def held(self) -> list[Tensor]:
        return [self.inputs[at] for at in self.graph.held]

    @property
    def floats(self) -> list[float]:
        return [self.inputs[at].item() for at in self.graph.floats]

    @property
    def constants(self) -> tuple[Any, ...]:
        values = [self.inputs[at] for at in self.graph.constants]
        return tuple(value.item() if isinstance(value, Tensor) else value for value in values)

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for matches of which `run` does the same."""
        return self.graph, self.constants

    def run(self, leaves: list[Any], held: list[Tensor], floats: Sequence[Any], constants: Sequence[Any]) -> Any:
        """What the captured function returns for other tensors."""
        graph = self.graph
        inputs: dict[int, Any] = {at: leaves[leaf] for at, leaf in graph.from_batch.items()}
        inputs |= {at: leaves[leaf].shape[dim] for at, (leaf, dim) in graph.sizes.items()}
        constants = [_Float(value) if type(value) is float else value for value in constants]
        for places, values in ((graph.held, held), (graph.floats, floats), (graph.constants, constants)):
            inputs |= zip(places, values)
        outputs = _Runner(graph).run(*map(inputs.get, range(graph.arity)))
        # A result is one of the graph's, or a tensor that passed straight through.
        known = dict(zip(map(id, [*self.leaves, *self.held, *graph.stand_ins]), [*leaves, *held, *outputs]))
        return nested.on_tensors(lambda tensor: known[id(tensor)], self.returned)


class _Backend:
    """Dynamo keeps every backend for good, so this one refers to nothing of the trainer's between calls."""

    def __init__(self) -> None:
        self.leaves: list[Any] = []
        self.graphs = 0
        self.hit: tuple[Graph, Sequence[Any]] | None = None

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.graphs += 1
        dynamo.refuse_effects(module)
        graph = Graph(module, inputs, self.leaves)

        def note(*inputs: Any) -> tuple[Tensor, ...]:
            self.hit = graph, inputs
            return graph.stand_ins

        return note


class Capture:
    """Of `fn(batch, *context)`. A graph holds for any objects that pass its guards, so it keeps none of them."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        def captured(batch: Any, context: tuple[Any, ...]) -> Any:
            return (fn(batch, *context),) if torch.compiler.is_dynamo_compiling() else None

        self.backend = _Backend()
        self.guarded = dynamo.Guarded(captured, self.backend, registry.for_capture())

    def __call__(self, batch: Any, *context: Any) -> Match:
        backend, leaves = self.backend, nested.leaves(batch)
        backend.leaves = leaves
        try:
            returned = self.guarded(batch, context)
            if returned is None:
                raise CompileError("torch.compile is switched off in this process")
            if backend.hit is None:
                raise CompileError("the model computes nothing")
            return Match(*backend.hit, batch, leaves, returned[0])
        finally:
            backend.leaves, backend.hit = [], None


_PLAIN_VALUES = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


def refuse_hidden_tensors(tree: Any, holder: str) -> None:
    """A graph could neither find nor replace the tensors inside an object of an unknown kind."""
    for leaf in nested.leaves(tree):
        is_plain = type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided
        if not is_plain and not isinstance(leaf, _PLAIN_VALUES):
            raise CompileError(f"{holder} holds a {type(leaf).__name__} that is not a plain tensor")


def refuse_computed(held: list[Tensor]) -> None:
    if any(tensor.grad_fn is not None for tensor in held):
        raise CompileError("the model holds a tensor that was computed from a parameter before the step")

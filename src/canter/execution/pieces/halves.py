"""One module's forward and backward, traced together and built as two programs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from canter.backends.memory import value_of
from canter.backends.program import Program
from canter.core import nested
from canter.core.errors import CompileError, call_user
from canter.execution.graphs.capture import Match
from canter.execution.graphs.traces import as_plain_would_lie, refuse_sparse, rewriting
from canter.kernels.modes import Rewrites
from canter.private import operators, tracing
from canter.private.eager import write_count
from canter.private.fx import Trace

# It stands for the gradient that comes from outside. The trace is cut in two at the first one.
_library = torch.library.Library("canter", "FRAGMENT")
_library.define("incoming(Tensor output) -> Tensor")
_library.impl("incoming", lambda output: output.new_empty(output.shape), "Meta")


class Outline:
    """How a piece's results relate to its inputs, which are its arguments' tensors and then those that it holds."""

    def __init__(self, sources: list[int], depends_on: list[set[int]]) -> None:
        self.sources = sources  # for each tensor that the module returns: its place among inputs and then outputs
        self.depends_on = depends_on  # for each output, the inputs to which it passes a gradient

    def outputs_among(self, returned: Any, inputs: int) -> list[Tensor]:
        by_place = dict(zip(self.sources, nested.tensors(returned)))
        return [by_place[inputs + at] for at in range(len(self.depends_on))]

    def roots(self, outputs: Sequence[Any]) -> list[Any]:
        """Those of the outputs that have gradients."""
        return [output for output, reached in zip(outputs, self.depends_on) if reached]


def trace(
    match: Match,
    needs_grad: list[bool],
    autocast: Any,
    fresh: list[Tensor],
    kept: dict[str, Any],
    changes_layouts: bool,
) -> dict[str, Any]:
    """`autocast` makes the context in which the module is called."""
    inputs = [t.detach().requires_grad_() if needs else t for t, needs in zip([*fresh, *kept["held"]], needs_grad)]
    arguments, held = nested.with_tensors(match.batch, inputs), inputs[len(fresh) :]
    rewrites, writes = Rewrites(inputs[0].device, changes_layouts), list(map(write_count, fresh))
    with torch.enable_grad(), rewriting(rewrites):
        with autocast(), rewrites.functions:
            floats = kept["floats"].clone().unbind()  # the next call may bring others, before this one's backward
            returned = match.run(nested.leaves(arguments), held, floats, match.constants)
        if writes != list(map(write_count, fresh)):
            raise CompileError("it writes to its argument")
        distinct = list({id(t): t for t in [*inputs, *nested.tensors(returned)]}.values())
        sources = [next(at for at, each in enumerate(distinct) if each is t) for t in nested.tensors(returned)]
        made = distinct[len(inputs) :]
        memories = [tracing.memory(tensor) for tensor in made]
        if len(set(memories) - set(map(tracing.memory, inputs))) < len(made):
            raise CompileError("it returns a view of another tensor")
        histories = list(map(_history, made))
        pairs = [
            (one, history)
            for one in made
            for other, history in zip(made, histories)
            if one.grad_fn is not other.grad_fn
        ]
        if any(one.grad_fn in history for one, history in pairs):
            raise CompileError("it returns a tensor and another made from it, and code may differentiate between them")
        laid_out = nested.tensors(as_plain_would_lie(match, returned))
        outputs = [laid_out[sources.index(at)] for at in range(len(inputs), len(distinct))]
        strayed = rewrites.bounds.poison(kept["floats"].new_zeros(())) if rewrites.bounds.strays else None
        detached = [output.detach() for output in outputs]

        outline = Outline(sources, [_inputs_reached(history, inputs) for history in histories])
        incoming = [torch.ops.canter.incoming(root) for root in outline.roots(detached)]
        grads = gradients(outline.roots(outputs), incoming, inputs, set().union(*outline.depends_on))
    refuse_sparse(grads)
    forward = {"outputs": detached, "strayed": strayed, "draws": rewrites.draws.outputs()}
    return {"forward": forward, "grads": grads, "outline": outline}


def gradients(
    roots: Sequence[Tensor], incoming: Sequence[Tensor], inputs: list[Tensor], wanted: set[int], **options: Any
) -> list[Tensor | None]:
    """For each input, its gradient if it is `wanted` and has one."""
    places = sorted(wanted) if roots else []
    if not places:
        return [None] * len(inputs)
    with torch.autograd.set_multithreading_enabled(False):
        found = call_user(
            torch.autograd.grad, roots, [inputs[at] for at in places], incoming, allow_unused=True, **options
        )
    return list(map(dict(zip(places, found)).get, range(len(inputs))))


def _history(tensor: Tensor) -> set[Any]:
    """The nodes of autograd's graph that lead to it."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return seen


def _inputs_reached(history: set[Any], inputs: list[Tensor]) -> set[int]:
    leaves = {id(node.variable) for node in history if hasattr(node, "variable")}
    return {at for at, tensor in enumerate(inputs) if id(tensor) in leaves}


class Halves(Program):
    """The forward's program. After its own results it returns what it has saved for `backward`."""

    def __init__(self, trace: Trace, kept: int) -> None:
        if any(operators.name(node.target) == "canter::recur" for node in trace.graph.graph.nodes):
            raise CompileError("its recurrent layer is one kernel already")
        self.outline: Outline = trace.returned["outline"]
        self.results = len(nested.tensors(trace.returned["forward"]))
        forward, backward, saved = _cut(trace, self.results)
        memories = {tracing.memory(value) for value in map(value_of, saved) if isinstance(value, Tensor)}
        # The places of the inputs whose memory backward reads. The trace takes the held ones first, then the floats.
        held, fresh = trace.stand_ins[: kept - 1], trace.stand_ins[kept:]
        self.reads = [at for at, tensor in enumerate([*fresh, *held]) if tracing.memory(tensor) in memories]
        # The caller may write to an output, so backward must not read that very memory.
        self.shared = [tracing.memory(output) in memories for output in trace.returned["forward"]["outputs"]]
        super().__init__(trace, kept, forward)
        # Inductor cannot take a size that forward has worked out from the values in the batch, as after a mask.
        sizes = [size for tensor in nested.tensors(list(map(value_of, saved))) for size in tensor.shape]
        as_listing = any(map(tracing.depends_on_data, sizes))
        self.second = Program(trace, 0, backward, as_listing) if any(self.outline.depends_on) else None
        self.run_second = None if self.second is None else self.second.bind()

    def split(self, returned: Sequence[Any]) -> tuple[dict[str, Any], Sequence[Any]]:
        """What one call returned, as the forward's results and what it has saved."""
        results = nested.with_tensors(self.trace.returned["forward"], returned[: self.results])
        outputs = zip(results["outputs"], self.shared)
        return results | {"outputs": [t.clone() if shared else t for t, shared in outputs]}, returned[self.results :]

    def backward(self, saved: Sequence[Any], incoming: list[Tensor]) -> list[Tensor | None]:
        """The inputs' gradients, from those of the outputs that have any."""
        assert self.run_second is not None
        with operators.without_autograd():
            found = self.run_second(*saved, *(gradient.contiguous() for gradient in incoming))
        return nested.with_tensors(self.trace.returned["grads"], found)

    def spoil_scratch(self) -> None:
        super().spoil_scratch()
        if self.second is not None:
            self.second.spoil_scratch()


def _cut(trace: Trace, results: int) -> tuple[fx.GraphModule, fx.GraphModule, list[fx.Node]]:
    """The two halves of the trace, and the nodes that the first hands to the second."""
    *nodes, last = trace.graph.graph.nodes
    incoming = [node for node in nodes if node.target is torch.ops.canter.incoming.default]
    cut = nodes.index(incoming[0]) if incoming else len(nodes)
    outputs, later = list(last.args[0]), [node for node in nodes[cut:] if node not in incoming]
    needed = {each for node in later for each in node.all_input_nodes} | set(outputs[results:])
    # Constants and views are made again. So nothing that is saved is a view of anything else that is.
    again = []
    for node in reversed(nodes[:cut]):
        if node in needed and (node.op == "get_attr" or (getattr(node.target, "is_view", False) and _is_single(node))):
            again.append(node)
            needed |= set(node.all_input_nodes)
    saved = [node for node in nodes[:cut] if node in needed and node not in again]

    first = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in nodes[:cut]:
        copies[node] = first.node_copy(node, copies.__getitem__)
    second, sizes = fx.Graph(), []
    for at, dim in trace.varying:  # the compiler must be told each size by itself
        sizes.append(first.call_function(torch.ops.aten.sym_size.int, (copies[nodes[at]], dim)))
        sizes[-1].meta["val"] = second.placeholder(f"size{len(sizes)}").meta["val"] = trace.stand_ins[at].shape[dim]
    first.output([*(copies[node] for node in outputs[:results]), *sizes, *(copies[node] for node in saved)])
    copies = {}
    for node in [*saved, *incoming]:
        copies[node] = second.placeholder(f"saved_{node.name}")
        copies[node].meta["val"] = value_of(node)
    for node in [*reversed(again), *later]:
        copies[node] = second.node_copy(node, copies.__getitem__)
    second.output([copies[node] for node in outputs[results:]])
    return fx.GraphModule(trace.graph, first), fx.GraphModule(trace.graph, second), saved


def _is_single(node: fx.Node) -> bool:
    return isinstance(value_of(node), Tensor)

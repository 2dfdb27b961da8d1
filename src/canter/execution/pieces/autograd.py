"""Joins a piece's two programs to autograd, so that the eager code around it differentiates as usual."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from canter.core import nested
from canter.execution.graphs.capture import Match
from canter.execution.graphs.programs import Call
from canter.execution.pieces.halves import Halves, gradients
from canter.kernels.draws import Draws
from canter.private import operators, tracing


class IndexStrayed(Exception):
    """Native code cannot raise for an index out of range. The plain module, run in its place, will."""


@dataclass
class PieceCall:
    """One call of a module, as a graph."""

    call: Call
    match: Match
    inputs: list[Tensor]  # the tensors among its arguments, and then those that it holds
    autocast: Callable[[], Any]
    leave: Callable[[], None]  # it is used in a way that its programs cannot serve

    @property
    def halves(self) -> Halves:
        assert isinstance(self.call.program, Halves)
        return self.call.program

    def run(self) -> Any:
        """What the module returns."""
        return self.assemble(_Piece.apply(self, *self.inputs))

    def assemble(self, outputs: Any) -> Any:
        known = [*self.inputs, *outputs]
        return nested.with_tensors(self.match.returned, [known[at] for at in self.halves.outline.sources])

    def forward(self) -> tuple[dict[str, Any], Any]:
        with torch.autocast(self.inputs[0].device.type, enabled=False), operators.without_autograd():
            results, saved = self.halves.split(self.call.run())
        if results["strayed"] is not None and results["strayed"].isnan():
            raise IndexStrayed
        return results, saved

    def plainly(self, draws: Draws) -> tuple[list[Tensor], list[Tensor]]:
        """Copies of the inputs, and the outputs that plain operations make of them with the same draws."""
        copies, count = [tensor.clone() for tensor in self.inputs], len(self.call.fresh)
        leaves = nested.leaves(nested.with_tensors(self.match.batch, copies[:count]))
        with self.autocast(), draws.repeated():
            returned = self.match.run(leaves, copies[count:], self.match.floats, self.match.constants)
        return copies, self.halves.outline.outputs_among(returned, len(copies))


class _Piece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: PieceCall, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, saved = piece.forward()
        outputs, halves = results["outputs"], piece.halves
        ctx.piece, ctx.draws = piece, results["draws"]
        ctx.saved = [None if isinstance(each, Tensor) else each for each in saved]  # sizes that vary
        ctx.kinds = [(output.shape, output.dtype) for output in outputs]
        # The inputs are saved so that autograd notices a later write to one. Checkpointing may drop all of these.
        ctx.save_for_backward(*nested.tensors(list(saved)), *(inputs[at] for at in halves.reads))
        ctx.mark_non_differentiable(*(t for t, reached in zip(outputs, halves.outline.depends_on) if not reached))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        piece, tensors = ctx.piece, iter(ctx.saved_tensors)
        depends_on, device = piece.halves.outline.depends_on, piece.inputs[0].device
        # What only an unused output depends on gets no gradient, and an optimizer tells that from one of zeros.
        reached = set().union(*(inputs for inputs, grad in zip(depends_on, incoming) if grad is not None))
        create_graph = torch.is_grad_enabled()
        if create_graph or any(map(tracing.is_batched, nested.tensors(incoming))):
            piece.leave()
            with torch.enable_grad():
                copies, outputs = piece.plainly(Draws.of(ctx.draws))
            roots = [output for output, grad in zip(outputs, incoming) if grad is not None]
            return None, *gradients(roots, nested.tensors(incoming), copies, reached, create_graph=create_graph)
        given = [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype), inputs in zip(incoming, ctx.kinds, depends_on)
            if inputs
        ]
        with torch.autocast(device.type, enabled=False):
            grads = piece.halves.backward([next(tensors) if each is None else each for each in ctx.saved], given)
        return None, *(grad if at in reached else None for at, grad in enumerate(grads))

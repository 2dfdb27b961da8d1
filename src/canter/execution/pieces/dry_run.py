"""The check of a piece: a dry run beside the plain module, on the arguments in hand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from canter.core import nested, seeds
from canter.core.snapshot import Snapshot
from canter.execution.graphs import check
from canter.execution.graphs.check import Noise, Results
from canter.execution.graphs.dry_runs import named
from canter.execution.pieces.autograd import IndexStrayed, PieceCall
from canter.execution.pieces.halves import gradients
from canter.kernels.draws import Draws
from canter.private import tracing


def agrees(piece: PieceCall, model: nn.Module, plain_call: Callable[..., Any]) -> bool:
    """Raises if it does not, and False if this call cannot tell. Backward starts from random gradients."""
    halves, outline = piece.halves, piece.halves.outline
    inputs = [*nested.tensors(piece.match.batch), *piece.match.held]
    names, device = list(named(model, inputs)), inputs[0].device
    weights: list[Tensor] = [tensor for tensor in inputs if isinstance(tensor, nn.Parameter)]
    found: dict[str, Any] = {}

    def results(outputs: list[Tensor], grads: Any) -> Results:
        return (
            {f"output {at} of a module": output for at, output in enumerate(outputs)}
            | {f"the gradient of {name}": grad for name, grad in zip(names, grads) if grad is not None}
            | {name: tensor for name, tensor in zip(names, inputs) if not tensor.requires_grad}
        )

    def run_graph() -> Results:
        halves.spoil_scratch()
        with torch.no_grad(), seeds.torch_borrowed(device), torch.autocast(device.type, enabled=False):
            forward, saved = piece.forward()
            halves.spoil_scratch()
            incoming = [torch.randn(t.shape, dtype=t.dtype, device=t.device) for t in outline.roots(forward["outputs"])]
            found.update(forward, incoming=incoming)
            return results(forward["outputs"], halves.backward(saved, incoming) if incoming else ())

    def run_plain(noise: Noise) -> Results | None:
        with noise.on_weights(weights), seeds.torch_borrowed(device), Draws.of(found["draws"]).repeated():
            with piece.autocast():
                outputs = outline.outputs_among(plain_call(*piece.match.batch), len(inputs))
            with torch.autocast(device.type, enabled=False):
                grads = gradients(outline.roots(outputs), found["incoming"], inputs, set().union(*outline.depends_on))
        grads = nested.on_tensors(Tensor.clone, grads)
        noise.add_to_gradients(nested.tensors(grads))
        return results(outputs, grads) if all(grad.isfinite().all() for grad in nested.tensors(grads)) else None

    try:
        with tracing.aside_from_autograd(inputs), torch.compiler.set_stance("force_eager"):
            return check.compare(Snapshot(inputs), run_graph, run_plain, check.rounding_of(halves.trace, device))
    except IndexStrayed:
        return False

"""`export`: what `predict` runs, as a `torch.export` file that needs nothing but torch."""

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.passes import move_to_device_pass

from canter.core import nested
from canter.core.errors import ExportError
from canter.losses import tokens
from canter.losses.function import LossFn
from canter.runs import files

_TRACED_ROWS, _TRIED_ROWS = 3, (1, 5)  # torch would fix a size of 1


class _Predictor(nn.Module):
    def __init__(self, loss_fn: LossFn, names: list[str]) -> None:
        """`names` are those of its inputs."""
        super().__init__()
        self.model, self.preprocess = loss_fn.model, loss_fn.preprocess  # so that their weights go into the file

        def forward(*inputs: Any, **named: Any) -> Any:
            return _plain(loss_fn.predict(named or inputs))

        # torch.export reads the signature, and cannot give sizes that vary to **keywords.
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        vars(forward)["__signature__"] = inspect.Signature(parameters)
        self.forward = forward


def _plain(tree: Any) -> Any:
    """In tuples, lists and dicts alone. Any other class would have to be imported where the file is loaded."""
    if isinstance(tree, Mapping):
        return {key: _plain(item) for key, item in tree.items()}
    if isinstance(tree, (tuple, list)):
        return (list if isinstance(tree, list) else tuple)(map(_plain, tree))
    if dataclasses.is_dataclass(tree):
        return {field.name: _plain(getattr(tree, field.name)) for field in dataclasses.fields(tree)}
    return tree


def export(loss_fn: LossFn, inputs: Any, path: Path, are_named: bool) -> None:
    """The model must be in eval mode. `inputs` are a batch of them. `are_named`: the user has picked them."""
    inputs = _plain(inputs)
    if isinstance(inputs, (tuple, list)) and len(inputs) == 1 and isinstance(inputs[0], dict):
        inputs = inputs[0]
    if not are_named and loss_fn.preprocess is None:
        inputs = tokens.without_labels(loss_fn.model, inputs)
    if not all(isinstance(leaf, Tensor) and leaf.dim() for leaf in nested.leaves(inputs)):
        raise ValueError(f"An example must be tensors with a row for each sample, but it is {nested.sketch(inputs)}.")
    args, kwargs = _with_rows(inputs, _TRACED_ROWS)
    named = kwargs or {f"input_{at}": value for at, value in enumerate(args)}
    predictor = _Predictor(loss_fn, list(named))
    predictor(*args, **kwargs)  # an example that does not fit the model raises the model's own error

    sizes = nested.on_tensors(lambda t: {dim: Dim.AUTO if dim else Dim.DYNAMIC for dim in range(t.dim())}, named)
    try:
        program = torch.export.export(predictor, args, kwargs, dynamic_shapes=sizes)
        for rows in _TRIED_ROWS:
            _compare(program, predictor, _with_rows(inputs, rows))
    except Exception as error:
        cause = " ".join(str(error).split("\n\n")[0].split())[:400]
        raise ExportError(
            f"The model cannot be exported for every batch size. {type(error).__name__}: {cause}"
        ) from error

    # The file would otherwise hand out the user's own rows.
    program.example_inputs = nested.on_tensors(torch.zeros_like, (args, kwargs))
    program = move_to_device_pass(program, "cpu")  # so that it loads anywhere

    def write(beside: Path) -> None:
        with beside.open("wb") as file:
            torch.export.save(program, file)

    path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(path, write)


def _with_rows(inputs: Any, rows: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """As arguments and keywords."""
    batch = nested.on_tensors(lambda tensor: tensor[torch.arange(rows) % len(tensor)].contiguous(), inputs)
    return ((), batch) if isinstance(batch, dict) else ((batch,) if isinstance(batch, Tensor) else tuple(batch), {})


def _compare(program: ExportedProgram, predictor: nn.Module, arguments: Any) -> None:
    outputs = []
    for module in (program.module(), predictor):
        args, kwargs = nested.on_tensors(Tensor.clone, arguments)
        with torch.random.fork_rng():  # a model may draw even in eval mode
            outputs.append(nested.tensors(module(*args, **kwargs)))
    for exported, own in zip(*outputs, strict=True):
        tolerance = torch.finfo(own.dtype).eps ** 0.4 if own.is_floating_point() else 0
        size = float(own.nan_to_num(0, 0, 0).abs().max()) if tolerance and own.numel() else 0
        torch.testing.assert_close(exported, own, rtol=0, atol=tolerance * size, equal_nan=True)

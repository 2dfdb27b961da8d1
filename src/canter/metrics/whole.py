"""Metrics that need all the rows at once. Their batches are held on the CPU until the figure is due."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.core import batches, nested
from canter.losses import criterion
from canter.losses.criterion import ClassFacts
from canter.metrics.foreign import named_floats

Part = list[Any]  # the output, the target and the weights of some rows

_MOST_HELD = 1 << 31  # bytes
_LOOSE_PARTS = 256  # after which they are joined, since a small tensor costs far more than its numbers


class Whole:
    """`fn(output, target)` over all the rows at once, as tensors on the CPU.

    One of scikit-learn's functions is given the target first. Row weights go to an argument named `sample_weight` or
    `weights`. With `train=False` the figure is left out of training.
    """

    def __init__(self, fn: Callable[..., Any], *, train: bool = True) -> None:
        if isinstance(fn, type) or not callable(fn):
            raise TypeError(f"Whole takes a function (output, target), but it was given {fn!r}.")
        self.fn, self.train = fn, train
        parameters = _parameters(fn)
        self.target_first = parameters[:1] == ["y_true"]
        self.weights_name = next((name for name in ("sample_weight", "weights") if name in parameters), None)

    @property
    def takes_weights(self) -> bool:
        return self.weights_name is not None

    def check(self, part: Part, facts: ClassFacts, name: str) -> None:
        """Raise now, on the first batch, what `compute` would raise on all."""

    def compute(self, parts: list[Part], facts: ClassFacts, name: str) -> Any:
        output, target, weights = _joined(parts)
        keywords = {} if weights is None or self.weights_name is None else {self.weights_name: weights}
        if self.target_first:
            return self.fn(target, output, **keywords)
        return criterion.call(partial(self.fn, **keywords), output, target)[0]  # it pairs outputs N×1 with targets N


def _parameters(fn: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(fn).parameters)
    except ValueError:  # a function written in C
        return []


def _joined(parts: list[Part]) -> Part:
    rows = [batches.MicroBatch(tuple(part[:2])).rows for part in parts]
    return [nested.join(list(column), rows) for column in zip(*parts)]


def _on_host(value: Any) -> Any:
    def copy(tensor: Tensor) -> Tensor:  # NumPy has no bfloat16
        return tensor.to("cpu", torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype, copy=True)

    return copy(value) if type(value) is Tensor else value if value is None else nested.on_tensors(copy, value)


def _can_be_one(parts: list[Part]) -> bool:
    """Whether they are plain tensors that differ in their number of rows alone."""

    def form(part: Part) -> list[Any] | None:
        tensors = [each for each in part if each is not None]
        has_rows = all(isinstance(t, Tensor) and t.dim() and len(t) == len(tensors[0]) for t in tensors)
        return [tensor.shape[1:] for tensor in tensors] if has_rows else None

    forms = list(map(form, parts))
    return forms[0] is not None and all(each == forms[0] for each in forms)


class Held:
    """The rows that one `Whole` metric has been given since its last figure."""

    def __init__(self, name: str, metric: Whole) -> None:
        self.name, self.metric = name, metric
        self.passes: dict[str, dict[str, Any]] = {}  # by the name of the figure

    def update(self, output: Any, target: Any, weights: Tensor | None, facts: tuple[Any, ...], figure: str) -> None:
        part = [_on_host(output), _on_host(target), _on_host(weights)]
        if figure not in self.passes:
            self.metric.check(part, ClassFacts.of(facts), f"The metric {figure!r}")
            self.passes[figure] = {"parts": [], "loose": [], "bytes": 0, "facts": facts}
        held = self.passes[figure]
        held["loose"].append(part)
        held["bytes"] += output.nbytes if type(output) is Tensor else sum(t.nbytes for t in nested.tensors(output))
        if held["bytes"] > _MOST_HELD:
            raise ValueError(
                f"The metric {figure!r} needs all its rows at once, and their outputs take over {_MOST_HELD >> 30} GB. "
                "Give it train=False to leave it out of training, or use a metric that keeps sums."
            )
        if len(held["loose"]) >= _LOOSE_PARTS:
            _pack(held)

    def figures(self, gather: Callable[[Any], list[Any]]) -> dict[str, float]:
        processes, figures = gather(self.state_dict()), {}
        for figure in sorted({figure for passes in processes for figure in passes}):
            held = [passes[figure] for passes in processes if figure in passes]
            parts = [part for each in held for part in each["parts"]]
            with torch.no_grad():
                result = self.metric.compute(parts, ClassFacts.of(held[0]["facts"]), f"The metric {figure!r}")
            figures.update(named_floats(figure, result))
        return figures

    def clear(self) -> None:
        self.passes = {}

    def state_dict(self) -> dict[str, Any]:
        for held in self.passes.values():
            _pack(held)
        return self.passes

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.passes = nested.on_tensors(Tensor.cpu, state)


def _pack(held: dict[str, Any]) -> None:
    loose, held["loose"] = held["loose"], []
    if loose and _can_be_one(loose):
        loose = [[None if column[0] is None else torch.cat(column) for column in zip(*loose)]]
    held["parts"] += loose

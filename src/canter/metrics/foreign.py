"""Metrics that are not canter's: torchmetrics objects and plain functions. They run outside any graph."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from canter.core import batches, nested
from canter.losses import criterion
from canter.losses.torch_losses import paired

_MOST_HELD = 1 << 26  # bytes of outputs and targets that are held for a function that returns one value
_MOST_UNDECIDED = 1 << 20  # bytes of scores from 0 to 1, after which they are taken for probabilities


class TorchMetric:
    """A copy of a torchmetrics object, which may be made of others."""

    def __init__(self, metric: Any, device: torch.device) -> None:
        self.metric, self.device = copy.deepcopy(metric).to(device), device
        self.kind: str | None = None  # what the loss has shown the output to be
        classifiers = [part for part in self._parts().values() if _is_classifier(part)]
        for part in classifiers:
            part.update = partial(self._as_probabilities, part.update, "Multiclass" in type(part).update.__qualname__)
        self.classifies = bool(classifiers)
        self.met_logits, self.held_bytes = False, 0
        self.held: list[Any] = []
        self.clear()

    def _parts(self) -> dict[str, Any]:
        if isinstance(self.metric, nn.ModuleDict):
            self.metric.values()  # a collection hands out the states that its members share
        return {path: part for path, part in self.metric.named_modules() if hasattr(part, "add_state")}

    def _as_probabilities(
        self, update: Callable[..., None], over_classes: bool, scores: Tensor, target: Tensor
    ) -> None:
        """torchmetrics would guess for each batch anew whether its scores are logits."""
        if scores.is_floating_point() and (self.kind in ("logits", "binary logits") or self.met_logits):
            scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
            over_classes = self.kind == "logits" or (self.met_logits and over_classes)
            scores = scores.softmax(1) if over_classes else scores.sigmoid()
        elif scores.is_floating_point() and self.kind == "estimates":
            scores = scores.clamp(0, 1)
        update(scores, target)

    def update(self, output: Any, target: Any, kind: str | None) -> None:
        self.kind, target = kind, paired(output, target)
        are_scores = self.classifies and isinstance(output, Tensor) and output.is_floating_point()
        if are_scores and kind in (None, "scores") and not self.met_logits:
            self._look_for_logits(output, target)
        self.metric.update(output, target)

    def _look_for_logits(self, output: Tensor, target: Any) -> None:
        """A score outside 0 to 1 shows that all are logits. Until then batches are held, to be read again as such."""
        if not ((output < 0) | (output > 1)).any():
            self.held_bytes += output.nbytes
            self.held.append(nested.on_tensors(lambda tensor: tensor.to("cpu", copy=True), (output, target)))
            if self.held_bytes > _MOST_UNDECIDED:
                self.held.clear()
            return
        if self.held_bytes > _MOST_UNDECIDED:
            raise ValueError(
                f"{type(self.metric).__name__} took the outputs for probabilities, but now one lies outside 0 to 1. "
                "Give it probabilities: canter.Loss(mean, output=logits.sigmoid(), target=...)."
            )
        self.met_logits = True
        if self.held:
            self.metric.reset()
        while self.held:
            self.metric.update(*nested.on_tensors(lambda tensor: tensor.to(self.device), self.held.pop(0)))

    def figures(self, name: str) -> dict[str, float]:
        return named_floats(name, self.metric.compute())

    def clear(self) -> None:
        self.metric.reset()
        self.met_logits, self.held_bytes, self.held = False, 0, []

    def state_dict(self) -> dict[str, Any]:
        """Wrappers keep some state in plain attributes, such as a running extreme or a count of updates."""

        def unregistered(part: Any) -> dict[str, Any]:
            return {k: v for k, v in vars(part).items() if type(v) is Tensor or (k[0] == "_" and type(v) is int)}

        parts = {path: unregistered(part) | part.metric_state for path, part in self._parts().items()}
        saved = {path: {k: v for k, v in state.items() if k != "_computed"} for path, state in parts.items()}
        return saved | {"?": {"met_logits": self.met_logits, "held_bytes": self.held_bytes, "held": list(self.held)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if own := state.get("?"):  # no part has such a path
            self.met_logits, self.held_bytes, self.held = own["met_logits"], own["held_bytes"], list(own["held"])
        for path, part in self._parts().items():
            for key, value in state.get(path, {}).items():
                setattr(part, key, nested.on_tensors(lambda tensor: tensor.to(self.device), value))


def _is_classifier(part: Any) -> bool:
    """One whose `update` is torchmetrics' own. A user's may do anything with the scores."""
    return type(part).update.__module__.startswith("torchmetrics.classification")


def named_floats(name: str, result: Any) -> dict[str, float]:
    """A metric's result as named floats: one, one per key, or one per class."""
    if isinstance(result, (tuple, list)) and len(result) > 1:
        result = dict(enumerate(result))
    if isinstance(result, Mapping):
        return {
            key: value for part, item in result.items() for key, value in named_floats(f"{name}/{part}", item).items()
        }
    values = torch.as_tensor(result).flatten().tolist()
    return {name: float(values[0])} if len(values) == 1 else {f"{name}/{i}": float(v) for i, v in enumerate(values)}


class Function:
    """A function of (output, target).

    Several values are averaged, and so is the result of a torch loss. Any other single value, or one for each
    column, may be no mean at all, as an F1 is not.
    So its batches are held, and the figure is its value for all of them at once. A pass too large to
    hold is taken in parts, which is right only if in each part that value is the mean of the batches' values.
    """

    def __init__(self, name: str, function: Any, device: torch.device) -> None:
        if isinstance(function, type) or not callable(function):
            raise TypeError(
                f"metrics[{name!r}] must be a canter metric such as Accuracy(), a torchmetrics object or a "
                f"function (output, target), but it is {function!r}."
            )
        inner = function.func if isinstance(function, partial) else function
        if getattr(inner, "__module__", "").startswith("sklearn."):
            raise TypeError(
                f"metrics[{name!r}] is from scikit-learn, which takes (target, output) for a whole set. Wrap "
                "it in canter.metrics.Whole."
            )
        self.name, self.function, self.device = name, function, device
        self.passes: dict[str, dict[str, Any]] = {}  # by the name of the figure
        self.averaged: set[str] = set()  # the figures whose pass began with a value for each thing counted

    def update(self, output: Any, target: Any, figure: str) -> tuple[Any, Any] | None:
        """The batch's total and count, unless the batch is held."""
        result, found = criterion.call(self.function, output, target)
        values, term = torch.as_tensor(result).cpu().double(), found.term(result)
        if values.dim() and figure not in self.passes and not _is_by_column(values, output):
            self.averaged.add(figure)
        if values.dim() and figure in self.averaged:
            return float(values.sum()), values.numel()
        if term is not None and not term.summed and not values.dim():
            return (float(values) * float(term.count), float(term.count)) if term.count else None
        held = self.passes.setdefault(figure, {"batches": [], "bytes": 0, "total": 0.0, "rows": 0, "parts": 0})
        pair = nested.on_tensors(lambda tensor: tensor.to("cpu", copy=True), (output, target))
        if held["batches"] and _row_shapes(pair) != _row_shapes(held["batches"][0][0]):
            raise self._refusal("its batches differ in shape, so that they cannot be joined")
        if held["bytes"] > _MOST_HELD and len(held["batches"]) > 1:
            self._let_go(held)
        held["batches"].append([pair, float(values.mean()), batches.MicroBatch((output, target)).rows])
        held["bytes"] += sum(tensor.nbytes for tensor in nested.tensors(pair))
        return None

    def _on_all(self, held: list[Any]) -> float:
        pairs, values, rows = zip(*held)
        if len(pairs) == 1:
            return values[0]
        pair = nested.on_tensors(lambda tensor: tensor.to(self.device), nested.join(list(pairs), list(rows)))
        with torch.no_grad():  # on the device, where the function may keep tensors of its own
            result, _ = criterion.call(self.function, *pair)
        return float(torch.as_tensor(result, dtype=torch.float64, device="cpu").mean())

    def _checked_total(self, held: list[Any]) -> tuple[float, int]:
        total, rows = sum(value * rows for _, value, rows in held), sum(rows for _, _, rows in held)
        if math.isfinite(total) and not math.isclose(self._on_all(held), total / rows, rel_tol=1e-4, abs_tol=1e-7):
            raise self._refusal(f"it is not a mean over rows, and its rows take over {_MOST_HELD >> 20} MB")
        return total, rows

    def _let_go(self, held: dict[str, Any]) -> None:
        total, rows = self._checked_total(held["batches"])
        held.update(batches=[], bytes=0, total=held["total"] + total, rows=held["rows"] + rows, parts=held["parts"] + 1)

    def _refusal(self, why: str) -> ValueError:
        return ValueError(
            f"The metric {self.name!r} returns one value for a batch, and {why}. Return one value for each thing "
            "counted, or use canter.metrics.Whole, a canter.metrics.Metric or a torchmetrics object."
        )

    def figures(self, gather: Callable[[Any], list[Any]]) -> dict[str, float]:
        processes, figures = gather(self.passes), {}
        for name in sorted({name for passes in processes for name in passes}):
            parts = [passes[name] for passes in processes if name in passes]
            held = [batch for part in parts for batch in part["batches"]]
            if any(part["parts"] for part in parts):
                total, rows = self._checked_total(held)
                total, rows = total + sum(part["total"] for part in parts), rows + sum(part["rows"] for part in parts)
                figures[name] = total / rows
            else:
                figures[name] = self._on_all(held)
        return figures

    def clear(self) -> None:
        self.passes, self.averaged = {}, set()

    def state_dict(self) -> dict[str, Any]:
        return self.passes | dict.fromkeys(sorted(self.averaged))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.passes = {figure: nested.on_tensors(Tensor.cpu, held) for figure, held in state.items() if held}
        self.averaged = state.keys() - self.passes.keys()


def _is_by_column(values: Tensor, output: Any) -> bool:
    """Whether the function may have reduced over the rows. To hold its batches is right even if it has not."""
    if not isinstance(output, Tensor) or not output.dim() or len(values) == len(output):
        return False
    return values.shape in (output.shape[1:], (1, *output.shape[1:]))


def _row_shapes(pair: Any) -> list[Any]:
    """A last batch of one row may have lost its first dimension to a `squeeze`, which changes no other."""
    return [tensor.shape[1:] for tensor in nested.tensors(pair) if tensor.dim() > 1]

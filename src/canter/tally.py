"""Running sums. A mean travels as its total and its count, and is divided only when it is reported."""

import copy
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from canter import criterion, nested
from canter.confusion import Confusion
from canter.criterion import IGNORED
from canter.distributed.world import World
from canter.history import Figures
from canter.metrics import Metric, has_one_score
from canter.objective import Layout, Outcome

Sums = dict[str, Any]  # "total:NAME" and "count:NAME" for a mean, "metric:NAME" for a metric; tensors or numbers


def add(sums: Sums, more: Sums) -> Sums:
    if not sums:
        return more
    return {**sums, **{key: sums[key] + value if key in sums else value for key, value in more.items()}}


def as_double(scalar: Tensor) -> Tensor:
    return scalar.detach().double().reshape(())


class Tally:
    """The figures of one pass over data, or of the steps since the last record."""

    def __init__(self, metrics: Mapping[str, Any], device: torch.device, optional: bool = False) -> None:
        self.device, self.optional = device, optional  # optional: a loss may give no outputs for the metrics
        self.sums: dict[str, Tensor] = {}
        self.views: dict[str, Any] = {}  # the same memory, for adding plain numbers without a call into torch
        self.metrics = {name: metric for name, metric in metrics.items() if isinstance(metric, Metric)}
        # Other people's metrics run outside the compiled step, on the outputs that it hands back.
        self.objects = {name: copy.deepcopy(m).to(device) for name, m in metrics.items() if hasattr(m, "metric_state")}
        self.functions = {name: m for name, m in metrics.items() if name not in self.metrics | self.objects}
        for name, function in self.functions.items():
            if isinstance(function, type) or not callable(function):
                raise TypeError(
                    f"metrics[{name!r}] must be a canter metric such as Accuracy(), a torchmetrics object or a "
                    f"function (output, target), but it is {function!r}."
                )
            if getattr(function, "__module__", "").startswith("sklearn."):
                raise TypeError(
                    f"metrics[{name!r}] is from scikit-learn, which takes (target, output) for a whole set. Use "
                    "canter.metrics or torchmetrics, or call it on the result of predict."
                )
        self.tried: set[str] = set()
        self.needs_outputs = bool(self.objects or self.functions)
        self.clear()

    def measure(self, outcome: Outcome, name: str, number: Callable[[Tensor], Any]) -> Sums:
        """What one batch adds, with its loss filed under `name`. This runs inside the compiled step too."""
        weight, loss = outcome.weight, number(outcome.loss)
        weight = number(weight) if isinstance(weight, Tensor) else weight
        sums = {f"total:{name}": loss if outcome.summed else loss * weight, f"count:{name}": weight}
        prefix = _prefix(name)
        for key, value in outcome.logs.items():
            if isinstance(value, Tensor):
                if value.numel() != 1:
                    raise ValueError(f"The logged value {key!r} must be a scalar, but has shape {tuple(value.shape)}.")
                value = number(value)
            sums[f"total:{prefix}{key}"], sums[f"count:{prefix}{key}"] = value * weight, weight
        if outcome.output is None or outcome.target is None:
            if not self.optional and (self.metrics or self.needs_outputs):
                raise ValueError("Metrics need outputs and targets: return canter.Loss(mean, output=..., target=...).")
            return sums
        for key, metric in self.metrics.items():
            output, target = nested.on_tensors(Tensor.detach, (outcome.output, outcome.target))
            if type(metric).__module__ == Metric.__module__ and not all(
                isinstance(t, Tensor) for t in (output, target)
            ):
                raise ValueError(
                    f"The metric {key!r} needs one tensor as output and one as target. Pick them in an objective: "
                    "canter.Loss(mean, output=..., target=...)."
                )
            if metric.classifies:
                sums |= _class_sums(metric, f"{prefix}{key}", output, target, outcome.layout or Layout())
            else:
                sums[f"metric:{prefix}{key}"] = metric.sums(output, target)
        return sums

    def add_outputs(self, output: Any, target: Any, name: str) -> None:
        """Feed the metrics that are not canter's."""
        if output is None or target is None:
            return
        output, target = nested.handed_out((output, target))
        for metric in self.objects.values():
            metric.update(output, criterion.align(output, target))
        for key, function in self.functions.items():
            values = torch.as_tensor(criterion.call(function, output, target)[0]).to(self.device, torch.float64)
            count = values.numel() if values.dim() else nested.rows(target)
            if not values.dim() and key not in self.tried and count > 1:
                self.tried.add(key)
                _check_is_mean(key, function, output, target, float(values))
            self.add({f"total:{_prefix(name)}{key}": values.mean() * count, f"count:{_prefix(name)}{key}": count})

    def slot(self, key: str, shape: tuple[int, ...] = ()) -> Tensor:
        if key not in self.sums:
            self.sums[key] = torch.zeros(shape, dtype=torch.float64, device=self.device)
            if self.device.type == "cpu":
                self.views[key] = self.sums[key].view(-1).numpy().data
        return self.sums[key]

    def add(self, sums: Sums) -> None:
        for key, value in sums.items():
            if key in self.views and not isinstance(value, Tensor):
                self.views[key][0] += value
            else:
                self.slot(key, getattr(value, "shape", ())).add_(value)

    def figures(self, world: World, losses: list[str]) -> Figures:
        """The figures so far, over all processes. With several named losses, "loss" is their sum."""
        sums: Sums = {}
        for part in world.gather({key: value.cpu() for key, value in self.sums.items()}):
            sums = add(sums, part)
        figures = Figures()
        # Losses first, then metrics as given, then the rest by name: the sums' own order depends on the plan.
        order = [*losses, *self.metrics]
        for key in sorted(
            sums, key=lambda k: (order.index(name) if (name := k.split(":", 1)[1]) in order else len(order), k)
        ):
            value = sums[key]
            kind, name = key.split(":", 1)
            if kind == "total" and sums[f"count:{name}"]:
                figures[name] = float(value / sums[f"count:{name}"])
            elif kind == "metric" and value.any():
                value = value if sums.get(f"outside:{name}", 1) else sums[f"probable:{name}"]
                result = self.metrics[name if name in self.metrics else name.split("/", 1)[1]].compute(value)
                if isinstance(result, Confusion):
                    figures.tables[name] = result
                    figures.update({name: result.accuracy} | {f"{name}/{k}": v for k, v in result.averages.items()})
                else:
                    figures[name] = float(result)
        if found := [figures[name] for name in losses if name in figures]:
            figures["loss"] = sum(found)
        for name, metric in self.objects.items() if figures else ():
            figures.update(_flat(name, metric.compute()))
        return figures

    def mean(self, name: str) -> float | None:
        """One running mean, on this process."""
        count = float(self.sums.get(f"count:{name}", 0))
        return float(self.sums[f"total:{name}"]) / count if count else None

    def clear(self) -> None:
        for total in self.sums.values():
            total.zero_()  # in place: a compiled step holds these tensors
        for metric in self.objects.values():
            metric.reset()

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "objects": {name: each.metric_state for name, each in self._stateful().items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        state = nested.on_tensors(lambda tensor: tensor.to(self.device), state)
        known = {key: v for key, v in state["sums"].items() if not key.startswith("metric:") or self._knows(key[7:])}
        self.add(known)
        for name, metric in self._stateful().items():
            for key, value in state["objects"].get(name, {}).items():
                setattr(metric, key, value)

    def _stateful(self) -> dict[str, Any]:
        """A torchmetrics object may be made of others."""
        for collection in self.objects.values():
            if isinstance(collection, torch.nn.ModuleDict):
                collection.values()  # it hands out the states that its members share
        parts = torch.nn.ModuleList(self.objects.values()).named_modules()
        return {path: part for path, part in parts if hasattr(part, "add_state")}

    def _knows(self, name: str) -> bool:
        return name in self.metrics or name.partition("/")[2] in self.metrics


def _class_sums(metric: Metric, name: str, output: Tensor, target: Tensor, layout: Layout) -> Sums:
    if layout.ignored != IGNORED:
        target = torch.where(target == layout.ignored, IGNORED, target.long())
    if layout.binary or has_one_score(output, target):
        output, target = output.reshape(-1), target.reshape(-1)
        if layout.threshold is not None:
            return {f"metric:{name}": metric.sums(output - layout.threshold, target)}
        # They are probabilities if no output of the whole pass lies outside 0 to 1, and otherwise logits.
        sums = {f"metric:{name}": metric.sums(output, target), f"probable:{name}": metric.sums(output - 0.5, target)}
        return sums | {f"outside:{name}": ((output < 0) | (output > 1)).sum()}
    if not layout.classes_first and target.shape == output.shape[:-1]:  # even if a length equals the classes' number
        output, target = output.flatten(0, -2), target.flatten()
    return {f"metric:{name}": metric.sums(output, target)}


def _check_is_mean(name: str, function: Any, output: Any, target: Any, whole: float) -> None:
    """Averaging over batches is right only for a mean over rows, and then two parts of a batch give its figure."""
    rows = nested.rows(target)
    if any(tensor.shape[:1] != (rows,) for tensor in nested.tensors((output, target))):
        return
    parts = [nested.on_tensors(itemgetter(cut), (output, target)) for cut in (slice(rows // 2), slice(rows // 2, None))]
    joined = sum(float(criterion.call(function, *part)[0]) * nested.rows(part[1]) for part in parts) / rows
    if abs(joined - whole) > 0.01 * max(abs(whole), 1e-3):
        raise ValueError(
            f"The metric {name!r} is not a mean over rows, so its figure would depend on the batch size. Return one "
            "value for each thing counted, or use a canter.metrics.Metric or a torchmetrics object."
        )


def _prefix(name: str) -> str:
    return "" if name == "loss" else f"{name}/"


def _flat(name: str, result: Any) -> dict[str, float]:
    """A torchmetrics result as named floats: one, one per key, or one per class."""
    if isinstance(result, Mapping):
        return {key: value for part, item in result.items() for key, value in _flat(f"{name}/{part}", item).items()}
    values = torch.as_tensor(result).flatten().tolist()
    return {name: float(values[0])} if len(values) == 1 else {f"{name}/{i}": float(v) for i, v in enumerate(values)}

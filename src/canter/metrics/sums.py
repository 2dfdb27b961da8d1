"""Running sums. A mean travels as its total and its count, and is divided only when it is reported."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from canter.core import devices, nested
from canter.core.errors import call_user
from canter.history.confusion import Confusion
from canter.history.records import Figures
from canter.losses.objective import figure_prefix
from canter.losses.results import LossOutput
from canter.metrics import labels
from canter.metrics.foreign import Function, TorchMetric
from canter.metrics.ready import ClassMetric, Metric
from canter.metrics.whole import Held, Whole

# Tensors or numbers: "total:NAME" and "count:NAME" for a mean, "metric:NAME" for a metric, and "norms:PHASE" and
# "steps:PHASE" for the gradients' norm.
Sums = dict[str, Any]

_MOST_WAITING, _LARGE = 256, 1 << 14  # batches, and numbers in one batch's sums


def total_of(sums: Sums, name: str) -> Any:
    return sums.get(f"total:{name}", 0.0)


def count_of(sums: Sums, name: str) -> Any:
    return sums.get(f"count:{name}", 0)


def add_sums(sums: Sums, more: Sums) -> Sums:
    if not sums:
        return more
    return {**sums, **{key: sums[key] + value if key in sums else value for key, value in more.items()}}


def only_if(condition: Any, sums: Sums) -> Sums:
    """`sums`, or nothing. In a graph the condition is a tensor, and nothing is zeros."""
    if isinstance(condition, Tensor):
        return {key: torch.where(condition, value, 0) for key, value in sums.items()}
    return sums if condition else {}


def as_wide(scalar: Tensor) -> Tensor:
    return devices.wide(scalar.detach()).reshape(())


class MetricSums:
    """The figures of one pass over data, or of the steps since the last record."""

    def __init__(
        self, metrics: Mapping[str, Any], device: torch.device, classes: list[str] | None = None, optional: bool = False
    ) -> None:
        self.classes = [] if classes is None else classes  # their names, once the data has given them
        self.device, self.optional = device, optional  # optional: a loss may give no outputs for the metrics
        # A device without float64 cannot hold long sums. What it adds waits there, and joins them on the host in bulk.
        self.home = device if devices.widest(device) == torch.float64 else devices.CPU
        self.waiting: list[Sums] = []
        self.sums: dict[str, Tensor] = {}
        self.views: dict[str, Any] = {}  # the same memory, for adding plain numbers without a call into torch
        self.metrics = {name: metric for name, metric in metrics.items() if isinstance(metric, Metric)}
        # Other people's metrics run outside the compiled step, on the outputs that it hands back.
        self.objects = {name: TorchMetric(m, device) for name, m in metrics.items() if hasattr(m, "metric_state")}
        self.wholes = {name: Held(name, metric) for name, metric in metrics.items() if isinstance(metric, Whole)}
        rest = {name: m for name, m in metrics.items() if name not in self.metrics | self.objects | self.wholes}
        self.functions = {name: Function(name, function, device) for name, function in rest.items()}
        self.outside: dict[str, Any] = self.objects | self.functions | self.wholes
        self.needs = frozenset({"output", "target", "weights"} if self.outside else ())
        self.unweighted = [name for name, metric in metrics.items() if not _takes_weights(metric)]

    def check_takes_weights(self) -> None:
        if self.unweighted:
            raise ValueError(
                f"The rows have weights, which the metric {self.unweighted[0]!r} cannot take. Use one of "
                "canter.metrics, a Metric whose sums has a weights argument, or Whole(fn) where fn has sample_weight."
            )

    def measure(self, result: LossOutput, name: str, number: Callable[[Tensor], Any]) -> Sums:
        """What one batch adds, with its loss filed under `name`. This runs inside the compiled step too."""
        loss, count = number(result.loss), number(result.count) if isinstance(result.count, Tensor) else result.count
        sums = {f"total:{name}": loss if result.summed else loss * count, f"count:{name}": count}
        prefix = figure_prefix(name)
        for key, logged in result.logs.items():
            value, over = logged if isinstance(logged, tuple) else (logged, count)
            if isinstance(value, Tensor):
                if value.numel() != 1:
                    raise ValueError(f"The logged value {key!r} must be a scalar, but has shape {tuple(value.shape)}.")
                value = number(value)
            sums[f"total:{prefix}{key}"], sums[f"count:{prefix}{key}"] = value * over, over
        if result.output is None or result.target is None:
            if not self.optional and (self.metrics or self.needs):
                raise ValueError("Metrics need outputs and targets: return canter.Loss(mean, output=..., target=...).")
            return sums
        for key, metric in self.metrics.items():
            output, target = nested.on_tensors(Tensor.detach, (result.output, result.target))
            if type(metric).__module__ == Metric.__module__:
                labels.check_pair(output, target, f"The metric {key!r}")
            if not isinstance(metric, ClassMetric):
                sums[f"metric:{prefix}{key}"] = _sums_of(metric, output, target, result.weights)
                continue
            classes = labels.read(output, target, metric.options, result.facts, f"The metric {key!r}", result.weights)
            stray = False if classes.stray is None else number(classes.stray)
            if isinstance(stray, Tensor):  # a graph or a GPU cannot raise. Its step fails, and is run again eagerly
                sums[f"total:{name}"] = torch.where(stray > 0, torch.nan, sums[f"total:{name}"])
            elif stray:
                raise ValueError(f"The metric {key!r} {classes.complaint}")
            if type(metric).sums is ClassMetric.sums:
                sums[f"metric:{prefix}{key}"] = metric.class_sums(classes)
            else:
                sums[f"metric:{prefix}{key}"] = _sums_of(metric, classes.scores, classes.labels, classes.weights)
            if classes.beyond_probabilities is not None:
                sums[f"outside:{prefix}{key}"] = classes.beyond_probabilities
        return sums

    def add_outputs(self, seen: Mapping[str, Any], facts: tuple[Any, ...], name: str) -> None:
        """Feed the metrics that run outside the step. `seen` has their `needs`, and `facts` are plain `ClassFacts`."""
        output, target = seen.get("output"), seen.get("target")
        if output is None or target is None:
            return
        for key, held in self.wholes.items():
            held.update(output, target, seen["weights"], facts, figure_prefix(name) + key)
        for metric in self.objects.values():
            metric.update(output, target, kind=facts[0])
        for key, function in self.functions.items():
            if mean := function.update(output, target, f"{figure_prefix(name)}{key}"):
                self.add({f"total:{figure_prefix(name)}{key}": mean[0], f"count:{figure_prefix(name)}{key}": mean[1]})

    def slot(self, key: str, shape: tuple[int, ...] = ()) -> Tensor:
        if key not in self.sums:
            self.sums[key] = torch.zeros(shape, dtype=torch.float64, device=self.home)
            if self.home.type == "cpu":
                self.views[key] = self.sums[key].view(-1).numpy().data
        return self.sums[key]

    def add(self, sums: Sums) -> None:
        if self.home is self.device:
            return self._add(sums)
        self.waiting.append(sums)
        if len(self.waiting) >= _MOST_WAITING or sum(tensor.numel() for tensor in nested.tensors(sums)) > _LARGE:
            self.settle()

    def settle(self) -> None:
        """Add what waits on the device."""
        waiting, self.waiting = self.waiting, []
        if tensors := nested.tensors(waiting):
            flat = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu().split([t.numel() for t in tensors])
            waiting = nested.with_tensors(waiting, (part.view(t.shape) for part, t in zip(flat, tensors)))
        for sums in waiting:
            self._add(sums)

    def _add(self, sums: Sums) -> None:
        for key, value in sums.items():
            if key in self.views and not isinstance(value, Tensor):
                self.views[key][0] += value
            else:
                self.slot(key, getattr(value, "shape", ())).add_(value)

    def figures(self, gather: Callable[[Any], list[Any]], losses: list[str]) -> Figures:
        """The figures so far, over the processes that `gather` reaches. With several losses, "loss" is their sum."""
        self.settle()
        sums: Sums = {}
        for part in gather({key: value.cpu() for key, value in self.sums.items()}):
            sums = add_sums(sums, part)
        figures = Figures()
        # Losses first, then metrics as given, then the rest by name: the sums' own order depends on the plan.
        places = {name: place for place, name in enumerate([*losses, *self.metrics])}
        for key in sorted(sums, key=lambda key: (places.get(key.split(":", 1)[1], len(places)), key)):
            value = sums[key]
            kind, name = key.split(":", 1)
            if kind == "total" and sums[f"count:{name}"]:
                figures[name] = float(value / sums[f"count:{name}"])
            elif kind == "norms" and sums[f"steps:{name}"]:
                figures.gradient_norms[name] = float(value / sums[f"steps:{name}"])
            elif kind == "metric" and value.any():
                if not sums.get(f"outside:{name}", 1):
                    raise ValueError(
                        f"The metric {name!r} takes its scores for logits, but all of them lie between 0 and 1. "
                        + labels.THRESHOLD_ADVICE
                    )
                own = self.metrics[name if name in self.metrics else name.split("/", 1)[1]]
                figure = own.compute(value)
                if isinstance(figure, Confusion):
                    if getattr(own, "names", None) is None and len(self.classes) == len(figure.names):
                        figure = Confusion(figure.counts, list(self.classes))
                    figures.tables[name] = figure
                    figures.update({name: figure.accuracy} | {f"{name}/{k}": v for k, v in figure.averages.items()})
                else:
                    figures[name] = float(figure)
        if found := [figures[name] for name in losses if name in figures]:
            figures["loss"] = sum(found)
        for metric in (self.outside[name] for name in (*self.functions, *self.wholes)):
            figures.update(metric.figures(gather))
        for name, each in self.objects.items() if figures else ():
            figures.update(each.figures(name))
        return figures

    def mean(self, name: str) -> float | None:
        """One running mean, on this process."""
        self.settle()
        count = float(self.sums.get(f"count:{name}", 0))
        return float(self.sums[f"total:{name}"]) / count if count else None

    def clear_sums(self) -> None:
        self.waiting = []
        for total in self.sums.values():
            total.zero_()  # in place: a compiled step holds these tensors

    def clear(self) -> None:
        self.clear_sums()
        for metric in self.outside.values():
            metric.clear()

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """A wrapper such as torchmetrics' `MinMaxMetric` remembers each figure. In here, it does not."""
        before = [metric.state_dict() for metric in self.objects.values()]
        yield
        for metric, state in zip(self.objects.values(), before):
            metric.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        foreign = {name: metric.state_dict() for name, metric in self.outside.items()}
        return {"sums": self.sums, "foreign": foreign}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        known = {
            key: v.to(self.home)
            for key, v in state["sums"].items()
            if not key.startswith("metric:") or self._knows(key[7:])
        }
        self._add(known)
        for name, metric in self.outside.items():
            if name in state["foreign"]:
                metric.load_state_dict(state["foreign"][name])
        for index, metric in enumerate(self.objects.values()):  # format 1 knows them by their places
            metric.load_state_dict(state.get("by place", {}).get(index, {}))

    def _knows(self, name: str) -> bool:
        return name in self.metrics or name.partition("/")[2] in self.metrics


def _sums_of(metric: Metric, output: Any, target: Any, weights: Tensor | None) -> Tensor:
    return call_user(metric.sums, output, target, **({} if weights is None else {"weights": weights}))


def _takes_weights(metric: Any) -> bool:
    if isinstance(metric, Whole):
        return metric.takes_weights
    return isinstance(metric, Metric) and "weights" in inspect.signature(metric.sums).parameters

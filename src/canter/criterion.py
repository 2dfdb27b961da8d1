"""Calls a criterion on targets as users hold them, and learns what count its result is a mean over.

A criterion may be any callable, so the call is watched: whichever torch loss function it reaches shows
its class weights and ignored label. Whether it sums over the batch shows in what it gives for copies of one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from canter import nested

IGNORED = -100
Labels = tuple[float, float, str]  # the least and greatest target of a whole set, and a sentence that says so
_BY_CLASS = (F.cross_entropy, F.nll_loss)
_BINARY = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_BY_ELEMENT = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss, *_BINARY)
_LOSSES = (*_BY_CLASS, *_BY_ELEMENT)


def _functions(names: str) -> tuple[Any, ...]:
    """Each way in which an operation reaches a torch function mode."""
    homes = ((torch, "{}"), (Tensor, "{}"), (Tensor, "__{}__"), (Tensor, "__r{}__"))
    return tuple(fn for name in names.split() for home, form in homes if (fn := getattr(home, form.format(name), None)))


_PAIRING = _functions("add sub mul div truediv eq ne lt le gt ge maximum minimum")


@dataclass(frozen=True)
class PerRow:
    criterion: Callable[[Any, Any], Tensor]


def per_row(criterion: Callable[[Any, Any], Tensor]) -> PerRow:
    """Divide a summed criterion by the batch's rows. One that is already a mean is not divided again."""
    return PerRow(criterion)


class Findings:
    """What one call of a criterion showed."""

    def __init__(self, output: Any, target: Any, labels: Labels | None) -> None:
        self.output, self.target, self.labels = output, target, labels
        self.of_target: list[Any] = [target]  # the target, and what was computed from it alone
        self.counts: list[tuple[Any, Tensor]] = []  # of each mean that was taken, with the target that it was over
        self.ignored = IGNORED
        self.classes_first = False  # the output went as it is into a loss that has its classes in dimension 1
        self.binary = False
        self.threshold: float | None = None  # where a binary output turns to "yes", if that is known

    def is_of_target(self, value: Any) -> bool:
        return any(value is known for known in self.of_target)

    def count(self) -> Any:
        """What the loss is a mean over, if all its terms agree."""
        agree = self.counts and all(target is self.counts[0][1] for _, target in self.counts)
        return self.counts[0][0] if agree else None


def call(criterion: Any, output: Any, target: Any, labels: Labels | None = None) -> tuple[Any, Findings]:
    findings = Findings(output, target, labels)
    if criterion in _LOSSES:
        return _loss(findings, criterion, output, target, {}), findings
    with _Watcher(findings):
        loss = criterion(output, target)
    return loss, findings


def is_row_by_row(criterion: Any) -> bool:
    """Whether it is known to give one figure at any batch size, as a Dice or contrastive loss would not."""
    return criterion in _LOSSES or type(criterion).__module__ == torch.nn.modules.loss.__name__


def declared_sum(criterion: Any) -> bool | None:
    """Whether it sums over the batch, if it says."""
    return getattr(criterion, "reduction", "mean") == "sum" if is_row_by_row(criterion) else None


@torch.no_grad()
def found_to_sum(criterion: Any, output: Any, target: Any, loss: Tensor) -> bool | None:
    """Whether each copy of the batch adds the loss again. None if this batch cannot tell."""
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not 0 < abs(once := float(loss)) < math.inf:
        return None

    def over(copies: int) -> float:
        repeated = nested.on_tensors(lambda t: torch.cat([t] * copies) if t.dim() else t, (output, target))
        return float(call(criterion, *repeated)[0])

    try:
        added = over(2) - once
        return added / once > 0.5 and math.isclose(over(3) - once, 2 * added, rel_tol=0.05)  # a contrastive loss bends
    except Exception:  # it takes only the batches that the model makes
        return False


def align(output: Any, target: Any) -> Any:
    """Targets N beside outputs N×1, or the reverse, are N pairs and never an N×N broadcast."""
    if isinstance(output, Tensor) and isinstance(target, Tensor) and output.dim() != target.dim():
        sizes = [[size for size in tensor.shape if size != 1] for tensor in (output, target)]
        if sizes[0] == sizes[1]:
            return target.reshape(output.shape)
    return target


class _Watcher(TorchFunctionMode):
    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self.findings = findings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _watch(self.findings, func, args, kwargs or {})


def _watch(findings: Findings, func: Any, args: Any, options: dict[str, Any]) -> Any:
    of_target = [findings.is_of_target(arg) for arg in args if isinstance(arg, Tensor)]
    if func in _LOSSES:
        result = _loss(findings, func, args[0], args[1], options)
    elif func in _PAIRING and of_target == [False, True]:
        result = func(args[0], align(args[0], args[1]), *args[2:], **options)
    elif func in _PAIRING and of_target == [True, False]:
        result = func(align(args[1], args[0]), *args[1:], **options)
    else:
        result = func(*args, **options)
    if of_target and all(of_target) and isinstance(result, Tensor):
        findings.of_target.append(result)
    return result


def _loss(findings: Findings, func: Any, output: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
    result, count = (_by_class if func in _BY_CLASS else _by_element)(findings, func, output, target, options)
    if options.get("reduction", "mean") == "mean":
        findings.counts.append((count, target))
    return result


def _by_class(
    findings: Findings, func: Any, output: Tensor, target: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Any]:
    classes = output.shape[min(1, output.dim() - 1)]
    findings.classes_first |= output is findings.output
    if classes == 1 and output.dim() > 1:
        raise ValueError(
            f"{func.__name__} needs a score for each class, but the model gives one output. "
            "Give it two, or use F.binary_cross_entropy_with_logits."
        )
    if target.shape == output.shape:  # rows of probabilities
        count: Any = output.numel() // classes
        target = target if target.is_floating_point() else target.to(output.dtype)
    else:
        ignored = findings.ignored = options.get("ignore_index", IGNORED)
        all_count = False
        if findings.labels is not None and target is findings.target:
            least, greatest, _ = findings.labels
            all_count = not least <= ignored <= greatest and options.get("weight") is None
            if (greatest >= classes and greatest != ignored) or (least < 0 and least != ignored):
                raise ValueError(findings.labels[2] + _label_range(classes))
        if target.dim() == output.dim() and target.shape[1] == 1:
            target = target.squeeze(1)
        if target.is_floating_point():
            target = torch.where(target == target.round(), target, classes)  # 1.5 is no label: let it fail below
        target = target if target.dtype == torch.int64 else target.long()
        count = target.numel() if all_count else _count(target, ignored, options.get("weight"))
    try:
        return func(output, target, **options), count
    except IndexError as error:
        raise ValueError(f"A label is out of range. {_label_range(classes)}") from error


def _count(labels: Tensor, ignored: int, weights: Tensor | None) -> Tensor:
    counted = labels != ignored
    return (counted if weights is None else counted * weights[labels.clamp(0, len(weights) - 1)]).sum()


def _label_range(classes: int) -> str:
    return f"The model scores {classes} classes, so labels must be whole numbers from 0 to {classes - 1}."


def _by_element(
    findings: Findings, func: Any, output: Tensor, target: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Any]:
    labels = findings.labels if target is findings.target else None
    if func in _BINARY and labels is not None and (labels[0] < 0 or labels[1] > 1):
        raise ValueError(labels[2] + "A binary cross-entropy needs them from 0 to 1.")
    target = align(output, target)
    if target.shape != output.shape:
        raise ValueError(
            f"{func.__name__} compares element by element, but the model's output has shape {tuple(output.shape)} "
            f"and the target {tuple(target.shape)}."
        )
    if not target.is_floating_point():
        target = target.to(torch.promote_types(output.dtype, torch.float32))
    if func in _BINARY:
        findings.binary = True
        findings.threshold = 0.0 if func is not F.binary_cross_entropy else 0.5 if output is findings.output else None
    if target.dtype != output.dtype and func is not F.binary_cross_entropy:
        output = output.to(torch.promote_types(output.dtype, target.dtype))
    return func(output, target, **options), output.numel()

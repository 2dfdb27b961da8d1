"""Calls a criterion once, as a plain loop would, and notes what its calls of torch's own losses show.

They show what the result is a mean over, and how the model's output is read as classes. The criterion gets the same
values as anywhere else, with two exceptions: a torch loss is given targets in the form that it takes, and outputs N×1
are paired with targets N, in a torch loss or where the model's very output meets the very target. Where the rows
have weights, each torch loss takes them in.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from canter.core import nested
from canter.core.errors import call_user
from canter.losses import torch_losses
from canter.losses import weights as weighted
from canter.losses.torch_losses import IGNORED, Arguments, LabelRange, paired


@dataclass
class ClassFacts:
    """What a torch loss showed of how the model's output is read as classes."""

    # "logits", "probabilities" or "scores": one for each class. "binary logits" or "binary probabilities": each a
    # yes or no. "estimates": of the target's own values.
    output: str | None = None
    labels: Any = None  # those that the loss compared the output with, if not the target as it is
    classes: int | None = None  # how many a loss over classes saw
    classes_first: bool = False  # the output has them in dimension 1
    ignored: int = IGNORED
    relabelled: bool = False  # a loss over classes got other labels than the target, and other scores than the output
    ranges: tuple[LabelRange, ...] = ()

    def plain(self) -> tuple[Any, ...]:
        """What a graph can hand out, and a save can hold. The number of classes, which may vary, becomes 0."""
        classes = None if self.classes is None else 0
        return self.output, classes, self.classes_first, self.ignored, self.relabelled or self.labels is not None

    @staticmethod
    def of(plain: tuple[Any, ...]) -> "ClassFacts":
        return ClassFacts(plain[0], None, *plain[1:])


@dataclass
class Term:
    """A tensor that is a torch loss's result, or a linear function of means over the same things."""

    tensor: Tensor
    summed: bool
    count: Any
    over: tuple[Any, ...]  # the target, the weights and the ignored label
    direct: bool = True  # torch returned this very tensor

    def is_over_the_same(self, other: "Term") -> bool:
        return self.over[0] is other.over[0] and self.over[1] is other.over[1] and self.over[2] == other.over[2]


def _functions(names: str, forms: tuple[str, ...] = ("{}", "__{}__", "__r{}__")) -> tuple[Any, ...]:
    """Each way in which an operation reaches a torch function mode."""
    found = [getattr(home, name, None) for name in names.split() for home in (torch, F)]
    found += [getattr(Tensor, form.format(name), None) for name in names.split() for form in forms]
    return tuple(function for function in found if callable(function))


_IN_PLACE_TOO = ("{}", "{}_", "__{}__", "__i{}__")
_PAIRING = _functions("add sub mul div truediv eq ne lt le gt ge maximum minimum")
_RESHAPES = _functions("view view_as reshape reshape_as flatten ravel squeeze unsqueeze contiguous clone", ("{}",))
_CASTS = _functions("to type_as float double long", ("{}",))
_SIGMOIDS = _functions("sigmoid", ("{}",))
_LOGS = _functions("log", ("{}",))
_SOFTMAXES = _functions("softmax log_softmax", ("{}",))
_RANK_AS_THE_OUTPUT = ("output", "scaled", "log", "ranking")
_SUMS = (*_functions("add sub", _IN_PLACE_TOO), Tensor.__radd__)
_PRODUCTS = (*_functions("mul div truediv", _IN_PLACE_TOO), Tensor.__rmul__)
_KEEP_A_SCALAR = (*_RESHAPES, *_CASTS, *_functions("mean sum", ("{}",)))


class Findings:
    """What one call of a criterion has shown so far."""

    def __init__(self, output: Any, target: Any, ranges: tuple[LabelRange, ...], weights: Tensor | None) -> None:
        self.output, self.target, self.weights = output, target, weights
        # With weights: all that comes from the rows by some other way than a weighted torch loss.
        self.unweighted = [] if weights is None else nested.tensors((output, target))
        self.has_transposed = False  # any of those, so that the rows may no longer come first
        self.facts = ClassFacts(ranges=ranges)
        self.terms: list[Term] = []
        # A tensor is the "target" or the "output" in another shape or type; the output's "sigmoid" or
        # "log"; the output "scaled" by a number; or some other "ranking" that orders the classes as the output does.
        self.roles: list[tuple[Any, str]] = [(output, "output"), (target, "target")]
        self.very: list[tuple[Any, str]] = list(self.roles)  # the output and the target, at most cast to another type
        self.saw_the_target = False  # a loss over classes has been given it

    def role(self, value: Any) -> str | None:
        for known, role in self.roles:
            if known is value:
                return role
        return None

    def is_the_very(self, name: str, value: Any) -> bool:
        return any(known is value and role == name for known, role in self.very)

    def is_unweighted(self, value: Any) -> bool:
        if isinstance(value, (tuple, list)):
            return any(map(self.is_unweighted, value))
        return isinstance(value, Tensor) and any(known is value for known in self.unweighted)

    def unless_empty(self, loss: Any, count: Any) -> Any:
        """`count`, or 0 if the loss is NaN because some torch loss was a mean over nothing."""
        empty: Any = False
        for term in self.terms:
            if isinstance(term.count, Tensor):
                empty = (term.count == 0) | empty
        is_possible = isinstance(empty, Tensor) and isinstance(loss, Tensor)
        return count * ~(empty & loss.isnan().any()) if is_possible else count

    @property
    def may_count_otherwise_than_rows(self) -> bool:
        return any(term.summed or isinstance(term.count, Tensor) for term in self.terms)

    def term(self, value: Any) -> Term | None:
        for term in self.terms:
            if term.tensor is value:
                return term
        return None

    def forget(self, tensor: Any) -> None:
        """It has been written to."""
        if self.role(tensor) == "target":
            self.facts.ranges = ()
        else:
            self.roles = [(known, role) for known, role in self.roles if known is not tensor]
        self.terms = [term for term in self.terms if term.tensor is not tensor]


def call(
    criterion: Any, output: Any, target: Any, ranges: tuple[LabelRange, ...] = (), weights: Tensor | None = None
) -> tuple[Any, Findings]:
    findings = Findings(output, target, ranges, weights)
    if criterion in torch_losses.BY_CLASS or criterion in torch_losses.BY_ELEMENT:
        return _loss(findings, criterion, {"input": output, "target": target}), findings
    with _Watcher(findings):
        loss = call_user(criterion, output, target)
    return loss, findings


def call_model(model: Callable[[Any], Any], batch: Any) -> tuple[Any, Findings]:
    """A model that calls a loss by itself, on scores and labels that it makes on the way."""
    findings = Findings(None, None, (), None)
    findings.roles, findings.very = [], []  # no tensor is known to be the output or the target
    with _ModelWatcher(findings):
        return model(batch), findings


class _Watcher(TorchFunctionMode):
    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self.findings = findings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in torch_losses.ALL:
            return _other_operation(self.findings, func, args, kwargs or {})
        arguments = dict(zip(torch_losses.PARAMETERS[func], args)) | (kwargs or {})
        if not torch.compiler.is_dynamo_compiling():
            arguments = _as_called(func, arguments)
        return _loss(self.findings, func, arguments)


class _ModelWatcher(_Watcher):
    """Nothing that a model does before its first loss need be looked at."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.findings.terms or func in torch_losses.ALL:
            return _Watcher.__torch_function__(self, func, types, args, kwargs)
        return call_user(func, *args, **(kwargs or {}))


def _as_called(loss: Any, arguments: Arguments) -> Arguments:
    """torch does not hand every argument on to a mode: `l1_loss` leaves out its weights. Its frame still has them."""
    missing = [name for name in torch_losses.PARAMETERS[loss] if name not in arguments]
    frame = inspect.currentframe() if missing else None
    while frame is not None and frame.f_code is not loss.__code__:
        frame = frame.f_back
    return arguments if frame is None else arguments | {name: frame.f_locals[name] for name in missing}


def _other_operation(findings: Findings, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in _PAIRING and len(args) > 1:
        if findings.is_the_very("output", args[0]) and findings.is_the_very("target", args[1]):
            args = (args[0], paired(args[0], args[1]), *args[2:])
        elif findings.is_the_very("target", args[0]) and findings.is_the_very("output", args[1]):
            args = (paired(args[1], args[0]), *args[1:])
    result = call_user(func, *args, **kwargs)
    if findings.weights is not None and findings.is_unweighted([*args, *kwargs.values()]):
        made = args[0] if func is Tensor.__setitem__ else result
        findings.unweighted.extend(made if isinstance(made, (tuple, list)) else [made])
        if not torch.compiler.is_dynamo_compiling():  # a graph's first step is run eagerly too
            findings.has_transposed |= weighted.transposes(func)
    if not args:
        return result
    role, term = _role_after(findings, func, args, result), _term_after(findings, func, args, kwargs, result)
    if func is Tensor.__setitem__ or (result is args[0] and func not in _KEEP_A_SCALAR):
        findings.forget(args[0])
    if role is not None:
        findings.roles.append((result, role))
        if func in _CASTS and findings.is_the_very(role, args[0]):
            findings.very.append((result, role))
    if term is not None:
        findings.terms.append(term)
    return result


def _role_after(findings: Findings, func: Any, args: Any, result: Any) -> str | None:
    role = findings.role(args[0])
    if role is None or not isinstance(result, Tensor):
        return None
    if func in _RESHAPES or func in _CASTS:
        return role
    if func is Tensor.__getitem__:
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        in_order = all(each is None or each is ... or isinstance(each, (int, slice)) for each in index)
        return role if in_order and result.numel() == args[0].numel() else None
    if func in _SIGMOIDS and role == "output":
        return "sigmoid"
    if role not in _RANK_AS_THE_OUTPUT:
        return None
    if func in _PRODUCTS and len(args) == 2 and not isinstance(args[1], Tensor):
        return "scaled" if role in ("output", "scaled") else "ranking"
    if func in _LOGS and role == "output":
        return "log"
    return "ranking" if func in _LOGS or func in _SOFTMAXES else None


def _term_after(findings: Findings, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Term | None:
    term = findings.term(args[0])
    if term is None or not isinstance(result, Tensor):
        return None
    if func in _KEEP_A_SCALAR:
        return Term(result, term.summed, term.count, term.over, term.direct)
    if term.summed or kwargs or len(args) != 2 or (func not in _SUMS and func not in _PRODUCTS):
        return None
    if isinstance(args[1], Tensor):
        other = findings.term(args[1])
        if func in _PRODUCTS or other is None or other.summed or not term.is_over_the_same(other):
            return None
    return Term(result, False, term.count, term.over, direct=False)


def _loss(findings: Findings, loss: Any, given: Arguments) -> Tensor:
    """Call one of torch's losses."""
    arguments, target = dict(given), given.get("target")
    on_the_target = findings.role(target) == "target"
    ranges = findings.facts.ranges if on_the_target else ()
    if isinstance(target, Tensor) and isinstance(given.get("input"), Tensor):
        if loss in torch_losses.BY_CLASS:
            arguments["target"] = _class_target(findings, loss, arguments, ranges)
        elif loss in torch_losses.BY_ELEMENT:
            arguments["input"], arguments["target"] = _element_pairs(findings, loss, arguments, ranges)
        _note_facts(findings, loss, given["input"], target, arguments)
    reduction = torch_losses.reduction(arguments)
    try:
        if findings.weights is not None and reduction != "none":
            order = "the target's" if on_the_target else "unknown" if findings.has_transposed else "rows first"
            result, count = weighted.torch_loss(loss, arguments, findings.weights, order, ranges)
        else:
            result = call_user(loss, **arguments)
            count = None if reduction in ("sum", "none") else torch_losses.count(loss, arguments, ranges)
    except IndexError as error:
        if loss not in torch_losses.BY_CLASS:
            raise
        advice = torch_losses.label_advice(torch_losses.classes_in(arguments["input"]))
        raise ValueError(f"A label is out of range. {advice}") from error
    if reduction == "none":
        findings.unweighted.append(result)
    else:
        over = (result if target is None else target, given.get("weight"), torch_losses.ignored_label(given))
        findings.terms.append(Term(result, reduction == "sum", count, over))
    return result


def _class_target(findings: Findings, loss: Any, arguments: Arguments, ranges: tuple[LabelRange, ...]) -> Tensor:
    scores, target = arguments["input"], arguments["target"]
    classes = torch_losses.classes_in(scores)
    if classes == 1 and scores.dim() > 1 and scores is findings.output and target is findings.target:
        raise ValueError(
            f"{loss.__name__} needs a score for each class, but the model gives one output. "
            "Give it two, or use F.binary_cross_entropy_with_logits."
        )
    for each in ranges if target.shape != scores.shape else ():
        if not each.fits(classes, torch_losses.ignored_label(arguments)):
            raise ValueError(each.sentence + torch_losses.label_advice(classes))
    return torch_losses.class_labels(scores, target)


def _element_pairs(
    findings: Findings, loss: Any, arguments: Arguments, ranges: tuple[LabelRange, ...]
) -> tuple[Tensor, Tensor]:
    values, target, output = arguments["input"], arguments["target"], findings.output
    # With weights, or before a reduction of its own, the criterion may be masking labels such as -1.
    every_label_counts = torch_losses.reduction(arguments) != "none" and arguments.get("weight") is None
    for each in ranges if loss in torch_losses.BINARY and every_label_counts else ():
        if each.least < 0 or each.greatest > 1:
            raise ValueError(each.sentence + "A binary cross-entropy needs them from 0 to 1.")
    # Where the criterion has reshaped either of the two, its broadcast is meant.
    as_given = findings.role(target) == "target" and isinstance(findings.target, Tensor)
    if _has_a_shape_of(output, values) and _has_a_shape_of(findings.target, target):
        target = paired(values, target)
        if target.shape != values.shape and values is output and as_given:
            raise ValueError(
                f"{loss.__name__} compares element by element, but the model's output has shape {tuple(values.shape)} "
                f"and the target {tuple(target.shape)}."
            )
    if not target.is_floating_point() and not target.is_complex():
        target = target.to(torch.promote_types(values.dtype, torch.float32))
    if as_given and target.dtype != values.dtype and loss is not F.binary_cross_entropy:
        values = values.to(torch.promote_types(values.dtype, target.dtype))  # a half-precision model's
    return values, target


def _has_a_shape_of(given: Any, tensor: Tensor) -> bool:
    return any(each.dim() == tensor.dim() and each.shape == tensor.shape for each in nested.tensors(given))


_BINARY_LOGITS = (F.binary_cross_entropy_with_logits, F.soft_margin_loss, F.multilabel_soft_margin_loss)
_OVER_CLASSES = (*torch_losses.BY_CLASS, F.multi_margin_loss)


def _note_facts(findings: Findings, loss: Any, scores: Tensor, target: Tensor, arguments: Arguments) -> None:
    facts, role, is_target = findings.facts, findings.role(scores), findings.role(target) == "target"
    if loss in _OVER_CLASSES and not findings.saw_the_target:
        laid_out_alike = False  # a comparison of sizes that vary is a symbol, until it is branched on
        if role in _RANK_AS_THE_OUTPUT and scores.shape == findings.output.shape:
            laid_out_alike = True
        facts.relabelled = not (is_target or laid_out_alike or facts.classes_first)
        if is_target or laid_out_alike:
            findings.saw_the_target = is_target
            are_logits = laid_out_alike and role == "output" and loss is F.cross_entropy
            facts.output = "logits" if are_logits else "probabilities" if role == "log" else "scores"
            facts.classes, facts.classes_first = torch_losses.classes_in(scores), laid_out_alike
            facts.labels = None if is_target else arguments["target"]
            facts.ignored = torch_losses.ignored_label(arguments)
    elif facts.classes is not None:
        return
    elif (loss in _BINARY_LOGITS and role in ("output", "scaled")) or (
        loss is F.binary_cross_entropy and role == "sigmoid"
    ):
        facts.output = "binary logits"
        facts.labels = target > 0 if loss is F.soft_margin_loss and is_target else None
    elif loss is F.binary_cross_entropy and role == "output":
        facts.output = "binary probabilities"
    elif loss in torch_losses.DISTANCES and role == "output" and is_target and facts.output is None:
        facts.output = "estimates"

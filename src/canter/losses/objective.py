"""The forms that `loss` takes, and the one value that they all come down to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from canter import batches, nested
from canter.batches import Share
from canter.errors import check_counts
from canter.losses import criterion, tokens
from canter.losses.criterion import ClassFacts
from canter.losses.torch_losses import IGNORED, LabelRange


@dataclass(frozen=True)
class Objective:
    """A loss computed by `fn(model, batch)`. `eval` replaces it in validation; `needs_grad` keeps autograd on there."""

    fn: Callable[[Any, Any], Any]
    eval: Callable[[Any, Any], Any] | None = None
    needs_grad: bool = False


@dataclass(frozen=True)
class Loss:
    """A mean with the count that it is over (the batch's rows if None). `output` and `target` feed metrics."""

    mean: Tensor
    weight: Tensor | float | None = None
    output: Any = None
    target: Any = None
    logs: Mapping[str, Tensor | float] | None = None


@dataclass(frozen=True)
class Phase:
    """One of several losses with an optimizer of its own. It runs on each step whose number `every` divides."""

    loss: Any
    optimizer: torch.optim.Optimizer
    every: int = 1
    schedule: Any = None

    def __post_init__(self) -> None:
        check_counts(every=self.every)


@dataclass
class Outcome:
    """One batch's loss: a mean over `weight` things or, if `summed`, a sum over them."""

    loss: Tensor
    weight: Any
    output: Any = None
    target: Any = None
    logs: Mapping[str, Any] = field(default_factory=dict)
    summed: bool = False
    facts: Any = None

    def __post_init__(self) -> None:
        self.facts = ClassFacts() if self.facts is None else self.facts  # Dynamo cannot trace a default_factory


class Scorer:
    """Runs preprocessing, model and loss on a batch."""

    def __init__(self, model: nn.Module, loss: Any, preprocess: Any) -> None:
        if isinstance(loss, type) or not (
            loss is None or callable(loss) or isinstance(loss, (Objective, criterion.PerRow))
        ):
            raise TypeError(
                "loss must be a criterion such as F.cross_entropy or nn.MSELoss(), a canter.Objective, "
                f"a dict of canter.Phase, or None, but it is {loss!r}."
            )
        self.model, self.loss, self.preprocess = model, loss, preprocess
        self.criterion = criterion.unwrapped(loss)
        self.ranges: tuple[LabelRange, ...] = ()  # of the labels that the latest fit was given
        self.dtype: torch.dtype | None = None
        self.needs_grad = isinstance(loss, Objective) and loss.needs_grad
        self.entrance = _entrance(model)
        self.gives_logits = tokens.is_hugging_face(model)  # to a criterion, which gets no other part of its output
        self.hugging_face = any(map(tokens.is_hugging_face, model.modules()))
        # Whether the model's logits are for the next label: the answers that its losses so far leave possible.
        self.shifts: list[bool] = [False, True]
        self.called = False  # a Hugging Face model settles some of its own settings in its first call

    def __call__(self, share: Share, training: bool) -> Outcome:
        if self.loss is None:
            outcome = self._own_loss(Share(self._prepared(share.batch), share.told_rows))
        elif isinstance(self.loss, Objective):
            fn = self.loss.fn if training or self.loss.eval is None else self.loss.eval
            outcome = _read(fn(self.model, self._prepared(share.batch)), share)
        else:
            outcome = self._criterion(share, training)
        if not isinstance(outcome.loss, Tensor) or outcome.loss.numel() != 1:
            found = f"has shape {tuple(outcome.loss.shape)}" if isinstance(outcome.loss, Tensor) else "is no tensor"
            raise ValueError(f"The loss must be a scalar tensor, but it {found}. Return its mean.")
        if outcome.loss.dim():
            outcome.loss = outcome.loss.reshape(())
        return outcome

    @property
    def unsettled(self) -> bool:
        """Whether only an eager call can show how the model's loss is to be read."""
        return self.hugging_face and self.loss is None and not (self.called and len(self.shifts) < 2)

    def forward(self, inputs: Any) -> Any:
        """The model's output for inputs alone."""
        inputs = self._preprocessed(tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,))
        if self.entrance is not None and isinstance(inputs[0], Tensor) and not inputs[0].is_floating_point():
            inputs = (inputs[0].to(self.entrance.weight.dtype), *inputs[1:])
        if self.dtype in (torch.float16, torch.bfloat16):
            inputs = nested.on_tensors(lambda t: t.to(self.dtype) if t.is_floating_point() else t, inputs)
        return self._spread(inputs)

    def read_dtype(self) -> None:
        """The model may have been cast since the last call."""
        widths = {p.dtype for p in self.model.parameters() if p.is_floating_point()}
        self.dtype = widths.pop() if len(widths) == 1 else torch.get_default_dtype() if widths else None

    def data_dtype(self) -> torch.dtype | None:
        """What floats in the data become. For a half-precision model, a criterion's targets keep their digits."""
        whole = self.loss is None or isinstance(self.loss, Objective)
        return self.dtype if whole or self.dtype is None else torch.promote_types(self.dtype, torch.float32)

    def annotate(self, error: Exception, batch: Any, predicting: bool = False) -> None:
        """An error from deep inside a model says little of the data that caused it."""
        if not isinstance(error, (TypeError, AttributeError, RuntimeError)):
            return
        if predicting:
            use = "predict gives all of it to the model, so it must hold no targets"
        elif self.loss is None or isinstance(self.loss, Objective):
            use = "It went whole to the " + ("model" if self.loss is None else "objective")
        else:
            use = "Its last element is the target, and the rest go into the model"
        error.add_note(f"The batch was {nested.sketch(batch)}. {use}.")
        if not all(isinstance(leaf, Tensor) for leaf in nested.leaves(batch)):
            error.add_note("Turn images and text into tensors. If this is a row, pass canter.Batches(rows, size).")
        elif any(kind in str(error) for kind in ("Long", "Byte", "long int", "unsigned char")):
            error.add_note("Whole numbers may be indices, so they are not cast. Try preprocess=lambda x: x.float().")

    def _spread(self, inputs: Any) -> Any:
        if type(inputs) is tuple and len(inputs) == 1 and isinstance(inputs[0], Tensor):
            return self.model(inputs[0])
        if isinstance(inputs, (tuple, list)):
            return (
                self.model(**inputs[0]) if len(inputs) == 1 and isinstance(inputs[0], Mapping) else self.model(*inputs)
            )
        return self.model(**inputs) if isinstance(inputs, Mapping) else self.model(inputs)

    def _preprocessed(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.preprocess is None:
            return inputs
        with torch.set_grad_enabled(any(tensor.requires_grad for tensor in nested.tensors(inputs))):
            result = self.preprocess(*inputs)
        return result if isinstance(result, tuple) else (result,)

    def _prepared(self, batch: Any) -> Any:
        """A whole batch, with its inputs preprocessed."""
        if self.preprocess is None:
            return batch
        if not isinstance(batch, (tuple, list)):
            return self._preprocessed((batch,))[0]
        inputs = max(1, len(batch) - 1)
        return (*self._preprocessed(tuple(batch[:inputs])), *batch[inputs:])

    def _criterion(self, share: Share, training: bool) -> Outcome:
        batch = share.batch
        if not batches.has_target(batch):
            raise ValueError(
                f"With a criterion, a batch is a tuple (inputs..., target), but this one is a {type(batch).__name__} "
                "with no target at its end. Call fit((x, y)), or give loss=canter.Objective(fn) to read it yourself."
            )
        output = self.forward(batch[:-1])
        if self.gives_logits and hasattr(output, "logits"):
            output = output.logits
        loss, found = criterion.call(self.criterion, output, batch[-1], self.ranges if training else ())
        term, divides = found.term(loss), isinstance(self.loss, criterion.PerRow)
        is_mean = term is not None and not term.summed and not isinstance(self.loss, criterion.Summed)
        if term is not None and is_mean and (term.direct or not divides):
            return Outcome(loss, term.count, output, batch[-1], facts=found.facts)
        rows = batches.rows_for_loss(*share)
        if divides:
            return Outcome(loss / rows, rows, output, batch[-1], facts=found.facts)
        summed = term is not None or isinstance(self.loss, criterion.Summed)
        return Outcome(loss, rows, output, batch[-1], summed=summed, facts=found.facts)

    def _own_loss(self, share: Share) -> Outcome:
        batch = share.batch
        result = self._spread(batch)
        if self.unsettled and not (isinstance(batch, Mapping) and isinstance(result, Mapping)):
            self.called, self.shifts = True, []  # it is wrapped in a model that reads its outputs by itself
        if isinstance(result, Loss):
            return _read(result, share)
        if isinstance(result, (tuple, list)) and not hasattr(result, "loss"):
            scalars = [item for item in result if isinstance(item, Tensor) and item.dim() == 0]
            rest = [item for item in result if not isinstance(item, Tensor) or item.dim()]
            loss, output = scalars[0] if len(scalars) == 1 else None, rest[0] if rest else None
        elif isinstance(result, Tensor):
            loss, output = result if result.numel() == 1 else None, None
        elif isinstance(result, Mapping):
            loss, output = result.get("loss"), result.get("logits")
        else:
            loss, output = getattr(result, "loss", None), getattr(result, "logits", None)
        if loss is None:
            raise ValueError(
                "With loss=None the model must return its own loss: bare, as .loss, or as the one scalar in a tuple. "
                f"It returned a {type(result).__name__} without one. Give Trainer a loss, or put labels in the batch."
            )
        target = batch[-1] if batches.has_target(batch) else batch.get("labels") if isinstance(batch, Mapping) else None
        if self.hugging_face and isinstance(batch, Mapping) and isinstance(result, Mapping):
            return self._hugging_face(result, Outcome(loss, None, output, target), share)
        return Outcome(loss, batches.rows_for_loss(*share), output, target)

    def _hugging_face(self, result: Any, outcome: Outcome, share: Share) -> Outcome:
        """Fill in the count of labels, and pair each label with the logits that are for it."""
        logits, labels = outcome.output, outcome.target
        by_class = isinstance(logits, Tensor) and isinstance(labels, Tensor) and labels.shape == logits.shape[:-1]
        by_class = by_class and not labels.is_floating_point() and logits.shape[-1] > 1
        if self.unsettled:
            self.called = True
            sequences = by_class and labels.dim() > 1
            self.shifts = (
                tokens.possible_shifts(self.model, result, outcome.loss, logits, labels) if sequences else [False]
            )
        if by_class and self.shifts:
            outcome.output = logits.flatten(0, -2)
            outcome.target = (tokens.shifted(labels) if self.shifts[0] else labels).flatten()
            outcome.weight, outcome.facts = (outcome.target != IGNORED).sum(), ClassFacts("logits")
            return outcome
        problem = getattr(getattr(self.model, "config", None), "problem_type", None)
        kind = {"multi_label_classification": "binary logits", "regression": "estimates"}.get(problem or "")
        outcome.weight, outcome.facts = batches.rows_for_loss(*share), ClassFacts(kind, relabelled=by_class)
        return outcome


def _entrance(model: nn.Module) -> Any:
    """The layer that the input meets first, if that is certain and the layer takes only floats."""
    if type(model) is nn.Sequential:
        return next((_entrance(layer) for layer in model if type(layer) not in (nn.Flatten, nn.Unflatten)), None)
    return model if type(model) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d) else None


def _read(result: Any, share: Share) -> Outcome:
    """What an objective returned."""
    if isinstance(result, Loss):
        weight = batches.rows_for_loss(*share) if result.weight is None else result.weight
        return Outcome(result.mean, weight, result.output, result.target, result.logs or {})
    if isinstance(result, Mapping):
        if "loss" not in result:
            raise ValueError(f'The objective returned a dict with no "loss" to optimise: it has {list(result)}.')
        logs = {name: value for name, value in result.items() if name != "loss"}
        return Outcome(result["loss"], batches.rows_for_loss(*share), logs=logs)
    return Outcome(result, batches.rows_for_loss(*share))

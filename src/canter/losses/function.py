"""Runs preprocessing, model and loss on a batch, whichever form the loss has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from canter.core import batches, nested
from canter.core.batches import MicroBatch
from canter.core.errors import call_user
from canter.losses import criterion, tokens
from canter.losses.criterion import ClassFacts
from canter.losses.objective import Loss, Objective
from canter.losses.torch_losses import IGNORED, LabelRange


@dataclass
class LossOutput:
    """One batch's loss: a mean over `count` things or, if `summed`, a sum over them."""

    loss: Tensor
    count: Any
    output: Any = None
    target: Any = None
    logs: Mapping[str, Any] = field(default_factory=dict)
    summed: bool = False
    facts: Any = None  # ClassFacts

    def __post_init__(self) -> None:
        self.facts = ClassFacts() if self.facts is None else self.facts  # Dynamo cannot trace a default_factory


class LossFn:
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
        self.first_layer = _first_layer(model)
        self.gives_logits = tokens.is_hugging_face(model)  # to a criterion, which gets no other part of its output
        self.hugging_face = any(map(tokens.is_hugging_face, model.modules()))
        # Whether the model's logits are for the next label: the answers that its losses so far leave possible.
        self.shifts: list[bool] = [False, True]
        self.called = False  # a Hugging Face model settles some of its own settings in its first call

    def __call__(self, micro_batch: MicroBatch, training: bool) -> LossOutput:
        if self.loss is None:
            batch_loss = self._own_loss(MicroBatch(self._prepared(micro_batch.batch), micro_batch.told_rows))
        elif isinstance(self.loss, Objective):
            fn = self.loss.fn if training or self.loss.eval is None else self.loss.eval
            batch_loss = _read(call_user(fn, self.model, self._prepared(micro_batch.batch)), micro_batch)
        else:
            batch_loss = self._criterion(micro_batch, training)
        if not isinstance(batch_loss.loss, Tensor) or batch_loss.loss.numel() != 1:
            found = (
                f"has shape {tuple(batch_loss.loss.shape)}" if isinstance(batch_loss.loss, Tensor) else "is no tensor"
            )
            raise ValueError(f"The loss must be a scalar tensor, but it {found}. Return its mean.")
        if batch_loss.loss.dim():
            batch_loss.loss = batch_loss.loss.reshape(())
        return batch_loss

    def expect_labels(self, ranges: tuple[LabelRange, ...]) -> None:
        self.ranges = ranges

    @property
    def needs_eager_call(self) -> bool:
        """Whether only an eager call can show how the model's loss is to be read."""
        return self.hugging_face and self.loss is None and not (self.called and len(self.shifts) < 2)

    def forward(self, inputs: Any) -> Any:
        """The model's output for inputs alone."""
        inputs = self._preprocessed(tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,))
        if self.first_layer is not None and isinstance(inputs[0], Tensor) and not inputs[0].is_floating_point():
            inputs = (inputs[0].to(self.first_layer.weight.dtype), *inputs[1:])
        if self.dtype in (torch.float16, torch.bfloat16):
            inputs = nested.on_tensors(lambda t: t.to(self.dtype) if t.is_floating_point() else t, inputs)
        return self._call_model(inputs)

    def predict(self, inputs: Any) -> Any:
        output = self.forward(inputs)
        if getattr(output, "past_key_values", None) is not None:  # a language model's cache has no rows
            return type(output)(**{key: value for key, value in output.items() if key != "past_key_values"})
        return output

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

    def _call_model(self, inputs: Any) -> Any:
        """A tuple goes in as arguments, and a dict by keyword."""
        if isinstance(inputs, (tuple, list)) and len(inputs) == 1 and isinstance(inputs[0], Mapping):
            inputs = inputs[0]
        if isinstance(inputs, (tuple, list)):
            return call_user(self.model, *inputs)
        return call_user(self.model, **inputs) if isinstance(inputs, Mapping) else call_user(self.model, inputs)

    def _preprocessed(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.preprocess is None:
            return inputs
        with torch.set_grad_enabled(any(tensor.requires_grad for tensor in nested.tensors(inputs))):
            result = call_user(self.preprocess, *inputs)
        return result if isinstance(result, tuple) else (result,)

    def _prepared(self, batch: Any) -> Any:
        """A whole batch, with its inputs preprocessed."""
        if self.preprocess is None:
            return batch
        if not isinstance(batch, (tuple, list)):
            return self._preprocessed((batch,))[0]
        inputs = max(1, len(batch) - 1)
        return (*self._preprocessed(tuple(batch[:inputs])), *batch[inputs:])

    def _criterion(self, micro_batch: MicroBatch, training: bool) -> LossOutput:
        batch = micro_batch.batch
        if not batches.has_target(batch):
            raise ValueError(
                f"With a criterion, a batch is a tuple (inputs..., target), but this one is a {type(batch).__name__} "
                "with no target at its end. Call fit((x, y)), or give loss=canter.Objective(fn) to read it yourself."
            )
        output = self.forward(batches.inputs_of(batch))
        if self.gives_logits and hasattr(output, "logits"):
            output = output.logits
        target = batches.target_of(batch)
        loss, found = criterion.call(self.criterion, output, target, self.ranges if training else ())
        term, divides = found.term(loss), isinstance(self.loss, criterion.PerRow)
        is_mean = term is not None and not term.summed and not isinstance(self.loss, criterion.Summed)
        if term is not None and is_mean and (term.direct or not divides):
            return LossOutput(loss, term.count, output, target, facts=found.facts)
        rows = batches.rows_for_loss(*micro_batch)
        if divides:
            return LossOutput(loss / rows, rows, output, target, facts=found.facts)
        summed = term is not None or isinstance(self.loss, criterion.Summed)
        has_empty_mean = found.has_an_empty_mean()
        if isinstance(has_empty_mean, Tensor) and isinstance(
            loss, Tensor
        ):  # all its labels are ignored: it adds nothing
            return LossOutput(
                loss, rows * ~(has_empty_mean & loss.isnan().any()), output, target, {}, summed, found.facts
            )
        return LossOutput(loss, rows, output, target, summed=summed, facts=found.facts)

    def _own_loss(self, micro_batch: MicroBatch) -> LossOutput:
        batch = micro_batch.batch
        result = self._call_model(batch)
        if self.needs_eager_call and not (isinstance(batch, Mapping) and isinstance(result, Mapping)):
            self.called, self.shifts = True, []  # it is wrapped in a model that reads its outputs by itself
        if isinstance(result, Loss):
            return _read(result, micro_batch)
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
        target = batch.get("labels") if isinstance(batch, Mapping) else batches.target_of(batch)
        if self.hugging_face and isinstance(batch, Mapping) and isinstance(result, Mapping):
            return self._hugging_face(result, LossOutput(loss, None, output, target), micro_batch)
        return LossOutput(loss, batches.rows_for_loss(*micro_batch), output, target)

    def _hugging_face(self, result: Any, batch_loss: LossOutput, micro_batch: MicroBatch) -> LossOutput:
        """Fill in the count of labels, and pair each label with the logits that are for it."""
        logits, labels = batch_loss.output, batch_loss.target
        by_class = isinstance(logits, Tensor) and isinstance(labels, Tensor) and labels.shape == logits.shape[:-1]
        by_class = by_class and not labels.is_floating_point() and logits.shape[-1] > 1
        if self.needs_eager_call:
            self.called = True
            sequences = by_class and labels.dim() > 1
            self.shifts = (
                tokens.possible_shifts(self.model, result, batch_loss.loss, logits, labels) if sequences else [False]
            )
        if by_class and self.shifts:
            batch_loss.output = logits.flatten(0, -2)
            batch_loss.target = (tokens.shifted(labels) if self.shifts[0] else labels).flatten()
            batch_loss.count, batch_loss.facts = (batch_loss.target != IGNORED).sum(), ClassFacts("logits")
            return batch_loss
        problem = getattr(getattr(self.model, "config", None), "problem_type", None)
        kind = {"multi_label_classification": "binary logits", "regression": "estimates"}.get(problem or "")
        batch_loss.count, batch_loss.facts = batches.rows_for_loss(*micro_batch), ClassFacts(kind, relabelled=by_class)
        return batch_loss


def _first_layer(model: nn.Module) -> Any:
    """The layer that the input meets first, if that is certain and the layer takes only floats."""
    if type(model) is nn.Sequential:
        return next((_first_layer(layer) for layer in model if type(layer) not in (nn.Flatten, nn.Unflatten)), None)
    return model if type(model) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d) else None


def _read(result: Any, micro_batch: MicroBatch) -> LossOutput:
    """What an objective returned."""
    if isinstance(result, Loss):
        weight = batches.rows_for_loss(*micro_batch) if result.weight is None else result.weight
        return LossOutput(result.mean, weight, result.output, result.target, result.logs or {})
    if isinstance(result, Mapping):
        if "loss" not in result:
            raise ValueError(f'The objective returned a dict with no "loss" to optimise: it has {list(result)}.')
        logs = {name: value for name, value in result.items() if name != "loss"}
        return LossOutput(result["loss"], batches.rows_for_loss(*micro_batch), logs=logs)
    return LossOutput(result, batches.rows_for_loss(*micro_batch))

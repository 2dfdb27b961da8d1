"""Runs preprocessing, model and loss on a batch, whichever form the loss has."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from canter.core import batches, nested
from canter.core.batches import MicroBatch
from canter.core.errors import call_user
from canter.losses import carry, criterion, declared, results, tokens
from canter.losses import weights as weighted
from canter.losses.criterion import ClassFacts, Term
from canter.losses.objective import Loss, Objective, has_carry
from canter.losses.results import LossOutput
from canter.losses.torch_losses import IGNORED, LabelRange

Functions = tuple[Callable[..., Any], ...]


class LossFn:
    """Runs preprocessing, model and loss on a batch."""

    def __init__(self, model: nn.Module, loss: Any, preprocess: Any) -> None:
        if isinstance(loss, type) or not (
            loss is None or callable(loss) or isinstance(loss, (Objective, declared.PerRow))
        ):
            raise TypeError(
                "loss must be a criterion such as F.cross_entropy or nn.MSELoss(), a canter.Objective, "
                f"a dict of canter.Phase, or None, but it is {loss!r}."
            )
        self.model, self.loss, self.preprocess = model, loss, preprocess
        self.criterion = declared.unwrapped(loss)
        self.ranges: tuple[LabelRange, ...] = ()  # of the labels that the latest fit was given
        self.augment: Functions | None = None  # of that fit's training data
        self.by_row = False  # that fit's rows had weights, so the loss may be one value for each row
        self.has_loss_in_eval_mode = True  # until it is seen to have none
        self.has_criterion = loss is not None and not isinstance(loss, Objective)
        self.carries = has_carry(loss)
        self.dtype: torch.dtype | None = None
        self.needs_grad = isinstance(loss, Objective) and loss.needs_grad
        self.first_layer = _first_layer(model)
        self.gives_logits = tokens.is_hugging_face(model)  # to a criterion, which gets no other part of its output
        self.hugging_face = any(map(tokens.is_hugging_face, model.modules()))
        # Whether the model's logits are for the next label: the answers that its losses so far leave possible.
        self.shifts: list[bool] = [False, True]
        self.called = False  # a Hugging Face model settles some of its own settings in its first call
        self.is_watched = False  # only the torch loss that such a model calls shows what its loss is over

    def __call__(self, micro_batch: MicroBatch, training: bool) -> LossOutput:
        if self.loss is None:
            batch_loss = self._own_loss(micro_batch, self._prepared(micro_batch.batch, training))
        elif isinstance(self.loss, Objective):
            batch_loss = self._objective(self.loss, micro_batch, training)
        else:
            batch_loss = self._criterion(micro_batch, training)
        if not isinstance(batch_loss.loss, Tensor) or batch_loss.loss.numel() != 1:
            found = (
                f"has shape {tuple(batch_loss.loss.shape)}" if isinstance(batch_loss.loss, Tensor) else "is no tensor"
            )
            raise ValueError(f"The loss must be a scalar tensor, but it {found}. Return its mean.")
        if batch_loss.loss.dim():
            batch_loss.loss = batch_loss.loss.reshape(())
        batch_loss.weights = micro_batch.weights
        return batch_loss

    def expect(self, ranges: tuple[LabelRange, ...], weights: bool, augment: Functions | None) -> None:
        """What a fit knows of its data."""
        self.ranges, self.by_row, self.augment = ranges, weights, augment

    @property
    def needs_eager_call(self) -> bool:
        """Whether only an eager call can show how the model's loss is to be read."""
        return self.hugging_face and self.loss is None and not (self.called and len(self.shifts) < 2)

    def forward(self, inputs: Any, training: bool = False) -> Any:
        """The model's output for inputs alone."""
        inputs = tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)
        inputs = self.prepared_inputs(inputs, self.augment if training else None)
        if self.first_layer is not None and isinstance(inputs[0], Tensor) and not inputs[0].is_floating_point():
            inputs = (inputs[0].to(self.first_layer.weight.dtype), *inputs[1:])
        if self.dtype in (torch.float16, torch.bfloat16):
            inputs = nested.on_tensors(lambda t: t.to(self.dtype) if t.is_floating_point() else t, inputs)
        return self._call_model(inputs)

    def predict(self, inputs: Any) -> Any:
        return tokens.without_cache(self.forward(inputs))

    def read_dtype(self) -> None:
        """The model may have been cast since the last call."""
        widths = {p.dtype for p in self.model.parameters() if p.is_floating_point()}
        self.dtype = widths.pop() if len(widths) == 1 else torch.get_default_dtype() if widths else None

    def data_dtype(self) -> torch.dtype | None:
        """What floats in the data become. For a half-precision model, a criterion's targets keep their digits."""
        return torch.promote_types(self.dtype, torch.float32) if self.has_criterion and self.dtype else self.dtype

    def annotate(self, error: Exception, micro_batch: MicroBatch, predicting: bool = False) -> None:
        """An error from deep inside a model says little of the data that caused it. This may raise a clearer one."""
        batch = micro_batch.batch
        if clearer := carry.misfit(error, micro_batch):
            raise clearer from error
        if not isinstance(error, (TypeError, AttributeError, RuntimeError)):
            return
        if predicting:
            use = "All of that went into the model: predict(inputs=[...]) names the parts that should"
        elif not self.has_criterion:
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

    def prepared_inputs(self, inputs: tuple[Any, ...], augment: Functions | None) -> tuple[Any, ...]:
        """Augmented, and then preprocessed. Neither is ever trained."""
        for function in (*(augment or ()), *(() if self.preprocess is None else (self.preprocess,))):
            with torch.set_grad_enabled(any(tensor.requires_grad for tensor in nested.tensors(inputs))):
                result = call_user(function, *inputs)
            inputs = result if isinstance(result, tuple) else (result,)
        return inputs

    def _prepared(self, batch: Any, training: bool) -> Any:
        """A whole batch, with its inputs prepared."""
        augment = self.augment if training else None
        if self.preprocess is None and augment is None:
            return batch
        if not isinstance(batch, (tuple, list)):
            return self.prepared_inputs((batch,), augment)[0]
        inputs = max(1, len(batch) - 1)
        return (*self.prepared_inputs(tuple(batch[:inputs]), augment), *batch[inputs:])

    def _criterion(self, micro_batch: MicroBatch, training: bool) -> LossOutput:
        batch = micro_batch.batch
        if not batches.has_target(batch):
            raise ValueError(
                f"With a criterion, a batch is a tuple (inputs..., target), but this one is a {type(batch).__name__} "
                "with no target at its end. Call fit((x, y)), or give loss=canter.Objective(fn) to read it yourself."
            )
        output = self.forward(batches.inputs_of(batch), training)
        if self.gives_logits and hasattr(output, "logits"):
            output = output.logits
        target = batches.target_of(batch)
        weights = micro_batch.weights
        loss, found = criterion.call(self.criterion, output, target, self.ranges if training else (), weights)
        term, divides = found.term(loss), isinstance(self.loss, declared.PerRow)
        is_mean = term is not None and not term.summed and not isinstance(self.loss, declared.Summed)
        if term is not None and is_mean and (term.direct or not divides):
            return LossOutput(loss, term.count, output, target, facts=found.facts)

        rows = batches.rows_for_loss(micro_batch)
        count = rows if weights is None else weights.sum()
        summed = term is not None or isinstance(self.loss, declared.Summed)
        if (divides or self.by_row or weights is not None) and weighted.has_rows(loss, rows):
            if summed or divides:
                loss = loss.sum() if weights is None else weighted.total(loss, weights).to(loss.dtype)
            else:
                loss = weighted.mean(loss, weights)
        elif weights is not None and (found.is_unweighted(loss) or not found.terms):
            raise ValueError(
                "The rows have weights. canter puts them into torch's own losses, but this criterion also reduces the "
                f"rows by itself. {weighted.ADVICE}"
            )
        if divides:
            return LossOutput(loss / count, count, output, target, facts=found.facts)
        return LossOutput(loss, found.unless_empty(loss, count), output, target, summed=summed, facts=found.facts)

    def _objective(self, objective: Objective, micro_batch: MicroBatch, training: bool) -> LossOutput:
        fn = objective.fn if training or objective.eval is None else objective.eval
        carried = (micro_batch.carry,) if self.carries else ()
        result = call_user(fn, self.model, self._prepared(micro_batch.batch, training), *carried)
        batch_loss = results.of_objective(result, micro_batch, self.by_row)
        if self.carries != (batch_loss.carry is not None):
            raise ValueError(
                "State is carried with both canter.Objective(fn, carry=start) and canter.Loss(mean, carry=next), but "
                f"here the {'Loss' if self.carries else 'Objective'} has no carry."
            )
        carry.check(batch_loss.carry)
        batch_loss.carry = carry.detached(batch_loss.carry)
        return batch_loss

    def _own_loss(self, micro_batch: MicroBatch, batch: Any) -> LossOutput:
        """`batch` is the micro-batch's, preprocessed."""
        micro_batch = MicroBatch(batch, micro_batch.told_rows, micro_batch.weights)
        by_row, is_learning = self.by_row or micro_batch.weights is not None, self.needs_eager_call
        if is_learning or self.is_watched:
            result, findings = criterion.call_model(self._call_model, batch)
        else:
            result, findings = self._call_model(batch), None
        is_hugging_face = self.hugging_face and isinstance(batch, Mapping) and isinstance(result, Mapping)
        if is_learning and not is_hugging_face:
            self.called, self.shifts = True, []  # it is wrapped in a model that reads its outputs by itself
        found = results.of_model(result, batches.rows_for_loss(micro_batch) if by_row else None)
        if isinstance(result, Loss):
            return results.of_objective(found, micro_batch, by_row)
        target = batch.get("labels") if isinstance(batch, Mapping) else batches.target_of(batch)
        term = None if findings is None else findings.term(found.mean)
        if is_hugging_face and micro_batch.weights is None:
            batch_loss = LossOutput(found.mean, None, found.output, target, found.logs or {})
            has_counted = self._hugging_face(result, batch_loss, micro_batch, term)
        else:
            own = Loss(found.mean, None, found.output, target, found.logs)
            batch_loss, has_counted = results.of_objective(own, micro_batch, by_row), micro_batch.weights is not None
        if findings is None:
            return batch_loss
        if is_learning:
            self.is_watched = not has_counted and findings.may_count_otherwise_than_rows
        if self.is_watched and not has_counted:
            batch_loss.summed = term is not None and term.summed
            count = batches.rows_for_loss(micro_batch) if term is None or term.summed else term.count
            batch_loss.count = findings.unless_empty(batch_loss.loss, count)
        return batch_loss

    def _hugging_face(self, result: Any, batch_loss: LossOutput, micro_batch: MicroBatch, term: Term | None) -> bool:
        """Pair each label with the logits that are for it, and fill in a count. Returns whether that is the loss's own.

        `term` is the model's loss, if it was seen to be one of torch's.
        """
        logits, labels = batch_loss.output, batch_loss.target
        by_class = isinstance(logits, Tensor) and isinstance(labels, Tensor) and labels.shape == logits.shape[:-1]
        by_class = by_class and not labels.is_floating_point() and logits.shape[-1] > 1
        _, class_weights, ignored = (None, None, IGNORED) if term is None else term.over
        if by_class and ignored != IGNORED:
            labels = labels.masked_fill(labels == ignored, IGNORED)
        if self.needs_eager_call:
            self.called, self.shifts = True, [False]
            if by_class and labels.dim() > 1:
                self.shifts = tokens.possible_shifts(self.model, result, batch_loss.loss, logits, labels, class_weights)
        if by_class and self.shifts:
            batch_loss.output = logits.flatten(0, -2)
            batch_loss.target = (tokens.shifted(labels) if self.shifts[0] else labels).flatten()
            batch_loss.count, batch_loss.facts = (batch_loss.target != IGNORED).sum(), ClassFacts("logits")
            return term is None or (class_weights is None and ignored == IGNORED and not term.summed)
        problem = getattr(getattr(self.model, "config", None), "problem_type", None)
        kind = {"multi_label_classification": "binary logits", "regression": "estimates"}.get(problem or "")
        batch_loss.count, batch_loss.facts = batches.rows_for_loss(micro_batch), ClassFacts(kind, relabelled=by_class)
        return False


def _first_layer(model: nn.Module) -> Any:
    """The layer that the input meets first, if that is certain and the layer takes only floats."""
    if type(model) is nn.Sequential:
        return next((_first_layer(layer) for layer in model if type(layer) not in (nn.Flatten, nn.Unflatten)), None)
    return model if type(model) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d) else None

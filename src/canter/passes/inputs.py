"""Finds the model's inputs in data that also holds labels, ids or file names.

The facts are the arguments that the model takes, and the form of the batches that it was trained on.
"""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor, nn

from canter.core import batches, nested
from canter.data.options import Batches
from canter.private.eager import COMPILED_CHILD

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Inputs:
    def __init__(self, model: nn.Module, preprocess: Any, form: list[int], named: Sequence[int | str] | None) -> None:
        """`form` is that of the batches that a criterion has trained on, if any. `named` is `predict`'s `inputs`."""
        if named is not None and (not isinstance(named, (list, tuple)) or not named):
            raise TypeError(f"inputs must be a list of positions or keys, such as [0], but it is {named!r}.")
        self.form, self.named, self.is_preprocessed = form, named, preprocess is not None
        parameters = _parameters(model if preprocess is None else preprocess)
        kinds = {each.kind for each in parameters}
        positional = [each for each in parameters if each.kind in _BY_POSITION]
        self.least = max(1, sum(each.default is inspect.Parameter.empty for each in positional))
        self.most = math.inf if inspect.Parameter.VAR_POSITIONAL in kinds else len(positional)
        self.keywords = {each.name for each in parameters}
        self.takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        self.is_settled = False  # the data has been cut down to the inputs

    def narrow(self, data: Any) -> Any:
        """Arrays, without those that are known not to be wanted. Text could not even be cut into batches."""
        if isinstance(data, Batches) and data.transform is None and isinstance(data.rows, (tuple, Mapping)):
            return replace(data, rows=self.narrow(data.rows))
        if not isinstance(data, (tuple, Mapping)):
            return data
        if self.named is not None:
            self.is_settled = True
            return self._as_named(data, self.named)
        if isinstance(data, Mapping):
            return {key: column for key, column in data.items() if key in self.keywords or not _is_text(column)} or data
        columns = tuple(column for column in data if not _is_text(column))
        return columns if self.least <= len(columns) < len(data) else data

    def of(self, batch: Any) -> Any:
        if self.is_settled or isinstance(batch, Tensor):
            return batch
        if self.named is not None:
            return self._as_named(batch, self.named)
        if isinstance(batch, Mapping):
            return self._by_keyword(batch)
        if not isinstance(batch, (tuple, list)):
            return batch
        parts = self._by_position(tuple(batch))
        return (self._by_keyword(parts[0]),) if len(parts) == 1 and isinstance(parts[0], Mapping) else parts

    def _as_named(self, batch: Any, named: Sequence[int | str]) -> Any:
        known = list(batch) if isinstance(batch, Mapping) else list(range(len(nested.children(batch) or ())))
        if missing := [name for name in named if name not in known]:
            raise ValueError(f"inputs names {missing[0]!r}, but a batch's parts are {known}.")
        if isinstance(batch, Mapping) and (self.takes_any_keyword or self.keywords.issuperset(named)):
            return {name: batch[name] for name in named}
        return tuple(batch[name] for name in named)

    def _by_keyword(self, batch: Mapping[str, Any]) -> Any:
        if self.is_preprocessed:  # which gets the dict as it is
            return batch
        wanted = [key for key in batch if key in self.keywords or (self.takes_any_keyword and not _is_text(batch[key]))]
        return batch if len(wanted) in (0, len(batch)) else {key: batch[key] for key in wanted}

    def _by_position(self, parts: tuple[Any, ...]) -> tuple[Any, ...]:
        trained = self.form[:-1]
        needed = len(trained) or self.least
        if len(parts) > needed and batches.NO_TENSOR not in trained:
            numbers = tuple(part for part in parts if not _is_text(part))
            parts = numbers if len(numbers) >= needed else parts
        if len(parts) <= needed:
            return parts
        form = batches.form(parts)
        if self.form and form[: len(self.form)] == self.form:  # labelled, as in training
            return parts[:needed]
        if not self.is_preprocessed and isinstance(parts[0], Mapping) and self.keywords.intersection(parts[0]):
            return parts[:1]
        if len(parts) <= self.most:
            return parts
        if form[:needed] == trained or (not trained and needed == self.most):
            return parts[:needed]
        raise ValueError(
            f"A batch is {nested.sketch(parts)}, which is more than the model takes. "
            "Say which parts go into it, as in predict(data, inputs=[0])."
        )


def _parameters(taker: Any) -> list[inspect.Parameter]:
    taker = getattr(taker, COMPILED_CHILD, taker)
    try:
        return list(inspect.signature(taker.forward if isinstance(taker, nn.Module) else taker).parameters.values())
    except ValueError:  # it is written in C, or scripted
        return list(inspect.signature(lambda *args, **kwargs: None).parameters.values())


def _is_text(column: Any) -> bool:
    if isinstance(column, (Tensor, Mapping)) or len(getattr(column, "shape", ())) > 1:
        return False
    if not isinstance(column, (tuple, list)) and hasattr(column, "__array__"):
        column = np.asarray(column).ravel()
    return isinstance(column, (tuple, list, np.ndarray)) and len(column) > 0 and isinstance(column[0], (str, PathLike))

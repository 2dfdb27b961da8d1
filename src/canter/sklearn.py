"""scikit-learn estimators that train a PyTorch module."""

import inspect
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import cloudpickle
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from canter.core import seeds
from canter.core.tensors import running_statistics
from canter.data import weights
from canter.data.options import Batches
from canter.hooks.stopping import EarlyStop
from canter.trainer import Trainer

__all__ = ["Classifier", "Regressor"]

_BUILD = "build__"
_INPUTS: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float32, np.float64]}
_PREDICTED_AT_ONCE = 1024
_OF_THE_USERS_CODE = ("build", "_keywords", "loss", "schedule", "module_")
_trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the layers that a fit has changed, for as long as they live


class _Estimator(BaseEstimator):
    """build                 `build(inputs, outputs, **keywords)` returns the module. `build__width=` sets a keyword.
    optimizer             A class of `torch.optim`, or a `partial` of one, which is given `lr` and `weight_decay`.
    loss, schedule, clip  As for `canter.Trainer`. A schedule must be one of `canter.schedules`, or a function.
    early_stopping        Hold out `validation_fraction` of the rows, stop after `patience` epochs that do not lower
                          their loss, and keep the best weights.
    random_state          Fixes the first weights, the held-out rows, the order of the rows and every draw.

    Once fitted it has `module_`, `history_` and `n_iter_`, the number of epochs.
    """

    def __init__(
        self,
        build: Callable[..., nn.Module],
        lr: float = 3e-3,
        epochs: int = 30,
        batch_size: int = 64,
        *,
        weight_decay: float = 0.0,
        optimizer: Any = torch.optim.AdamW,
        loss: Any = None,
        schedule: Any = None,
        clip: float | None = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        patience: int = 5,
        random_state: Any = 0,
        device: str = "auto",
        compile: bool | str = "auto",
        verbose: bool = False,
        **keywords: Any,
    ) -> None:
        self.build, self.lr, self.epochs, self.batch_size = build, lr, epochs, batch_size
        self.weight_decay, self.optimizer, self.loss = weight_decay, optimizer, loss
        self.schedule, self.clip, self.random_state = schedule, clip, random_state
        self.early_stopping, self.validation_fraction, self.patience = early_stopping, validation_fraction, patience
        self.device, self.compile, self.verbose, self._keywords = device, compile, verbose, keywords

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return super().get_params(deep=False) | self._keywords

    def set_params(self, **params: Any) -> Self:
        keywords = {
            name: params.pop(name) for name in list(params) if name.startswith(_BUILD) or name in self._keywords
        }
        super().set_params(**params)
        self._keywords = self._keywords | keywords
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """`build` is often a lambda, which plain pickle refuses."""
        state = dict(super().__getstate__())
        return state | {"code": cloudpickle.dumps({key: state.pop(key) for key in _OF_THE_USERS_CODE if key in state})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        code = cloudpickle.loads(state.pop("code"))
        super().__setstate__(state | code)

    def _fit(self, x: Any, y: np.ndarray, outputs: int, sample_weight: Any, loss: Any, classes: Any = None) -> Self:
        for name in [name for name in self._keywords if not name.startswith(_BUILD)]:
            raise TypeError(f"{type(self).__name__} has no argument {name}=. For one of build's, say {_BUILD}{name}=.")
        state = self.random_state
        seed = int(state if isinstance(state, (int, np.integer)) else check_random_state(state).randint(2**31))
        if np.isscalar(sample_weight):
            sample_weight = np.full(len(y), sample_weight)
        row_weights = None if sample_weight is None else weights.read(sample_weight, (), len(y))
        rows = None if row_weights is None else np.flatnonzero(row_weights)  # the others must not reach BatchNorm
        held_out = None
        if self.early_stopping:
            rows, held_out = self._split(np.arange(len(y)) if rows is None else rows, classes, seed)
        train, val = (Batches((x, y), self.batch_size, weights=row_weights, subset=each) for each in (rows, held_out))

        with seeds.lock, seeds.borrowed(torch.device("cpu")):
            seeds.seed_all(seed)
            module = self._new_module(x.shape[1], outputs)
            optimizer = self._new_optimizer(module)
            trainer = Trainer(
                module, self.loss or loss, optimizer, schedule=self.schedule, clip=self.clip, seed=seed,
                hooks=[EarlyStop(patience=self.patience)] if self.early_stopping else [],
                device=self.device, compile=self.compile, progress=bool(self.verbose),
            )  # fmt: skip
            history = trainer.fit(train, val if self.early_stopping else None, epochs=self.epochs)
        if self.early_stopping:
            trainer.load_best()
        self.module_, self.history_, self.n_iter_ = module.cpu().eval(), history, trainer.epoch
        return self

    def _new_module(self, inputs: int, outputs: int) -> nn.Module:
        if isinstance(self.build, nn.Module):
            raise TypeError(
                "build must be a function (inputs, outputs) that returns a new module, not a module itself."
            )
        keywords = {name.removeprefix(_BUILD): value for name, value in self._keywords.items()}
        module = self.build(inputs, outputs, **keywords)
        if not isinstance(module, nn.Module):
            raise TypeError(f"build must return a torch.nn.Module, but it returned a {type(module).__name__}.")
        layers = [each for each in module.modules() if _is_trained(each)]
        if any(each in _trained for each in layers):
            raise ValueError(
                "build has returned a layer that was already fitted, so one fit would learn from another. Make the "
                "module inside build. Use copy.deepcopy for a pretrained part."
            )
        _trained.update(layers)
        return module

    def _new_optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        for name in ("lr", "weight_decay"):
            if isinstance(self.optimizer, partial) and name in self.optimizer.keywords:
                raise ValueError(f"Give {name}= to {type(self).__name__}, which sets it, and not to the optimizer.")
        takes_decay = "weight_decay" in inspect.signature(self.optimizer).parameters
        decay = {"weight_decay": self.weight_decay} if takes_decay or self.weight_decay else {}
        return self.optimizer(module.parameters(), lr=self.lr, **decay)

    def _split(self, rows: np.ndarray, classes: Any, seed: int) -> tuple[np.ndarray, np.ndarray]:
        if not 0 < self.validation_fraction < 1:
            raise ValueError(f"validation_fraction must lie between 0 and 1, but it is {self.validation_fraction!r}.")
        counts = None if classes is None else np.unique(classes[rows], return_counts=True)[1]
        share = min(self.validation_fraction, 1 - self.validation_fraction)
        can_stratify = counts is not None and counts.min() > 1 and len(counts) <= int(share * len(rows))
        by = classes[rows] if can_stratify else None
        return tuple(train_test_split(rows, test_size=self.validation_fraction, random_state=seed, stratify=by))

    def _outputs(self, x: Any) -> Tensor:
        check_is_fitted(self)
        x = validate_data(self, x, reset=False, **_INPUTS)
        trainer = Trainer(self.module_, device=self.device, compile=self.compile, progress=False)
        outputs = trainer.predict(x, max(self.batch_size, _PREDICTED_AT_ONCE))
        self.module_.cpu()  # so that it can be unpickled anywhere
        return outputs


def _is_trained(layer: nn.Module) -> bool:
    return any(p.requires_grad for p in layer.parameters(recurse=False)) or bool(running_statistics(layer))


class Classifier(ClassifierMixin, _Estimator):
    __doc__ = f"""The module gives a logit for each class. Labels may be text.\n\n    {_Estimator.__doc__}"""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = validate_data(self, X, y, **_INPUTS)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("A classifier needs at least two classes, but the data has one class.")
        return self._fit(X, labels, len(self.classes_), sample_weight, F.cross_entropy, classes=labels)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._logits(X).softmax(1).numpy()

    def predict(self, X: Any) -> np.ndarray:
        chosen = self._logits(X).argmax(1).numpy()
        return self.classes_[chosen]

    def _logits(self, X: Any) -> Tensor:
        logits = self._outputs(X)
        if logits.shape[1:] != self.classes_.shape:
            raise ValueError(
                f"The module must give a logit for each of the {len(self.classes_)} classes, as build's second "
                f"argument says, but it gives {list(logits.shape[1:])} for a row."
            )
        return logits


class Regressor(RegressorMixin, _Estimator):
    __doc__ = f"""The module gives a value for each column of the target.\n\n    {_Estimator.__doc__}"""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_INPUTS)
        self.target_shape_ = y.shape[1:]
        columns = y.reshape(y.shape[0], -1).astype(np.float64)
        return self._fit(X, columns, columns.shape[1], sample_weight, F.mse_loss)

    def predict(self, X: Any) -> np.ndarray:
        outputs, columns = self._outputs(X), math.prod(self.target_shape_)
        if math.prod(outputs.shape[1:]) != columns:
            raise ValueError(
                f"The module must give a value for each of the target's {columns} columns, as build's second "
                f"argument says, but it gives {list(outputs.shape[1:])} for a row."
            )
        outputs = outputs.reshape(-1, *self.target_shape_)
        return (outputs.double() if outputs.dim() > 1 else outputs).numpy()  # scikit-learn wants float64 for several

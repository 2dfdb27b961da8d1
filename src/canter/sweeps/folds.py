"""Cross-validation's folds: pairs of row numbers, to train on and to hold out."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from canter.core import batches, seeds
from canter.core.errors import check_counts
from canter.data import holds_arrays, subsets
from canter.data.columns import Columns, Placement
from canter.data.options import Batches

Fold = tuple[np.ndarray, np.ndarray]

_MOST_LABELS_IN_A_ROW = 256  # a larger target is a picture or a text, and no class


def of(folds: Any, data: Batches) -> tuple[list[Fold], int]:
    """The folds, and how many rows the data has."""
    if data.subset is not None:
        raise ValueError(
            "folds picks the rows, so the data cannot have a subset= too. List the pairs in folds instead."
        )
    in_arrays = holds_arrays(data.rows) or type(data.rows) is TensorDataset
    rows = Columns(data.rows, Placement(torch.device("cpu"), None)) if in_arrays else data.rows
    if isinstance(folds, Integral):
        return _dealt(int(folds), len(rows), _labels(rows)), len(rows)
    if hasattr(folds, "get_n_splits"):  # one of scikit-learn's splitters
        folds = folds.split(np.empty((len(rows), 0)), _labels(rows))
    pairs = list(folds) if isinstance(folds, Iterable) else []
    if not pairs or not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
        raise TypeError(
            "folds must be a number, a scikit-learn splitter, or a list of pairs (train rows, held-out rows)."
        )
    found = []
    for at, pair in enumerate(pairs):
        train, held_out = (subsets.read(part, data.rows, len(rows), f"Fold {at}").numpy() for part in pair)
        if len(both := np.intersect1d(train, held_out)):
            raise ValueError(f"Fold {at} both trains on row {both[0]} and holds it out.")
        found.append((train, held_out))
    return found, len(rows)


def _dealt(count: int, rows: int, labels: np.ndarray | None) -> list[Fold]:
    """Rows are shuffled, sorted by class if they have one, and dealt out like cards. No seed changes the deal."""
    check_counts(2, folds=count)
    if count > rows:
        raise ValueError(f"folds={count} needs at least as many rows, but the data has {rows}.")
    order = np.random.RandomState(0).permutation(rows)
    if labels is not None and labels.dtype.kind in "biuf" and (labels == np.floor(labels.astype(float))).all():
        order = order[np.lexsort(labels.reshape(rows, -1)[order].T)]
    fold_of_row = np.empty(rows, int)
    fold_of_row[order] = np.arange(rows) % count
    return [(np.flatnonzero(fold_of_row != fold), np.flatnonzero(fold_of_row == fold)) for fold in range(count)]


def _labels(rows: Any) -> np.ndarray | None:
    """Each row's target, if that is a number or a short vector."""
    if isinstance(rows, Subset):
        whole = _labels(rows.dataset)
        return None if whole is None else whole[np.asarray(rows.indices)]
    if type(rows) is TensorDataset:
        target = _target(rows.tensors)
    elif isinstance(rows, Columns):
        target = _target(rows.batch(rows.host))
    elif hasattr(getattr(rows, "targets", None), "__len__") and len(rows.targets) == len(rows):
        target = rows.targets  # as torchvision's data sets have them, so that no image need be loaded
    else:
        with seeds.borrowed(torch.device("cpu")):
            target = _targets_of_rows(rows)
    if target is None or isinstance(target, (tuple, Mapping)) or np.prod(np.shape(target[:1])) > _MOST_LABELS_IN_A_ROW:
        return None
    labels = _as_array(target[:])
    return labels[:, 0] if labels.shape[1:] == (1,) else labels if labels.ndim < 3 else None


def _targets_of_rows(rows: Any) -> list[np.ndarray] | None:
    targets: list[np.ndarray] = []
    for at in range(len(rows)):
        target = _target(rows[at])
        if not isinstance(target, (int, float, np.generic, np.ndarray, Tensor)) or np.ndim(target) > 1:
            return None
        targets.append(_as_array(target))
        if targets[-1].shape != targets[0].shape or targets[-1].size > _MOST_LABELS_IN_A_ROW:
            return None
    return targets


def _target(row: Any) -> Any:
    return row.get("labels", row.get("label")) if isinstance(row, Mapping) else batches.target_of(row)


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().to_dense().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)

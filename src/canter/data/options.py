"""What users can say about their data."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from os import PathLike
from typing import Any

from torch import Tensor

from canter.core.errors import check_counts
from canter.history.wording import NO_SPLITS


@dataclass(frozen=True, eq=False)
class Batches:
    """Rows (arrays, a `Dataset` or a list), and how to cut them into batches of `size`.

    drop_last   In training, leave out the last batch if it is short.
    workers     Processes that load the rows of a `Dataset` or list.
    collate     Turns a list of rows into a batch.
    pad         Pad sequences with this value, or with a tuple or dict of values shaped like a row.
    lengths     Each row's length, or a function of the row. Shuffled batches then hold rows of like length.
    transform   A function of each batch, on the host.
    augment     A function of each training batch's inputs, or a list of them. It runs in the step, before `preprocess`.
    cache       Load each row of a `Dataset` once, and keep it in memory (True) or in this folder.
    weights     One for each row, in the loss and the metrics, as scikit-learn's `sample_weight`.
    subset      The numbers of the rows to use, or a boolean for each row. Nothing is copied.
    """

    rows: Any
    size: int
    _: KW_ONLY
    drop_last: bool = False
    workers: int = 0
    collate: Callable[[list[Any]], Any] | None = None
    pad: Any = None
    lengths: Sequence[int] | Callable[[Any], int] | None = None
    transform: Callable[[Any], Any] | None = None
    weights: Any = None
    subset: Any = None
    augment: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None
    cache: bool | str | PathLike[str] = False
    filled: dict[Any, Any] = field(default_factory=dict, repr=False)  # the cache, which copies of this share

    def __post_init__(self) -> None:
        check_counts(size=self.size)
        check_counts(0, workers=self.workers)
        if self.collate is not None and self.pad is not None:
            raise ValueError("Give Batches either collate= or pad=: a collate function does its own padding.")
        if not isinstance(self.cache, (bool, str, PathLike)) or self.cache == "":
            raise TypeError(f"cache must be True, False or the path of a folder, but it is {self.cache!r}.")
        if not all(callable(each) and not isinstance(each, type) for each in self.augmentation() or ()):
            raise TypeError(f"augment must be a function of the inputs, or a list of them, but it is {self.augment!r}.")

    def augmentation(self) -> tuple[Callable[..., Any], ...] | None:
        if self.augment is None:
            return None
        return tuple(self.augment) if isinstance(self.augment, Sequence) else (self.augment,)


@dataclass(frozen=True, eq=False)
class Precut:
    """Arrays already cut into batches, shaped steps × batch × …. Shuffling reorders whole batches."""

    arrays: Any


class Splits:
    """Several validation sets by name: `Splits(near=a, far=b)`. Their figures are "near/loss" and so on."""

    def __init__(self, /, **sets: Any) -> None:
        if not sets:
            raise ValueError("Splits needs at least one set: canter.Splits(near=a, far=b).")
        for name in sets:
            if name in NO_SPLITS or not name or "/" in name:
                raise ValueError(
                    f'A split cannot be named {name!r}. Its name must have no "/", and these are reserved for other '
                    f"figures: {', '.join(NO_SPLITS)}."
                )
        self.sets = sets


def standardize(x: Tensor) -> Tensor:
    """A `preprocess`: (x − mean) / (std + 1e-8) within each sample, with the n−1 deviation."""
    flat = x.flatten(1) if x.is_floating_point() else x.flatten(1).float()
    return ((flat - flat.mean(1, keepdim=True)) / (flat.std(1, keepdim=True) + 1e-8)).reshape(x.shape)

"""The names of the classes, where the data knows them, as `canter.images` does."""

from typing import Any

from torch.utils.data import DataLoader, Subset

from canter.data.options import Batches


def of(data: Any) -> list[str]:
    if isinstance(data, (Batches, Subset, DataLoader)):
        return of(data.rows if isinstance(data, Batches) else data.dataset)
    return list(data.classes) if hasattr(type(data), "renumbered") else []


def numbered_as(data: Any, trained: list[str]) -> Any:
    """Validation data that lacks a class would give the later ones other numbers than training did."""
    own = of(data)
    if not trained or own == trained[: len(own)]:
        return data
    if isinstance(data, Subset):
        return Subset(numbered_as(data.dataset, trained), data.indices)
    if isinstance(data, DataLoader):
        raise ValueError(
            "The loader's images have other classes than those of training, and so other numbers. Read them with "
            "classes=train.classes."
        )
    return data.renumbered(trained)

"""The names of the classes, where the data knows them, as `canter.images` does."""

from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, Subset

from canter.data.options import Batches


def _unwrapped(data: Any) -> Any:
    while isinstance(data, (Batches, Subset, DataLoader)):
        data = data.rows if isinstance(data, Batches) else data.dataset
    return data


def of(data: Any) -> list[str]:
    data = _unwrapped(data)
    if isinstance(data, ConcatDataset):
        lists = list(map(of, data.datasets))
        every = {name for names in lists for name in names}
        return next((names for names in lists if len(names) == len(every)), sorted(every))
    return list(data.classes) if hasattr(type(data), "renumbered") else []


def numbered_by_sorting(data: Any) -> list[str]:
    """Its classes, unless the user has said what their numbers are."""
    data = _unwrapped(data)
    if isinstance(data, ConcatDataset):
        return of(data) if all(map(numbered_by_sorting, data.datasets)) else []
    return [] if getattr(data, "numbers_are_given", False) else of(data)


def for_training(data: Any, trained: list[str]) -> list[str]:
    """A later fit on some of the classes keeps the numbers that the model has learnt."""
    names = of(data)
    return list(trained) if set(names) <= set(trained) else names


def numbered_as(data: Any, trained: list[str]) -> Any:
    """Validation data that lacks a class would give the later ones other numbers than training did."""
    if not trained or _is_numbered_as(data, trained):
        return data
    if isinstance(data, ConcatDataset):
        return ConcatDataset([numbered_as(part, trained) for part in data.datasets])
    if isinstance(data, Subset):
        return Subset(numbered_as(data.dataset, trained), data.indices)
    if isinstance(data, DataLoader):
        raise ValueError(
            "The loader's images have other classes than those of training, and so other numbers. Read them with "
            "classes=train.classes."
        )
    return data.renumbered(trained)


def _is_numbered_as(data: Any, trained: list[str]) -> bool:
    if isinstance(data, ConcatDataset):
        return all(_is_numbered_as(part, trained) for part in data.datasets)
    if isinstance(data, (Subset, DataLoader)):
        return _is_numbered_as(data.dataset, trained)
    return of(data) == trained[: len(of(data))]

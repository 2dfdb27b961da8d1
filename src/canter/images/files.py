"""A data set of image files: from a folder with a subfolder for each class, or from a table."""

import copy
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from canter.core.errors import check_choice, check_counts
from canter.data.columns import check_indexes
from canter.history.wording import printable
from canter.images.decoding import ENDINGS, decode

_NOT_THE_USERS = ("__MACOSX", "@eaDir", "__pycache__")
_LISTED = 20


class Images(Dataset[Any]):
    """Rows of `(image, label)`, or of `(image,)` without labels. An image is bytes: channels × height × width.

    size         One number, or (height, width).
    mode         "RGB", or "L" for grey.
    crop         Keep each image's proportions and cut off what is over, where otherwise it is stretched.
    classes      The names of the classes, in the order of their numbers. By default they are sorted.
    skip_broken  Read every file now, and leave out those that fail. They are listed in `skipped`.
    """

    def __init__(
        self,
        paths: list[str],
        labels: list[Any] | None,
        size: int | tuple[int, int],
        *,
        mode: str = "RGB",
        crop: bool = False,
        classes: Sequence[Any] | None = None,
        skip_broken: bool = False,
    ) -> None:
        height, width = size if isinstance(size, (tuple, list)) else (size, size)
        check_counts(size=height or 0, width=width or 0)
        check_choice("mode", mode, ("RGB", "L"))
        self.paths, self.size, self.mode, self.crop = paths, (int(height), int(width)), mode, crop
        self.skipped: list[str] = []
        if skip_broken or not all(map(_has_bytes, paths)):
            faults = self._faults()
            if not skip_broken or len(faults) == len(set(paths)):
                raise _refusal(faults, len(paths))
            self.skipped, self.paths = list(faults), [path for path in paths if path not in faults]
            labels = labels and [label for path, label in zip(paths, labels) if path not in faults]
        self.classes = [_composed(str(name)) for name in (sorted(set(labels or ())) if classes is None else classes)]
        self.numbers_are_given = classes is not None
        self.targets = None if labels is None else _numbered(map(str, labels), self.classes)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        path = self.paths[row]
        try:
            image = decode(path, self.size, self.mode, self.crop)
        except Exception:
            if faults := self._faults():
                raise _refusal(faults, len(self)) from None
            raise
        return (image,) if self.targets is None else (image, self.targets[row])

    def renumbered(self, classes: Sequence[str]) -> "Images":
        """The same rows, with their classes numbered as in this list. A trainer does so with its validation data."""
        other = copy.copy(self)
        other.classes = list(classes)
        other.targets = self.targets and _numbered((self.classes[each] for each in self.targets), other.classes)
        return other

    def _faults(self) -> dict[str, str]:
        def fault(path: str) -> str:
            try:
                decode(path, self.size, self.mode, self.crop)
            except Exception as error:  # decoders raise errors of many kinds
                return "it is empty" if Path(path).is_file() and not _has_bytes(path) else _reason(error)
            return ""

        with ThreadPoolExecutor(os.cpu_count()) as threads:  # Pillow decodes without Python's lock
            return {path: why for path, why in zip(self.paths, threads.map(fault, self.paths)) if why}


def _has_bytes(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0  # noqa: PTH113, PTH202


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).partition(" '")[0] or type(error).__name__


def _refusal(faults: dict[str, str], files: int) -> ValueError:
    lines = [printable(f"  {path}: {why}") for path, why in list(faults.items())[:_LISTED]]
    if len(faults) > _LISTED:
        lines.append(f"  and {len(faults) - _LISTED:,} more")
    first = f"{len(faults):,} of {files:,} image files cannot be read. Mend or remove them, or pass skip_broken=True."
    return ValueError("\n".join([first, *lines]))


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems with it."""
    return unicodedata.normalize("NFC", name)


def _numbered(labels: Iterable[str], classes: list[str]) -> list[int]:
    numbers = {name: at for at, name in enumerate(classes)}
    if len(numbers) < len(classes):
        raise ValueError(f"classes has a name twice: {classes}.")
    try:
        return [numbers[_composed(label)] for label in labels]
    except KeyError as error:
        known = ", ".join(classes[:_LISTED]) + (", …" if len(classes) > _LISTED else "")
        raise ValueError(f"The images have the class {error}, which is not among these: {known}.") from None


def from_folder(path: str | PathLike[str], size: int | tuple[int, int], **options: Any) -> Images:
    """Each subfolder that holds images, at any depth, is a class. With none, the folder's own images have no labels.

    Hidden files, and those with the endings of other kinds of file, are passed over. `options` are those of `Images`.
    """
    root = Path(path).expanduser().absolute()
    seen, entries = {os.path.realpath(root)}, _entries(str(root))
    rows = [(file, _composed(each.name)) for each in entries if each.is_dir() for file in _files(each.path, seen)]
    loose = [each.path for each in entries if _is_image(each)]
    if 0 < len(rows) <= len(loose):  # a few beside the classes are strays, such as a cover
        raise ValueError(
            f"{root} holds {len(loose):,} images of its own and {len(rows):,} in subfolders, such as {rows[0][1]!r}, "
            "so it is not plain whether those are classes. Move either away, or list the files for images.from_table."
        )
    paths = [file for file, _ in rows] or loose
    if not paths:
        raise ValueError(f"{root} holds no images. Their endings may be {' '.join(sorted(ENDINGS))}.")
    return Images(paths, [label for _, label in rows] or None, size, **options)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    shown = (each for each in os.scandir(folder) if not each.name.startswith(".") and each.name not in _NOT_THE_USERS)
    return sorted(shown, key=lambda each: (_composed(each.name).casefold(), each.name))


def _is_image(entry: os.DirEntry[str]) -> bool:
    return "." + entry.name.rpartition(".")[2].lower() in ENDINGS and "." in entry.name and not entry.is_dir()


def _files(folder: str, above: set[str]) -> Iterator[str]:
    """`above` are the folders that it lies in, to which a link may lead back."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in _entries(folder):
            if entry.is_dir():
                yield from _files(entry.path, above | {real})
            elif _is_image(entry):
                yield entry.path


def from_table(
    paths: Iterable[Any],
    labels: Iterable[Any] | None,
    size: int | tuple[int, int],
    *,
    root: str | PathLike[str] = ".",
    **options: Any,
) -> Images:
    """From two columns. A relative path starts at `root`. Labels are names, or whole numbers, which sort by size."""
    if hasattr(paths, "iloc") and hasattr(labels, "iloc"):
        check_indexes({"paths": paths.index, "labels": labels.index})  # type: ignore[attr-defined, union-attr]
    start, listed = Path(root).expanduser().absolute(), list(paths)
    if odd := [row for row, path in enumerate(listed) if not isinstance(path, (str, PathLike))]:
        raise ValueError(f"paths has no path in row {odd[0]}, but {listed[odd[0]]!r}.")
    names = None if labels is None else [_as_class(label, row) for row, label in enumerate(labels)]
    if not listed or (names is not None and (len(names) != len(listed) or len(set(map(type, names))) > 1)):
        raise ValueError(f"The table needs a label of one kind, name or number, for each of its {len(listed)} paths.")
    return Images([str(start / Path(path).expanduser()) for path in listed], names, size, **options)


def _as_class(label: Any, row: int) -> str | int:
    label = label.item() if getattr(label, "shape", None) == () else label
    if isinstance(label, str):
        return _composed(label)
    if isinstance(label, (int, float)) and np.isfinite(label) and label == int(label):
        return int(label)
    raise ValueError(f"The label in row {row} is {label!r}, which is neither a class's name nor a whole number.")

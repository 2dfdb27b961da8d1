"""Figures, times and names as they are printed everywhere."""

import json
from typing import Any

# What the names in a record begin with, besides "val" or the name of a split.
NO_SPLITS = ("train", "time", "lr", "grad_norm", "step", "epoch", "skipped")


def is_of_validation(name: str) -> bool:
    return "/" in name and name.partition("/")[0] not in NO_SPLITS


def splits(names: Any) -> list[str]:
    """The validation sets that these figures are of: "val", unless the run has `Splits`."""
    return list(dict.fromkeys(name.partition("/")[0] for name in names if is_of_validation(name)))


def shown(name: str, value: float | None) -> str:
    """A figure as it is printed everywhere."""
    if value is None:
        return ""
    if name in ("step", "epoch", "skipped"):
        return f"{int(value):,}"
    if name.startswith("lr"):
        return f"{value:.3g}"
    if 1e-3 <= abs(value) < 1e-2:
        return f"{value:.5f}"
    return f"{value:.4f}" if value == 0 or 1e-2 <= abs(value) < 1e3 else f"{value:.2e}"


def counted(count: float) -> str:
    """Rows, or the sum of their weights."""
    return f"{count:.0f}" if count >= 1000 else f"{count:.4g}"


def wording_of(setting: Any) -> str:
    return setting if isinstance(setting, str) else "none" if setting is None else json.dumps(setting)


def brief(setting: Any) -> str:
    """A setting in a table's cell: a number has up to six digits."""
    is_long = type(setting) is float or (type(setting) is int and abs(setting) >= 10**12)
    return f"{setting:.6g}" if is_long else wording_of(setting)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"


def headline(names: Any, deciding: str | None = None) -> list[str]:
    """The losses and metrics among `names`, without the averages that a confusion matrix brings along.

    The figure that is `deciding` the best is always among them.
    """
    names = [name for name in names if name.startswith("train/") or is_of_validation(name) or name == deciding]
    minor = {f"{name}/{part}" for name in names for part in ("recall", "precision", "f1", "iou")}
    return [name for name in names if name not in minor or name == deciding]


def printable(text: str) -> str:
    """Names come from users and their files. None may move the cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)

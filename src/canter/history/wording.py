"""Figures, times and names as they are printed everywhere."""

from typing import Any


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


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02d}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02d}m"


def headline(names: Any) -> list[str]:
    """The losses and metrics among `names`, without the averages that a confusion matrix brings along."""
    names = [name for name in names if name.startswith(("train/", "val/"))]
    minor = {f"{name}/{part}" for name in names for part in ("recall", "precision", "f1", "iou")}
    return [name for name in names if name not in minor]


def printable(text: str) -> str:
    """Names come from users and their files. None may move the cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)

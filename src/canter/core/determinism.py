"""torch's process-wide settings for repeatable bits, while any fit needs them."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_lock = threading.Lock()
_users: list[tuple[int, bool, bool]] = []  # for each fit that is running, the settings from before the first


def _set(debug: int, fill: bool, benchmark: bool) -> None:
    torch.set_deterministic_debug_mode(debug)
    torch.utils.deterministic.fill_uninitialized_memory = fill  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = benchmark


@contextmanager
def deterministic() -> Iterator[None]:
    """An operation that has no deterministic kernel only warns."""
    settings: Any = torch.utils.deterministic
    with _lock:
        now = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory, torch.backends.cudnn.benchmark
        debug, fill, _ = before = _users[0] if _users else now
        _users.append(before)
        _set(max(debug, 1), fill and debug > 0, False)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                _set(*before)


@contextmanager
def strictly() -> Iterator[None]:
    """Such an operation raises. Only then do the fused kernels of attention take their deterministic way."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def operation_without_kernel(error: Exception) -> str | None:
    """The one that `strictly` has refused, if that is what this error says."""
    found = re.search(r"^(.*) does not have a deterministic implementation", str(error), re.MULTILINE)
    return found[1] if found else None

"""canter's own errors, and the checks of plain arguments."""

from collections.abc import Collection
from numbers import Integral
from typing import Any


class CompileError(RuntimeError):
    """The step cannot be compiled. It reaches the caller only if `compile` names a tier."""

    def __init__(self, message: str, frames: Any = ()) -> None:
        """`frames` are where in the user's code the cause lies."""
        super().__init__(message)
        self.frames = frames


class Disagreement(CompileError):
    """A graph gave another result than plain PyTorch."""


class BuildFailed(RuntimeError):
    """A step was traced, but its tier could not build the trace. The cause is chained to this."""


class NonFiniteError(FloatingPointError, RuntimeError):
    """A loss, a gradient or a weight is NaN or infinite."""


class RunError(RuntimeError):
    """A run folder or a save is in use, damaged, foreign, or belongs to another job."""


class ExportError(RuntimeError, ValueError):
    """torch cannot export the model for every batch size."""


class PeerError(RuntimeError):
    """Another process of the job died or stopped answering."""


class GraphBugWarning(RuntimeWarning):
    """canter's own code failed as it made a graph. The run goes on eagerly."""


def call_user(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Traced code calls the user's code and operations through here. A failure inside is then not canter's bug."""
    return function(*args, **kwargs)


def check_counts(least: int = 1, **counts: Any) -> None:
    """Each named argument is None or a whole number of at least `least`."""
    for name, value in counts.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least):
            raise ValueError(f"{name} must be a whole number of at least {least}, but it is {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but it is {value!r}.")

"""canter trains plain PyTorch models: fast, with right numbers, and without ever losing a step."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from canter import hooks, metrics, optim, schedules
    from canter.core.errors import CompileError, ExportError, NonFiniteError, PeerError, RunError
    from canter.data.options import Batches, Precut, Splits, standardize
    from canter.history.records import History
    from canter.hooks.base import Event, Hook
    from canter.losses.declared import per_row, summed
    from canter.losses.objective import Loss, Objective, Phase
    from canter.lr_finder import find_lr
    from canter.runs.folder import Run, read_weights
    from canter.schedules import per_epoch, per_step
    from canter.sweeps.sweep import sweep
    from canter.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "Batches", "CompileError", "Event", "ExportError", "History", "Hook", "Loss", "NonFiniteError", "Objective",
    "PeerError", "Phase", "Precut", "Run", "RunError", "Splits", "Trainer", "find_lr", "hooks", "metrics", "optim",
    "per_epoch", "per_row", "per_step", "read_weights", "schedules", "standardize", "summed", "sweep",
]  # fmt: skip

# Names load on first use, so that `canter show` never imports torch.
_HOMES = {
    "losses.declared": ["per_row", "summed"],
    "data.options": ["Batches", "Precut", "Splits", "standardize"],
    "core.errors": ["CompileError", "ExportError", "NonFiniteError", "PeerError", "RunError"],
    "history.records": ["History"],
    "hooks.base": ["Event", "Hook"],
    "lr_finder": ["find_lr"],
    "losses.objective": ["Loss", "Objective", "Phase"],
    "runs.folder": ["Run", "read_weights"],
    "schedules": ["per_epoch", "per_step"],
    "sweeps.sweep": ["sweep"],
    "trainer": ["Trainer"],
}
_NEED_MORE = ("images", "sklearn")  # than canter itself requires, so `from canter import *` leaves them out


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"canter.{home}"), name)
            return globals()[name]
    if name in __all__ or name in _NEED_MORE:
        return importlib.import_module(f"canter.{name}")
    raise AttributeError(f"module 'canter' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

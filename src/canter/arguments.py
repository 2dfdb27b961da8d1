"""Checks the arguments of `Trainer` and of `fit`."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from canter.core.errors import check_choice, check_counts
from canter.history.wording import is_of_validation
from canter.losses.objective import Phase
from canter.optim.joint import AnyOptimizer, Joint
from canter.optim.state import parameters
from canter.optim.stepping import needs_closure

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def check_settings(accumulate: Any, clip: Any, seed: Any, precision: Any, compile: Any, preprocess: Any) -> None:
    check_counts(accumulate=accumulate or 0)
    check_counts(0, seed=-1 if seed is None else seed)
    check_choice("precision", precision, PRECISIONS)
    check_choice("compile", compile, ("auto", True, "traced", False))
    if clip is not None and (isinstance(clip, bool) or not isinstance(clip, Real) or not float(clip) > 0):
        raise ValueError(f"clip is the greatest norm of the gradients and must be above 0, but it is {clip!r}.")
    if preprocess is not None and not callable(preprocess):
        raise TypeError(f"preprocess must be a function or a module, but it is {preprocess!r}.")


def metrics(given: Any) -> Mapping[str, Any]:
    if given is not None and (not isinstance(given, Mapping) or "loss" in given):
        raise TypeError('metrics must be a dict by name, such as {"accuracy": Accuracy()}, with none named "loss".')
    return given or {}


def bare(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but it is a {type(model).__name__}.")
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model  # canter reduces gradients


def phases(model: nn.Module, loss: Any, optimizer: Any, schedule: Any) -> dict[str, Phase]:
    """Every trainer runs phases. A plain one has a single phase, named "loss"."""
    if not isinstance(loss, Mapping):
        found = {"loss": Phase(loss, optimizer, schedule=schedule)}
    elif optimizer is not None or schedule is not None:
        raise ValueError("With phases, each canter.Phase holds its own optimizer and schedule: give Trainer neither.")
    elif not loss or not all(isinstance(phase, Phase) and isinstance(name, str) for name, phase in loss.items()):
        raise TypeError("A dict given as loss must map names to canter.Phase(loss, optimizer).")
    elif any("/" in name or name == "loss" for name in loss) and len(loss) > 1:
        raise ValueError('A phase cannot be named "loss", which is the sum of all phases, nor have "/" in its name.')
    else:
        found = dict(loss)
    for name, phase in found.items():
        if phase.optimizer is not None or isinstance(loss, Mapping):
            whose = "optimizer" if name == "loss" else f"optimizer of phase {name!r}"
            found[name] = replace(phase, optimizer=as_optimizer(phase.optimizer, model, whose))
    return found


def as_optimizer(given: Any, model: nn.Module, whose: str = "optimizer") -> AnyOptimizer:
    """`given` is one, or a list."""
    optimizers = list(given) if isinstance(given, (list, tuple)) and given else [given]
    if not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(
            f"The {whose} must be an instance, such as torch.optim.Adam(model.parameters()), or a list of them, "
            f"but it is {given!r}."
        )
    held = [set(map(id, parameters(each))) for each in optimizers]
    if set(map(id, model.parameters())).isdisjoint(set.union(*held)):
        raise ValueError(
            f"The {whose} holds none of the model's parameters: it was built on another model's. Build it from "
            "model.parameters(). Several networks go into one model as nn.ModuleDict."
        )
    if len(optimizers) == 1:
        return optimizers[0]
    if sum(map(len, held)) > len(set.union(*held)):
        raise ValueError("Two optimizers in the list hold the same parameter, which each step would then move twice.")
    if any(map(needs_closure, optimizers)):
        raise ValueError("An optimizer that evaluates the loss many times in a step, as L-BFGS does, must be alone.")
    return Joint(optimizers)


@dataclass(frozen=True)
class FitArguments:
    """Those of `Trainer.fit`, which describes them."""

    train: Any
    val: Any = None
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    shuffle: bool | None = None
    validate_every: int | None = None
    val_batch_size: int | None = None
    best: str | None = None
    best_mode: str | None = None
    nonfinite: str = "raise"
    profile: bool = False
    validate_first: bool = False
    optimizer: Any = None
    schedule: Any = None

    @classmethod
    def of(cls, train: Any, val: Any, options: dict[str, Any], of_trainer: list[str]) -> "FitArguments":
        """`of_trainer` are the arguments of `Trainer`, which users often give to `fit` instead."""
        known = [field.name for field in fields(cls)][2:]
        for name in [name for name in options if name not in known]:
            if name in of_trainer:
                raise TypeError(f"{name}= is an argument of Trainer, not of fit.")
            near = "".join(f" Did you mean {each}=?" for each in difflib.get_close_matches(name, known, 1))
            raise TypeError(f"fit has no argument {name}=.{near} It takes {', '.join(known)}.")
        return cls(train, val, **options)

    def __post_init__(self) -> None:
        names = ("epochs", "steps", "batch_size", "validate_every", "val_batch_size")
        check_counts(**{name: getattr(self, name) for name in names})
        check_choice("nonfinite", self.nonfinite, ("raise", "skip"))
        if self.best is not None and is_of_validation(self.best) and self.val is None:
            raise ValueError(f"best={self.best!r} needs validation data.")
        if self.validate_first and self.val is None:
            raise ValueError("validate_first=True needs validation data.")

    def settings(self) -> dict[str, Any]:
        """What a run remembers of them, besides the data."""
        return {
            "validate_every": self.validate_every,
            "best": self.best,
            "best_mode": self.best_mode,
            "epochs": self.epochs,
            "steps": self.steps,
        }

"""Checks a trainer's arguments, and builds its parts from them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from canter import state
from canter.losses.criterion import unwrapped
from canter.losses.objective import Objective, Phase
from canter.runs import job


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
    own = set(map(id, model.parameters()))
    for name, phase in found.items():
        whose = "optimizer" if name == "loss" else f"optimizer of phase {name!r}"
        if phase.optimizer is None and not isinstance(loss, Mapping):
            continue
        if not isinstance(phase.optimizer, Optimizer):
            raise TypeError(
                f"The {whose} must be an instance, such as torch.optim.Adam(model.parameters()), "
                f"but it is {phase.optimizer!r}."
            )
        if own.isdisjoint(map(id, state.parameters(phase.optimizer))):
            raise ValueError(
                f"The {whose} holds none of the model's parameters: it was built on another model's. Build it from "
                "model.parameters(). Several networks go into one model as nn.ModuleDict."
            )
    return found


def modules(phases: dict[str, Phase], preprocess: Any) -> dict[str, nn.Module]:
    """Modules besides the model, which move to its device and are saved with it."""
    named = {"preprocess": preprocess}
    for name, phase in phases.items():
        inner = phase.loss.fn if isinstance(phase.loss, Objective) else unwrapped(phase.loss)
        named[f"criterion:{name}"] = inner
    return {name: module for name, module in named.items() if isinstance(module, nn.Module)}


def move(modules: list[nn.Module], optimizers: list[Optimizer], device: torch.device) -> None:
    """Modules move in place, so optimizers keep their parameters, but their state must follow."""
    for module in modules:
        if any(t.device != device for t in [*module.parameters(), *module.buffers()]):
            module.to(device)
    for optimizer in optimizers:
        for p, entries in optimizer.state.items():
            entries.update({k: v.to(p.device) for k, v in entries.items() if isinstance(v, torch.Tensor) and v.dim()})


def describe(model: nn.Module, phases: dict[str, Phase], others: dict[str, Any]) -> job.Settings:
    settings: job.Settings = {}
    for name, phase in phases.items():
        prefix = "" if name == "loss" else f"{name} "
        settings |= {f"{prefix}loss": job.label(phase.loss)} | job.of_schedule(phase.schedule, f"{prefix}schedule")
        settings |= {} if phase.optimizer is None else job.of_optimizer(phase.optimizer, prefix)
        settings |= {f"{prefix}every": phase.every} if prefix else {}
    return settings | {name: job.label(value) for name, value in others.items()} | job.of_model(model)

"""What job a run is, so that a folder is never continued by another."""

import dataclasses
import math
import re
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from canter.data import fingerprint
from canter.errors import RunError
from canter.state import plain_name

Settings = dict[str, Any]
_TOTALS = ("epochs", "steps")
_NOT_MATHS = ("params", "foreach", "fused", "capturable", "param_names")


def label(value: Any) -> Any:
    """A setting as JSON, the same in every process that builds it the same way."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, Tensor):
        return label(value.tolist()) if value.numel() <= 16 else f"checksum {fingerprint.of_batch(value):08x}"
    if isinstance(value, Real):
        number = float(value)
        return int(number) if number.is_integer() else number if math.isfinite(number) else str(number)
    if isinstance(value, (list, tuple)):
        return [label(item) for item in value]
    if isinstance(value, dict):
        return {str(key): label(item) for key, item in value.items()}
    if isinstance(value, partial):
        return _call(label(value.func), value.keywords)
    if isinstance(value, nn.Module):
        return _of_module(value, dict(value.named_buffers()))
    if dataclasses.is_dataclass(value):
        return _call(type(value).__name__, {f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    return getattr(value, "__name__", type(value).__name__)


def _of_module(value: nn.Module, more: dict[str, Any]) -> str:
    plain = {key: item for key, item in vars(value).items() if isinstance(item, (Real, str)) and key != "training"}
    settings = {key: item for key, item in plain.items() if key[0] != "_"} | dict(list(more.items())[:8])
    return _call(type(value).__name__.removeprefix("FSDP"), settings)


def _call(name: str, settings: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={label(value)}' for key, value in settings.items())})"


def of_model(model: nn.Module) -> Settings:
    settings: Settings = {}
    for path, module in model.named_modules():
        if not hasattr(module, "_orig_mod"):
            own = [(name, p) for name, p in module.named_parameters(recurse=False) if not nn.parameter.is_lazy(p)]
            sizes = "".join(f" {name} {list(p.shape)}{'' if p.requires_grad else ' frozen'}" for name, p in own)
            layout = re.sub(r" at 0x\w+", "", module.extra_repr())
            text = f"{type(module).__name__.removeprefix('FSDP')}({layout})" if layout else _of_module(module, {})
            settings[f"model.{plain_name(path)}".rstrip(".")] = text + sizes
    return settings | {"model.dtype": sorted({str(p.dtype) for p in model.parameters()})}


def of_optimizer(optimizer: Optimizer, prefix: str) -> Settings:
    settings: Settings = {f"{prefix}optimizer": type(optimizer).__name__}
    for at, group in enumerate(optimizer.param_groups):
        name = prefix + (f"group {at} " if at else "")
        settings |= {name + key: label(value) for key, value in group.items() if key not in _NOT_MATHS}
        settings[f"{name}tensors"] = len(group["params"])
    return settings


def of_schedule(schedule: Any, key: str) -> Settings:
    inner = getattr(schedule, "scheduler", schedule)
    if not hasattr(inner, "state_dict"):
        return {key: label(inner)}
    state = {
        name: value
        for name, value in inner.state_dict().items()
        if name[0] != "_" or name in ("_milestones", "_schedulers")
    }
    state["per"] = getattr(schedule, "when", None)
    return {key: type(inner).__name__} | {f"{key}.{name}": label(value) for name, value in state.items()}


class Job:
    """The trainer's settings as they were at first, and the data and totals of each `fit` since: its stages."""

    def __init__(self, describe: Callable[[], Settings]) -> None:
        self.describe = describe
        self.settings: Settings = {}
        self.stages: list[Settings] = []
        self.starts: list[list[int]] = []  # for each stage: which of its trainer's fits it was, and the epoch and step

    def state_dict(self) -> dict[str, Any]:
        now = self.describe()
        first = self.settings or now
        since = {key: value for key, value in now.items() if first.get(key) != value}
        return {"settings": first, "since": since, "stages": self.stages, "starts": self.starts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.settings, self.stages, self.starts = state["settings"], state["stages"], state["starts"]


def left_behind(saved: dict[str, Any], call: int, stage: Settings) -> list[int] | None:
    """The epoch and step at which the script went on from this `fit` to its next, if it has."""
    starts = saved["starts"]
    for then, start, following in reversed(list(zip(saved["stages"], starts, starts[1:]))):
        if then == stage and [start[0], following[0]] == [call, call + 1]:
            return following[1:]
    return None


def differences(saved: dict[str, Any], settings: Settings, stage: Settings | None) -> dict[str, tuple[Any, Any]]:
    """A setting may be as the run began, or as the run has changed it: trained objects can be used again."""
    then, since = dict(saved["settings"]), saved["since"]
    if stage is not None and saved["stages"]:
        then, settings = then | saved["stages"][-1], settings | stage
    return {
        key: (then.get(key), settings.get(key))
        for key in then | settings
        if key not in _TOTALS
        and _gist(settings.get(key)) not in (_gist(then.get(key)), _gist(since.get(key, then.get(key))))
    }


def _gist(setting: Any) -> Any:
    """Only some releases of torch say whether a norm layer has a bias, which its tensors' names show anyway."""
    return re.sub(r"(Norm\w*\(.*), bias=(True|False)", r"\1", setting) if isinstance(setting, str) else setting


def refusal(path: Any, changes: dict[str, tuple[Any, Any]]) -> RunError:
    lines = [f"  {key}: {then} in the run, {now} now" for key, (then, now) in changes.items()]
    lines[8:] = [f"  and {len(lines) - 8} more"] if len(lines) > 8 else []
    folder = repr(str(path))
    return RunError(
        "\n".join([
            f"{path} holds a run of another job. Nothing was changed.", *lines,
            "To start afresh, choose a new run_dir.",
            f"To start from this run's weights, call trainer.load_weights({folder}) with a new run_dir.",
            f"To go on with the run despite the change, pass run_dir=canter.Run({folder}, accept_changes=True).",
        ])
    )  # fmt: skip

"""What job a run is, so that a folder is never continued by another."""

import dataclasses
import math
import re
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor, nn

from canter.core import nested
from canter.core.errors import RunError
from canter.data import fingerprint
from canter.losses.declared import PerRow, Summed
from canter.losses.objective import Objective, Phase, setting_prefix
from canter.optim.joint import AnyOptimizer, name_of
from canter.private.eager import COMPILED_CHILD, plain_name

Settings = dict[str, Any]
Changes = dict[str, tuple[Any, Any]]  # each setting's value in the run, and now
TOTALS = ("epochs", "steps")
SAMPLE_BYTES, CHECKED_BYTES = 1 << 18, 1 << 26  # of each array, that tell new data from old, and one job from another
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
    if isinstance(value, (Summed, PerRow, Objective)):
        return _call(*value.saved_label())
    if dataclasses.is_dataclass(value):  # the user's, or a public one of canter's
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
        if not hasattr(module, COMPILED_CHILD):
            own = [(name, p) for name, p in module.named_parameters(recurse=False) if not nn.parameter.is_lazy(p)]
            sizes = "".join(f" {name} {list(p.shape)}{'' if p.requires_grad else ' frozen'}" for name, p in own)
            arguments = re.sub(r" at 0x\w+", "", module.extra_repr())
            text = f"{type(module).__name__.removeprefix('FSDP')}({arguments})" if arguments else _of_module(module, {})
            settings[f"model.{plain_name(path)}".rstrip(".")] = text + sizes
    return settings | {"model.dtype": sorted({str(p.dtype) for p in model.parameters()})}


def of_optimizer(optimizer: AnyOptimizer, prefix: str) -> Settings:
    settings: Settings = {f"{prefix}optimizer": name_of(optimizer)}
    for at, group in enumerate(optimizer.param_groups):
        name = prefix + (f"group {at} " if at else "")
        settings |= {name + key: label(value) for key, value in group.items() if key not in _NOT_MATHS}
        settings[f"{name}tensors"] = len(group["params"])
    return settings


def of_schedule(schedule: Any, key: str) -> Settings:
    if isinstance(schedule, (list, tuple)):
        each = [of_schedule(item, f"{key} {at}") for at, item in enumerate(schedule)]
        return {name: value for settings in each for name, value in settings.items()}
    inner = getattr(schedule, "scheduler", schedule)
    if not hasattr(inner, "state_dict"):
        is_by_epoch = callable(inner) and getattr(schedule, "when", None) == "epoch"
        return {key: label(inner)} | ({f"{key}.per": "epoch"} if is_by_epoch else {})
    state = {
        name: value
        for name, value in inner.state_dict().items()
        if name[0] != "_" or name in ("_milestones", "_schedulers")
    }
    state["per"] = getattr(schedule, "when", None)
    return {key: type(inner).__name__} | {f"{key}.{name}": label(value) for name, value in state.items()}


def describe(model: nn.Module, phases: dict[str, Phase], others: dict[str, Any]) -> Settings:
    settings: Settings = {}
    for name, phase in phases.items():
        prefix = setting_prefix(name)
        settings |= {f"{prefix}loss": label(phase.loss)} | of_schedule(phase.schedule, f"{prefix}schedule")
        settings |= {} if phase.optimizer is None else of_optimizer(phase.optimizer, prefix)
        settings |= {f"{prefix}every": phase.every} if prefix else {}
    return settings | {name: label(value) for name, value in others.items()} | of_model(model)


def numbers_of(optimizer: AnyOptimizer) -> list[dict[str, Any]]:
    """Each group's rate and like settings."""
    return [
        {
            key: value
            for key, value in group.items()
            if all(isinstance(each, (float, int)) for each in nested.leaves(value))
        }
        for group in optimizer.param_groups
    ]


def is_of_optimizer(key: str) -> bool:
    return not any(word in key for word in ("model", "schedule", "loss", "preprocess"))


def kind(labelled: str | None) -> str | None:
    """The name of the function or class in a label, inside any of canter's own wrappers."""
    if labelled is None:
        return None
    inner = re.sub(r"^((Summed|PerRow)\(criterion=|Objective\(fn=)+", "", labelled)
    return inner.split("(")[0].rstrip(")")


class Job:
    """The trainer's settings as they were at first, and what it knows of the data."""

    def __init__(self, describe: Callable[[], Settings]) -> None:
        self.describe = describe
        self.settings: Settings = {}
        self.stage: Settings = {}  # the data and totals of the latest fit
        self.headings: dict[str, list[Any]] = {}  # the columns of each table, by its place in the data
        self.baselines: list[str] = []  # the data that the script read with the initial weights

    def state_dict(self) -> dict[str, Any]:
        now = self.describe()
        first = self.settings or now
        since = {key: now.get(key) for key in first | now if first.get(key) != now.get(key)}
        data = {"stage": self.stage, "headings": self.headings, "baselines": self.baselines}
        return {"settings": first, "since": since} | data

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.settings, self.stage = state["settings"], state["stage"]
        self.headings, self.baselines = self.headings | state["headings"], state["baselines"]

    def begin_stage(self, stage: Settings, first_settings: Settings) -> None:
        self.stage, self.settings = stage, self.settings or first_settings

    def begin_again(self, settings: Settings) -> None:
        """A change has been accepted, so the run is from now on of this job."""
        self.settings = settings

    def learn_headings(self, saved: dict[str, Any]) -> None:
        """From the job of a run whose weights have been loaded."""
        self.headings |= saved["headings"]

    def note_baseline(self, data: str) -> None:
        if data not in self.baselines:
            self.baselines.append(data)

    def check_headings(self, tables: dict[str, list[Any]], remember: bool) -> None:
        """A column may be renamed, but not moved."""
        for place, headings in tables.items():
            now, known = label(list(map(str, headings))), self.headings.get(place, [])
            if any(name in known and known[at : at + 1] != [name] for at, name in enumerate(now)):
                raise ValueError(
                    f"{place} has the columns {now}, but the model was trained on them in the order {known}."
                )
            if remember:
                self.headings[place] = now


def differences(saved: dict[str, Any], settings: Settings) -> Changes:
    """A setting may be as the run began, or as the run has changed it: trained objects can be used again."""
    then, since = saved["settings"], saved["since"]
    return {
        key: (then.get(key), settings.get(key))
        for key in then | settings
        if _gist(settings.get(key)) not in (_gist(then.get(key)), _gist(since.get(key, then.get(key))))
    }


def stage_changes(then: Settings, now: Settings) -> Changes:
    """How two fits differ, apart from their totals."""
    if then.get("format") == 1:  # it noted less, and summed a Dataset's contents in another way
        now = {key: value for key, value in now.items() if key in then}
        then, now = (
            {k: re.sub(r"( of \d+), checksum \w+", r"\1", v) if isinstance(v, str) else v for k, v in each.items()}
            for each in (then, now)
        )
    changes = {key: (then.get(key), now.get(key)) for key in then | now if then.get(key) != now.get(key)}
    return {key: change for key, change in changes.items() if key not in (*TOTALS, "format")}


def _gist(setting: Any) -> Any:
    """Only some releases of torch say whether a norm layer has a bias, which its tensors' names show anyway."""
    return re.sub(r"(Norm\w*\(.*), bias=(True|False)", r"\1", setting) if isinstance(setting, str) else setting


def refusal(path: Any, changes: Changes, fit: int | None, weights_gone: bool) -> RunError:
    """`fit` is the number of the script's fit that differs, if it has several."""
    shown = {key: change for key, change in changes.items() if key != "data.sample"} or changes
    lines = [f"  {key}: {then} in the run, {now} now" for key, (then, now) in shown.items()]
    if len(lines) > 8:
        lines[8:] = [f"  and {len(lines) - 8} more"]
    if weights_gone:
        lines.append(
            "The weights that the fit before it ended with are no longer kept. A script that uses them to choose its "
            "data or settings needs every save: canter.Run(path, keep=None)."
        )
    folder, which = repr(str(path)), f": the script's fit number {fit} differs" if fit else ""
    return RunError(
        "\n".join([
            f"{path} holds a run of another job{which}. Nothing was changed.", *lines,
            "To start afresh, choose a new run_dir.",
            f"To start from this run's weights, call trainer.load_weights({folder}) with a new run_dir.",
            f"To go on with the run despite the change, pass run_dir=canter.Run({folder}, accept_changes=True).",
        ])
    )  # fmt: skip

"""An optimizer's state, as it is saved and restored."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from canter.core import nested
from canter.core.tensors import is_sharded, split_like
from canter.optim.joint import AnyOptimizer, Joint, members
from canter.optim.rules import RULES
from canter.private.eager import plain_name


def parameters(optimizer: AnyOptimizer) -> list[Tensor]:
    groups = optimizer.param_groups
    return groups[0]["params"] if len(groups) == 1 else [p for group in groups for p in group["params"]]


class OptimizerState:
    """An optimizer's state, with the parameters that it trains outside the model and the groups added on the way."""

    def __init__(self, optimizer: Optimizer, model: nn.Module) -> None:
        self.optimizer, self.model = optimizer, model

    def state_dict(self) -> dict[str, Any]:
        names = {id(p): plain_name(name) for name, p in self.model.named_parameters()}
        params = [names[id(p)] if id(p) in names else p.detach() for p in parameters(self.optimizer)]
        inner = {name: each.state_dict() for name, each in _inner_optimizers(self.optimizer).items()}
        attributes = {name: value for name, value in vars(self.optimizer).items() if _is_plain_state(value)}
        return {"optimizer": self.optimizer.state_dict(), "params": params, "inner": inner, "attributes": attributes}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizer, saved = self.optimizer, state["optimizer"]
        by_name = {plain_name(name): p for name, p in self.model.named_parameters()}
        for group in saved["param_groups"][len(optimizer.param_groups) :]:
            optimizer.add_param_group({"params": [by_name[state["params"][index]] for index in group["params"]]})
        _load_in_place(optimizer, saved)
        for name, inner in _inner_optimizers(optimizer).items():
            if name in state["inner"]:
                _load_in_place(inner, state["inner"][name])
        device = parameters(optimizer)[0].device
        vars(optimizer).update(nested.on_tensors(lambda t: t.to(device) if t.dim() else t, state["attributes"]))
        for p, value in zip(parameters(optimizer), state["params"], strict=True):
            if isinstance(value, Tensor):
                p.copy_(value)
        move_state(optimizer)


class JointState:
    def __init__(self, joint: Joint, model: nn.Module) -> None:
        self.states = [OptimizerState(each, model) for each in joint.members]

    def state_dict(self) -> list[dict[str, Any]]:
        return [each.state_dict() for each in self.states]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for each, saved in zip(self.states, state, strict=True):
            each.load_state_dict(saved)


def state_of(optimizer: AnyOptimizer, model: nn.Module) -> OptimizerState | JointState:
    return JointState(optimizer, model) if isinstance(optimizer, Joint) else OptimizerState(optimizer, model)


def _inner_optimizers(optimizer: Optimizer, prefix: str = "") -> dict[str, Optimizer]:
    """Those that it wraps, as SAM and Lookahead do. Its own `state_dict` may know nothing of them."""
    found: dict[str, Optimizer] = {}
    for name, value in vars(optimizer).items():
        for at, item in enumerate(value if isinstance(value, (list, tuple)) else [value]):
            if isinstance(item, Optimizer) and item is not optimizer and prefix.count(".") < 4:
                found |= {f"{prefix}{name}#{at}": item} | _inner_optimizers(item, f"{prefix}{name}#{at}.")
    return found


def _is_plain_state(value: Any) -> bool:
    """Other people's optimizers keep counts and copies of the weights in attributes."""
    items = nested.leaves(value) if isinstance(value, list) else [value]
    return bool(items) and all(type(item) in (int, float, Tensor) for item in items)


def _load_in_place(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """torch puts new groups and a new state in place, where a wrapper or the user may hold the old ones."""
    groups, entries = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(saved | {"state": {}} if _loads_as_torch_does(optimizer) else saved)
    for index, p in enumerate(parameters(optimizer)) if _loads_as_torch_does(optimizer) else ():
        if index in saved["state"]:  # torch would cast every entry to the parameter's type, and lose its layout
            optimizer.state[p] = {key: _placed_like(entry, p) for key, entry in saved["state"][index].items()}
    if _loads_as_torch_does(optimizer):  # entries that are for no parameter
        optimizer.state.update({key: value for key, value in saved["state"].items() if not isinstance(key, int)})
    if vars(optimizer).get("param_groups", groups) is not groups:
        for old, new in zip(groups, optimizer.param_groups):
            old.update(new)
        optimizer.param_groups = groups
    if vars(optimizer).get("state", entries) is not entries:
        entries.clear()
        entries.update(optimizer.state)
        optimizer.state = entries


def _loads_as_torch_does(optimizer: Optimizer) -> bool:
    return type(optimizer).load_state_dict is Optimizer.load_state_dict


def _placed_like(entry: Any, p: Tensor) -> Any:
    if isinstance(entry, list):
        return [_placed_like(item, p) for item in entry]
    if not isinstance(entry, Tensor) or is_sharded(entry):
        return entry
    if not entry.dim():  # it is where it was when it was saved
        return entry.clone()
    if entry.shape != p.shape or entry.is_sparse:
        return entry.to(p.device)
    return split_like(entry, p) if is_sharded(p) else torch.empty_like(p, dtype=entry.dtype).copy_(entry)


def move_state(optimizer: AnyOptimizer | None, may_be_behind: bool = True) -> None:
    """Put each entry where the optimizer's own step expects it. It `may_be_behind` a model that has been moved."""
    for each in members(optimizer):
        is_torchs = isinstance(each, tuple(RULES))
        for group in each.param_groups:
            counts_on_host = not (group.get("fused") or group.get("capturable"))
            for p in group["params"]:
                for key, entry in (state := each.state.get(p, {})).items():
                    if not isinstance(entry, Tensor) or is_sharded(entry):
                        continue
                    is_a_count = key in ("step", "mu_product")
                    if is_a_count and is_torchs:
                        state[key] = entry.cpu() if counts_on_host else entry.to(p.device)
                    elif may_be_behind and (entry.dim() or not (p.dim() or is_a_count)):
                        state[key] = entry.to(p.device)

"""The state of modules and optimizers, as branches of the run's one state tree."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from canter import nested
from canter.errors import RunError
from canter.rules import RULES


def plain_name(name: str) -> str:
    """A key as it would be had the user not called `torch.compile` on the model or a part of it."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def is_lazy(model: nn.Module) -> bool:
    """Whether it has a layer that makes its weights when it is first called."""
    return any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))


def weights(model: nn.Module) -> dict[str, Any]:
    return {plain_name(key): value for key, value in model.state_dict().items() if not nn.parameter.is_lazy(value)}


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for two tensors that are one weight under two names."""
    local = local_part(tensor)
    if local.layout != torch.strided or not local.numel():
        return (id(tensor),)
    return local.data_ptr(), local.device, local.dtype, local.shape, local.stride()


def snapshot(model: nn.Module) -> dict[str, Any]:
    """A copy of the weights on the CPU, in which tied weights stay tied."""
    copies: dict[Any, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if (key := identity(tensor)) not in copies:
            copies[key] = tensor.clone() if is_sharded(tensor) else tensor.to("cpu", copy=True)
        return copies[key]

    return {key: copy(value) if isinstance(value, Tensor) else value for key, value in weights(model).items()}


def load_weights(model: nn.Module, saved: dict[str, Any]) -> None:
    """All or nothing. A tied weight needs only one of its names."""
    own = model.state_dict()
    ties = {identity(v): saved[plain_name(k)] for k, v in own.items() if plain_name(k) in saved and _is_set(v)}
    found: dict[str, Any] = {
        k: saved.get(plain_name(k), ties.get(identity(v)) if _is_set(v) else None) for k, v in own.items()
    }
    faults = [f"{key} is not in the model" for key in saved.keys() - set(map(plain_name, own))]
    for key, value in own.items():
        if nn.parameter.is_lazy(value) and found[key] is None:
            found[key] = value
        elif isinstance(value, Tensor) and found[key] is None:
            faults.append(f"{plain_name(key)} is not in the save")
        elif _is_set(value) and value.shape != found[key].shape:
            faults.append(f"{plain_name(key)} is {tuple(found[key].shape)} in the save but {tuple(value.shape)} here")
    if faults:
        more = f"; and {len(faults) - 4} more" if len(faults) > 4 else ""
        raise RunError(f"The saved weights do not fit the model: {'; '.join(sorted(faults)[:4])}{more}.")
    for key, value in own.items():
        if is_sharded(value) and not is_sharded(found[key]):
            found[key] = _split_like(found[key], value)
    model.load_state_dict(found)


def _is_set(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _split_like(whole: Tensor, like: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def statistics(model: nn.Module) -> list[Tensor]:
    """The running statistics of its norm layers."""
    return [b for name, b in model.named_buffers() if name.endswith(("running_mean", "running_var")) and _is_set(b)]


def copy_buffers(buffers: Iterable[Tensor]) -> Callable[[], None]:
    """Returns a function that puts the buffers back as they are now."""
    copies = [(buffer, buffer.clone()) for buffer in buffers if _is_set(buffer)]

    def put_back() -> None:
        for buffer, copy in copies:
            buffer.copy_(copy)

    return put_back


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    put_back = copy_buffers(model.buffers())
    try:
        yield
    finally:
        put_back()


class ModuleState:
    """Weights, and all else about a module that a run may change: flags, unsaved buffers, plain numbers."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.original = self.left = self._numbers()

    def note_numbers(self) -> None:
        """As training leaves them. Later changes are the user's."""
        self.left = self._numbers()

    def _numbers(self) -> dict[tuple[str, str], Any]:
        return {
            (plain_name(path), name): value
            for path, module in self.module.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, (int, float, np.number)) and name != "training" and not hasattr(module, "_orig_mod")
        }

    def _loose_tensors(self) -> dict[str, Tensor]:
        """Its buffers, and the tensors that it keeps in plain attributes."""
        found = {plain_name(name): buffer for name, buffer in self.module.named_buffers()}
        for path, module in self.module.named_modules():
            found |= {plain_name(f"{path}.{k}".lstrip(".")): v for k, v in vars(module).items() if type(v) is Tensor}
        return found

    def state_dict(self) -> dict[str, Any]:
        own = weights(self.module)
        return {
            "weights": own,
            "buffers": {name: t for name, t in self._loose_tensors().items() if name not in own and _is_set(t)},
            "trained": {plain_name(name): p.requires_grad for name, p in self.module.named_parameters()},
            "numbers": [[*key, value] for key, value in self._numbers().items() if self.original.get(key) != value],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.note_numbers()
        self.load_values(state)
        for name, p in self.module.named_parameters():
            p.requires_grad = state["trained"].get(plain_name(name), p.requires_grad)

    def load_values(self, state: dict[str, Any]) -> None:
        """What the module's outputs depend on. A number that the user has set since training stays."""
        modules = {plain_name(path): module for path, module in self.module.named_modules()}
        buffers = self._loose_tensors()
        device = next((t.device for t in self.module.parameters()), None)
        for name, saved in (state["buffers"] | {k: v for k, v in state["weights"].items() if k in buffers}).items():
            path, _, attribute = name.rpartition(".")
            if name in buffers and _can_take(buffers[name], saved):
                if not torch.equal(buffers[name], saved.to(buffers[name])):
                    buffers[name].detach().copy_(saved)
            elif path in modules and (name not in buffers or _is_set(buffers[name])):  # it has grown, or began as None
                dtype = buffers[name].dtype if name in buffers else saved.dtype
                setattr(modules[path], attribute, saved.to(device, dtype, copy=True))
        load_weights(self.module, state["weights"])
        numbers = {} if state["numbers"] is None else self.original | {(p, n): v for p, n, v in state["numbers"]}
        for (path, name), value in numbers.items():
            now = vars(modules[path]).get(name) if path in modules else value
            if now != value and now == self.left.get((path, name)):
                setattr(modules[path], name, value)
                self.left = self.left | {(path, name): value}


def _can_take(tensor: Tensor, values: Tensor) -> bool:
    dense = _is_set(tensor) and tensor.layout == values.layout == torch.strided
    return dense and tensor.shape == values.shape and not tensor.is_inference()


def parameters(optimizer: Optimizer) -> list[Tensor]:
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
        attributes = {name: value for name, value in vars(self.optimizer).items() if _is_plain_state(name, value)}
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
        steps_to_host(optimizer)


def _inner_optimizers(optimizer: Optimizer, prefix: str = "") -> dict[str, Optimizer]:
    """Those that it wraps, as SAM and Lookahead do. Its own `state_dict` may know nothing of them."""
    found: dict[str, Optimizer] = {}
    for name, value in vars(optimizer).items():
        for at, item in enumerate(value if isinstance(value, (list, tuple)) else [value]):
            if isinstance(item, Optimizer) and item is not optimizer and prefix.count(".") < 4:
                found |= {f"{prefix}{name}#{at}": item} | _inner_optimizers(item, f"{prefix}{name}#{at}.")
    return found


def _is_plain_state(name: str, value: Any) -> bool:
    """Other people's optimizers keep counts and copies of the weights in attributes."""
    items = nested.leaves(value) if isinstance(value, list) else [value]
    return name != "_numel_cache" and bool(items) and all(type(item) in (int, float, Tensor) for item in items)


def _load_in_place(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """torch puts new groups and a new state in place, where a wrapper or the user may hold the old ones."""
    groups, entries = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(saved | {"state": {}} if _is_torchs(optimizer) else saved)
    for index, p in enumerate(parameters(optimizer)) if _is_torchs(optimizer) else ():
        if index in saved["state"]:  # torch would cast every entry to the parameter's type, and lose its layout
            optimizer.state[p] = {key: _beside(entry, p) for key, entry in saved["state"][index].items()}
    if _is_torchs(optimizer):  # entries that are for no parameter
        optimizer.state.update({key: value for key, value in saved["state"].items() if not isinstance(key, int)})
    if vars(optimizer).get("param_groups", groups) is not groups:
        for old, new in zip(groups, optimizer.param_groups):
            old.update(new)
        optimizer.param_groups = groups
    if vars(optimizer).get("state", entries) is not entries:
        entries.clear()
        entries.update(optimizer.state)
        optimizer.state = entries


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).load_state_dict is Optimizer.load_state_dict


def _beside(entry: Any, p: Tensor) -> Any:
    if isinstance(entry, list):
        return [_beside(item, p) for item in entry]
    if not isinstance(entry, Tensor) or is_sharded(entry):
        return entry
    if entry.shape != p.shape or entry.is_sparse:
        return entry.to(p.device)
    return _split_like(entry, p) if is_sharded(p) else torch.empty_like(p, dtype=entry.dtype).copy_(entry)


def steps_to_host(optimizer: Optimizer) -> None:
    """torch's unfused optimizers keep their step counts on the CPU."""
    for group in optimizer.param_groups:
        for p in () if group.get("fused") or group.get("capturable") else group["params"]:
            for key, entry in optimizer.state.get(p, {}).items():
                if key in ("step", "mu_product") and isinstance(entry, Tensor) and type(optimizer) in RULES:
                    optimizer.state[p][key] = entry.cpu()

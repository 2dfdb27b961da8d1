"""A module's state, as it is saved and restored."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from canter.core.errors import RunError
from canter.core.tensors import identity, is_set, is_sharded, split_like
from canter.private.eager import COMPILED_CHILD, plain_name

# Hugging Face models install hooks in their first call, and note that in a flag. No save holds the hooks themselves.
_ABOUT_HOOKS = "hooks_installed"


def weights(model: nn.Module) -> dict[str, Any]:
    return {plain_name(key): value for key, value in model.state_dict().items() if not nn.parameter.is_lazy(value)}


def copy_weights(model: nn.Module) -> dict[str, Any]:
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
    ties = {identity(v): saved[plain_name(k)] for k, v in own.items() if plain_name(k) in saved and is_set(v)}
    found: dict[str, Any] = {
        k: saved.get(plain_name(k), ties.get(identity(v)) if is_set(v) else None) for k, v in own.items()
    }
    faults = [f"{key} is not in the model" for key in saved.keys() - set(map(plain_name, own))]
    for key, value in own.items():
        if nn.parameter.is_lazy(value) and found[key] is None:
            found[key] = value
        elif isinstance(value, Tensor) and found[key] is None:
            faults.append(f"{plain_name(key)} is not in the save")
        elif is_set(value) and value.shape != found[key].shape:
            faults.append(f"{plain_name(key)} is {tuple(found[key].shape)} in the save but {tuple(value.shape)} here")
    if faults:
        more = f"; and {len(faults) - 4} more" if len(faults) > 4 else ""
        raise RunError(f"The saved weights do not fit the model: {'; '.join(sorted(faults)[:4])}{more}.")
    for key, value in own.items():
        if is_sharded(value) and not is_sharded(found[key]):
            found[key] = split_like(found[key], value)
    model.load_state_dict(found)


class ModuleState:
    """Weights, and all else about a module that a run may change: flags, unsaved buffers, plain numbers."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.original = self._numbers()  # a save holds only the numbers that differ from these
        self.left = self.original  # as training last left them
        self.left_tensors = WeakValueDictionary(self._attributes())

    def note_attributes(self) -> None:
        """As training leaves them. Later changes are the user's."""
        self.left, self.left_tensors = self._numbers(), WeakValueDictionary(self._attributes())

    def _numbers(self) -> dict[tuple[str, str], Any]:
        return {
            (plain_name(path), name): value
            for path, module in self.module.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, (int, float, np.number)) and name != "training" and not hasattr(module, COMPILED_CHILD)
        }

    def _named_buffers(self) -> dict[str, Tensor]:
        return {plain_name(name): buffer for name, buffer in self.module.named_buffers()}

    def _attributes(self) -> dict[str, Tensor]:
        """The tensors that it keeps in plain attributes."""
        return {
            plain_name(f"{path}.{name}".lstrip(".")): value
            for path, module in self.module.named_modules()
            for name, value in vars(module).items()
            if type(value) is Tensor
        }

    def state_dict(self) -> dict[str, Any]:
        own, loose = weights(self.module), self._named_buffers() | self._attributes()
        return {
            "weights": own,
            "buffers": {name: t for name, t in loose.items() if name not in own and is_set(t)},
            "trained": {plain_name(name): p.requires_grad for name, p in self.module.named_parameters()},
            "numbers": [[*key, value] for key, value in self._numbers().items() if self.original.get(key) != value],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.note_attributes()
        self.load_values(state)
        for name, p in self.module.named_parameters():
            p.requires_grad = state["trained"].get(plain_name(name), p.requires_grad)

    def load_values(self, state: dict[str, Any]) -> None:
        """What the module's outputs depend on. A plain attribute that has been set since training stays."""
        modules = {plain_name(path): module for path, module in self.module.named_modules()}
        buffers, attributes = self._named_buffers(), self._attributes()
        device = next((t.device for t in self.module.parameters()), None)

        def replace(name: str, saved: Tensor, now: Tensor | None) -> None:
            path, _, attribute = name.rpartition(".")
            if path in modules:
                setattr(
                    modules[path], attribute, saved.to(device, copy=True) if now is None else saved.to(now, copy=True)
                )

        for name, saved in (state["buffers"] | {k: v for k, v in state["weights"].items() if k in buffers}).items():
            now = buffers.get(name)
            if now is not None and _can_take(now, saved):
                if not torch.equal(now, saved.to(now)):
                    now.detach().copy_(saved)
            elif name not in attributes and (now is None or is_set(now)):  # it has grown, or began as None
                replace(name, saved, now)
        load_weights(self.module, state["weights"])

        # An attribute may be the user's own data, so it is replaced, not written to. One that views a weight is equal.
        for name, now in attributes.items():
            saved, is_trained = state["buffers"].get(name), now.is_leaf and now.requires_grad
            if saved is None or now is not self.left_tensors.get(name):
                continue
            if _can_take(now, saved) and is_trained:
                now.detach().copy_(saved)
            elif not (_can_take(now, saved) and torch.equal(now, saved.to(now))):
                replace(name, saved, now)
        self.left_tensors.update({k: v for k, v in self._attributes().items() if v is not attributes.get(k)})

        numbers = {} if state["numbers"] is None else self.original | {(p, n): v for p, n, v in state["numbers"]}
        for (path, name), value in numbers.items():
            now = vars(modules[path]).get(name) if path in modules else value
            if now != value and now == self.left.get((path, name)) and not name.endswith(_ABOUT_HOOKS):
                setattr(modules[path], name, value)
                self.left = self.left | {(path, name): value}


def _can_take(tensor: Tensor, values: Tensor) -> bool:
    dense = is_set(tensor) and tensor.layout == values.layout == torch.strided
    return dense and tensor.shape == values.shape and not tensor.is_inference()

"""An optimizer's update inside a graph, working on the optimizer's own state."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from canter.optim import rules
from canter.private.inductor import computed_once

_NUMBERS = ("lr", "momentum", "dampening", "weight_decay", "eps", "alpha", "rho", "lr_decay", "momentum_decay")
_MAY_BE_OFF = ("momentum", "dampening", "weight_decay")
_SWITCHES = ("nesterov", "maximize", "amsgrad", "centered", "decoupled_weight_decay", "rule", "etas", "step_sizes")


class Numbers:
    """Python numbers that a graph reads from a tensor, so that they can change with no new graph."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros(0, dtype=torch.float64, device=device)
        self.values: list[float] = []

    def set(self, values: list[float]) -> Tensor:
        if len(values) != len(self.values):
            self.tensor = self.tensor.new_empty(len(values))
            self.view = self.tensor.numpy() if self.tensor.is_cpu else None
        if values != self.values and self.view is not None:
            self.view[:] = values
        elif values != self.values:
            self.tensor.copy_(torch.tensor(values, dtype=torch.float64, device="cpu"), non_blocking=True)
        self.values = values
        return self.tensor


class GraphUpdate:
    """`prepare` before each graph is looked up, `adopt` once it may run, and `trace` as it is built."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer, self.numbers = optimizer, Numbers(device)
        self.unused: dict[int, dict[str, Tensor]] = {}  # state for parameters that have had no gradient yet

    def prepare(self, params: list[Tensor]) -> list[dict[str, Tensor]]:
        """Look at the optimizer as it is now, and return the state of each parameter."""
        groups, self.rule = self.optimizer.param_groups, rules.RULES[type(self.optimizer)]
        group_of = {id(p): at for at, group in enumerate(groups) for p in group["params"]}
        self.params, self.group_numbers = params, tuple(group_of[id(p)] for p in params)
        keys = [self.rule.buffers(group) for group in groups]
        self.states, self.is_new = [], []
        for p, at in zip(params, self.group_numbers):
            own = self.optimizer.state.get(p, {})
            missing = [key for key in keys[at] if own.get(key) is None]
            if missing:
                spare = self.unused.setdefault(id(p), {})
                spare |= {key: rules.initial(key, p, groups[at]) for key in missing if key not in spare}
                own = own | {key: spare[key] for key in missing}
            for key in keys[at] if not p.is_cpu else ():
                own[key] = own[key].to(p.device)
            self.states.append({key: own[key] for key in keys[at]})
            self.is_new.append(1.0 if missing else 0.0)  # momentum, for one, starts as the first gradient
        self.switches = self.read()
        return self.states

    def read(self) -> tuple[Any, ...]:
        """Write the groups' numbers where the graph reads them. Returns the settings that shape the graph itself."""
        values: list[float] = []
        switches = []
        for group in self.optimizer.param_groups:
            names = tuple([name for name in _NUMBERS if name in group and (group[name] or name not in _MAY_BE_OFF)])
            values += [*[float(group[name]) for name in names], *map(float, group.get("betas", (0, 0)))]
            switches.append((names, tuple(map(group.get, _SWITCHES))))
        self.numbers.set(values + self.is_new)
        return tuple(switches)

    def adopt(self, used: list[bool]) -> bool:
        """Give the optimizer the new state of the parameters that get gradients. Returns whether there was any."""
        each = zip(self.params, self.states, self.is_new, used)
        fresh = [(p, state) for p, state, is_new, is_used in each if is_new and is_used]
        for p, state in fresh:
            self.optimizer.state[p].update(state)
            del self.unused[id(p)]
        return bool(fresh)

    def trace(self, params: list[Tensor], grads: list[Any], states: Any, numbers: Tensor, applied: Tensor) -> None:
        """While tracing: the update, void unless `applied`."""
        values, groups = iter(numbers.unbind()), []
        for names, switches in self.switches:
            settings: dict[str, Any] = dict.fromkeys(_MAY_BE_OFF, 0) | dict(zip(_SWITCHES, switches))
            groups.append(settings | {name: next(values) for name in names} | {"betas": (next(values), next(values))})
        for p, grad, state, at, first in zip(params, grads, states, self.group_numbers, values):
            if grad is not None:
                new = dict(state)
                group = SimpleNamespace(**groups[at], first=first > 0, once=computed_once)
                value = self.rule.update(p, grad, new, group)
                for target, result in ((p, value), *((state[key], new[key]) for key in state)):
                    target.copy_(torch.where(applied, result, target))

"""An optimizer's update inside a graph, working on the optimizer's own state."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from canter.backends import direct
from canter.core import devices
from canter.core import switches as speedups
from canter.optim import rules
from canter.optim.joint import AnyOptimizer, members
from canter.optim.stepping import lie_alike
from canter.private.inductor import computed_once
from canter.private.optimizers import fused_kernel

_NUMBERS = ("lr", "momentum", "dampening", "weight_decay", "eps", "alpha", "rho", "lr_decay", "momentum_decay")
_MAY_BE_OFF = ("momentum", "dampening", "weight_decay")
_SWITCHES = ("nesterov", "maximize", "amsgrad", "centered", "decoupled_weight_decay", "rule", "etas", "step_sizes")


class Numbers:
    """Python numbers that a graph reads from a tensor, so that they can change with no new graph."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros(0, dtype=devices.widest(device), device=device)
        self.values: list[float] = []

    def set(self, values: list[float]) -> Tensor:
        if len(values) != len(self.values):
            self.tensor = self.tensor.new_empty(len(values))
            self.view = self.tensor.numpy() if self.tensor.is_cpu else None
        if values != self.values and self.view is not None:
            self.view[:] = values
        elif values != self.values:
            on_host = torch.tensor(values, dtype=torch.float64, device="cpu")
            self.tensor.copy_(devices.send(on_host, self.tensor.device, self.tensor.dtype))
        self.values = values
        return self.tensor


class GraphUpdate:
    """`prepare` before each graph is looked up, `adopt` once it may run, and `trace` as it is built."""

    def __init__(self, optimizer: AnyOptimizer, device: torch.device) -> None:
        self.optimizer, self.numbers = optimizer, Numbers(device)
        self.unused: dict[int, dict[str, Tensor]] = {}  # state for parameters that have had no gradient yet

    def prepare(self, params: list[Tensor]) -> list[dict[str, Tensor]]:
        """Look at the optimizer as it is now, and return the state of each parameter."""
        groups = self.optimizer.param_groups
        self.owners = [each for each in members(self.optimizer) for _ in each.param_groups]  # by group
        self.rules = tuple([rules.RULES[type(each)] for each in self.owners])
        group_of = {id(p): at for at, group in enumerate(groups) for p in group["params"]}
        self.params, self.group_numbers = params, tuple(group_of[id(p)] for p in params)
        keys = [rule.buffers(group) for rule, group in zip(self.rules, groups)]
        self.states, self.is_new = [], []
        for p, at in zip(params, self.group_numbers):
            own = self.owners[at].state.get(p, {})
            missing = [key for key in keys[at] if own.get(key) is None]
            if missing:
                spare = self.unused.setdefault(id(p), {})
                spare |= {key: rules.initial(key, p, groups[at]) for key in missing if key not in spare}
                own = own | {key: spare[key] for key in missing}
            for key in keys[at] if not p.is_cpu else ():  # the count of steps too
                own[key] = own[key].to(p.device)
            self.states.append({key: own[key] for key in keys[at]})
            self.is_new.append(1.0 if missing else 0.0)  # momentum, for one, starts as the first gradient
        self.switches = self.read()
        return self.states

    @property
    def key(self) -> tuple[Any, ...]:
        """What shapes a trace of the update, once it is prepared."""
        return self.rules, self.switches, self.group_numbers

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
        each = zip(self.params, self.group_numbers, self.states, self.is_new, used)
        fresh = [(p, at, state) for p, at, state, is_new, is_used in each if is_new and is_used]
        for p, at, state in fresh:
            self.owners[at].state[p].update(state)
            del self.unused[id(p)]
        return bool(fresh)

    def trace(self, params: list[Tensor], grads: list[Any], states: Any, numbers: Tensor, applied: Tensor) -> None:
        """While tracing: the update, void unless `applied`."""
        values, groups = iter(numbers.unbind()), []
        for names, switches in self.switches:
            settings: dict[str, Any] = dict.fromkeys(_MAY_BE_OFF, 0) | dict(zip(_SWITCHES, switches))
            groups.append(settings | {name: next(values) for name in names} | {"betas": (next(values), next(values))})
        to_fuse: dict[tuple[int, torch.dtype], list[Any]] = {}
        for p, grad, state, at, first in zip(params, grads, states, self.group_numbers, values):
            if grad is not None and self.rules[at].fused and self._can_fuse(p, grad, state, groups[at]):
                to_fuse.setdefault((at, p.dtype), []).append((p, grad, state))
            elif grad is not None:
                new = dict(state)
                group = SimpleNamespace(**groups[at], first=first > 0, once=computed_once)
                value = self.rules[at].update(p, grad, new, group)
                for target, result in ((p, value), *((state[key], new[key]) for key in state)):
                    direct.copy_if(applied, target, result)
        for (at, _), fused in to_fuse.items():
            _trace_fused(str(self.rules[at].fused), fused, groups[at], applied)

    def _can_fuse(self, p: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> bool:
        """A listing would make a pass over memory for each operation of the rule, where torch's kernel makes one."""
        tensors = [grad, *(tensor for key, tensor in state.items() if key != "step")]
        alike = all(tensor.dtype == p.dtype and lie_alike(p, tensor) for tensor in tensors)
        suits = direct.is_listed(p) and p.dtype in (torch.float32, torch.float64) and alike
        first_step_differs = rules.on(group["dampening"])
        return suits and not first_step_differs and speedups.is_on("fused optimizer")


def _trace_fused(kind: str, triples: list[Any], group: dict[str, Any], applied: Tensor) -> None:
    params, grads, states = map(list, zip(*triples))
    for state in states if "step" in states[0] else ():
        state["step"].add_(applied)
    names, keys = [name for name in _NUMBERS if isinstance(group.get(name), Tensor)], list(states[0])
    numbers = [applied, *group["betas"], *(group[name] for name in names)]
    switched_on = [name for name in _SWITCHES if group[name]]
    tensors = [state[key] for key in keys for state in states]
    _fused_update(kind, params, grads, tensors, keys, numbers, names, switched_on)


_ALL_OFF = dict.fromkeys(_MAY_BE_OFF, 0.0) | dict.fromkeys(_SWITCHES, False)


@direct.operation(
    "fused_update(str kind, Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] state, str[] keys, Tensor[] numbers, "
    "str[] names, str[] switched_on) -> ()"
)
def _fused_update(
    kind: str, params: Any, grads: Any, state: Any, keys: list[str], numbers: Any, names: Any, switched_on: Any
) -> None:
    """`state` has the tensors of each key in turn. `numbers` are the verdict, the betas, and those in `names`."""
    if numbers[0]:
        group = dict(_ALL_OFF, betas=numbers[1:3], **dict(zip(names, numbers[3:])), **dict.fromkeys(switched_on, True))
        count = len(params)
        fused_kernel(
            kind, params, grads, {key: state[at * count : (at + 1) * count] for at, key in enumerate(keys)}, group
        )

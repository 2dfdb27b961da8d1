"""A copy of tensors and optimizer state in memory, to undo a step with."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from canter.core import nested
from canter.core.tensors import local_part

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def unchanged(now: Tensor, before: Tensor) -> bool:
    """Floats are compared by their bits, so that a NaN equals itself."""
    if now.is_floating_point() and now.dtype == before.dtype:
        now, before = (tensor.detach().view(_BITS[now.element_size()]) for tensor in (now, before))
    return torch.equal(now, before)


class Snapshot:
    def __init__(self, tensors: Iterable[Tensor], optimizers: Iterable[Optimizer] = ()) -> None:
        self.optimizers = [
            (each, {p: _shallow(state) for p, state in each.state.items()}, [dict(g) for g in each.param_groups])
            for each in optimizers
        ]
        tensors = [*tensors, *nested.tensors([states for _, states, _ in self.optimizers])]
        dense = {id(t): t for t in tensors if not is_lazy(t) and t.layout == torch.strided}
        # `tensor.data = ...` gives a tensor other memory, so its memory is remembered as well as its values.
        self.memory = {key: (tensor, tensor.detach()) for key, tensor in dense.items()}
        self.values = {key: local_part(memory).clone() for key, (_, memory) in self.memory.items()}

    def before(self, tensor: Tensor) -> Tensor | None:
        return self.values.get(id(tensor))

    @torch.no_grad()
    def restore(self) -> None:
        for key, (tensor, memory) in self.memory.items():
            local = local_part(memory)
            if not unchanged(local, self.values[key]):  # some tensors cannot be written to, such as expanded ones
                local.copy_(self.values[key])
            if local is memory and (tensor.data_ptr(), tensor.shape) != (memory.data_ptr(), memory.shape):
                tensor.data = memory
        for optimizer, states, groups in self.optimizers:
            optimizer.state.clear()
            optimizer.state.update({p: _shallow(state) for p, state in states.items()})
            for group, settings in zip(optimizer.param_groups, groups):
                group.update(settings)


def _shallow(state: object) -> object:
    """New containers around the same tensors."""
    return nested.apply(lambda leaf: leaf, state)

"""Adds up gradients across processes, once a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from canter.core import devices
from canter.core.tensors import is_sharded
from canter.distributed.world import World

_ALONE = 1 << 21  # bytes from which a gradient travels by itself, as soon as backward has made it


class Reducer:
    """Large gradients go in a fixed order while backward runs. The rest go in one message with the step's counts."""

    def __init__(self, world: World, sharded: bool) -> None:
        self.world, self.sharded = world, sharded
        self.begin([])

    def begin(self, params: list[Tensor]) -> None:
        """Before a step that trains these."""
        self.params = [p for p in params if not is_sharded(p)] if self.sharded else params  # FSDP reduces its own
        self.large = [p for p in reversed(self.params) if p.nbytes >= _ALONE and p.is_contiguous()]
        self.small = [p for p in self.params if p.nbytes < _ALONE or not p.is_contiguous()]
        self.ready: set[int] = set()
        self.sent: list[Any] = []

    def deliver(self, param: Tensor) -> None:
        """`param.grad` is complete on this process."""
        self.ready.add(id(param))
        while len(self.sent) < len(self.large) and id(self.large[len(self.sent)]) in self.ready:
            p = self.large[len(self.sent)]
            p.grad = _dense(p)
            with self.world.talking():
                self.sent.append(dist.all_reduce(p.grad, async_op=True))

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Around a step's last eager backward."""
        handles = [p.register_post_accumulate_grad_hook(self.deliver) for p in self.large]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def finish(self, counts: list[Any]) -> list[Any]:
        """Leave the sum in each `.grad` (None where no process has one), and return the sums of `counts`."""
        used = [float(p.grad is not None) for p in self.params]
        for p in self.large:
            self.deliver(p)
        numbers = _as_vector([*counts, *used], self.world.device)
        wide = any(p.dtype == torch.float64 for p in self.small)
        flat = torch.cat([*(_dense(p).reshape(-1) for p in self.small), numbers if wide else numbers.float()])
        flat = self.world.add_up(flat)
        with self.world.talking():
            for work in self.sent:
                work.wait()
        *parts, numbers = flat.split([*(p.numel() for p in self.small), len(numbers)])
        for p, part in zip(self.small, parts):
            p.grad = part.view_as(p).to(p.dtype) if p.is_contiguous() else torch.empty_like(p).copy_(part.view(p.shape))
        totals = numbers.tolist()
        for p, users in zip(self.params, totals[len(counts) :]):
            if not users:
                p.grad = None
            elif self.sharded:  # a mean over the processes, as FSDP leaves
                p.grad = _dense(p) * (1 / self.world.size)
        return totals[: len(counts)]


def _as_vector(values: list[Any], device: torch.device) -> Tensor:
    """Some may be on the device already, and are not waited for."""
    plain = [0.0 if isinstance(value, Tensor) else float(value) for value in values]
    vector = devices.send(torch.tensor(plain, dtype=torch.float64, device="cpu"), device, devices.widest(device))
    for at, value in enumerate(values):
        if isinstance(value, Tensor):
            vector[at] = value
    return vector


def _dense(param: Tensor) -> Tensor:
    return torch.zeros_like(param) if param.grad is None else param.grad.to_dense()

"""The processes of a job. With one process, every method here is trivial."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from canter.core.errors import PeerError

T = TypeVar("T")
_LITTLE = 1 << 21  # bytes
_host_groups: dict[Any, Any] = {}  # by the default group


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that prints and writes."""
        return self.rank == 0

    def part(self, rows: int) -> tuple[int, int]:
        """Where this process's share of a batch starts and stops."""
        each, extra = divmod(rows, self.size)
        return self.rank * each + min(self.rank, extra), (self.rank + 1) * each + min(self.rank + 1, extra)

    @contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise PeerError(
                f"Process {self.rank} of {self.size} lost the others: one of them died or stopped answering. "
                "Start the job again to resume from its last save."
            ) from error

    def _everyones(self, flat: Tensor) -> Tensor:
        """A row for each process, in one round of messages. For little data that beats a ring's several rounds."""
        rows = flat.new_empty(self.size, len(flat))
        with self.talking():
            dist.all_to_all_single(rows, flat.expand_as(rows).contiguous(), group=_host_group())
        return rows

    def add_up(self, flat: Tensor) -> Tensor:
        if flat.is_cpu and flat.nbytes * self.size <= _LITTLE:
            return reduce(torch.add, self._everyones(flat))  # in one order, so that all processes round alike
        with self.talking():
            dist.all_reduce(flat)
        return flat

    def greatest(self, *values: int) -> list[int]:
        if self.size == 1:
            return list(values)
        return self._everyones(torch.tensor(values, dtype=torch.int64, device="cpu")).amax(0).tolist()

    def extremes(self, value: int) -> tuple[int, int]:
        negated, greatest = self.greatest(-value, value)
        return -negated, greatest

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order. Tensors in it should be on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            with self.talking():
                dist.all_gather_object(values, value, _host_group())
        return values

    def lead(self, work: Callable[[], T]) -> T:
        """Do `work` on the first process alone. All get its result, or its error."""
        if self.size == 1:
            return work()
        box: list[Any] = [None, None]
        if self.leads:
            try:
                box[0] = work()
            except Exception as error:
                box[1] = error
        with self.talking():
            dist.broadcast_object_list(box, 0, _host_group())
        if box[1] is not None:
            raise box[1]
        return box[0]

    def copy_from_leader(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            if is_lazy(tensor):  # all processes will make it from one seed
                continue
            packed = tensor.detach().contiguous()
            with self.talking():
                dist.broadcast(packed, 0)
            tensor.detach().copy_(packed)


def _host_group() -> Any:
    """For Python's objects and counts, which need not go through a GPU, nor wait for one. None is the default group."""
    default = dist.group.WORLD
    if "gloo" not in dist.get_backend() and default not in _host_groups:
        _host_groups[default] = dist.new_group(backend="gloo")
    return _host_groups.get(default)


def join(device: torch.device) -> World:
    """The process group that is already set up, or the one that torchrun's variables describe."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        if device.type != "cpu":
            torch.accelerator.set_device_index(device.index)
        timeout = timedelta(seconds=float(os.environ.get("CANTER_TIMEOUT", 600)))
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun keeps its store over restarts, and with it the addresses of the processes that died.
        store = dist.PrefixStore(f"canter/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return (
        World(device, dist.get_rank(), dist.get_world_size())
        if dist.is_available() and dist.is_initialized()
        else World(device)
    )

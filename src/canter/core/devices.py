"""What canter asks of a device, through `torch.accelerator`, so that CUDA and Apple's MPS share the code."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

CPU = torch.device("cpu")
_LITTLE_DATA = 1 << 28  # bytes that any device has room for
_without_float64: set[str] = set()


def pick(asked: str | torch.device, tensors: Iterable[Tensor]) -> torch.device:
    """`tensors` are the model's. It leaves the device that it is on only for one that is named."""
    homes = {tensor.device for tensor in tensors} - {CPU}
    if any(home.type == "meta" for home in homes):
        raise ValueError("The model is on the meta device, so it has no weights. Give it some, as to_empty does.")
    present = torch.accelerator.current_accelerator(check_available=True)
    if asked == "auto":  # MPS has no float64 and lacks some operations, so a model on the CPU may not run there
        asked = next(iter(homes)).type if homes else present if present and present.type != "mps" else CPU
    try:
        chosen = torch.device(asked)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'device must be "auto" or a torch device such as "cuda", but it is {asked!r}.') from error
    if chosen.type == "cpu":
        return CPU
    if present is None or chosen.type != present.type or (chosen.index or 0) >= torch.accelerator.device_count():
        others = f' and {torch.accelerator.device_count()} of "{present.type}"' if present else " alone"
        raise ValueError(f'device={asked!r} is not available: this torch has "cpu"{others}.')
    if chosen.index is None and len(homes) > 1:
        raise ValueError(
            f"The model lies on several devices ({', '.join(sorted(map(str, homes)))}), and a process trains on one. "
            "Name that one in device=, or split the model over processes with shard=True."
        )
    if chosen.index is None:
        chosen = homes.pop() if homes else torch.device(chosen.type, _own_index())
    try:
        torch.empty(1, dtype=torch.float64, device=chosen)
    except (TypeError, RuntimeError):
        _without_float64.add(chosen.type)
    return chosen


def _own_index() -> int:
    """The one that has been made current; or else, among several processes, that of this one's place on its machine."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    place = int(os.environ.get("LOCAL_RANK", rank))
    return torch.accelerator.current_device_index() or place % torch.accelerator.device_count()


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


def widest(device: torch.device) -> torch.dtype:
    """The type in which it adds up a batch's figures."""
    return torch.float32 if device.type in _without_float64 else torch.float64


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(widest(tensor.device))


def read(values: Iterable[Any]) -> list[Any]:
    """Scalars as Python numbers. The host waits for the device once for them all."""
    values = list(values)
    tensors = [value for value in values if isinstance(value, Tensor)]
    numbers = iter(torch.stack(tensors).tolist() if len(tensors) > 1 else [each.item() for each in tensors])
    return [next(numbers) if isinstance(value, Tensor) else value for value in values]


def pins_memory(device: torch.device) -> bool:
    """MPS shares the host's."""
    return device.type not in ("cpu", "mps")


def send(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """To the device, without waiting for the work that it has in hand. It travels in the smaller of the two types."""
    if not (tensor.is_cpu and tensor.layout == torch.strided and pins_memory(device)):
        return tensor.to(dtype).to(device)
    tensor = tensor.to(dtype) if dtype.itemsize < tensor.itemsize else tensor
    tensor = tensor.contiguous() if 0 in tensor.stride() else tensor  # an expanded tensor cannot be pinned
    return tensor.pin_memory().to(device, non_blocking=True).to(dtype)


def has_room_for(size: int, device: torch.device) -> bool:
    """Whether data of so many bytes may stay there: under a quarter of its memory, and half of what is free."""
    if size <= _LITTLE_DATA or not pins_memory(device):
        return size <= _LITTLE_DATA
    free, total = torch.accelerator.get_memory_info(device.index)
    return size < min(total / 4, free / 2)

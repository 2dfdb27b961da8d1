"""Facts about tensors and the modules that hold them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def has_lazy_layers(model: nn.Module) -> bool:
    """Whether it has a layer that makes its weights when it is first called."""
    return any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for two tensors that are one weight under two names."""
    local = local_part(tensor)
    if local.layout != torch.strided or not local.numel():
        return (id(tensor),)
    return local.data_ptr(), local.device, local.dtype, local.shape, local.stride()


def is_set(value: Any) -> bool:
    """Whether it is a tensor that has values, as a lazy layer's has not."""
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def split_like(whole: Tensor, like: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def running_statistics(model: nn.Module) -> list[Tensor]:
    """The running statistics of its norm layers."""
    return [b for name, b in model.named_buffers() if name.endswith(("running_mean", "running_var")) and is_set(b)]


def copy_buffers(buffers: Iterable[Tensor]) -> Callable[[], None]:
    """Returns a function that puts the buffers back as they are now."""
    copies = [(buffer, buffer.clone()) for buffer in buffers if is_set(buffer)]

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

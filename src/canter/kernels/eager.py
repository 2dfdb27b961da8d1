"""The one speed-up of an eager forward and backward: large matrix products through oneDNN, where that is faster."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from canter.core import switches
from canter.core.batches import MicroBatch
from canter.core.tensors import has_lazy_layers
from canter.kernels import processor, products
from canter.private.eager import ReplacedKernels


class _Here(threading.local):
    active = False  # our kernels serve canter's own passes; all other code gets torch's
    session: ExitStack | None = None
    installed = False  # in this session


_here = _Here()


def _mm(a: Tensor, b: Tensor) -> Any:
    return products.onednn(a, b) if _here.active and products.suits(a, b) else NotImplemented


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    fits = _here.active and beta == alpha == 1 and bias.shape == b.shape[1:] and bias.dtype == b.dtype
    return products.onednn(a, b, bias) if fits and products.suits(a, b) else NotImplemented


KERNELS: dict[Any, Any] = {"mm": _mm, "addmm": _addmm}
_replaced = ReplacedKernels(KERNELS)


@cache
def _work_here() -> bool:
    """They rest on torch's private interface, so they are tried once before they are used."""
    a = torch.arange(64.0, dtype=torch.float32, device="cpu").view(8, 8)
    try:
        with _replaced.installed():
            return torch.equal(products.onednn(a, a), a @ a)
    except (AttributeError, RuntimeError, TypeError):
        return False


@contextmanager
def session() -> Iterator[None]:
    """Around many passes. The first that wants our kernels puts them in, and torch's are put back at the end."""
    before = _here.session, _here.installed
    try:
        with ExitStack() as stack:
            _here.session, _here.installed = stack, False
            yield
    finally:
        _here.session, _here.installed = before


class FastProducts:
    """`with products.on(micro_batch):` around each pass, inside a `session()`. The layers and the rows decide."""

    def __init__(self, model: nn.Module, device: torch.device, allowed: bool) -> None:
        allowed = allowed and device.type == "cpu" and processor.ONEDNN_PAYS and switches.is_on("eager oneDNN products")
        self.model, self.wanted = model, False
        self.layer_size: int | None = None if allowed else 0  # the mean of its linear layers, once all are made

    def on(self, micro_batch: MicroBatch) -> "FastProducts":
        if self.layer_size is None and not has_lazy_layers(self.model):
            sizes = [
                each.in_features * each.out_features for each in self.model.modules() if isinstance(each, nn.Linear)
            ]
            self.layer_size = sum(sizes) // max(1, len(sizes))
        if self.layer_size:  # each product then takes a detour through Python, which only large ones repay
            self.wanted = micro_batch.rows * self.layer_size >= products.LARGE and _work_here()
        return self

    def __enter__(self) -> None:
        if self.wanted and not _here.installed and _here.session is not None:
            _here.session.enter_context(_replaced.installed())
            _here.installed = True
        _here.active = self.wanted

    def __exit__(self, *error: Any) -> None:
        _here.active = False

"""The one speed-up of an eager forward and backward: large matrix products through oneDNN, where that is faster."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from canter.compiled import private
from canter.rewrites import processor, products


class _Here(threading.local):
    active = False  # our kernels serve canter's own passes; all other code gets torch's


_here = _Here()


def _mm(a: Tensor, b: Tensor) -> Any:
    return products.onednn(a, b) if _here.active and products.suits(a, b) else NotImplemented


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    fits = _here.active and beta == alpha == 1 and bias.shape == b.shape[1:] and bias.dtype == b.dtype
    return products.onednn(a, b, bias) if fits and products.suits(a, b) else NotImplemented


_KERNELS = private.Kernels({"mm": _mm, "addmm": _addmm})


@cache
def _work_here() -> bool:
    """They rest on torch's private interface, so they are tried once before they are used."""
    a = torch.arange(64.0, dtype=torch.float32, device="cpu").view(8, 8)
    try:
        with _KERNELS.installed():
            return torch.equal(products.onednn(a, a), a @ a)
    except (AttributeError, RuntimeError, TypeError):
        return False


class FastProducts:
    """`with fast.on(rows):` around each pass, inside one `session()`. The model's layers and the rows decide."""

    def __init__(self, model: nn.Module, device: torch.device, allowed: bool) -> None:
        self.model, self.allowed = model, allowed and device.type == "cpu"
        self.wanted, self.installed, self.usual_size = False, False, 0

    @contextmanager
    def session(self) -> Iterator[None]:
        layers = self.model.modules() if self.allowed and processor.ONEDNN_PAYS else ()
        sizes = [layer.in_features * layer.out_features for layer in layers if isinstance(layer, nn.Linear)]
        self.usual_size, self.installed = sum(sizes) // max(1, len(sizes)), False
        with ExitStack() as self.stack:
            yield

    def on(self, rows: int) -> "FastProducts":
        # Each product then takes a detour through Python, which only large ones repay.
        self.wanted = rows * self.usual_size >= products.LARGE and _work_here()
        return self

    def __enter__(self) -> None:
        if self.wanted and not self.installed:
            self.stack.enter_context(_KERNELS.installed())
            self.installed = True
        _here.active = self.wanted

    def __exit__(self, *error: Any) -> None:
        _here.active = False

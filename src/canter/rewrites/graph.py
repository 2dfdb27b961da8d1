"""The rewrites that apply while a step is traced into a graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from canter.compiled import private
from canter.rewrites import pooling, products
from canter.rewrites.bounds import Bounds
from canter.rewrites.dropout import Masks
from canter.rewrites.layout import Layouts

aten = torch.ops.aten
_POOLING = {F.max_pool2d: pooling.max_pool2d, F.max_pool1d: pooling.max_pool1d}


class Rewrites(private.DispatchMode):
    """A rewrite returns NotImplemented where its rule does not hold, and the operation stays."""

    def __init__(self, device: torch.device, layouts: bool = True) -> None:
        super().__init__()
        masks, on_cpu = Masks(), device.type == "cpu"
        self.bounds = Bounds()
        self.guards = on_cpu
        self.layouts = Layouts(layouts, _POOLING if layouts and on_cpu else None)
        self.table: dict[Any, Any] = {
            aten.mm.default: products.mm,
            aten.addmm.default: products.addmm,
            aten.bernoulli_.float: masks.bernoulli_,
            aten.native_dropout.default: masks.native_dropout,
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self.table and (result := self.table[func](*args, **kwargs)) is not NotImplemented:
            return result
        return func(*(self.bounds.guard(func, args) if self.guards else args), **kwargs)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self, self.layouts:
            yield

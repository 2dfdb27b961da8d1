"""The rewrites that apply while a step is traced into a graph."""

from typing import Any

import torch
import torch.nn.functional as F

from canter.compiled import private
from canter.rewrites import pooling, products
from canter.rewrites.bounds import Bounds
from canter.rewrites.dropout import Masks
from canter.rewrites.layout import IN_A_GRAPH, Layouts
from canter.rewrites.sums import Checksums

aten = torch.ops.aten
_POOLING = {F.max_pool2d: pooling.max_pool2d, F.max_pool1d: pooling.max_pool1d}


class Rewrites(private.DispatchMode):
    """A rewrite returns NotImplemented where its rule does not hold, and the operation stays."""

    def __init__(self, device: torch.device, layouts: bool = True) -> None:
        super().__init__()
        masks, on_cpu = Masks(), device.type == "cpu"
        self.bounds, self.checksums = Bounds(), Checksums()
        self.guards = on_cpu
        self.layouts = Layouts(layouts, IN_A_GRAPH, _POOLING if on_cpu else None)
        self.table: dict[Any, Any] = {
            aten.mm.default: products.mm,
            aten.addmm.default: products.addmm,
            aten.bernoulli_.float: masks.bernoulli_,
            aten.native_dropout.default: masks.native_dropout,
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = self.table[func](*args, **kwargs) if func in self.table else NotImplemented
        if result is NotImplemented:
            result = func(*(self.bounds.guard(func, args) if self.guards else args), **kwargs)
        if func is aten.mm.default:
            self.checksums.note(result, *args)
        if func is aten.convolution_backward.default and result[1] is not None and args[2].is_contiguous():
            # Stored in the weight's layout, its gradient does not slow the update down with strided reads.
            result = (result[0], private.computed_once(result[1].contiguous()), result[2])
        return result

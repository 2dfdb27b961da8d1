"""The rewrites that apply while a step is traced into a graph."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.compiled import private
from canter.rewrites import norm, patches, products, stock
from canter.rewrites.bounds import Bounds
from canter.rewrites.draws import Draws, is_draw
from canter.rewrites.layout import Layouts
from canter.rewrites.pooling import Pools
from canter.rewrites.sums import Checksums

aten = torch.ops.aten


def _transposes(x: Tensor, copy: Tensor) -> bool:
    strides = [private.size_hint(tensor.stride(-1)) for tensor in (x, copy) if x.dim() > 2]
    return x.is_cpu and bool(strides) and strides[0] > strides[1] == 1 and copy.is_contiguous()


class Rewrites(private.DispatchMode):
    """A rewrite returns NotImplemented where its rule does not hold, and the operation stays."""

    def __init__(self, device: torch.device, layouts: bool = True) -> None:
        super().__init__()
        pools, on_cpu = Pools(), device.type == "cpu"
        self.bounds, self.checksums, self.draws = Bounds(), Checksums(), Draws()
        self.guards = on_cpu
        layers = {F.max_pool2d: pools.max_pool2d, F.max_pool1d: pools.max_pool1d, F.interpolate: stock.interpolate}
        after = {F.group_norm: norm.group}
        self.layouts = Layouts(layouts, layers, after) if on_cpu else Layouts(layouts, {}, {})
        self.table: dict[Any, Any] = stock.REWRITES | {
            aten.mm.default: products.mm,
            aten.addmm.default: products.addmm,
            aten.convolution.default: patches.forward,
            aten.convolution_backward.default: patches.backward,
            aten.native_batch_norm.default: norm.forward,
            private.TRACED_BATCH_NORM: norm.forward,
            aten.native_batch_norm_backward.default: norm.backward,
            aten.threshold_backward.default: pools.threshold_backward,
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_draw(func, args):
            return self.draws.trace(func, args, kwargs)
        result: Any = self.table[func](*args, **kwargs) if func in self.table else NotImplemented
        if result is NotImplemented:
            result = func(*(self.bounds.guard(func, args) if self.guards else args), **kwargs)
        if func is aten.mm.default:
            self.checksums.note(result, *args)
        if func is aten.convolution_backward.default and result[1] is not None and args[2].is_contiguous():
            # Stored in the weight's layout, its gradient does not slow the update down with strided reads.
            result = (result[0], private.computed_once(result[1].contiguous()), result[2])
        if func is aten.clone.default and _transposes(args[0], result):
            result = private.computed_once(result)  # a transposition is vectorised only until it is flattened
        return result

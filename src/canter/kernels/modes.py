"""Applies the rewrites of the registry while a step is traced."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from canter.core.errors import call_user
from canter.kernels import registry
from canter.kernels.bounds import Bounds
from canter.kernels.channels_last import ChannelsLast
from canter.kernels.draws import is_draw
from canter.private import tracing
from canter.private.dispatch import DispatchMode


class Rewrites(DispatchMode):
    """Enter it around forward and backward, and its `functions` around forward alone."""

    def __init__(self, device: torch.device, changes_layouts: bool = True) -> None:
        super().__init__()
        on_cpu = device.type == "cpu"
        self.clamps_indices = on_cpu and tracing.is_native()  # torch's own kernels can raise
        state = registry.TraceState(ChannelsLast(changes_layouts))
        self.layouts, self.checksums, self.draws, self.bounds = state.layouts, state.checksums, state.draws, Bounds()
        self.operations = registry.table("operation", state, on_cpu)
        self.results = registry.table("result", state, on_cpu)
        self.functions = _Functions(registry.table("function", state, on_cpu), self.layouts)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = registry.first_that_holds(self.operations.get(func, ()), *args, **kwargs)
        if result is NotImplemented and is_draw(func, args):
            return self.draws.record(func, args, kwargs)
        if result is NotImplemented:
            result = call_user(func, *(self.bounds.guard(func, args) if self.clamps_indices else args), **kwargs)
        for follow in self.results.get(func, ()):
            result = follow(result, *args)
        return result


class _Functions(TorchFunctionMode):
    def __init__(self, table: dict[Any, Any], layouts: ChannelsLast) -> None:
        super().__init__()
        self.table, self.layouts = table, layouts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = registry.first_that_holds(self.table.get(func, ()), *args, **kwargs) if args else NotImplemented
        return self.layouts.call(func, args, kwargs) if result is NotImplemented else result

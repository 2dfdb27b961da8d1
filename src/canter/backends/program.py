"""A function of tensors, traced and built for one tier."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from canter.backends.listing import Listing
from canter.core.errors import BuildFailed, CompileError
from canter.private import inductor
from canter.private.fx import Trace


class Program:
    """Runs one graph of `trace`. The first `kept` inputs stay where they are from call to call, as weights do."""

    def __init__(self, trace: Trace, kept: int, graph: fx.GraphModule | None = None, as_listing: bool = False) -> None:
        """`graph` is a part of the trace's, if not all of it. `as_listing`: even if it was traced for Inductor."""
        graph = trace.graph if graph is None else graph
        self.trace = trace
        self.bind: Callable[..., Callable[..., Any]]  # given the kept tensors, it returns a function of the rest
        try:
            if trace.native and not as_listing:
                with trace.compiling():
                    self.bind = partial(partial, inductor.build(graph, _stand_ins(graph, trace)))
                self.scratch: list[Tensor] = graph.meta.get("scratch", [])
            else:
                listing = Listing(graph, kept)
                self.bind, self.scratch = listing.bind, listing.scratch
        except CompileError:
            raise
        except Exception as error:
            raise BuildFailed from error
        trace.settle()

    def spoil_scratch(self) -> None:
        """Nothing in it may matter from one call to the next. All bits set is NaN, or -1."""
        for tensor in self.scratch:
            tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(255)


def _stand_ins(graph: fx.GraphModule, trace: Trace) -> list[Any]:
    if graph is trace.graph:
        return trace.stand_ins
    return [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]

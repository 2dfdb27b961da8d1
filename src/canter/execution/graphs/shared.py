"""The graphs and programs of the models that this process has met lately, for any trainer to use.

Dynamo's guards and the programs' keys decide what is reused, so a trainer gets just what it would have built itself.
Nothing here refers to a model, an optimizer or data.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from canter.backends.program import Program
from canter.core import switches
from canter.execution.graphs.capture import Capture

_MOST_MODELS = 8
_MOST_GRAPHS = 32  # of one model. Dynamo's own limit is twice this, which leaves each fit room for its own


class Shared:
    """Of one kind of model."""

    def __init__(self) -> None:
        self.captures: dict[Hashable, Capture] = {}
        self.programs: dict[Hashable, Program] = {}

    def capture(self, fn: Callable[..., Any], name: str, varying: list[list[int]]) -> Capture:
        """Each set of sizes that vary has its own, since a graph for any size would also answer for a single one."""
        key = fn, name, tuple(map(tuple, varying))
        if key not in self.captures:
            self.captures[key] = Capture(fn)
        return self.captures[key]

    @property
    def is_full(self) -> bool:
        graphs = [capture.backend.graphs for capture in self.captures.values()]
        return max(graphs, default=0) > _MOST_GRAPHS or len(self.programs) > 2 * _MOST_GRAPHS


_lock = threading.Lock()
_recent: OrderedDict[Hashable, Shared] = OrderedDict()


def of(model: nn.Module) -> Shared:
    """A program keeps its temporaries, so threads do not share one."""
    layers = tuple(type(module).__qualname__ for module in model.modules())
    sizes = tuple(p.shape for p in model.parameters() if not nn.parameter.is_lazy(p))
    key = layers, sizes, threading.get_ident(), switches.those_off()
    with _lock:
        found = _recent.pop(key, None)
        _recent[key] = found = Shared() if found is None or found.is_full else found
        while len(_recent) > _MOST_MODELS:
            _recent.popitem(last=False)
    return found


def forget() -> None:
    with _lock:
        _recent.clear()

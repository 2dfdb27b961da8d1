"""Speed without a compiler. The first pass is plain and is surveyed; later ones use the rewrites that it calls for."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from canter import nested
from canter.compiled import private
from canter.rewrites import dropout, gru, keeping, products
from canter.rewrites.layout import EAGERLY, Layouts

T = TypeVar("T")
aten = torch.ops.aten
_DETOUR = 1 << 20  # what each product's call through Python costs, in multiplications that oneDNN would speed up
_RECURRENT: dict[Any, Any] = {torch.gru: gru.gru}
_CALLS = 15  # in a usual pass, for each parameter


@dataclass
class Cost:
    """What one forward and backward is made of."""

    calls: int = 0
    bytes: int = 0  # read and written by all but products and library layers, which compiling does not speed up
    kernels: bool = False  # it has products or masks large enough for our kernels
    layouts: bool = False
    small: bool = True  # every operation is over before a second thread could help


class _Survey(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.cost, self.foreign, self.gain = Cost(), False, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.cost.calls += 1
        self.foreign |= func.namespace not in ("aten", "canter", "profiler")  # an extension may assume a layout
        if func in (aten.mm.default, aten.addmm.default):
            a, b = args[-2:]
            self.gain += (a.numel() * b.shape[1] - products.LARGE if products.suits(a, b) else 0) - _DETOUR
        elif func is aten.bernoulli_.float:
            self.cost.kernels |= args[0].is_cpu and args[0].numel() >= dropout.LARGE
        if not getattr(func, "is_view", True):
            layer = any(word in func.name() for word in ("convolution", "rnn", "attention"))
            heavy = layer or "mm" in func.name() or "embedding" in func.name()
            given, made = nested.tensors(args), nested.tensors(result)
            moved = [] if "rnn" in func.name() else made if heavy else given + made
            self.cost.bytes += sum(t.numel() * t.element_size() for t in moved)
            largest = max((t.numel() for t in given + made), default=0)
            terms = min(*given[-2].shape, given[-1].shape[-1]) if func.name().endswith("mm") and given[-1].dim() else 1
            self.cost.small &= not layer and largest * terms <= private.SMALL
        return result


class _Here(threading.local):
    active = False  # our kernels serve canter's own passes; all other code gets torch's


_here = _Here()


def _mm(a: Tensor, b: Tensor) -> Any:
    return products.onednn(a, b) if _here.active and products.suits(a, b) else NotImplemented


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    fits = _here.active and beta == alpha == 1 and bias.shape == b.shape[1:] and bias.dtype == b.dtype
    return products.onednn(a, b, bias) if fits and products.suits(a, b) else NotImplemented


def _bernoulli_(x: Tensor, p: float = 0.5, *, generator: Any = None) -> Any:
    fits = _here.active and generator is None and 0 < p < 1 and x.numel() >= dropout.LARGE
    return dropout.fill(x, p) if fits else NotImplemented


_KERNELS = private.Kernels({"mm": _mm, "addmm": _addmm, "bernoulli_.float": _bernoulli_})


class Tuning:
    """A context around each pass, inside one `session()`."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self.off = any(map(private.is_compiled, model.modules()))  # the user's own compiler must not meet our modes
        self.recurs = any(isinstance(module, nn.GRU) for module in model.modules()) and not self.off
        self.cost: Cost | None = None
        self.surveyed: Callable[..., None] = lambda cost: None
        self.holding = False
        self.watchers: tuple[_Survey | None, Layouts | None] = None, None

    @contextmanager
    def session(self) -> Iterator[None]:
        with ExitStack() as self.stack:
            self.holding = False
            yield

    def on_few_threads(self, work: Callable[..., T], *args: Any) -> T:
        """Call `work`, on one thread if the pass is small."""
        if self.cost is None or not self.cost.small or self.device.type != "cpu":
            return work(*args)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return work(*args)
        finally:
            torch.set_num_threads(threads)

    def __enter__(self) -> None:
        cost = self.cost
        if cost is not None and not (cost.kernels or cost.layouts or self.recurs):
            return
        if cost is None and self.off:
            self.cost = Cost(small=False)
        elif cost is None:
            self.watchers = _Survey(), Layouts(False, 1)
        elif cost.layouts:  # small convolutions too, since operations on a mix of layouts are slow
            self.watchers = None, Layouts(True, 1, _RECURRENT, False, keeping.REWRITES)
        elif self.recurs:
            self.watchers = None, Layouts(True, math.inf, _RECURRENT, False)
        if cost is not None and (cost.kernels or self.recurs):
            if not self.holding:
                self.stack.enter_context(_KERNELS.installed())
                self.holding = True
            _here.active = True
        for mode in self.watchers:
            if mode is not None:
                mode.__enter__()

    def __exit__(self, kind: Any, *error: Any) -> None:
        _here.active = False
        survey, layouts = self.watchers
        for mode in (layouts, survey):
            if mode is not None:
                mode.__exit__(kind, *error)
        if survey is not None and layouts is not None and kind is None:
            self.cost = survey.cost
            if self.recurs:  # the calls in torch's loop over time are neither compiled nor made again
                self.cost.calls = min(self.cost.calls, _CALLS * len(list(self.model.parameters())))
            self.cost.kernels |= survey.gain > 0
            safe = layouts.safe() and not survey.foreign and self.device.type == "cpu"
            self.cost.layouts = safe and layouts.largest >= EAGERLY
            self.surveyed(self.cost)
        self.watchers = None, None

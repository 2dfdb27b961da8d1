"""Matrix products: through oneDNN where that beats the BLAS, and as plain arithmetic where they are tiny."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from canter.compiled import private

LARGE = 1 << 21  # multiplications from which oneDNN's set-up is repaid
_TINY = 1 << 17


@cache
def onednn_is_faster() -> bool:
    """torch's BLAS on x86 is Intel's, which uses only half the vector width of other makers' processors."""
    cpu = torch.cpu.get_capabilities()
    ready = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
    return ready and bool(cpu.get("avx512_f")) and "intel" not in str(cpu.get("cpu_name", "intel")).lower()


def suits(a: Tensor, b: Tensor, least: int = LARGE) -> bool:
    if a.dim() != 2 or b.dim() != 2 or not (a.is_cpu and a.dtype == b.dtype == torch.float32):
        return False
    rows, inner, other, columns = map(private.size_hint, (*a.shape, *b.shape))
    return inner == other and rows * inner * columns >= least and min(rows, inner, columns) >= 8 and onednn_is_faster()


def _dense(b: Tensor) -> Tensor:
    """`b` as oneDNN's weight, which may lie either way round."""
    return b.t() if b.is_contiguous() else b.t().contiguous()


def onednn(a: Tensor, b: Tensor, bias: Tensor | None = None, linear: Any = private.onednn_linear) -> Tensor:
    return linear(a.contiguous(), _dense(b), None if bias is None else bias.contiguous())


def repeated(like: Tensor, b: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """a ↦ a @ b + bias, for many dense `a` like this one. oneDNN then packs `b` only once."""
    if not suits(like, b, LARGE // 2):
        return lambda a: a @ b if bias is None else torch.addmm(bias, a, b)
    return partial(private.onednn_linear, weight=private.onednn_packed(b.t().contiguous(), len(like)), bias=bias)


# Inductor cannot place oneDNN's own operation in a training graph, but it can call one of ours.
_library = torch.library.Library("canter", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", private.onednn_linear, "CPU")
_library.impl("linear", lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]), "Meta")


def mm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    """In a graph. A product with one row or one term, or a tiny one, fuses with its neighbours as multiply-and-sum."""
    rows, inner, columns = map(private.size_hint, (*a.shape, b.shape[1]))
    if a.dtype in (torch.float32, torch.float64) and (1 in (rows, inner) or rows * inner * columns <= _TINY):
        result = (a[:, :, None] * b[None]).sum(1)
        return result if bias is None else result + bias
    if not suits(a, b):
        return NotImplemented
    if bias is None or bias.shape == (columns,):
        return onednn(a, b, bias, torch.ops.canter.linear)
    return onednn(a, b, None, torch.ops.canter.linear) + bias


def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    return mm(a, b, bias) if beta == alpha == 1 else NotImplemented

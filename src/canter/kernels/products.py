"""Matrix products: through oneDNN where that beats the BLAS, and as plain arithmetic where they are small."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.kernels import processor, tiles
from canter.private.eager import onednn_linear
from canter.private.inductor import computed_once
from canter.private.tracing import size_hint

LARGE = 1 << 22  # multiplications from which oneDNN's set-up is repaid
_TINY, _SMALL = 1 << 17, 1 << 24
_LONG = 1024  # with a longer side, the operands of a small product begin to leave the cache


def suits(a: Tensor, b: Tensor, least: int = LARGE) -> bool:
    if a.dim() != 2 or b.dim() != 2 or not (a.is_cpu and a.dtype == b.dtype == torch.float32):
        return False
    rows, inner, other, columns = map(size_hint, (*a.shape, *b.shape))
    large = rows * inner * columns >= least and min(rows, inner, columns) >= 8
    return inner == other and large and processor.ONEDNN_PAYS


def _dense(b: Tensor) -> Tensor:
    """`b` as oneDNN's weight, which may lie either way round."""
    return b.t() if b.is_contiguous() else b.t().contiguous()


def _by_rows(x: Tensor) -> Tensor:
    """`x.contiguous()`. Shuffling one pixel's channels is a transposition, and three times as fast as torch's copy."""
    if x.is_contiguous() or not x.t().is_contiguous():
        return x.contiguous()
    return torch.channel_shuffle(x.t().view(1, 1, 1, -1).permute(0, 3, 1, 2), x.shape[1]).view(x.shape)


def _moved(a: Tensor, b: Tensor) -> float:
    """The cost in copied elements of what comes before oneDNN's product: it packs `b`, and takes only a dense `a`."""
    return size_hint(b.numel()) / 4 + (not a.is_contiguous()) * size_hint(a.numel())


def onednn(a: Tensor, b: Tensor, bias: Tensor | None = None, traced: bool = False) -> Tensor:
    """Turned round, if transposing the result is less work than preparing the operands."""
    linear: Any = torch.ops.canter.linear if traced else onednn_linear
    by_rows: Any = Tensor.contiguous if traced else _by_rows
    if _moved(a, b) <= _moved(b.t(), a.t()) + 2 * size_hint(a.shape[0] * b.shape[1]):
        return linear(by_rows(a), _dense(b), None if bias is None else bias.contiguous())
    result = by_rows(linear(by_rows(b.t()), _dense(a.t()), None).t())
    result = computed_once(result) if traced else result
    return result if bias is None else result + bias


def repeated(like: Tensor, b: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """total += a @ b, for many dense `a` like this one. With `b` laid out by rows, it need not be packed each time."""
    b = b.contiguous()
    if not suits(like, b, LARGE // 4):
        return lambda total, a: total.addmm_(a, b)
    return lambda total, a: total.add_(onednn_linear(a, b.t(), None))


# Inductor cannot place oneDNN's own operation in a training graph, but it can call one of ours.
_library = torch.library.Library("canter", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", onednn_linear, "CPU")
_library.impl("linear", lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]), "Meta")


def _is_plain(a: Tensor, b: Tensor) -> bool:
    """With one row or one term, or in a tiny product, a library has nothing to gain by reusing what it loads."""
    rows, inner, columns = map(size_hint, (*a.shape, b.shape[1]))
    return a.is_floating_point() and (1 in (rows, inner) or rows * inner * columns <= _TINY)


def _is_small(a: Tensor, b: Tensor) -> bool:
    sizes = (*a.shape, b.shape[1])
    if not (all(isinstance(size, int) for size in sizes) and a.is_cpu and a.dtype == torch.float32):
        return False
    # Rows that lie a large power of two apart compete for the same few places in the cache.
    clashes = b.shape[1] % 256 == 0 and b.numel() >= 1 << 18 and a.shape[0] > 16
    return math.prod(sizes) <= (_SMALL if max(sizes) <= _LONG else _SMALL // 4) and not clashes and processor.TILES_PAY


def fused(a: Tensor, b: Tensor) -> Tensor:
    if not _is_plain(a, b):
        return tiles.oriented(a, b)
    exact = torch.promote_types(a.dtype, torch.float32)
    return (a.to(exact)[:, :, None] * b.to(exact)).sum(1).to(a.dtype)


def _fused_if(rule: Callable[[Tensor, Tensor], bool], a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    if not rule(a, b):
        return NotImplemented
    return fused(a, b) if bias is None else fused(a, b) + bias


def _tiles_beat_the_blas(a: Tensor, b: Tensor) -> bool:
    """They do only where it leaves half of each vector unused, as oneDNN does."""
    return processor.ONEDNN_PAYS and _is_small(a, b) and not _is_plain(a, b)


plain_mm, tiled_mm = partial(_fused_if, _is_plain), partial(_fused_if, _tiles_beat_the_blas)


def onednn_mm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    if not suits(a, b):
        return NotImplemented
    if bias is None or bias.shape == b.shape[1:]:
        return onednn(a, b, bias, traced=True)
    return onednn(a, b, traced=True) + bias


def stored_mm(a: Tensor, b: Tensor) -> Tensor:
    """Inductor would fold a later sum, such as a momentum's, into the product, which costs a copy of the whole term."""
    return computed_once(torch.mm(a, b))


def as_table(mm: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    """`mm(a, b, bias)` for both of ATen's products."""

    def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
        return mm(a, b, bias) if beta == alpha == 1 else NotImplemented

    return {torch.ops.aten.mm.default: mm, torch.ops.aten.addmm.default: addmm}

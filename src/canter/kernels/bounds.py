"""An index out of range inside a parallel CPU kernel would abort the process.

So a graph clamps its indices and notes whether it had to. If so the step fails, and is run again eagerly to
raise PyTorch's own error.
"""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_ALONG_DIM = (
    aten.gather.default, aten.index_select.default, aten.index_add.default, aten.scatter.value, aten.scatter.src,
    aten.scatter_.value, aten.scatter_.src, aten.scatter_add.default, aten.scatter_add_.default,
)  # fmt: skip
_BY_LIST = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_LOSSES = {
    aten.nll_loss_forward.default: 0, aten.nll_loss2d_forward.default: 0,
    aten.nll_loss_backward.default: 1, aten.nll_loss2d_backward.default: 1,
}  # fmt: skip


class Bounds:
    def __init__(self) -> None:
        self.strays: list[Tensor] = []

    def _clamped(self, index: Tensor, least: Any, size: Any, ignored: int | None = None) -> Tensor:
        inside = index.clamp(least, size - 1)
        inside = inside if ignored is None else torch.where(index == ignored, index, inside)
        self.strays.append((inside != index).any())
        return inside

    def guard(self, func: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """The operation's arguments, with any indices made safe."""
        args = list(given)
        if func is aten.embedding.default:
            args[1] = self._clamped(args[1], 0, args[0].shape[0])
        elif func is aten.embedding_dense_backward.default:
            args[1] = self._clamped(args[1], 0, args[2])
        elif func in _ALONG_DIM and args[0].dim():
            args[2] = self._clamped(args[2], 0, args[0].shape[args[1]])
        elif func in _BY_LIST and all(i is None or i.dtype in (torch.int64, torch.int32) for i in args[1]):
            args[1] = [i if i is None else self._clamped(i, -n, n) for i, n in zip(args[1], args[0].shape)]
        elif func in _LOSSES:
            scores, at = args[_LOSSES[func]], _LOSSES[func] + 1
            args[at] = self._clamped(args[at], 0, scores.shape[min(1, scores.dim() - 1)], ignored=args[at + 3])
        return tuple(args)

    def poison(self, total: Tensor) -> Tensor:
        """`total`, or NaN if an index strayed."""
        for stray in self.strays:
            total = torch.where(stray, torch.nan, total)
        return total

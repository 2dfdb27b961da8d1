"""The gradient of a large embedding table, of which a batch touches few rows.

Those rows are summed in a small table, and the whole gradient is a lookup in that. The compiler fuses the lookup into
the update, so the zeros are never written, nor read again to check that they are finite.
"""

from typing import Any

import torch
from torch import Tensor

from canter.kernels.checksums import Checksums
from canter.private.inductor import computed_once
from canter.private.tracing import size_hint

aten = torch.ops.aten
_LARGE = 1 << 18  # elements


def table(checksums: Checksums) -> dict[Any, Any]:
    def backward(grad: Tensor, ids: Tensor, words: int, padding: int, by_frequency: bool) -> Any:
        if by_frequency or words * grad.shape[-1] < _LARGE or words < 4 * size_hint(ids.numel()):
            return NotImplemented
        ids, count = ids.flatten().long().clamp(0, words - 1), ids.numel()  # the forward has noted any that strayed
        # Each word's slot is the first place at which it occurs. The slot after the last stays zero.
        slots = ids.new_full((words,), count).scatter_reduce(0, ids, torch.arange(count, device=ids.device), "amin")
        rows = torch.where((ids != padding)[:, None], grad.reshape(count, -1), 0)
        sums = computed_once(aten.embedding_dense_backward(rows, slots[ids], count + 1, -1, False))
        return checksums.note_bounded(sums[slots], sums)

    return {aten.embedding_dense_backward.default: backward}

"""Dropout masks. torch's CPU generator draws them one number at a time, which can take half of a step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.compiled import private

LARGE = 1 << 12


def _shifted(x: Tensor, bits: int) -> Tensor:
    return x ^ ((x >> bits) & ((1 << (32 - bits)) - 1))


def random_bits(counter: Tensor, keys: Tensor) -> Tensor:
    """32 bits for each int32 counter: multiply-xorshift rounds, with a key before the first and before the last two."""
    x = _shifted(counter ^ keys[0], 16) * 0x21F0AAAD
    x = (_shifted(x, 15) ^ keys[1]) * 0x735A2D97
    return _shifted(_shifted(x, 15) * 0x2C1B3C6D, 16)


class Masks:
    """In a graph, a mask is a hash of each element's position, which fuses into the kernel that uses it."""

    def __init__(self) -> None:
        self.keys: Tensor | None = None
        self.drawn = 0

    def _mask(self, like: Tensor, keep: float) -> Tensor:
        if self.keys is None:  # the graph's one draw from torch's generator
            self.keys = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=like.device)
        self.drawn += 1
        salts = torch.arange(2 * self.drawn, 2 * self.drawn + 2, dtype=torch.int32, device=like.device)
        keys = private.computed_once(random_bits(salts, self.keys))
        order = sorted(range(like.dim()), key=lambda dim: -private.size_hint(like.stride(dim)))
        counter = torch.arange(like.numel(), dtype=torch.int32, device=like.device).view([like.shape[d] for d in order])
        bits = random_bits(counter.permute([order.index(dim) for dim in range(like.dim())]), keys)
        return bits < min(round(keep * 2**32), 2**32 - 1) - 2**31

    def bernoulli_(self, x: Tensor, p: float = 0.5, *, generator: Any = None) -> Any:
        return x.copy_(self._mask(x, p)) if generator is None and _fits(x, p) else NotImplemented

    def native_dropout(self, x: Tensor, p: float, train: bool | None) -> Any:
        if train is False or not _fits(x, p):
            return NotImplemented
        mask = self._mask(x, 1 - p)
        return x * mask * (1 / (1 - p)), mask


def _fits(x: Tensor, p: float) -> bool:
    return 0 < p < 1 and private.size_hint(x.numel()) < 2**30


def fill(x: Tensor, keep: float) -> Tensor:
    """Eagerly, a mask comes from NumPy's fastest generator, seeded by one draw from torch's.

    An element is kept if a uniform number is below `keep`. Its first byte settles that in 255 cases of 256.
    """
    source = np.random.SFC64(int(torch.empty((), dtype=torch.int64).random_()))
    first, (limit, rest) = source.random_raw(-(-x.numel() // 8)).view(np.uint8)[: x.numel()], divmod(keep * 256, 1)
    kept, ties = first < int(limit), np.flatnonzero(first == int(limit))
    kept[ties] = source.random_raw(len(ties)) < rest * 2.0**64
    mask = torch.from_numpy(kept.view(np.uint8))
    dense = x.is_contiguous() or (x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last))
    return x.copy_(mask.as_strided(x.shape, x.stride()) if dense else mask.view(x.shape))

"""Random draws in a graph: fast dropout masks, and a way for plain execution to make the very same draws.

torch's CPU generator draws a mask one number at a time, which can take half of a step. In a graph, a mask is a hash of
each element's position, which fuses into the kernel that uses it.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.core.errors import call_user
from canter.private.dispatch import DispatchMode, written
from canter.private.inductor import computed_once
from canter.private.tracing import size_hint

aten = torch.ops.aten
_MASKS = (aten.bernoulli_.float, aten.native_dropout.default)


def _shifted(x: Tensor, bits: int) -> Tensor:
    return x ^ ((x >> bits) & ((1 << (32 - bits)) - 1))


def random_bits(counter: Tensor, keys: Tensor) -> Tensor:
    """32 bits for each int32 counter: multiply-xorshift rounds, with a key before the first and before the last two."""
    x = _shifted(counter ^ keys[0], 16) * 0x21F0AAAD
    x = (_shifted(x, 15) ^ keys[1]) * 0x735A2D97
    return _shifted(_shifted(x, 15) * 0x2C1B3C6D, 16)


def is_draw(func: Any, args: Any) -> bool:
    """Attention and recurrent layers carry torch's mark of randomness too, whether or not they drop anything."""
    if func is aten.native_dropout.default:
        return args[2] is not False and 0 < args[1] < 1
    seeded = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
    return seeded and not any(layer in func.name() for layer in ("attention", "rnn"))


class Draws:
    """The draws of one step, numbered as they come."""

    def __init__(self) -> None:
        self.count = 0
        self.keys: Tensor | None = None
        self.orders: dict[int, list[int]] = {}  # each mask's dimensions, as they lie in memory
        self.values: dict[int, list[Tensor]] = {}  # of the draws that are no masks

    def outputs(self) -> dict[str, Any]:
        """What a graph hands back, from which `of` makes the same draws again."""
        return {"keys": self.keys, "values": self.values, "traced": self}

    @staticmethod
    def of(outputs: dict[str, Any]) -> "Draws":
        draws = Draws()
        draws.keys, draws.values, draws.orders = outputs["keys"], outputs["values"], outputs["traced"].orders
        return draws

    def repeated(self) -> AbstractContextManager[Any]:
        """Around plain execution."""
        return _Repeat(self) if self.orders or self.values else nullcontext()

    def mask_table(self) -> dict[Any, Any]:
        return {func: partial(self._trace_mask, func) for func in _MASKS}

    def _trace_mask(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        x = args[0]
        if not is_draw(func, args) or not 0 < _share(args) < 1 or size_hint(x.numel()) >= 2**30:
            return NotImplemented
        self.count += 1
        if self.keys is None:  # the one draw from torch's generator that all masks need
            self.keys = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=x.device)
        self.orders[self.count] = sorted(range(x.dim()), key=lambda dim: -size_hint(x.stride(dim)))
        return self._masked(func, args)

    def record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """While tracing, any other draw: it stays torch's, and the graph hands back a copy."""
        self.count += 1
        result = call_user(func, *args, **kwargs)
        drawn = [result[1]] if func is aten.native_dropout.default else written(func, args, result)
        self.values[self.count] = [tensor.clone() for tensor in drawn]
        return result

    def repeat(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.count += 1
        if self.count in self.orders and func in _MASKS:
            return self._masked(func, args)
        if self.count in self.values and func is aten.native_dropout.default:
            return _dropped(args[0], self.values[self.count][0].bool(), _share(args))
        result = call_user(func, *args, **kwargs)
        for tensor, value in zip(written(func, args, result), self.values.get(self.count, ())):
            if tensor.shape == value.shape:
                tensor.copy_(value)
        return result

    def _masked(self, func: Any, args: Any) -> Any:
        x, share = args[0], _share(args)
        if func is aten.bernoulli_.float:
            return x.copy_(self._mask(x, share))
        return _dropped(x, self._mask(x, 1 - share), share)

    def _mask(self, like: Tensor, keep: float) -> Tensor:
        assert self.keys is not None
        salts = torch.arange(2 * self.count, 2 * self.count + 2, dtype=torch.int32, device=like.device)
        keys, order = computed_once(random_bits(salts, self.keys)), self.orders[self.count]
        counter = torch.arange(like.numel(), dtype=torch.int32, device=like.device).view([like.shape[d] for d in order])
        bits = random_bits(counter.permute([order.index(dim) for dim in range(like.dim())]), keys)
        return bits < min(round(keep * 2**32), 2**32 - 1) - 2**31


def _dropped(x: Tensor, mask: Tensor, share: float) -> tuple[Tensor, Tensor]:
    return x * mask * (1 / (1 - share)), mask


def _share(args: Any) -> float:
    return args[1] if len(args) > 1 else 0.5


class _Repeat(DispatchMode):
    def __init__(self, draws: Draws) -> None:
        super().__init__()
        self.draws = draws

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_draw(func, args):
            return self.draws.repeat(func, args, kwargs or {})
        return call_user(func, *args, **(kwargs or {}))

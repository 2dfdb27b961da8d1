"""Random draws in a graph: fast dropout masks, and a way for plain execution to make the very same draws.

torch's CPU generator draws a mask one number at a time, which can take half of a step. In native code, a mask is a hash
of each element's position, which fuses into the kernel that uses it. In a listing, NumPy draws four elements at a time.
"""

import threading
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.backends import direct
from canter.core.errors import call_user
from canter.private import tracing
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


class _Generators(threading.local):
    def __init__(self) -> None:
        self.own = np.random.SFC64(0)


_generators = _Generators()
_WARM_UP = 16  # draws after which a generator's state no longer resembles its seed


@direct.operation("draw_mask(Tensor(a!) flat, Tensor[] numbers, int salt, float keep) -> ()")
def draw_mask(flat: Tensor, numbers: list[int], salt: int, keep: float) -> None:
    """Fills `flat` with ones and zeros, from 16 bits each. The threshold is rounded at random, so `keep` is exact."""
    generator, mask = _generators.own, flat.numpy()
    state = {"state": (numbers[0], salt, 0x9E3779B97F4A7C15, 1)}
    generator.state = {"bit_generator": "SFC64", "state": state, "has_uint32": 0, "uinteger": 0}  # type: ignore[typeddict-item]
    bits = generator.random_raw(_WARM_UP + -(-len(mask) // 4))
    threshold = int(keep * 2**16 + int(bits[_WARM_UP - 1]) / 2**64)
    np.less(bits[_WARM_UP:].view(np.uint16)[: len(mask)], threshold, out=mask)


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
        masks: dict[Any, Any] = {func: partial(self._trace_mask, func) for func in _MASKS}
        return masks | {aten.native_dropout_backward.default: _through_scaled_mask}

    def _trace_mask(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        x = args[0]
        if not is_draw(func, args) or not 0 < _share(args) < 1 or size_hint(x.numel()) >= 2**30:
            return NotImplemented
        self.count += 1
        order = self.orders[self.count] = sorted(range(x.dim()), key=lambda dim: -size_hint(x.stride(dim)))
        # All masks need only one draw from torch's generator.
        if self.keys is None and tracing.is_native():
            self.keys = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=x.device)
        elif self.keys is None:
            self.keys = x.new_empty((), dtype=torch.int64).random_().clone()  # a listing holds the copy as a number
        if tracing.is_native():
            return self._masked(func, args)
        if func is aten.native_dropout.default:  # torch is slow to multiply by booleans, so the mask stays floats
            scaled = self._drawn(x, 1 - _share(args)).div_(1 - _share(args)).to(x.dtype)
            return x * scaled, scaled
        if x.dtype != torch.float32 or not x.permute(order).is_contiguous():
            return self._masked(func, args)
        draw_mask(x.permute(order).view(-1), [self.keys], self.count, _share(args))
        return x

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
        if not self.keys.dim():
            return self._drawn(like, keep).bool()
        salts = torch.arange(2 * self.count, 2 * self.count + 2, dtype=torch.int32, device=like.device)
        keys, order = computed_once(random_bits(salts, self.keys)), self.orders[self.count]
        counter = torch.arange(like.numel(), dtype=torch.int32, device=like.device).view([like.shape[d] for d in order])
        bits = random_bits(counter.permute([order.index(dim) for dim in range(like.dim())]), keys)
        return bits < min(round(keep * 2**32), 2**32 - 1) - 2**31

    def _drawn(self, like: Tensor, keep: float) -> Tensor:
        order = self.orders[self.count]
        mask = like.new_empty([like.shape[dim] for dim in order], dtype=torch.promote_types(like.dtype, torch.float32))
        draw_mask(mask.view(-1), [self.keys], self.count, keep)
        return mask.permute([order.index(dim) for dim in range(like.dim())])


def _through_scaled_mask(grad: Tensor, mask: Tensor, scale: float) -> Any:
    return grad * mask if mask.is_floating_point() else NotImplemented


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

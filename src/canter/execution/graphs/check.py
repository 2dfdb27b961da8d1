"""Tells whether a graph's results differ from plain execution's by more than rounding explains.

Rounding alone can move a result far: a ReLU near zero flips, and Adam turns a gradient of mere noise into a whole step.
So where two results are not close, plain execution is run again with noise the size of a few roundings added to the
weights and the gradients. The graph agrees if it is no further from the plain result than such runs are.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from canter.core.errors import Disagreement
from canter.core.snapshot import Snapshot, unchanged
from canter.execution.graphs.programs import Call
from canter.private.fx import Trace

Results = dict[str, Tensor]  # by a name that a person can read
COUNTS = "the sums of "  # begins the names of results that may count rows, of which a few near a tie can change sides

_FINEST = 1e-5  # the least relative noise: about the rounding of a long sum in fp32
# Each size of noise is tried with both signs, so that whatever is near a kink crosses it.
_NOISES = (1, -1, 2, -2, 3, -3, 3, -3, 3, -3)
_MARGIN = 3
_PERIOD = 65_537  # after which the noise on a large tensor repeats. A prime, so no row gets another's
_TF32 = 2**-10  # the rounding that a GPU's fp32 convolutions have by default
FIRST_WAIT, GROWTH = 16, 4  # a graph is checked in its first step, and 16, 64, 256, ... steps after that


@dataclass
class Schedule:
    """When each graph is due for a check."""

    steps: dict[str, list[int]]  # by graph, the steps of its first check and of its next
    now: int  # the step that is about to run

    def steps_until_due(self, call: Call) -> int:
        _, next_check = self.steps.get(call.trace.digest, (0, 0))
        return next_check - self.now

    def note(self, call: Call) -> None:
        """It has passed."""
        now = self.now
        first, _ = self.steps.get(call.trace.digest, (now, now))
        self.steps[call.trace.digest] = [first, now + max(FIRST_WAIT, (GROWTH - 1) * (now - first))]


def rounding_of(trace: Trace, device: torch.device) -> float:
    """That of the coarsest arithmetic in it."""
    return max(trace.rounding, 0 if device.type == "cpu" else _TF32)


@dataclass(frozen=True)
class Noise:
    size: float = 0.0  # relative to each tensor's values
    floor: float = 0.0  # relative to the largest gradient
    seed: int = 0

    def _draws(self, tensors: list[Tensor]) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(self.seed)
        for tensor in tensors:
            count = tensor.numel()
            draws = torch.empty(min(count, _PERIOD), device="cpu").uniform_(-1.7, 1.7, generator=generator)
            yield draws.to(tensor.device).repeat(-(-count // _PERIOD))[:count].view(tensor.shape)

    @contextmanager
    def on_weights(self, weights: list[Tensor]) -> Iterator[None]:
        weights = [weight for weight in weights if self.size and weight.is_floating_point() and weight.numel()]
        # A bias near zero is added to values that are not, and rounds as they do.
        scales = [max(_typical(weight), 0.01 if weight.dim() > 1 else 0.1) for weight in weights]

        def shift(sign: int) -> None:
            for weight, scale, draw in zip(weights, scales, self._draws(weights)):
                weight.detach().add_(draw, alpha=sign * self.size * scale)

        shift(1)
        yield
        shift(-1)  # what forward itself wrote to a weight stays

    def add_to_gradients(self, grads: list[Tensor]) -> None:
        """A gradient that is zero in exact arithmetic holds the rounding errors of larger ones."""
        grads = [grad for grad in grads if self.size and grad.numel()]
        scales = list(map(_typical, grads))
        for grad, scale, draw in zip(grads, scales, self._draws(grads)):
            grad.add_(draw, alpha=self.size * scale + self.floor * max(scales))


def _norm(tensor: Tensor) -> float:
    tensor = tensor.detach()
    if tensor.dtype == torch.float32 and 1e-10 < (quick := float(torch.linalg.vector_norm(tensor))) < 1e15:
        return quick  # no square that matters has left the range of 32 bits
    return float(torch.linalg.vector_norm(tensor if tensor.is_complex() else tensor.cpu().double()))


def _typical(tensor: Tensor) -> float:
    return _norm(tensor) / math.sqrt(tensor.numel())


def _distance(one: Tensor, other: Tensor) -> float:
    """Infinite where shapes differ, or where the two are not finite in the same way."""
    if one.shape != other.shape:
        return math.inf
    if one.dtype == other.dtype and one.device == other.device and torch.equal(one, other):
        return 0.0
    wide = torch.promote_types(one.dtype, torch.float32)
    one, other = one.detach().to(wide), other.detach().to(one.device, wide)
    if math.isfinite(distance := _norm(one - other)):
        return distance
    same = (one == other) | (one.isnan() & other.isnan())
    distance = _norm(torch.where(same, 0, one - other))
    return distance if math.isfinite(distance) else math.inf


@dataclass
class _Doubt:
    """A result that is not close."""

    plain: Tensor
    error: float
    change: float  # how much the plain step changed it
    slack: float
    spread: float = 0.0  # how far noise has moved it

    @property
    def explained(self) -> bool:
        return self.error <= self.slack + _MARGIN * self.spread and math.isfinite(self.error)


def _doubt(name: str, graph: Tensor, plain: Tensor, before: Tensor | None, rounding: float) -> _Doubt | None:
    error = _distance(graph, plain)
    if not error:
        return None
    size = _norm(plain.nan_to_num(0, 0, 0) if plain.is_floating_point() else plain)
    change = size if before is None or before.shape != plain.shape else _distance(plain, before)
    change = change if math.isfinite(change) else size
    slack = change * max(2e-4, 2 * rounding)
    if plain.is_floating_point():
        slack += size * 4 * torch.finfo(plain.dtype).eps
    if name.startswith(COUNTS) and torch.equal(plain, plain.round()):
        slack += 2 + change / 20
    return None if error <= slack else _Doubt(plain.detach().clone(), error, change, slack)


def compare(
    snapshot: Snapshot, graph: Callable[[], Results], plain: Callable[[Noise], Results | None], rounding: float
) -> bool:
    """Run both from the snapshot, and leave everything as it was. Raises `Disagreement` if they differ.

    False if this batch cannot tell: `plain` gave None.
    """
    try:
        got = {}
        for name, tensor in graph().items():
            before = snapshot.before(tensor)
            got[name] = before if before is not None and unchanged(tensor, before) else tensor.detach().clone()
        snapshot.restore()
        expected = plain(Noise())
        if expected is None:
            return False
        doubts = {}
        for name in dict.fromkeys([*expected, *got]):
            # A gradient of zeros and none at all are the same to this check.
            theirs = expected[name] if name in expected else torch.zeros_like(got[name])
            ours = got.pop(name) if name in got else torch.zeros_like(theirs)
            if doubt := _doubt(name, ours, theirs, snapshot.before(theirs), rounding):
                doubts[name] = doubt
        del expected
        for trial, multiple in enumerate(_NOISES):
            if not doubts:
                return True
            snapshot.restore()
            noisy = plain(Noise(multiple * max(rounding / 2, _FINEST), multiple * _FINEST, trial // 2)) or {}
            for name in doubts.keys() & noisy.keys():
                doubts[name].spread = max(doubts[name].spread, _distance(noisy[name], doubts[name].plain))
            doubts = {name: doubt for name, doubt in doubts.items() if not doubt.explained}
    finally:
        snapshot.restore()
    if not doubts:
        return True
    name, doubt = next(iter(doubts.items()))
    measurable = math.isfinite(doubt.error) and doubt.change
    raise Disagreement(
        f"it disagrees with plain PyTorch on {name}" + (f", by {doubt.error / doubt.change:.2%}" if measurable else "")
    )

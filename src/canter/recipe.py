"""What a step is told: the `Recipe` holds for a whole fit, and a `Turn` for one step."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from canter import batches, nested
from canter.batches import Share
from canter.distributed.world import World
from canter.metrics.tally import Tally, as_double
from canter.progress import Window

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_GROWTH_INTERVAL = 2000


class Scaler:
    """fp16's loss scale, by the rule of torch's `GradScaler`: halve on overflow, double after a long calm."""

    def __init__(self, active: bool) -> None:
        self.active = active
        self.scale = 65536.0 if active else 1.0
        self.calm = 0

    def note(self, overflowed: bool) -> None:
        if self.active:
            self.calm = 0 if overflowed else (self.calm + 1) % _GROWTH_INTERVAL
            self.scale *= 0.5 if overflowed else 1 if self.calm else 2

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["active"] == self.active:
            vars(self).update(state)


@dataclass
class Recipe:
    world: World
    tally: Tally
    scaler: Scaler
    dtype: torch.dtype | None  # autocast's
    accumulate: int
    clip: float | None
    sharded: bool
    tunes: bool  # whether eager steps may use faster kernels, which differ from torch's usual ones in rounding
    waits: bool = True  # whether the host learns each step's fate before the next: always, on a CPU

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def shards(self) -> int:
        """FSDP averages gradients over this many processes, where canter wants their sum."""
        return self.world.size if self.sharded else 1

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype is None else torch.autocast(self.world.device.type, self.dtype)

    def known(self, value: Any) -> Any:
        """A scalar as a plain number, unless that would make the host wait."""
        if not isinstance(value, Tensor):
            return value
        return value.item() if self.waits else as_double(value)


class Stopwatch:
    """Splits a step's time into its parts, waiting for the GPU at each."""

    running: "Stopwatch"  # for the graph's own mark between forward and backward

    def __init__(self, window: Window, device: torch.device) -> None:
        self.window, self.device = window, device
        self.last = self._now()
        Stopwatch.running = self

    def _now(self) -> float:
        torch.get_device_module(self.device).synchronize(self.device)
        return time.perf_counter()

    def lap(self, part: str | None) -> None:
        before, self.last = self.last, self._now()
        if part is not None:
            self.window.spend(part, self.last - before)


def _end_forward(loss: Tensor) -> Tensor:
    Stopwatch.running.lap("forward")
    return torch.ones_like(loss)


_library = torch.library.Library("canter", "FRAGMENT")
_library.define("end_forward(Tensor loss) -> Tensor")
_library.impl("end_forward", _end_forward, "CompositeExplicitAutograd")
_library.impl("end_forward", torch.empty_like, "Meta")


@dataclass
class Turn:
    seed: int = 0
    weighted: bool = False  # the step has several batches, here or across processes
    step: int = 0
    may_skip: bool = False
    needs: frozenset[str] = frozenset()
    on_grads: Callable[[Any, Any], None] | None = None
    spare: Callable[[], Share] = lambda: Share(None)
    stopwatch: Stopwatch | None = None
    outputs: list[tuple[Any, Any, str | None, str]] = field(
        default_factory=list
    )  # for metrics that run outside the step

    def quiet(self) -> "Turn":
        return Turn(self.seed, self.weighted, self.step, spare=self.spare)

    def lap(self, part: str | None) -> None:
        if self.stopwatch is not None:
            self.stopwatch.lap(part)

    def first_gradient(self, loss: Tensor, scale: Any) -> Tensor:
        """Where backward starts. With a stopwatch it comes from the mark, so no compiler can move work across that."""
        one = torch.ones_like(loss) if self.stopwatch is None else torch.ops.canter.end_forward(loss.detach())
        if isinstance(scale, Tensor):
            return (one * scale.detach()).to(loss.dtype)
        return one if scale == 1 else one * scale

    def watched(self, batch: Any) -> Any:
        """The batch, with its inputs made to collect gradients if a hook wants those."""
        if "input_grads" not in self.needs:
            return batch
        if batches.has_target(batch):
            return (*self.watched([batch[:-1]])[0], batch[-1])
        return nested.on_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()), batch)

    def collect(self, seen: list[dict[str, Any]], kind: str | None, name: str) -> dict[str, Any]:
        """What was seen of a step's batches, end to end."""
        if not self.needs:
            return {}
        if {"output", "target"} <= self.needs:
            self.outputs += [(part["output"], part["target"], kind, name) for part in seen]
        if len(seen) == 1:
            return seen[0]
        return {need: nested.join([part[need] for part in seen]) if seen else None for need in self.needs}

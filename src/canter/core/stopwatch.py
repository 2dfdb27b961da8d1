"""`fit(profile=True)`: splits a step's time into forward, backward and update."""

import time

import torch
from torch import Tensor

from canter.core.progress import Progress


class Stopwatch:
    """Splits a step's time into its parts, waiting for the GPU at each."""

    running: "Stopwatch"  # for the graph's own mark between forward and backward

    def __init__(self, progress: Progress, device: torch.device) -> None:
        self.progress, self.device = progress, device
        self.last = self._now()
        Stopwatch.running = self

    def _now(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def lap(self, part: str | None) -> None:
        before, self.last = self.last, self._now()
        if part is not None:
            self.progress.spend(part, self.last - before)

    def end_forward(self, loss: Tensor) -> Tensor:
        """Ones to start backward from. They come from the mark itself, so no compiler can move work across it."""
        return torch.ops.canter.end_forward(loss.detach())


def _end_forward(loss: Tensor) -> Tensor:
    Stopwatch.running.lap("forward")
    return torch.ones_like(loss)


_library = torch.library.Library("canter", "FRAGMENT")
_library.define("end_forward(Tensor loss) -> Tensor")
_library.impl("end_forward", _end_forward, "CompositeExplicitAutograd")
_library.impl("end_forward", torch.empty_like, "Meta")

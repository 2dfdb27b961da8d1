"""On a GPU, a whole step replays as one CUDA graph."""

import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger("canter")


class Replay:
    """Runs a program once as it is, which warms it up, then records it, and from then on replays the recording."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self.run = run
        self.copies: list[Tensor] = []
        self.graph: torch.cuda.CUDAGraph | None = None
        self.warm = self.refused = False

    def bind(self, fresh: list[Tensor]) -> Callable[[], Any]:
        """`fresh` tensors are copied to where the recording reads them."""
        if self.refused:
            return partial(self.run, *fresh)
        self.copies = self.copies or [torch.empty_like(tensor) for tensor in fresh]
        for copy, tensor in zip(self.copies, fresh):
            copy.copy_(tensor)
        return self._step

    def _step(self) -> Any:
        if self.graph is None and self.warm and not self.refused:
            self._record()
        if self.graph is None:
            return self.run(*self.copies) if self.warm else self._warm_up()
        self.graph.replay()
        return self.outputs

    def _warm_up(self) -> Any:
        """A step that waits for the GPU, as some linear algebra does, cannot be recorded. torch can point those out."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as remarks:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = self.run(*self.copies)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        self.warm, self.refused = True, any("called a synchronizing" in str(remark.message) for remark in remarks)
        return outputs

    def _record(self) -> None:
        """Recording runs nothing. So if it fails, the program can go on as it is."""
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self.outputs = self.run(*self.copies)
        except RuntimeError as error:
            self.refused = True
            log.info("The step could not be recorded as a CUDA graph (%s), and runs kernel by kernel.", error)
            return
        self.graph = graph

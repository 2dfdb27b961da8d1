"""A moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import get_ema_multi_avg_fn

from canter.core.tensors import running_statistics
from canter.hooks.base import Event, Hook
from canter.private.eager import plain_name


class MovingAverage(Hook):
    """average = decay·average + (1 − decay)·weights after each step, starting from the initial weights.

    So that those are soon forgotten, the decay at step t is at most (1 + t) / (10 + t), or 0.5 while that is less.

    Validation in `fit`, and so the best weights, use the average. The model keeps the trained weights
    until `apply()`. BatchNorm's running statistics are averaged too.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, but it is {decay!r}.")
        self.decay = decay
        self.average: dict[str, Tensor] = {}
        self.steps = 0
        self.model: Any = None
        self.live: dict[str, Tensor] = {}  # the model's own tensors, by the same names
        self._lists: tuple[list[Tensor], list[Tensor]] = [], []
        self._lazy = self._narrow = False

    def attach(self, trainer: Any) -> None:
        self.model = trainer.model

    def on_start(self, trainer: Any, event: Event) -> None:
        self._follow_model()

    def _follow_model(self) -> None:
        chosen = set(map(id, (*self.model.parameters(), *running_statistics(self.model))))
        named = [*self.model.named_parameters(), *self.model.named_buffers()]
        self._lazy = any(is_lazy(tensor) for _, tensor in named)  # such a layer has no weights before its first batch
        self.live = {
            plain_name(name): t.detach()
            for name, t in named
            if id(t) in chosen and not is_lazy(t) and t.is_floating_point()
        }
        self.average = {
            name: torch.empty_like(t, dtype=torch.promote_types(t.dtype, torch.float32)).copy_(
                self.average[name] if name in self.average and self.average[name].shape == t.shape else t
            )
            for name, t in self.live.items()
        }
        self._lists = list(self.average.values()), list(self.live.values())
        self._narrow = any(a.dtype != b.dtype for a, b in zip(*self._lists))

    def follow(self) -> None:
        if self._lazy:
            self._follow_model()
        average, live = self._lists
        live = [t.to(a.dtype) for a, t in zip(average, live)] if self._narrow else live
        self.steps += 1
        decay = min(self.decay, max(0.5, (1 + self.steps) / (10 + self.steps)))
        get_ema_multi_avg_fn(decay)(average, live, None)

    def apply(self) -> None:
        """Put the average into the model."""
        if self.model is None or not self.average:
            raise ValueError(
                "MovingAverage has no average yet: fit, or load a save, with a trainer that has this hook."
            )
        self._follow_model()
        self._swap_in()

    def _swap_in(self) -> None:
        for name, tensor in self.live.items():
            tensor.copy_(self.average[name])

    @contextmanager
    def validating(self) -> Iterator[None]:
        trained = {name: tensor.clone() for name, tensor in self.live.items()}
        self._swap_in()
        try:
            yield
        finally:
            for name, tensor in self.live.items():
                tensor.copy_(trained[name])

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.average, "steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average, self.steps = state["average"], state["steps"]

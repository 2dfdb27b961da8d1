"""A moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from canter.compiled import private
from canter.hooks.base import Event, Hook
from canter.state import plain_name, statistics


class MovingAverage(Hook):
    """average = decay·average + (1 − decay)·weights after each step, starting from the initial weights.

    Validation in `fit`, and so the best weights, use the average. The model keeps the trained weights
    until `apply()`. BatchNorm's running statistics are averaged too.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, but it is {decay!r}.")
        self.decay = decay
        self.average: dict[str, Tensor] = {}

    def on_start(self, trainer: Any, event: Event) -> None:
        self.model = trainer.model
        self._follow_model()

    def _follow_model(self) -> None:
        chosen = set(map(id, (*self.model.parameters(), *statistics(self.model))))
        named = [*self.model.named_parameters(), *self.model.named_buffers()]
        self._lazy = any(is_lazy(tensor) for _, tensor in named)  # such a layer has no weights before its first batch
        self.live = {
            plain_name(name): t.detach()
            for name, t in named
            if id(t) in chosen and not is_lazy(t) and t.is_floating_point()
        }
        self.average = {
            name: torch.empty_like(t, dtype=torch.promote_types(t.dtype, torch.float32)).copy_(
                self.average.get(name, t)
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
        private.move_all_towards(average, live, 1 - self.decay)

    def apply(self) -> None:
        """Put the average into the model."""
        for name, tensor in self.live.items():
            tensor.copy_(self.average[name])

    @contextmanager
    def validating(self) -> Iterator[None]:
        trained = {name: tensor.clone() for name, tensor in self.live.items()}
        self.apply()
        try:
            yield
        finally:
            for name, tensor in self.live.items():
                tensor.copy_(trained[name])

    def state_dict(self) -> dict[str, Tensor]:
        return self.average

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.average = state

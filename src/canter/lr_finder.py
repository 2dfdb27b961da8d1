"""Finds a learning rate by trying a rising one."""

import copy
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from canter.core.errors import NonFiniteError, check_counts
from canter.hooks.base import Event, Hook
from canter.optim.state import parameters, state_of
from canter.runs import loading
from canter.schedules import Table
from canter.state.modules import ModuleState
from canter.trainer import Trainer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Sweep:
    """Each rate tried, and the smoothed loss at that step."""

    rates: list[float]
    losses: list[float]

    @property
    def suggestion(self) -> float:
        """A tenth of the rate at which the loss was least. The first steps have too little to smooth over."""
        skipped = len(self.losses) // 5
        return min(zip(self.losses[skipped:], self.rates[skipped:]))[1] / 10

    def plot(self) -> "Figure":
        from canter.history.curves import new_figure

        figure, (axes,) = new_figure(1)
        axes.plot(self.rates, self.losses)
        axes.axvline(self.suggestion, color="grey", linestyle=":")
        axes.set(xscale="log", xlabel="rate", title="loss")
        return figure


class _Watch(Hook):
    def __init__(self) -> None:
        self.sweep, self.average = Sweep([], []), 0.0

    def on_step(self, trainer: Trainer, event: Event) -> None:
        self.average = 0.9 * self.average + 0.1 * event.loss
        self.sweep.rates.append(event.lr)
        self.sweep.losses.append(self.average / (1 - 0.9**event.step))
        least = min(self.sweep.losses)
        if self.sweep.losses[-1] > least + 3 * abs(self.sweep.losses[0]):
            trainer.stop()


def find_lr(
    trainer: Trainer, data: Any, batch_size: int | None = None, *, low: float = 1e-6, high: float = 10, steps: int = 100
) -> Sweep:
    """Train `steps` steps at a rate that rises from `low` to `high`, then put everything back as it was."""
    check_counts(2, steps=steps)
    if not 0 < low < high < math.inf:
        raise ValueError(f"The rates must satisfy 0 < low < high, but low={low!r} and high={high!r}.")
    if trainer.optimizer is None:
        raise ValueError("find_lr needs a trainer with an optimizer, and without phases.")
    parts, watch = trainer._parts, _Watch()
    loss_fn, config = parts.phases[0].loss_fn, parts.config
    loading.refuse_gone_weights(parts.script)
    parts.join_processes()
    states: list[Any] = [ModuleState(module) for module in (trainer.model, *parts.other_modules.values())]
    states.append(state_of(parts.phases[0].optimizer, trainer.model))
    before = copy.deepcopy([part.state_dict() for part in states])
    grads = [(p, p.grad) for p in parameters(parts.phases[0].optimizer)]
    rates = Table({step + 1: low * (high / low) ** (step / (steps - 1)) for step in range(steps)})
    trial = Trainer(
        trainer.model, loss_fn.loss, trainer.optimizer, schedule=rates, hooks=[watch], preprocess=loss_fn.preprocess,
        accumulate=config.accumulate, clip=config.clip, seed=parts.seed, device=trainer.device,
        precision=trainer.settings["precision"], compile=False, shard=config.sharded, progress=False,
    )  # fmt: skip
    try:
        trial.fit(data, steps=steps, batch_size=batch_size)
    except NonFiniteError:
        if not watch.sweep.rates:
            raise
    finally:
        for part, saved in zip(states, before):
            part.load_state_dict(saved)
        for p, grad in grads:
            p.grad = grad
    return watch.sweep

"""Hooks watch a run and steer it."""

import copy
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from canter.core import nested
from canter.core.errors import check_choice, check_counts

NEEDS = ("batch", "output", "target", "input_grads", "output_grads")
_NEVER = 2**62


class Event:
    """What a hook is told. The fields depend on the call; `step` and `epoch` are always there.

    on_grads, on_step    loss, lr, rates, and those of batch, output, target, input_grads, output_grads in `needs`
    on_grads             also grads (by parameter name; unscaled and not yet clipped) and phase
    on_eval_batch        batch, output, target, loss, split (its name among `Splits`, or None)
    on_eval              figures (as `evaluate` returns them); in `fit`, also record
    on_record            record; closing (only the end of `fit` brought it about), opening (`validate_first` did)
    on_epoch, on_end     record (the latest, or None)
    on_start             validates, new_validation (whether there is validation data, and whether it changed);
                         new_stage (`fit` was given an optimizer or a schedule, which have yet to take a step);
                         resumed (this fit comes from `run_dir`), replayed (and the run has gone on to a later one)
    """

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __getattr__(self, name: str) -> Any:
        fields = vars(self).get("_fields", {})
        if name not in fields:
            mend = f'Ask for it in the hook\'s class: needs = ("{name}",).' if name in NEEDS else ""
            raise AttributeError(f"This event has no {name}, only {', '.join(fields)}. {mend}".strip())
        return float(fields[name]) if name == "loss" else fields[name]  # only a hook that reads it waits for a GPU


class Hook:
    """Override what you need. A hook with `state_dict` and `load_state_dict` is saved with the run."""

    every: int = 1  # `on_grads` and `on_step` run on the steps whose number this divides
    needs: Collection[str] = ()

    def attach(self, trainer: Any) -> None:
        """When a trainer takes the hook over: before it fits, saves or loads."""

    def on_start(self, trainer: Any, event: Event) -> None:
        """At the start of `fit`, after any resume."""

    def on_grads(self, trainer: Any, event: Event) -> None:
        """After backward, before clipping and the update. Changes to the gradients are used."""

    def on_step(self, trainer: Any, event: Event) -> None:
        """After an update."""

    def on_eval_batch(self, trainer: Any, event: Event) -> None:
        """After each batch of a validation or of `evaluate`."""

    def on_eval(self, trainer: Any, event: Event) -> None:
        """After a validation or `evaluate`."""

    def on_record(self, trainer: Any, event: Event) -> None:
        """After the history has gained a record, with or without a validation."""

    def on_epoch(self, trainer: Any, event: Event) -> None:
        """After an epoch and its validation."""

    def on_end(self, trainer: Any, event: Event) -> None:
        """When `fit` has finished or stopped, after its last save."""

    def follow(self) -> None:
        """After every update, at no cost to the compiled step's pace. It may only read the model."""

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Around each validation in `fit`, and the taking of the best weights."""
        yield


@dataclass
class _Tenancy:
    """Of a hook with a state, which several trainers may have been given."""

    fresh: Any  # its state before any trainer used it
    owner: "weakref.ref[Hooks]"


_tenancies: dict[int, _Tenancy] = {}  # by the hook's id


class Hooks:
    """A trainer's hooks, sorted by the calls that they override."""

    def __init__(self, hooks: Any, trainer: Any) -> None:
        self.all: list[Hook] = [hooks] if isinstance(hooks, Hook) else list(hooks)
        self.trainer = trainer
        self.running: set[str] = set()
        self.parked: dict[int, Any] = {}  # this trainer's states of the hooks that another is using
        for hook in self.all:
            if not isinstance(hook, Hook):
                raise TypeError(f"Each of hooks must be an instance of a canter.Hook subclass, but one is {hook!r}.")
            check_counts(every=hook.every)
            for need in _needs(hook):
                check_choice("Each of a hook's needs", need, NEEDS)
            if hasattr(hook, "state_dict") and not hasattr(hook, "load_state_dict"):
                raise TypeError(f"{type(hook).__name__} has state_dict, so it needs load_state_dict too.")
        calls = [name for name in vars(Hook) if name.startswith("on_") or name == "follow"]
        self.by_call = {
            call: [h for h in self.all if getattr(getattr(h, call), "__func__", None) is not getattr(Hook, call)]
            for call in calls
        }
        self.per_step = self.by_call["on_grads"] + self.by_call["on_step"]

    def claim(self) -> None:
        """Give each hook the state that it has with this trainer, which at first is its fresh one."""
        for hook in self.stateful().values():
            tenancy = _tenancies.get(id(hook))
            if tenancy is None:
                _tenancies[id(hook)] = _Tenancy(_copy_of_state(hook), weakref.ref(self))
                weakref.finalize(hook, _tenancies.pop, id(hook))
            elif (owner := tenancy.owner()) is not self:
                if owner is not None:
                    owner.parked[id(hook)] = _copy_of_state(hook)
                tenancy.owner, state = weakref.ref(self), self.parked.pop(id(hook), tenancy.fresh)
                if state is not None:
                    hook.load_state_dict(copy.deepcopy(state))
        for hook in self.all:
            hook.attach(self.trainer)

    def due(self, call: str, step: int) -> list[Hook]:
        return [hook for hook in self.by_call[call] if step % hook.every == 0]

    def needs(self, step: int) -> frozenset[str]:
        return frozenset(need for h in self.per_step if step % h.every == 0 for need in _needs(h))

    def steps_until_due(self, step: int) -> int:
        """Counting the step at which `on_grads` or `on_step` is next to be called."""
        return min([hook.every - step % hook.every for hook in self.per_step]) if self.per_step else _NEVER

    def call(self, call: str, hooks: list[Hook] | None = None, **fields: Any) -> None:
        event = Event(**{"step": self.trainer.step, "epoch": self.trainer.epoch} | fields)
        if call in self.running:  # a hook has called `evaluate` from its own on_eval
            return
        self.running.add(call)
        try:
            for hook in self.by_call[call] if hooks is None else hooks:
                getattr(hook, call)(self.trainer, event)
        finally:
            self.running.remove(call)

    def stateful(self) -> dict[str, Any]:
        """Keyed by class, so that adding a hook does not hand another's state to it."""
        found: dict[str, Any] = {}
        for hook in self.all:
            if hasattr(hook, "state_dict"):
                name = type(hook).__name__
                found[f"{name}#{sum(key.startswith(f'{name}#') for key in found)}"] = hook
        return found


def _copy_of_state(hook: Any) -> Any:
    try:
        state = hook.state_dict()
    except AttributeError:  # it makes its state in on_start
        return None
    return copy.deepcopy(
        nested.on_tensors(Tensor.detach, state) if any(t.grad_fn for t in nested.tensors(state)) else state
    )


def _needs(hook: Hook) -> Collection[str]:
    return [hook.needs] if isinstance(hook.needs, str) else hook.needs

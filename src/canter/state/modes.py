"""Which modules train: a model that merely arrived in eval mode is woken, and deliberate choices stay."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from canter.private.eager import COMPILED_CHILD, plain_name

log = logging.getLogger("canter")
Flags = dict[nn.Module, bool]  # each module's `training`
_locks: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def lock(model: nn.Module) -> Any:
    """Held by a step and by a pass in eval mode, so that no thread runs the model in another's mode."""
    return _locks.setdefault(model, threading.RLock())


def is_batch_norm(module: nn.Module) -> bool:
    return hasattr(module, "track_running_stats")


def read(model: nn.Module) -> Flags:
    return {module: module.training for module in model.modules()}


def write(flags: Flags) -> None:
    """From the top down, and through `train()`, in which a module may do more than set its flag."""
    for module, training in flags.items():
        if module.training != training:
            module.train(training)


@contextmanager
def kept(model: nn.Module) -> Iterator[None]:
    before = read(model)
    try:
        yield
    finally:
        write(before)


@contextmanager
def evaluating(model: nn.Module, sampling: bool = False) -> Iterator[None]:
    """With `sampling`, a dropout layer that was switched on by itself in a model in eval mode stays on."""
    if not any(module.training for module in model.modules()):
        yield
        return
    chosen = []
    if sampling and not model.training:
        layers = [child for parent in model.modules() if not parent.training for child in parent.children()]
        chosen = [
            each for each in layers if each.training and not [*each.children(), *each.parameters(), *each.buffers()]
        ]
    with kept(model):
        model.eval()
        write(dict.fromkeys(chosen, True))
        yield


def to_wake(model: nn.Module, arrived: Flags, trained: set[int]) -> set[nn.Module]:
    """The modules that arrived in eval mode and are to train. `trained` holds the ids of the parameters that do."""

    def trains(module: nn.Module) -> bool:
        return any(id(p) in trained for p in module.parameters())

    def is_idle(module: nn.Module) -> bool:
        return next(module.parameters(), None) is not None and not trains(module)

    def came_asleep(module: nn.Module) -> bool:
        """Nobody puts a layer in eval mode in order to train it, unless it is a norm layer."""
        return not arrived[module] and not is_batch_norm(module) and trains(module)

    def visit(parent: nn.Module, inside_woken: bool, top: bool) -> Iterator[nn.Module]:
        old_layers = inside_woken or any(map(came_asleep, parent.children()))
        for child in parent.children():
            if arrived[child]:
                wakes = False
            elif is_batch_norm(child):
                wakes = old_layers and trains(child if list(child.parameters()) else parent)
            elif is_idle(child):  # a teacher or a frozen backbone; but under adapters, frozen blocks train too
                wakes = inside_woken and not top
            else:
                wakes = old_layers or trains(child)
            if wakes:
                yield child
            if wakes or arrived[child]:
                yield from visit(child, inside_woken or wakes, top and child is getattr(parent, COMPILED_CHILD, None))

    return {*([] if arrived[model] else [model]), *visit(model, not arrived[model], top=True)}


class Modes:
    """The modes that training uses. They are in force only inside `training()`."""

    def __init__(self, model: nn.Module, held: Callable[[], Iterable[Tensor]]) -> None:
        """`held` gives the parameters that the optimizers hold."""
        self.model, self.held = model, held
        self.arrived: Flags = {}  # as the caller first gave each module
        self.woken: set[nn.Module] = set()
        self.used: Flags = {}  # as training left them
        self.left: Flags = {}  # as the caller last got them back
        self.trained: set[int] | None = None
        self.asleep: list[str] = []  # the names of the parts that stay in eval mode
        self.announced: list[str] = []
        self.active = False

    @contextmanager
    def training(self, trial: bool = False) -> Iterator[None]:
        """Training goes on in the modes that it had, with the caller's changes since. A `trial` is not remembered."""
        remembered = self.arrived, self.woken
        with lock(self.model):
            found = read(self.model)
            write(found | {each: self.used[each] for each in self._not_set_for_training(found)})
            self.arrived = {each: self.arrived.get(each, now) for each, now in found.items()}
            self.trained, self.active = None, True
            self.wake(announce=not trial)
        try:
            yield
        finally:
            with lock(self.model):
                self.active = False
                if trial:
                    self.arrived, self.woken = remembered
                else:
                    self.used = read(self.model)
                write(found)
                self.left = self.left if trial else read(self.model)

    def _not_set_for_training(self, found: Flags) -> list[nn.Module]:
        """The modules of which the caller has said nothing since training last ran."""
        known = [module for module in found if module in self.used]
        # A model.eval() is for the caller's own use, unless a part with weights was then put back in training mode.
        was_put_in_eval = self.left.get(self.model, False) and not found[self.model]
        if was_put_in_eval and not any(found[each] and next(each.parameters(), None) is not None for each in known):
            return known
        # train() and eval() reach all that is inside a module, so they speak for its parts too.
        switched = {part for module in known if found[module] != self.left[module] for part in module.modules()}
        return [module for module in known if module not in switched]

    def wake(self, announce: bool = True) -> None:
        """Put in training mode whatever has come to have something to train. Each module is woken at most once."""
        if self.trained is not None and not self.asleep:
            return
        trained = {id(p) for p in self.held() if p.requires_grad}
        if trained == self.trained:
            return
        before = read(self.model)
        self.trained, arrived = trained, before | self.arrived
        chosen = to_wake(self.model, arrived, trained) - self.woken if not all(arrived.values()) else set()
        self.woken = self.woken | chosen
        if any(not before[module] for module in chosen):
            self.model.train()  # and whatever the model's own train() keeps in eval mode stays there
            write({module: was or (module.training and module in chosen) for module, was in before.items()})
        self.asleep = _outermost_asleep(self.model, "")
        if announce and self.asleep and self.asleep != self.announced:
            more = f", and {len(self.asleep) - 5} more" if len(self.asleep) > 5 else ""
            log.info("These stay in eval mode while the rest trains: %s%s.", ", ".join(self.asleep[:5]), more)
            self.announced = self.asleep

    def state_dict(self) -> dict[str, list[bool]] | None:
        modules, used = list(self.model.modules()), read(self.model) if self.active else self.used
        if not used:
            return None
        return {
            "used": [used.get(module, module.training) for module in modules],
            "arrived": [self.arrived.get(module, module.training) for module in modules],
            "woken": [module in self.woken for module in modules],
        }

    def load_state_dict(self, state: dict[str, list[bool]] | None) -> None:
        self.left = read(self.model)
        fits = state is not None and len(state["used"]) == len(self.left)
        self.used, self.arrived, woken = (
            dict(zip(self.left, state[key])) if state and fits else {} for key in ("used", "arrived", "woken")
        )
        self.woken = {module for module, was in woken.items() if was}


def _outermost_asleep(module: nn.Module, prefix: str) -> list[str]:
    names = []
    for name, child in module.named_children():
        names += _outermost_asleep(child, f"{prefix}{name}.") if child.training else [plain_name(prefix + name)]
    return names

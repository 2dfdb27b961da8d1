"""Which modules train: users' deliberate choices are kept, and a model that merely arrived in eval mode is woken."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn


def is_batch_norm(module: nn.Module) -> bool:
    return hasattr(module, "track_running_stats")


def _to_wake(module: nn.Module, parent_slept: bool, root: bool) -> Iterator[nn.Module]:
    slept = not module.training
    if slept and not root:
        flags = [p.requires_grad for p in module.parameters()]
        singled_out = not parent_slept and (is_batch_norm(module) or not flags)
        if singled_out or (flags and not any(flags)):
            return
    yield module
    for child in module.children():
        yield from _to_wake(child, slept, root=False)


def wake(model: nn.Module) -> None:
    """Put in training mode whatever has something to train.

    A frozen part stays in eval mode. So does a norm or dropout layer that was singled out inside a training model,
    and whatever the model's own `train()` keeps there.
    """
    before, chosen = read(model), set(_to_wake(model, False, root=True))
    if any(not module.training for module in chosen):
        model.train()
        write(model, [was or (each.training and each in chosen) for each, was in zip(model.modules(), before)])


def read(model: nn.Module) -> list[bool]:
    return [module.training for module in model.modules()]


def write(model: nn.Module, modes: list[bool]) -> None:
    _set(zip(model.modules(), modes))


def _set(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    """From the top down, and through `train()`, in which a module may do more than set its flag."""
    for module, training in modes:
        if module.training != training:
            module.train(training)


@contextmanager
def kept(model: nn.Module) -> Iterator[None]:
    before = list(zip(model.modules(), read(model)))
    try:
        yield
    finally:
        _set(before)


class Modes:
    """The modes that training uses. They are in force only inside `training()`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.used: list[bool] | None = None  # as training left them
        self.left: list[bool] | None = None  # as the caller last got them back
        self.active = False

    @contextmanager
    def training(self, afresh: bool, trial: bool = False) -> Iterator[None]:
        """`afresh` looks for parts to wake; otherwise training goes on as it was, with the caller's changes.

        A `trial` is not remembered.
        """
        found = read(self.model)
        with kept(self.model):
            if self.used is not None and len(self.used) == len(found):
                # A caller's model.eval() is for the caller's own use. Changes to single parts are meant for training.
                left = found if self.left is None or found[0] != self.left[0] else self.left
                write(self.model, [now if now != then else used for now, then, used in zip(found, left, self.used)])
            if afresh or self.used is None:
                wake(self.model)
            self.active = True
            try:
                yield
            finally:
                self.active = False
                if not trial:
                    self.used, self.left = read(self.model), found

    def state_dict(self) -> list[bool] | None:
        return read(self.model) if self.active else self.used

    def load_state_dict(self, state: list[bool] | None) -> None:
        self.used, self.left = state, None
        if self.active and state is not None:
            write(self.model, state)

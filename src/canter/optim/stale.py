"""Finds an optimizer that was built on layers which have since been replaced."""

from collections.abc import Collection, Sequence

from torch import Tensor, nn

from canter.optim.joint import AnyOptimizer
from canter.optim.state import parameters
from canter.private.eager import plain_name


class StaleOptimizer(ValueError):
    """The optimizer trains weights that are no longer the model's."""


def outside_parameters(modules: Sequence[nn.Module], optimizers: Collection[AnyOptimizer]) -> list[Tensor]:
    """Those that an optimizer holds and no module does, such as a temperature in a closure."""
    owned = {id(p) for module in modules for p in module.parameters()}
    return [p for optimizer in optimizers for p in parameters(optimizer) if id(p) not in owned]


class StaleCheck:
    def __init__(self, modules: Sequence[nn.Module], optimizers: Collection[AnyOptimizer]) -> None:
        """The first of `modules` is the model."""
        self.modules, self.optimizers = modules, optimizers
        self.outside: set[int] = set()
        self.unheld: list[str] = []  # the model's parameters that need gradients, and that no optimizer holds
        self.is_suspicious = False

    def refresh(self) -> None:
        """After the user's code has had a chance to replace a layer."""
        self.outside = set(map(id, outside_parameters(self.modules, self.optimizers)))
        held = {id(p) for optimizer in self.optimizers for p in parameters(optimizer)}
        named = self.modules[0].named_parameters() if self.outside else ()
        self.unheld = [plain_name(name) for name, p in named if p.requires_grad and id(p) not in held]
        self.is_suspicious = bool(self.outside and self.unheld)

    def verify(self, optimizer: AnyOptimizer, used: list[Tensor]) -> None:
        """`used` are the tensors that the loss depends on."""
        if not self.is_suspicious:
            return
        trained_outside = {id(p) for p in parameters(optimizer) if p.requires_grad} & self.outside
        if trained_outside - set(map(id, used)):
            raise StaleOptimizer(
                f"The optimizer holds weights that are not the model's and that the loss does not use, while no "
                f"optimizer holds the model's {', '.join(self.unheld[:4])}. If a layer was replaced, build the "
                "optimizer after that, or give it the new weights with add_param_group."
            )

"""Whether the pieces hold enough of the model to go on with. It may take some steps until each has been called."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from canter.execution.fallback import Fallback, log

_ENOUGH = 0.5  # of the parameters
_PATIENCE = 32  # steps


class Coverage:
    def __init__(self, model: nn.Module, fallback: Fallback, memory: Callable[[], dict[str, Any]]) -> None:
        """`memory` is the pieces' part of the plan."""
        self.model, self.fallback, self.memory = model, fallback, memory
        self.candidates: dict[str, nn.Module] = {}
        self.causes: dict[str, str] = {}  # by module, why it was refused

    def start(self, candidates: dict[str, nn.Module]) -> None:
        self.candidates = candidates

    @property
    def is_open(self) -> bool:
        return "share" not in self.memory()

    def note_piece(self, name: str) -> None:
        if self.is_open and name not in self.memory()["met"]:
            self.memory()["met"].append(name)

    def note_refusal(self, name: str, cause: str) -> None:
        log.debug("The module %r cannot be one graph: %s.", name, cause)
        self.causes[name] = cause

    def raise_if_hopeless(self) -> None:
        """If the error is certain, it comes before any more of the user's code has run."""
        if self.fallback.is_strict and self.is_open and self._is_hopeless():
            self._give_up()

    def after_step(self) -> None:
        memory = self.memory()
        if not self.is_open or self.fallback.plan.tier == "eager":
            return
        memory["steps"] += 1
        pieces = self._not_refused(memory["met"])
        if (share := self._share(pieces)) >= _ENOUGH:
            memory["share"], names = share, [repr(name) if name else "the model" for name in pieces]
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            self.fallback.plan.add_remark(f"Graphs run {listed}, with {share:.0%} of the parameters.")
        elif self._is_hopeless() or memory["steps"] >= _PATIENCE:
            self._give_up()

    def _not_refused(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.causes and name not in self.memory()["left"]]

    def _share(self, names: list[str]) -> float:
        held = {id(p) for name in names if name in self.candidates for p in self.candidates[name].parameters()}
        return len(held) / max(1, len(list(self.model.parameters())))

    def _is_hopeless(self) -> bool:
        return self._share(self._not_refused(self.candidates)) < _ENOUGH

    def _give_up(self) -> None:
        others = [(name, cause) for name, cause in self.causes.items() if name and cause != self.fallback.plan.refusal]
        self.fallback.do_without_pieces("".join(f". Nor can {name!r}: {cause}" for name, cause in others[-1:]))

"""The three graphs, each traced from the functions in `canter.step`.

`whole` is a step from gather to running sums. Where Python must come between backward and the update (several
micro-batches or processes, a hook on gradients, an optimizer with no rule), `gradients` and `update` are its halves.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from canter import nested, step
from canter.compiled.update import Update
from canter.errors import CompileError
from canter.losses.criterion import ClassFacts
from canter.losses.objective import Outcome
from canter.recipe import Turn
from canter.rewrites.graph import Rewrites
from canter.rewrites.sums import Checksums

if TYPE_CHECKING:
    from canter.compiled.capture import Found


class LayoutMatters(Exception):
    """The model depends on its tensors' layout, so it must be traced without changing that."""


@dataclass
class Model:
    """A captured model and loss, with what else a trace depends on."""

    found: "Found"
    batch: Any
    varying: list[list[int]]  # for each of its tensors, the dimensions whose size may change
    trained: list[int]  # which of the held tensors the optimizer trains
    statistics: list[int]  # and which are running statistics, which a failed step must leave alone
    turn: Turn
    device: torch.device
    name: str
    layouts: bool = True
    checksums: Checksums = field(default_factory=Checksums)  # of the latest trace

    @property
    def params(self) -> list[Tensor]:
        held = self.found.held
        return [held[at] for at in self.trained]

    def key(self) -> tuple[Any, ...]:
        turn = self.turn
        return self.found.graph, self.found.constants, *self.trained, turn.needs, turn.weighted, not turn.stopwatch

    def differentiate(
        self, batch: Any, held: list[Tensor], floats: Tensor, deliver: Any = None
    ) -> tuple[step.Pass, list[Any]]:
        """The last of `floats` is the loss scale."""
        held = [t.detach().requires_grad_() if at in self.trained else t for at, t in enumerate(held)]
        leaves = [held[at] for at in self.trained]
        *numbers, scale = floats.unbind()
        constants, rewrites = self.found.constants, Rewrites(self.device, self.layouts)

        def score(batch: Any) -> tuple[Outcome, Any]:
            with rewrites.layouts:
                fields, sums = self.found.run(nested.leaves(batch), held, numbers, constants)
            self.counted = fields["weight"] != 0  # a batch that counts nothing may give NaN, and must add nothing
            return Outcome(**fields | {"facts": ClassFacts(fields["facts"])}), sums

        for at, leaf in enumerate(leaves) if deliver else ():
            leaf.register_post_accumulate_grad_hook(lambda leaf, at=at: deliver(at, leaf))
        try:
            with torch.enable_grad(), rewrites, torch.autograd.set_multithreading_enabled(False):
                done = step.differentiate(score, self.turn.watched(batch), self.turn, scale, None)
        except (RuntimeError, ValueError) as error:  # such as a view that the new layout forbids
            if self.layouts and rewrites.layouts.convolves:
                raise LayoutMatters from error
            raise
        if self.layouts and rewrites.layouts.convolves and not rewrites.layouts.safe():
            raise LayoutMatters
        if any(leaf.grad is not None and leaf.grad.is_sparse for leaf in leaves):
            raise CompileError("a gradient is sparse")
        self.draws = rewrites.draws.outputs()
        self.checksums, total = rewrites.checksums, f"total:{self.name}"
        done.sums[total] = rewrites.bounds.poison(done.sums[total])
        return done, [leaf.grad for leaf in leaves]


def update(
    rule: Update,
    limit: float | None,
    params: list[Tensor],
    grads: list[Any],
    total: Tensor,
    count: Tensor,
    kept: dict[str, Any],
    checksums: Checksums | None = None,
) -> Tensor:
    """Clip, check and update. Returns whether the update was applied."""
    check = total + step.clip([grad for grad in grads if grad is not None], limit, checksums or Checksums())
    applied, lost = step.admit(check, count, kept["lost"])
    kept["lost"].copy_(lost)
    rule.apply(params, grads, kept["states"], kept["numbers"], applied)
    return applied


def whole(
    model: Model, rule: Update, limit: float | None, gather: Callable[[Any, Any], Any], fresh: Any, kept: dict[str, Any]
) -> Any:
    before = [(kept["held"][at], kept["held"][at].clone()) for at in model.statistics]
    done, grads = model.differentiate(gather(fresh, kept), kept["held"], kept["floats"])
    total, count = done.sums[f"total:{model.name}"], done.sums[f"count:{model.name}"]
    applied = update(
        rule, limit, [kept["held"][at] for at in model.trained], grads, total, count, kept, model.checksums
    )
    for statistic, value in before:
        statistic.copy_(torch.where(kept["lost"] == 0, statistic, value))
    for key, value in step.only_if(applied, done.sums).items():
        kept["sums"][key].add_(value)
    used = [grad is not None for grad in grads]
    return {"total": total, "count": count, "seen": done.seen, "kind": done.kind, "used": used, "draws": model.draws}


def gradients(model: Model, early: list[int], batch: Any, kept: dict[str, Any]) -> Any:
    """The gradients in `early` are handed over as soon as they exist, to be reduced while backward goes on."""
    receipts = {}

    def deliver(at: int, leaf: Any) -> None:
        if at in early:
            receipts[at] = torch.ops.canter.deliver(torch.where(model.counted, leaf.grad, 0), at)

    done, grads = model.differentiate(batch, kept["held"], kept["floats"], deliver if early else None)
    grads = [
        None if grad is None or at in receipts else torch.where(model.counted, grad, 0) for at, grad in enumerate(grads)
    ]
    return {"pass": done, "grads": grads, "receipts": receipts, "draws": model.draws}


_receivers: list[Callable[[Tensor, int], None]] = []


@contextmanager
def delivering(receive: Callable[[Tensor, int], None]) -> Iterator[None]:
    """Around a run of `gradients`: where its early gradients go."""
    _receivers.append(receive)
    try:
        yield
    finally:
        _receivers.remove(receive)


def _deliver(grad: Tensor, at: int) -> Tensor:
    _receivers[-1](grad, at)
    return grad.new_empty(())


_library = torch.library.Library("canter", "FRAGMENT")
_library.define("deliver(Tensor grad, int at) -> Tensor")
_library.impl("deliver", _deliver, "CompositeExplicitAutograd")
_library.impl("deliver", lambda grad, at: grad.new_empty(()), "Meta")

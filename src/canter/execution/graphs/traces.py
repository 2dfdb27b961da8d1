"""Traces `canter.step` into graphs, by running it on stand-ins for the tensors.

`whole` is all of `train_step`. Where Python must come between backward and the update (several micro-batches or
processes, a hook on gradients, an optimizer with no rule), `first_half` and `second_half` are traced apart.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from canter import step
from canter.backends import direct
from canter.core import nested
from canter.core.batches import MicroBatch
from canter.core.errors import CompileError, call_user
from canter.execution.eager import count_failures
from canter.execution.graphs.capture import Match
from canter.execution.graphs.programs import LayoutMatters
from canter.execution.graphs.update import GraphUpdate
from canter.kernels.checksums import Checksums
from canter.kernels.modes import Rewrites
from canter.losses.criterion import ClassFacts
from canter.losses.results import LossOutput
from canter.metrics.sums import Sums, count_of
from canter.step import StepConfig, StepRequest, Totals, Verdict


@dataclass(frozen=True)
class CapturedStep:
    """A captured model and loss, with all else that a trace of them depends on."""

    name: str  # of the phase
    match: Match
    config: StepConfig
    request: StepRequest
    batch: MicroBatch
    varying: list[list[int]]  # for each of its tensors, the dimensions whose size may change
    trained: list[int]  # which of the held tensors the optimizer trains
    statistics: list[int]  # and which are running statistics, which a failed step must leave alone

    @property
    def params(self) -> list[Tensor]:
        held = self.match.held
        return [held[at] for at in self.trained]

    def key(self) -> tuple[Any, ...]:
        config, profiled = self.config, self.request.stopwatch is not None
        settings = config.clip, config.combines_micro_batches, config.scales_loss, self.request.needs, profiled
        return self.match.key, tuple(self.trained), tuple(self.statistics), settings


@contextmanager
def rewriting(rewrites: Rewrites) -> Iterator[None]:
    try:
        with rewrites:
            yield
    except (RuntimeError, ValueError) as error:  # such as a view that the new layout forbids
        if rewrites.layouts.changed:
            raise LayoutMatters from error
        raise
    if rewrites.layouts.changed and not rewrites.layouts.is_safe():
        raise LayoutMatters


def as_plain_would_lie(match: Match, returned: Any) -> Any:
    """What `match.run` returned, laid out as without the rewrites. Code that gets it may call `view`."""

    def laid_out(tensor: Tensor, stand_in: Tensor) -> Tensor:
        order = match.graph.orders.get(id(stand_in))
        if order is None or tensor.permute(order).is_contiguous():
            return tensor
        return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.dim())])

    return nested.with_tensors(returned, map(laid_out, nested.tensors(returned), nested.tensors(match.returned)))


def refuse_sparse(grads: list[Any]) -> None:
    if any(grad is not None and grad.is_sparse for grad in grads):
        raise CompileError("a gradient is sparse")


class TracedModel:
    """`step.ModelOps`, on the captured graph and under the rewrites."""

    def __init__(self, captured: CapturedStep, kept: dict[str, Any], changes_layouts: bool) -> None:
        self.name, self.captured, self.kept = captured.name, captured, kept
        self.held = [t.detach().requires_grad_() if at in captured.trained else t for at, t in enumerate(kept["held"])]
        self.params = [self.held[at] for at in captured.trained]
        *self.floats, loss_scale = kept["floats"].unbind()
        self.config = replace(captured.config, waits=False)  # no value is known while tracing
        self.request = captured.request._replace(loss_scale=loss_scale, meanwhile=None)
        self.rewrites = Rewrites(captured.config.device, changes_layouts)
        self.sums: Sums = {}

    def forward(self, micro_batch: MicroBatch) -> LossOutput:
        match = self.captured.match
        with torch.enable_grad(), rewriting(self.rewrites), self.rewrites.functions:
            fields, self.sums = match.run(nested.leaves(micro_batch), self.held, self.floats, match.constants)
        return LossOutput(**fields | {"facts": ClassFacts.of(fields["facts"])})

    def backward(self, micro_batch: MicroBatch, loss: Tensor, gradient: Tensor, is_last: bool) -> None:
        with torch.enable_grad(), rewriting(self.rewrites), torch.autograd.set_multithreading_enabled(False):
            call_user(loss.backward, gradient)
        refuse_sparse([p.grad for p in self.params])

    def measure(self, result: LossOutput) -> Sums:
        """The captured graph has measured already."""
        total = f"total:{self.name}"
        return self.sums | {total: self.rewrites.bounds.poison(self.sums[total])}

    def add_to_sums(self, sums: Sums) -> None:
        for key, value in sums.items():
            self.kept["sums"][key].add_(value)

    def sit_out(self, request: StepRequest) -> None:
        raise NotImplementedError("A graph is traced only for a micro-batch that is there.")


@dataclass
class TracedOptimizer:
    """`step.OptimizerOps`, for one process, with the update written out by its rule."""

    update: GraphUpdate
    params: list[Tensor]
    read_grads: Callable[[], list[Any]]  # one for each parameter, or None
    kept: dict[str, Any]
    checksum: Any

    def zero_grad(self) -> None:
        """A trace starts with no gradients."""

    def grads(self) -> list[Tensor]:
        return [grad for grad in self.read_grads() if grad is not None]

    def all_reduce(self, totals: Totals) -> Totals:
        return totals

    def unless_failed_before(self, succeeded: Tensor) -> Tensor:
        return count_failures(self.kept["failures"], succeeded)

    def step(self, applied: Tensor, request: StepRequest, totals: Totals) -> None:
        self.update.trace(self.params, self.read_grads(), self.kept["states"], self.kept["numbers"], applied)


def _micro_batch(batch: MicroBatch) -> MicroBatch:
    """The captured graph has its own count of rows. To count them here would fix a size that may vary."""
    return batch._replace(told_rows=1)


def whole(
    captured: CapturedStep, update: GraphUpdate, batch: Any, kept: dict[str, Any], changes_layouts: bool
) -> dict[str, Any]:
    statistics = [(kept["held"][at], kept["held"][at].clone()) for at in captured.statistics]
    model = TracedModel(captured, kept, changes_layouts)
    params = [kept["held"][at] for at in captured.trained]
    optimizer = TracedOptimizer(update, params, lambda: [p.grad for p in model.params], kept, model.rewrites.checksums)

    output = step.train_step(model, optimizer, model.config, model.request, [_micro_batch(batch)])

    for statistic, before in statistics:
        direct.copy_if(~output.succeeded, statistic, before)
    return {
        "total": output.totals.total,
        "count": output.totals.count,
        "part": output.parts[0]._replace(sums={}, for_hooks=output.for_hooks),
        "used": [p.grad is not None for p in model.params],
        "draws": model.rewrites.draws.outputs(),
    }


def first_half(
    captured: CapturedStep, early: list[int], batch: Any, kept: dict[str, Any], changes_layouts: bool
) -> dict[str, Any]:
    """The gradients numbered in `early` are handed over as soon as they exist, to be reduced while backward goes on."""
    model, receipts = TracedModel(captured, kept, changes_layouts), {}

    def if_counted(grad: Any) -> Tensor:
        """A micro-batch that counts nothing may give NaN, and must add nothing."""
        is_empty = count_of(model.sums, model.name) == 0
        if not direct.is_listed(grad):
            return torch.where(is_empty, 0, grad)
        direct.copy_if(is_empty, grad, grad.new_zeros(()))
        return grad

    for at in early:
        model.params[at].register_post_accumulate_grad_hook(
            lambda p, at=at: receipts.update({at: torch.ops.canter.deliver(if_counted(p.grad), at)})
        )

    output = step.forward_and_backward(model, model.config, model.request, _micro_batch(batch), is_last=False)

    grads = [None if p.grad is None or at in receipts else if_counted(p.grad) for at, p in enumerate(model.params)]
    return {"output": output, "grads": grads, "receipts": receipts, "draws": model.rewrites.draws.outputs()}


def second_half(config: StepConfig, update: GraphUpdate, fresh: Any, kept: dict[str, Any], _: bool) -> Verdict:
    grads, (total, count) = fresh
    optimizer = TracedOptimizer(update, kept["params"], lambda: grads, kept, Checksums())
    totals = Totals(total, count, rows=0, loss_is_sum=False)
    return step.clip_and_update(optimizer, replace(config, waits=False), StepRequest(), totals)._replace(totals=None)


_receivers: list[Callable[[Tensor, int], None]] = []


@contextmanager
def delivering(receive: Callable[[Tensor, int], None]) -> Iterator[None]:
    """Around a run of `first_half`: where its early gradients go."""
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

"""One training step: what happens to the model, in order.

`train_step` is the only statement of the step. The eager executor calls it on real tensors. The graph executor traces
this same function, compiles the trace, and runs that from then on. So the code here takes numbers and tensors alike,
and branches only on settings, which a trace can fix. Of the model's values it says `a & b` and `only_if(...)`.

This file is the maths alone. A faster way to run some operation, such as a convolution, is called a rewrite. It is a
file in `kernels/` with an entry in `kernels/registry.py`, and needs no change here.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from canter.core import devices
from canter.core.batches import MicroBatch
from canter.core.stopwatch import Stopwatch
from canter.distributed.world import World
from canter.hooks import needs
from canter.losses.results import LossOutput
from canter.metrics.sums import Sums, add_sums, as_wide, count_of, only_if, total_of
from canter.optim import gradients


def train_step(
    model: "ModelOps",
    optimizer: "OptimizerOps",
    config: "StepConfig",
    request: "StepRequest",
    micro_batches: Sequence[MicroBatch | None],
    backward: "Callable[..., MicroBatchOutput] | None" = None,
    update: "Callable[..., Verdict] | None" = None,
) -> "StepOutput":
    """One update, from `accumulate` micro-batches on each process.

    `backward` and `update` are the two halves below. The graph executor passes compiled copies of them when the step
    cannot be one graph, because Python must run in between.
    """
    backward, update = backward or forward_and_backward, update or clip_and_update

    # 1. Add up the gradients of this process's micro-batches.
    optimizer.zero_grad()
    parts: list[MicroBatchOutput] = []
    rows, loss_is_sum = 0, False
    sums: Sums = {}  # of the loss and the metrics, each as a total and a count
    for number, micro_batch in enumerate(micro_batches, start=1):
        if micro_batch is None:  # the batch has fewer rows than there are processes
            model.sit_out(request)
            continue
        if parts and parts[-1].carry is not None:  # a recurrent model goes on from its state after the last one
            micro_batch = micro_batch._replace(carry=parts[-1].carry)
        part = backward(model, config, request, micro_batch, number == len(micro_batches))
        request.lap("backward")
        parts.append(part)
        rows, loss_is_sum = rows + micro_batch.rows, loss_is_sum or part.loss_is_sum
        # A micro-batch whose labels are all ignored has a loss of 0/0, which must not reach the sums.
        sums = add_sums(sums, only_if(config.number(count_of(part.sums, model.name)) != 0, part.sums))

    # 2. Add up the gradients and the totals of all processes.
    total, count = config.number(total_of(sums, model.name)), config.number(count_of(sums, model.name))
    totals = optimizer.all_reduce(Totals(total, count, rows, loss_is_sum))

    # 3. Divide out the counts and fp16's loss scale. `.grad` is then the gradient of the loss over the whole step.
    divisor = unscale(optimizer, config, request, totals)
    for_hooks = needs.join_needs([part.for_hooks for part in parts], request.needs, divisor)

    # 4. The `on_grads` hooks see the gradients before clipping, and may change them.
    if request.on_grads is not None:
        request.on_grads(model.name, totals, for_hooks)

    # 5. Clip, check that all is finite, and update.
    verdict = update(optimizer, config, request, totals)
    totals = verdict.totals or totals

    # 6. Only a step that was applied counts towards the reported loss and metrics.
    if verdict.norm is not None and config.world.leads:  # every process has the same
        sums = sums | {f"norms:{model.name}": verdict.norm, f"steps:{model.name}": 1}
    model.add_to_sums(only_if(verdict.applied, sums))
    request.lap("update")
    return StepOutput(totals, verdict.succeeded, for_hooks, parts)


def forward_and_backward(
    model: "ModelOps", config: "StepConfig", request: "StepRequest", micro_batch: MicroBatch, is_last: bool
) -> "MicroBatchOutput":
    """Add one micro-batch's gradients to `.grad`."""
    micro_batch = needs.track_inputs(micro_batch, request.needs)
    result = model.forward(micro_batch)
    if not result.loss.requires_grad:
        raise ValueError("The loss does not depend on a trainable parameter. Is all frozen, or the loss detached?")
    needs.track_output(result.output, request.needs)

    # Micro-batches may differ in size. So each mean becomes a sum here, and `unscale` divides by the whole count.
    weight = request.loss_scale
    if config.combines_micro_batches and not result.summed:
        weight = weight * result.count
    model.backward(micro_batch, result.loss, first_gradient(result.loss, weight, request), is_last)

    for_hooks = needs.take_needs(micro_batch, result.output, result.target, request.needs)
    return MicroBatchOutput(model.measure(result), result.summed, for_hooks, result.facts.plain(), result.carry)


def first_gradient(loss: Tensor, weight: Any, request: "StepRequest") -> Tensor:
    """Backward from this is the same as `(loss * weight).backward()`."""
    one = torch.ones_like(loss) if request.stopwatch is None else request.stopwatch.end_forward(loss)
    if isinstance(weight, Tensor):
        return (one * weight.detach()).to(loss.dtype)
    return one if weight == 1 else one * weight


def unscale(optimizer: "OptimizerOps", config: "StepConfig", request: "StepRequest", totals: "Totals") -> Any:
    """Undo the weights of `forward_and_backward`. Returns what the gradients were divided by, or None."""
    if not config.combines_micro_batches and not config.scales_loss:
        return None
    divisor = request.loss_scale
    if config.combines_micro_batches and not totals.loss_is_sum:
        divisor = divisor * totals.count_or_one
    # FSDP has averaged the gradients over the processes, where their sum is wanted.
    averaged_over = config.world.size if config.sharded else 1
    gradients.multiply(optimizer.grads(), averaged_over / divisor)
    return divisor


def clip_and_update(
    optimizer: "OptimizerOps", config: "StepConfig", request: "StepRequest", totals: "Totals"
) -> "Verdict":
    """The weights change only if the loss and every gradient are finite."""
    size = config.number(clip(optimizer, config))
    if request.meanwhile is not None:
        request.meanwhile()
    total, count, size = config.read(totals.total, totals.count, size)  # the one place where a step waits for a GPU
    totals = Totals(total, count, totals.rows, totals.loss_is_sum)

    is_finite = abs(total + size) < math.inf
    is_empty = count == 0  # such a step has nothing to apply, but counts as a step like any other
    succeeded = optimizer.unless_failed_before(is_finite | is_empty)
    applied = succeeded & (count > 0)
    optimizer.step(applied, request, totals)
    return Verdict(applied, succeeded, None if config.clip is None else size, totals)


def clip(optimizer: "OptimizerOps", config: "StepConfig") -> Any:
    """Scale the gradients down to a joint norm of `clip`. Returns a number that is finite only if they all were."""
    grads = optimizer.grads()
    if config.clip is None or not grads:
        return optimizer.checksum(grads)
    norm = gradients.joint_norm(grads)
    gradients.multiply(grads, (config.clip / (norm + 1e-6)).clamp(max=1))
    return norm


# What the step asks of an executor. `execution/eager.py` has the plain PyTorch behind each method.


class ModelOps(Protocol):
    name: str  # of the phase: "loss", unless the trainer has several losses

    def forward(self, micro_batch: MicroBatch) -> LossOutput:
        """`preprocess`, the model and the loss, under autocast."""

    def backward(self, micro_batch: MicroBatch, loss: Tensor, gradient: Tensor, is_last: bool) -> None:
        """`loss.backward(gradient)`. During the last one, finished gradients start on their way to other processes."""

    def measure(self, result: LossOutput) -> Sums:
        """The totals and counts of the loss and the metrics."""

    def add_to_sums(self, sums: Sums) -> None:
        """Add to the running sums from which the next record is made."""

    def sit_out(self, request: "StepRequest") -> None:
        """Take part in a sharded model's exchanges, with no rows of one's own."""


class OptimizerOps(Protocol):
    def zero_grad(self) -> None: ...

    def grads(self) -> list[Tensor]: ...

    def all_reduce(self, totals: "Totals") -> "Totals":
        """Sum `.grad` and the totals over the processes."""

    def checksum(self, grads: list[Tensor]) -> Any:
        """A number that is finite only if all the gradients are."""

    def unless_failed_before(self, succeeded: Any) -> Any:
        """A GPU may run many steps ahead of Python. Once one has failed, none is applied, until the loop raises."""

    def step(self, applied: Any, request: "StepRequest", totals: "Totals") -> None:
        """`optimizer.step()`, if `applied`."""


# What goes into a step.


@dataclass(frozen=True)
class StepConfig:
    """What holds for a whole fit."""

    world: World  # the device, and the processes
    autocast_dtype: torch.dtype | None
    accumulate: int
    clip: float | None
    sharded: bool
    fast_kernels: bool  # whether eager steps may use kernels that differ from torch's usual ones in rounding
    skips_nonfinite: bool = False  # otherwise such a step is an error
    waits: bool = True  # whether Python learns how each step went before its update. A named tier on a GPU does not
    exact: bool = False  # on a GPU, the run is to resume to the same bits

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def combines_micro_batches(self) -> bool:
        return self.accumulate > 1 or self.world.size > 1

    @property
    def scales_loss(self) -> bool:
        return self.autocast_dtype is torch.float16

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.autocast_dtype is None else torch.autocast(self.device.type, self.autocast_dtype)

    def number(self, scalar: Any) -> Any:
        """A scalar as a Python number. It stays a tensor in a graph, and where reading it would wait for a GPU."""
        if not isinstance(scalar, Tensor):
            return scalar
        return scalar.item() if self.waits and scalar.is_cpu else as_wide(scalar)

    def read(self, *numbers: Any) -> Sequence[Any]:
        """Those that `number` has left on a GPU, if the step is to wait for it."""
        return devices.read(numbers) if self.waits and self.world.device.type != "cpu" else numbers


class StepRequest(NamedTuple):
    """What holds for one step."""

    loss_scale: Any = 1.0  # other than 1 only under fp16
    needs: frozenset[str] = frozenset()  # what the hooks that are due have asked to see, such as "output"
    on_grads: Callable[[str, "Totals", dict[str, Any]], None] | None = None
    stopwatch: Stopwatch | None = None  # with `fit(profile=True)`
    spare_batch: Callable[[], MicroBatch] | None = None  # for `sit_out`
    recompute: Callable[[], "Totals"] | None = None  # the gradients anew, for the closure of L-BFGS and the like
    meanwhile: Callable[[], None] | None = None  # while a GPU works on backward, the next batch is sent to it

    def lap(self, part: str | None) -> None:
        if self.stopwatch is not None:
            self.stopwatch.lap(part)


# What comes out. In a graph, and on a GPU that is not waited for, the numbers and booleans are tensors.


class MicroBatchOutput(NamedTuple):
    sums: Sums
    loss_is_sum: bool  # the loss is a sum over its count, not a mean
    for_hooks: dict[str, Any]
    facts: tuple[Any, ...]  # what the loss showed of the model's output, such as that it is logits
    carry: Any


class Totals(NamedTuple):
    """The loss of a whole step, as its total and the count of things (rows or tokens) that it is over."""

    total: Any
    count: Any
    rows: int
    loss_is_sum: bool

    @property
    def count_or_one(self) -> Any:
        is_empty = self.count == 0
        return self.count + is_empty

    @property
    def mean(self) -> Any:
        return self.total / self.count_or_one


class Verdict(NamedTuple):
    applied: Any  # the weights were updated
    succeeded: Any  # nothing was NaN or infinite
    norm: Any = None  # of the gradients before clipping, if they were clipped
    totals: Totals | None = None  # as they were read from a GPU


class StepOutput(NamedTuple):
    totals: Totals
    succeeded: Any
    for_hooks: dict[str, Any]
    parts: list[MicroBatchOutput]

    @property
    def failed(self) -> bool:
        """Whether it is known to have failed."""
        return self.succeeded is False

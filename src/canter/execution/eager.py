"""Runs the step as a plain PyTorch loop would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from canter import step
from canter.core import nested, seeds
from canter.core.batches import MicroBatch
from canter.core.tensors import buffers_kept
from canter.data.source import Source
from canter.distributed.reducer import Reducer
from canter.execution.executor import BoundPhase
from canter.execution.plan import Plan
from canter.kernels.eager import FastProducts
from canter.losses.results import LossOutput, NoLoss
from canter.metrics.sums import MetricSums, Sums
from canter.optim import gradients, stepping
from canter.optim.joint import members
from canter.optim.stale import StaleCheck
from canter.optim.state import parameters
from canter.private.packing import LengthsToHost
from canter.step import MicroBatchOutput, StepConfig, StepOutput, StepRequest, Totals, Verdict


class EagerModel:
    """`step.ModelOps`."""

    def __init__(
        self,
        phase: BoundPhase,
        config: StepConfig,
        sums: MetricSums,
        reducer: Reducer,
        see_loss: Callable[[str, Tensor], None] | None,
    ) -> None:
        self.name, self.phase, self.loss_fn = phase.name, phase, phase.loss_fn
        self.config, self.sums, self.reducer, self.see_loss = config, sums, reducer, see_loss
        self.products = FastProducts(phase.loss_fn.model, config.device, config.fast_kernels)
        may_pack = config.device.type != "cpu" and any(
            isinstance(each, nn.RNNBase) for each in self.loss_fn.model.modules()
        )
        self.packing: Callable[[], Any] = LengthsToHost if may_pack else nullcontext

    def forward(self, micro_batch: MicroBatch) -> LossOutput:
        try:
            with self.products.on(micro_batch), self.config.autocast(), self.packing():
                result = self.loss_fn(micro_batch, training=True)
        except Exception as error:
            self.loss_fn.annotate(error, micro_batch)
            raise
        if self.see_loss is not None:
            self.see_loss(self.name, result.loss)
        if self.config.combines_micro_batches and not result.count:
            # Backward from 0/0 would spread NaN over the other micro-batches' gradients. FSDP still needs a backward.
            result.loss = result.loss.nan_to_num(0) if self.config.sharded else self.phase.params()[0].sum() * 0
        return result

    def backward(self, micro_batch: MicroBatch, loss: Tensor, gradient: Tensor, is_last: bool) -> None:
        overlaps = is_last and self.config.world.size > 1
        try:
            with self.products.on(micro_batch), self.reducer.overlapping() if overlaps else nullcontext():
                loss.backward(gradient, inputs=None if self.phase.alone else self.phase.params())
        except Exception as error:
            self.loss_fn.annotate(error, micro_batch)
            raise

    def measure(self, result: LossOutput) -> Sums:
        return self.sums.measure(result, self.name, self.config.number)

    def add_to_sums(self, sums: Sums) -> None:
        self.sums.add(sums)

    def sit_out(self, request: StepRequest) -> None:
        if self.config.sharded and request.spare_batch is not None:
            loss = self.forward(request.spare_batch()).loss
            loss.backward(torch.zeros_like(loss))

    def rehearse(self, micro_batch: MicroBatch, training: bool = True) -> LossOutput:
        """A forward pass that leaves no trace. It raises whatever plain PyTorch would raise for this batch."""
        with buffers_kept(self.loss_fn.model), seeds.borrowed(self.config.device):
            try:
                with self.config.autocast(), self.packing():
                    result = self.loss_fn(nested.on_tensors(Tensor.clone, micro_batch), training)
            except Exception as error:
                self.loss_fn.annotate(error, micro_batch)
                raise
            self.sums.measure(result, self.name, Tensor.item)
        return result


class EagerOptimizer:
    """`step.OptimizerOps`."""

    def __init__(self, phase: BoundPhase, config: StepConfig, reducer: Reducer, plan: Plan, stale: StaleCheck) -> None:
        self.phase, self.optimizer, self.config = phase, phase.optimizer, config
        self.reducer, self.plan, self.stale = reducer, plan, stale
        self.failures = torch.zeros((), dtype=torch.int64, device=config.device)  # see `count_failures`
        self.all_compiled = False  # in the latest step, the plan of every process said so

    def zero_grad(self) -> None:
        stepping.zero_grad(self.optimizer)
        if self.config.world.size > 1:
            self.reducer.begin(self.phase.params())

    def grads(self) -> list[Tensor]:
        return [p.grad for p in parameters(self.optimizer) if p.grad is not None]

    def all_reduce(self, totals: Totals) -> Totals:
        if self.config.world.size == 1:
            return totals
        total, count, rows, loss_is_sum, eager = self.reducer.finish([*totals, not self.plan.compiled])
        self.all_compiled = not eager
        return Totals(total, count, int(rows), bool(loss_is_sum))

    def checksum(self, grads: list[Tensor]) -> Any:
        return gradients.checksum(grads)

    def unless_failed_before(self, succeeded: Any) -> Any:
        return bool(succeeded) if self.config.waits else count_failures(self.failures, succeeded)

    def step(self, applied: Any, request: StepRequest, totals: Totals) -> None:
        if self.stale.is_suspicious and applied:
            self.stale.verify(self.optimizer, used=[p for p in self.phase.params() if p.grad is not None])
        if not self.config.waits:
            stepping.step_optimizer(self.optimizer, self.config.fast_kernels, unless=~applied)
        elif applied and request.recompute is not None:
            members(self.optimizer)[0].step(self._closure(totals, request.recompute))
        elif applied:
            stepping.step_optimizer(self.optimizer, self.config.fast_kernels)

    def _closure(self, first: Totals, recompute: Callable[[], Totals]) -> Any:
        """Its first call is answered from the work in hand, unless the optimizer has changed something by then."""
        untouched = stepping.write_counts(self.optimizer)

        def closure() -> Tensor:
            nonlocal untouched
            is_current = untouched is not None and untouched == stepping.write_counts(self.optimizer)
            untouched = None
            with torch.enable_grad():
                totals = first if is_current else recompute()
            return torch.tensor(float(totals.total if totals.loss_is_sum else totals.mean), dtype=torch.float64)

        return closure


def count_failures(failures: Tensor, succeeded: Tensor) -> Tensor:
    """`failures` counts the steps from the first that failed on. So Python can later tell which step that was."""
    succeeded = succeeded & (failures == 0)
    failures.add_(~succeeded)
    return succeeded


class EagerExecutor:
    def __init__(
        self,
        phase: BoundPhase,
        config: StepConfig,
        sums: MetricSums,
        plan: Plan,
        stale: StaleCheck,
        see_loss: Callable[[str, Tensor], None] | None = None,
    ) -> None:
        """`see_loss` is shown each loss before backward, with the phase's name."""
        reducer = Reducer(config.world, config.sharded)
        self.phase, self.config = phase, config
        self.model = EagerModel(phase, config, sums, reducer, see_loss)
        self.optimizer = EagerOptimizer(phase, config, reducer, plan, stale)

    @cached_property
    def _takes_closure(self) -> bool:
        return stepping.takes_closure(self.phase.optimizer)

    def train_step(
        self,
        micro_batches: Sequence[MicroBatch | None],
        request: StepRequest,
        seed: int,
        backward: Any = None,
        update: Any = None,
    ) -> StepOutput:
        """`backward` and `update` are handed on to `step.train_step`."""
        seeds.seed_all(seed, self.config.device)
        if self._takes_closure:
            request = request._replace(recompute=partial(self._recompute, micro_batches, request, seed, backward))
        return step.train_step(self.model, self.optimizer, self.config, request, micro_batches, backward, update)

    def _recompute(
        self, micro_batches: Sequence[MicroBatch | None], request: StepRequest, seed: int, backward: Any
    ) -> Totals:
        """The same batches with the same random numbers, at the weights that the optimizer is trying."""

        def clip_only(*_: Any) -> Verdict:
            step.clip(self.optimizer, self.config)
            return Verdict(applied=False, succeeded=True)

        unwatched = StepRequest(request.loss_scale, spare_batch=request.spare_batch)
        return self.train_step(micro_batches, unwatched, seed, backward, clip_only).totals

    def take_up(self, parts: Sequence[MicroBatchOutput]) -> None:
        """After a step that has succeeded, in any tier: what lives outside the step gets its results."""
        for part in parts:
            self.phase.carry.keep(part.carry)
            if self.model.sums.needs:
                self.model.sums.add_outputs(part.for_hooks, part.facts, self.phase.name)

    def train_burst(self, source: Source, request: StepRequest, most: int, after_step: Callable[[int], bool]) -> None:
        """Eager steps gain nothing by it."""

    def close(self) -> None:
        """It holds nothing that needs it."""

    def forward(self, micro_batch: MicroBatch, with_loss: bool) -> Any:
        """Without training: the `LossOutput` of a whole batch, or the model's output for inputs alone."""
        loss_fn = self.phase.loss_fn
        try:
            with self.model.products.on(micro_batch), self.config.autocast(), self.model.packing():
                return self._loss_in_eval_mode(micro_batch) if with_loss else loss_fn.predict(micro_batch.batch)
        except Exception as error:
            loss_fn.annotate(error, micro_batch, predicting=not with_loss)
            raise

    def _loss_in_eval_mode(self, micro_batch: MicroBatch) -> LossOutput:
        loss_fn = self.phase.loss_fn
        try:
            return loss_fn(micro_batch, training=False)
        except NoLoss as refusal:
            # A detector returns detections in eval mode, and its losses only in training mode.
            with _containers_in_training_mode(loss_fn.model), buffers_kept(loss_fn.model):
                result = loss_fn(micro_batch, training=False)
            loss_fn.has_loss_in_eval_mode, result.output = False, refusal.result
            return result


@contextmanager
def _containers_in_training_mode(model: nn.Module) -> Iterator[None]:
    """Layers such as dropout and BatchNorm, which hold no others, stay in eval mode."""
    modes = {module: module.training for module in model.modules() if module is model or list(module.children())}
    try:
        for module in modes:
            module.training = not isinstance(module, nn.MultiheadAttention)  # which has dropout of its own
        yield
    finally:
        for module, training in modes.items():
            module.training = training

"""What becomes of a step whose loss or gradient is not finite: it is undone, and then skipped or reported."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from canter.core import nested
from canter.core.batches import MicroBatch
from canter.core.errors import NonFiniteError
from canter.core.progress import Progress
from canter.core.snapshot import Snapshot
from canter.core.tensors import copy_buffers, is_set, running_statistics
from canter.execution.eager import EagerExecutor
from canter.execution.executor import BoundPhase
from canter.execution.plan import Plan
from canter.optim.joint import members
from canter.optim.scaler import LossScaler
from canter.private.eager import copy_all
from canter.step import StepOutput

_MOST_SKIPS_IN_A_ROW = 1000
_LEAST_LOSS_SCALE = 2**-24
_WAIT_EVERY = 0.25  # seconds for which a GPU may run ahead


class Failures:
    def __init__(self, executors: list[EagerExecutor], scaler: LossScaler, progress: Progress, plan: Plan) -> None:
        self.executors, self.scaler, self.progress, self.plan = executors, scaler, progress, plan
        self.config, self.sums = executors[0].config, executors[0].model.sums
        self.waited = time.monotonic()
        self.copies: list[Tensor] = []
        # A failed step must not leave its NaN in BatchNorm's statistics, nor a skipped one anything in any buffer.
        model = executors[0].phase.loss_fn.model
        if self.config.skips_nonfinite or scaler.active:
            self.buffers = list(model.buffers())
        else:
            self.buffers = running_statistics(model) if self.config.waits else []

    def prepare_undo(self, earlier: list[EagerExecutor]) -> Callable[[], None]:
        """Before a step. If its last phase fails, the `earlier` ones have already updated, and must be undone too."""
        if not earlier or not self.config.waits:
            return self._copy_buffers()
        self.sums.settle()
        params = [p for each in earlier for p in each.phase.params()]
        optimizers = [optimizer for each in earlier for optimizer in members(each.phase.optimizer)]
        snapshot = Snapshot([*params, *self.buffers, *self.sums.sums.values()], optimizers)

        def undo() -> None:
            self.sums.clear_sums()  # the earlier phases may have added new ones, which the snapshot does not know
            snapshot.restore()

        return undo

    def _copy_buffers(self) -> Callable[[], None]:
        """On a GPU that is one kernel for them all, into copies that are made once."""
        if self.config.device.type == "cpu":
            return copy_buffers(self.buffers)
        buffers = [buffer for buffer in self.buffers if is_set(buffer)]
        if [buffer.shape for buffer in buffers] != [copy.shape for copy in self.copies]:
            self.copies = [buffer.clone() for buffer in buffers]
        elif buffers:
            copy_all(self.copies, buffers)
        return lambda: copy_all(buffers, self.copies) if buffers else None

    def note_success(self) -> None:
        self.scaler.after_good_step()

    def skip_or_raise(
        self, executor: EagerExecutor, output: StepOutput, micro_batches: Sequence[MicroBatch | None]
    ) -> None:
        own = [micro_batch for micro_batch in micro_batches if micro_batch is not None]
        executor.optimizer.failures.zero_()
        if self.plan.tier != "eager" or (self.config.device.type != "cpu" and self.sums.metrics):
            for (
                micro_batch
            ) in own:  # a graph or a GPU cannot raise, as for a label out of range: the step fails instead
                executor.model.rehearse(micro_batch)

        total, scaler = float(output.totals.total), self.scaler
        overflowed = scaler.active and not math.isnan(total) and scaler.scale > _LEAST_LOSS_SCALE
        self.progress.fail_step()
        may_skip = overflowed or self.config.skips_nonfinite
        if not may_skip or self.progress.skips_in_a_row > _MOST_SKIPS_IN_A_ROW:
            error = self._error("A gradient" if math.isfinite(total) else f"The loss ({total})", executor.phase)
            for micro_batch in own:
                _note_values_that_are_not_finite(error, micro_batch)
            raise error
        self.progress.count_skip()
        if overflowed:
            scaler.after_overflow()

    def raise_if_gpu_failed(self, at_once: bool = True) -> None:
        """Wait for a GPU that runs ahead, and raise if a step has failed there. Unless `at_once`, only now and then."""
        if self.config.waits or not (at_once or time.monotonic() > self.waited + _WAIT_EVERY):
            return
        began, progress = time.perf_counter(), self.progress
        for executor in self.executors:
            if void_steps := int(executor.optimizer.failures):
                executor.optimizer.failures.zero_()
                every = executor.phase.every
                failed_step = (progress.step // every - void_steps + 1) * every
                progress.move_to(progress.epoch, failed_step - 1)
                raise self._error("The loss or a gradient", executor.phase)
        self.waited = time.monotonic()
        progress.spend("train", time.perf_counter() - began)

    def _error(self, what: str, phase: BoundPhase) -> NonFiniteError:
        where = "" if phase.alone else f" in phase {phase.name!r}"
        if self.config.skips_nonfinite:
            advice = f"So were the {_MOST_SKIPS_IN_A_ROW} before it."
        else:
            advice = 'Or pass fit(nonfinite="skip").'
        return NonFiniteError(
            f"{what} is not finite at step {self.progress.step + 1}{where}. "
            f"Look for NaN in the data, lower the rate, or set clip=. {advice}"
        )


def _note_values_that_are_not_finite(error: Exception, micro_batch: MicroBatch) -> None:
    for at, tensor in enumerate(nested.tensors(micro_batch.batch)):
        places: Any = [] if tensor.is_sparse else (~tensor.isfinite()).nonzero()
        if len(places):
            error.add_note(f"Tensor {at} of the batch is itself not finite, at {places[0].tolist()}.")

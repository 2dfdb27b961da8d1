"""Everything that a run is, between two steps."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.core import nested
from canter.core.errors import NonFiniteError, RunError
from canter.core.progress import Progress
from canter.core.tensors import local_part, running_statistics
from canter.data.source import Source
from canter.data.streams import Stream
from canter.distributed.world import World
from canter.execution.executor import BoundPhase
from canter.execution.plan import Plan
from canter.history.best import Best
from canter.history.confusion import Confusion
from canter.history.records import History, Record
from canter.losses.carry import Carry
from canter.metrics.sums import MetricSums, Sums, add_sums
from canter.optim import gradients
from canter.optim.joint import AnyOptimizer
from canter.optim.modes import OptimizerModes
from canter.optim.scaler import LossScaler
from canter.optim.scheduling import Schedule
from canter.optim.stale import StaleCheck, outside_parameters
from canter.optim.state import parameters, state_of
from canter.private.eager import plain_name
from canter.state.modes import Modes
from canter.state.modules import ModuleState, copy_weights
from canter.state.stage import Stage


class TrainState:
    """`parts` are by the names that they are saved under. Each has `state_dict` and `load_state_dict`."""

    def __init__(
        self,
        world: World,
        model: nn.Module,
        other_modules: dict[str, nn.Module],
        phases: Sequence[BoundPhase],
        scaler: LossScaler,
        sums: MetricSums,
        new_val_sums: Callable[[], MetricSums],
        more_parts: dict[str, Any],
    ) -> None:
        self.world, self.model, self.scaler, self.stage = world, model, scaler, Stage()
        optimizers: dict[str, AnyOptimizer] = {}  # by phase
        self.optimizers, self.optimizer_modes = optimizers, OptimizerModes(optimizers.values())
        self.carries: dict[str, Carry] = {phase.name: phase.carry for phase in phases if phase.carry.is_used}
        self.other_modules = other_modules  # a preprocess or a criterion that is a module
        self.sums, self.classes = sums, sums.classes  # the names of the classes, if the training data has them
        # By split. A torchmetrics wrapper may remember earlier validations.
        self.val_sums: defaultdict[str, MetricSums] = defaultdict(new_val_sums)
        self.progress, self.history, self.best, self.plan = Progress(), History(), Best(), Plan()
        self.modes = Modes(model, lambda: [p for optimizer in optimizers.values() for p in parameters(optimizer)])
        self.stale = StaleCheck([model, *other_modules.values()], optimizers.values())
        self.modules = {name: ModuleState(module) for name, module in ({"model": model} | other_modules).items()}
        self.source: Source | None = None  # the training data
        self.loaded_position: dict[str, Any] | None = None  # until there is data to give it to
        self.earlier_form: list[int] = []  # of the batches before those of `source`

        self.parts: dict[str, Any] = {"model": self.modules["model"], "modes": self.modes}
        self.parts |= {"progress": self.progress, "best": self.best} | self.modules
        self.parts |= {"scaler": scaler, "stage": self.stage, "optimizer modes": self.optimizer_modes}
        for phase in phases:
            self.use_optimizer(phase.name, phase.optimizer, phase.schedule)
        self.parts |= more_parts

    def use_optimizer(self, phase: str, optimizer: AnyOptimizer | None, schedule: Schedule) -> None:
        self.optimizers.pop(phase, None)
        self.parts.pop(f"optimizer:{phase}", None)
        if optimizer is not None:
            self.optimizers[phase], self.parts[f"optimizer:{phase}"] = optimizer, state_of(optimizer, self.model)
        self.parts[f"schedule:{phase}"] = schedule

    @property
    def batch_form(self) -> list[int]:
        """Of the batches that it has been trained on."""
        return self.earlier_form if self.source is None or self.source.form is None else self.source.form

    def reset_carries(self) -> None:
        for carry in self.carries.values():
            carry.reset()

    def frozen_tensors(self) -> list[Tensor]:
        """The weights that no step trains, and the buffers that are no running statistics."""
        changing = {id(p) for each in self.optimizers.values() for p in parameters(each) if p.requires_grad}
        changing |= set(map(id, running_statistics(self.model)))
        modules = [self.model, *self.other_modules.values()]
        return [t for each in modules for t in (*each.parameters(), *each.buffers()) if id(t) not in changing]

    def take_up_changes(self, new_epoch: bool) -> None:
        """Before steps: the user's code may have unfrozen or replaced layers. The costlier look is once an epoch."""
        self.modes.wake()
        if new_epoch:
            self.stale.refresh()

    def named_gradients(self, phase: str) -> dict[str, Tensor]:
        own = {id(p) for p in parameters(self.optimizers[phase]) if p.requires_grad}
        named = self.model.named_parameters()
        return {plain_name(name): p.grad for name, p in named if id(p) in own and p.grad is not None}

    def use_data(self, source: Source, is_new: bool) -> Source:
        """The source to train on. The same data goes on where it stopped, and new data starts the epoch afresh."""
        before, position = self.source, self._position()
        if isinstance(before, Stream) and before.data is source.data:
            is_edited_list = is_new and isinstance(before.data, Sequence)
            if not is_edited_list:  # the open stream goes on, since it may not be possible to read it again
                return before
        was_one_pass = isinstance(before, Stream) and before.length is None
        if position is not None and not is_new and not was_one_pass:
            source.load_state_dict(position)
        elif position is not None:
            in_mid_epoch = position["position"] or position["restart"]
            self.reset_carries()
            source.take_over(self.progress.epoch, bool(position["over"]), self.progress.attempts if in_mid_epoch else 0)
        else:
            source.start(self.progress.epoch)
        self.earlier_form, self.source = self.batch_form, source
        return source

    def _position(self) -> dict[str, Any] | None:
        return self.loaded_position if self.source is None else self.source.state_dict()

    def _outside_parameters(self) -> list[Tensor]:
        return outside_parameters(self.stale.modules, self.stale.optimizers)

    def copy_model(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The weights, and the rest of what the model's outputs and its loss depend on."""
        rest: dict[str, Any] = {name: part.state_dict() for name, part in self.modules.items()}
        del rest["model"]["weights"]
        rest["outsiders"] = self._outside_parameters()
        return copy_weights(self.model), nested.on_tensors(lambda t: t.detach().to("cpu", copy=True), rest)

    @torch.no_grad()
    def load_model(self, weights: dict[str, Any], rest: dict[str, Any] | None) -> None:
        """What `copy_model` gave, as far as this trainer has a place for it."""
        rest = rest or {}
        model = {"buffers": {}, "numbers": None} | rest.get("model", {}) | {"weights": weights}
        self.modules["model"].load_values(model)
        for name, part in self.modules.items():
            is_torchs_loss = type(part.module).__module__.startswith("torch.nn.modules.loss")  # it learns nothing
            if name != "model" and name in rest and not is_torchs_loss:
                part.load_values(rest[name])
        outsiders, saved = self._outside_parameters(), rest.get("outsiders", [])
        if [p.shape for p in outsiders] == [value.shape for value in saved]:
            for p, value in zip(outsiders, saved):
                p.copy_(value)

    def collect(self) -> dict[str, Any]:
        """Every process calls this."""
        self._refuse_non_finite()
        own: dict[str, Any] = {
            "data": self._position(),
            "tally": self.sums.state_dict(),
            "plan": self.plan.state_dict(),
        }
        own["validation tallies"] = {split: sums.state_dict() for split, sums in self.val_sums.items()}
        own["carries"] = {phase: carry.state_dict() for phase, carry in self.carries.items()}
        if self.world.size > 1:
            own["buffers"] = list(self.model.buffers())
            own = nested.on_tensors(Tensor.cpu, own)
        tables = {
            name: [torch.from_numpy(np.array(table.counts)), table.names] for name, table in self.history.tables.items()
        }
        saved = {name: part.state_dict() for name, part in self.parts.items()} | self.stage.parked
        saved |= {
            "batch form": self.batch_form,
            "classes": self.classes,
            "history": self.history.records,
            "tables": tables,
        }
        return saved | {"processes": self.world.gather(own)}

    def _refuse_non_finite(self) -> None:
        """Finite gradients can still carry a weight past the largest float."""
        params = [p for p in self.model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]
        local = [local_part(t.detach()) for t in (*params, *running_statistics(self.model))]
        suspect = not abs(gradients.checksum(local)) < torch.inf
        if self.world.greatest(suspect and not all(p.isfinite().all() for p in local))[0]:
            raise NonFiniteError(f"A weight is not finite after step {self.progress.step}, so nothing was saved.")

    def restore(self, saved: dict[str, Any], leave_out: Collection[str]) -> None:
        for name, part in self.parts.items():
            if name in saved and name not in leave_out:
                part.load_state_dict(saved[name])
        self.history.records[:] = saved["history"]
        self.history.tables = {
            name: Confusion(counts.tolist(), names) for name, (counts, names) in saved["tables"].items()
        }
        self.history.best = self.best.record
        processes = saved["processes"]
        own = processes[self.world.rank] if len(processes) == self.world.size else self._regrouped(processes)
        self.source, self.loaded_position, self.earlier_form = None, own["data"], saved["batch form"]
        self.classes[:] = self.classes or saved["classes"]
        self.sums.load_state_dict(own["tally"])
        self.val_sums.clear()
        for split, tally in own.get("validation tallies", {}).items():
            self.val_sums[split].load_state_dict(tally)
        for phase, carry in self.carries.items():
            carry.load_state_dict(own.get("carries", {}).get(phase, []))
        self.plan.load_state_dict(own["plan"])
        for buffer, values in zip(self.model.buffers(), own.get("buffers", ())):
            buffer.copy_(values)

    def restore_counts(self, epoch: int, step: int, records: list[Record], best: Record | None) -> None:
        """Put the counts and the history as they once were, where the rest of that state is no longer kept."""
        self.progress.move_to(epoch, step)
        self.progress.set_closing_record(False)
        self.history.records[:] = records
        self.history.best, self.history.tables = best, {}

    def _regrouped(self, processes: list[dict[str, Any]]) -> dict[str, Any]:
        """For another number of processes: the position is common to all, and the first takes over the sums."""
        first = processes[0]
        data = first["data"] or {}
        objects = any(first["tally"]["foreign"].values()) or first["tally"].get("by place")
        if data.get("position") and (data.get("own") or objects or first["carries"]):
            raise RunError(
                f"The run stopped in mid-epoch on {len(processes)} processes, each with a stream, a carry or a "
                f"metric's rows of its own. Finish the epoch on {len(processes)} before changing to {self.world.size}."
            )
        sums: Sums = {}
        for process in processes if self.world.leads else ():
            sums = add_sums(sums, process["tally"]["sums"])
        return {"data": first["data"], "tally": {"sums": sums, "foreign": {}}, "plan": first["plan"] | {"memory": {}}}

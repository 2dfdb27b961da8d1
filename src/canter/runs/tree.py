"""The one state tree: everything that a run is, between two steps."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from canter import nested, optimizers, state
from canter.best import Best
from canter.confusion import Confusion
from canter.data.source import Source
from canter.distributed.world import World
from canter.errors import NonFiniteError, RunError
from canter.history import History
from canter.metrics.tally import Sums, Tally, add
from canter.modes import Modes
from canter.plan import Plan
from canter.progress import Progress
from canter.runs.fits import Calls
from canter.runs.job import Job
from canter.state import ModuleState, OptimizerState, local_part, statistics


@dataclass
class Tree:
    world: World
    model: nn.Module
    tally: Tally
    val_tally: Tally  # a torchmetrics wrapper may remember earlier validations
    job: Job
    parts: dict[str, Any]  # optimizers, schedules, hooks and the like: each has state_dict and load_state_dict
    progress: Progress = field(default_factory=Progress)
    history: History = field(default_factory=History)
    best: Best = field(default_factory=Best)
    plan: Plan = field(default_factory=Plan)
    fits: Calls = field(default_factory=Calls)
    source: Source | None = None
    position: dict[str, Any] | None = None  # a loaded data position, until there is data to give it to

    def __post_init__(self) -> None:
        self.optimizers = {name: part for name, part in self.parts.items() if isinstance(part, OptimizerState)}
        self.modes = Modes(self.model, self.held)
        own = {"model": ModuleState(self.model), "modes": self.modes, "progress": self.progress, "best": self.best}
        self.parts = own | self.parts | {"job": self.job, "fits": self.fits}
        self.modules = {name: part for name, part in self.parts.items() if isinstance(part, ModuleState)}

    def held(self) -> list[Tensor]:
        """The parameters of all the optimizers."""
        return [p for part in self.optimizers.values() for p in state.parameters(part.optimizer)]

    def outsiders(self) -> list[Tensor]:
        """Those of them that no module holds, such as a temperature in a closure."""
        owned = {id(p) for part in self.modules.values() for p in part.module.parameters()}
        return [p for p in self.held() if id(p) not in owned]

    def copy_model(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The weights, and the rest of what the model's outputs and its loss depend on."""
        rest: dict[str, Any] = {name: part.state_dict() for name, part in self.modules.items()}
        del rest["model"]["weights"]
        rest["outsiders"] = self.outsiders()
        return state.snapshot(self.model), nested.on_tensors(lambda t: t.detach().to("cpu", copy=True), rest)

    @torch.no_grad()
    def load_model(self, weights: dict[str, Any], rest: dict[str, Any] | None) -> None:
        """What `copy_model` gave, as far as this trainer has a place for it."""
        rest = rest or {}
        self.modules["model"].load_values(
            {"buffers": {}, "numbers": None} | rest.get("model", {}) | {"weights": weights}
        )
        for name, part in self.modules.items():
            if (
                name != "model"
                and name in rest
                and not type(part.module).__module__.startswith("torch.nn.modules.loss")
            ):
                part.load_values(rest[name])
        outsiders, saved = self.outsiders(), rest.get("outsiders", [])
        if [p.shape for p in outsiders] == [value.shape for value in saved]:
            for p, value in zip(outsiders, saved):
                p.copy_(value)

    def place(self) -> dict[str, Any] | None:
        return self.position if self.source is None else self.source.state_dict()

    def collect(self) -> dict[str, Any]:
        """Every process calls this."""
        self._refuse_non_finite()
        own: dict[str, Any] = {"data": self.place(), "tally": self.tally.state_dict(), "plan": self.plan.state_dict()}
        own["validation tally"] = self.val_tally.state_dict()
        if self.world.size > 1:
            own["buffers"] = list(self.model.buffers())
            own = nested.on_tensors(Tensor.cpu, own)
        tables = {name: [torch.tensor(table.counts), table.names] for name, table in self.history.tables.items()}
        tree = {name: part.state_dict() for name, part in self.parts.items()}
        return tree | {"history": self.history.records, "tables": tables, "processes": self.world.gather(own)}

    def _refuse_non_finite(self) -> None:
        """Finite gradients can still carry a weight past the largest float."""
        params = [p for p in self.model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]
        local = [local_part(t.detach()) for t in (*params, *statistics(self.model))]
        suspect = not abs(optimizers.checksum(local)) < torch.inf
        if self.world.greatest(suspect and not all(p.isfinite().all() for p in local))[0]:
            raise NonFiniteError(f"A weight is not finite after step {self.progress.step}, so nothing was saved.")

    def restore(self, tree: dict[str, Any], leave_out: frozenset[str] = frozenset()) -> None:
        for name, part in self.parts.items():
            if name in tree and name not in leave_out:
                part.load_state_dict(tree[name])
        self.history.records[:] = tree["history"]
        self.history.tables = {
            name: Confusion(counts.tolist(), names) for name, (counts, names) in tree["tables"].items()
        }
        self.history.best = self.best.record
        processes = tree["processes"]
        own = processes[self.world.rank] if len(processes) == self.world.size else self._regrouped(processes)
        self.source, self.position = None, own["data"]
        self.tally.load_state_dict(own["tally"])
        self.val_tally.load_state_dict(own.get("validation tally", {"sums": {}, "foreign": {}}))
        self.plan.load_state_dict(own["plan"])
        for buffer, saved in zip(self.model.buffers(), own.get("buffers", ())):
            buffer.copy_(saved)

    def _regrouped(self, processes: list[dict[str, Any]]) -> dict[str, Any]:
        """For another number of processes: the position is common to all, and the first takes over the sums."""
        first = processes[0]
        data = first["data"] or {}
        objects = any(first["tally"]["foreign"].values()) or first["tally"].get("by place")
        if data.get("position") and (data.get("own") or objects):
            raise RunError(
                f"The run stopped in mid-epoch on {len(processes)} processes, each with a stream or an outside "
                f"metric's state of its own. Finish the epoch on {len(processes)} before changing to {self.world.size}."
            )
        sums: Sums = {}
        for process in processes if self.world.leads else ():
            sums = add(sums, process["tally"]["sums"])
        return {"data": first["data"], "tally": {"sums": sums, "foreign": {}}, "plan": first["plan"] | {"memory": {}}}

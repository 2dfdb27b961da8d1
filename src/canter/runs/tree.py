"""The one state tree: everything that a run is, between two steps."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from canter import nested, optimizers, tally
from canter.best import Best
from canter.confusion import Confusion
from canter.data.source import Source
from canter.distributed.world import World
from canter.errors import NonFiniteError, RunError
from canter.history import History
from canter.modes import Modes
from canter.plan import Plan
from canter.progress import Progress
from canter.runs.job import Job
from canter.state import ModuleState, local_part, statistics


@dataclass
class Tree:
    world: World
    model: nn.Module
    tally: tally.Tally
    job: Job
    parts: dict[str, Any]  # optimizers, schedules, hooks and the like: each has state_dict and load_state_dict
    progress: Progress = field(default_factory=Progress)
    history: History = field(default_factory=History)
    best: Best = field(default_factory=Best)
    plan: Plan = field(default_factory=Plan)
    source: Source | None = None
    position: dict[str, Any] | None = None  # a loaded data position, until there is data to give it to

    def __post_init__(self) -> None:
        self.modes = Modes(self.model)
        own = {"model": ModuleState(self.model), "modes": self.modes, "progress": self.progress, "best": self.best}
        self.parts = own | self.parts | {"job": self.job}

    def place(self) -> dict[str, Any] | None:
        return self.position if self.source is None else self.source.state_dict()

    def collect(self) -> dict[str, Any]:
        """Every process calls this."""
        self._refuse_non_finite()
        own: dict[str, Any] = {"data": self.place(), "tally": self.tally.state_dict(), "plan": self.plan.state_dict()}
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
        self.plan.load_state_dict(own["plan"])
        for buffer, saved in zip(self.model.buffers(), own.get("buffers", ())):
            buffer.copy_(saved)

    def _regrouped(self, processes: list[dict[str, Any]]) -> dict[str, Any]:
        """For another number of processes: the position is common to all, and the first takes over the sums."""
        first = processes[0]
        data, objects = first["data"] or {}, first["tally"]["objects"]
        if data.get("position") and (data.get("own") or objects):
            raise RunError(
                f"The run stopped in mid-epoch on {len(processes)} processes, each with a stream or a torchmetrics "
                f"state of its own. Finish the epoch on {len(processes)} before changing to {self.world.size}."
            )
        sums: tally.Sums = {}
        for process in processes if self.world.leads else ():
            sums = tally.add(sums, process["tally"]["sums"])
        return {"data": first["data"], "tally": {"sums": sums, "objects": {}}, "plan": first["plan"] | {"memory": {}}}

"""A trainer's parts, which outlive each `fit`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from canter import data, evaluation, modes, state
from canter.compiled.learner import CompiledLearner
from canter.data.columns import Placement
from canter.data.rows import Arrays
from canter.data.source import Context, Source
from canter.history import Figures
from canter.hooks.base import Hooks
from canter.interrupts import Halt
from canter.losses.objective import Phase, Scorer
from canter.metrics.tally import Tally
from canter.optimizer_modes import OptimizerModes
from canter.recipe import Recipe
from canter.runs.fits import End
from canter.runs.job import Changes, Settings
from canter.runs.saver import Saver
from canter.runs.tree import Tree
from canter.schedules import Schedule


@dataclass
class Rig:
    phases: dict[str, Phase]
    scorers: dict[str, Scorer]
    schedules: dict[str, Schedule]
    others: dict[str, nn.Module]  # a criterion or preprocess that is a module
    recipe: Recipe
    new_tally: Callable[[], Tally]  # for an evaluation outside a fit
    optimizer_modes: OptimizerModes
    hooks: Hooks
    halt: Halt
    tree: Tree
    saver: Saver
    seed: int
    compile: bool | str
    shows: bool
    learners: dict[str, CompiledLearner] = field(
        default_factory=dict
    )  # kept from fit to fit, with their compiled graphs
    batch_size: int | None = None  # for evaluation; a fit sets it to its own
    fits: int = 0  # in a rerun, how many of the run's fits the script has been through
    trained: bool = False  # this trainer has itself taken a step
    reached: bool = False  # or has found the run at the end of one of its fits
    validation: Any = None  # the latest validation data whose contents no checksum covers
    joined: bool = False
    first_settings: dict[str, Any] = field(default_factory=dict)
    # The model's weights: "initial" until a fit or a load; "gone" after a fit whose end the run no longer keeps.
    weights: Literal["initial", "own", "gone"] = "initial"
    rerun: Any = None  # the newest save's name, path, tree and fits, until the script has caught up with it
    accepted: Changes = field(default_factory=dict)  # changes to the job that are to take effect when it has
    end: tuple[End, Settings] | None = None  # how the last fit left the trainer
    failed: bool = False  # and whether it raised

    def open(self, given: Any, batch_size: int | None, use: str, shuffle: bool = False) -> Source:
        """`use` is "fit", "evaluate" or "predict"."""
        training = use == "fit"
        if not training:
            batch_size = (batch_size or self.batch_size or 64) if data.is_rows(given) else None
        model = self.tree.model
        for scorer in self.scorers.values():
            scorer.read_dtype()
        dtype = scorer.data_dtype()
        norms = training and any(module.training and modes.is_batch_norm(module) for module in model.modules())
        placement = Placement(self.recipe.device, dtype)
        context = Context(placement, self.recipe.world, self.seed, training, shuffle, norms, use == "predict")
        return data.open_source(given, batch_size, context)

    def check_headings(self, source: Source | None, remember: bool = False) -> None:
        if isinstance(source, Arrays):
            self.tree.job.check_headings(source.columns.headings, remember)

    @contextmanager
    def evaluating(self, sampling: bool = False) -> Iterator[None]:
        """Everything in eval mode, and afterwards as it was."""
        model, world = self.tree.model, self.recipe.world
        with ExitStack() as stack:
            stack.enter_context(modes.lock(model))
            stack.enter_context(self.on_device())
            stack.enter_context(self.optimizer_modes.evaluating())
            stack.enter_context(modes.evaluating(nn.ModuleList(self.others.values())))
            stack.enter_context(modes.evaluating(model, sampling and not self.tree.modes.active))
            if world.size > 1:
                stack.enter_context(state.buffers_kept(model))
                world.copy_from_leader(list(model.buffers()))  # one model is evaluated: the one that is saved
            yield

    def evaluate(self, source: Source, tally: Tally, halt: Halt | None) -> Figures | None:
        with self.evaluating():
            return evaluation.evaluate(self.scorers, source, self.recipe, tally, self.hooks, halt)

    def review(self, thoroughly: bool) -> None:
        """Before steps: take up what the user's code has changed about which parameters train."""
        self.tree.modes.wake()
        if not thoroughly:
            return
        outsiders = {id(p) for p in self.tree.outsiders()}
        held = set(map(id, self.tree.held()))
        named = self.tree.model.named_parameters() if outsiders else ()
        unheld = [state.plain_name(name) for name, p in named if p.requires_grad and id(p) not in held]
        for learner in self.learners.values():
            learner.outsiders, learner.unheld = [p for p in learner.params() if id(p) in outsiders], unheld

    def join_processes(self) -> None:
        """Once: give every process the first one's weights, and split them if asked to."""
        if not self.joined and self.recipe.world.size > 1:
            modules = [self.tree.model, *self.others.values()]
            self.recipe.world.copy_from_leader([t for m in modules for t in (*m.parameters(), *m.buffers())])
            if self.recipe.sharded:
                from canter.distributed import sharding

                optimizers = [phase.optimizer for phase in self.phases.values() if phase.optimizer is not None]
                sharding.shard(self.tree.model, optimizers, self.recipe.world)
        self.joined = True

    def on_device(self) -> Any:
        device = self.recipe.device
        return torch.cuda.device(device) if device.type == "cuda" else ExitStack()

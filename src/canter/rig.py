"""A trainer's parts, which outlive each `fit`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from canter import criterion, data, evaluation, modes, state
from canter.compiled.learner import CompiledLearner
from canter.data.columns import Placement
from canter.data.orders import Order
from canter.data.rows import Arrays
from canter.data.source import Context, Source
from canter.history import Figures
from canter.hooks.base import Hooks
from canter.interrupts import Halt
from canter.objective import Phase, Scorer
from canter.recipe import Recipe
from canter.runs.saver import Saver
from canter.runs.tree import Tree
from canter.schedules import Schedule
from canter.tally import Tally

_EVAL_ROWS, _EVAL_BYTES = 256, 1 << 19


@dataclass
class Rig:
    phases: dict[str, Phase]
    scorers: dict[str, Scorer]
    schedules: dict[str, Schedule]
    others: dict[str, nn.Module]  # a criterion or preprocess that is a module
    recipe: Recipe
    eval_tally: Tally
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
    batch_size: int = 64  # for evaluation; a fit sets it to its own
    headings: dict[frozenset[Any], list[Any]] = field(default_factory=dict)  # of the pandas frames seen so far
    fits: int = 0
    trained: bool = False  # this trainer has itself taken a step
    reached: bool = False  # or has found the run at the end of one of its fits
    validation: Any = None  # the latest validation data whose contents no checksum covers
    joined: bool = False
    replaying: bool = False  # the last fit was a stage that the run has left behind, so the next loads the save anew
    first_settings: dict[str, Any] = field(default_factory=dict)

    def open(self, given: Any, batch_size: int | None, training: bool = False, shuffle: bool = False) -> Source:
        model = self.tree.model
        for scorer in self.scorers.values():
            scorer.read_dtype()
        dtype = scorer.data_dtype()
        norms = training and any(module.training and modes.is_batch_norm(module) for module in model.modules())
        context = Context(Placement(self.recipe.device, dtype), self.recipe.world, self.seed, training, shuffle, norms)
        source = data.open_source(given, batch_size, context)
        for name, headings in source.columns.headings.items() if isinstance(source, Arrays) else ():
            known = self.headings.setdefault(frozenset(headings), headings)
            if headings != known:
                raise ValueError(f"{name} has the columns {headings}, but they came before in the order {known}.")
        return source

    def open_to_read(self, given: Any, batch_size: int | None) -> Source:
        """By default rows come in the training's batches, or in larger ones where that can only save time."""
        source = self.open(given, (batch_size or self.batch_size) if data.is_rows(given) else None)
        plain = all(criterion.is_row_by_row(phase.loss) for phase in self.phases.values())
        if batch_size is None and data.is_rows(given) and isinstance(source, Arrays) and plain:
            size = min(_EVAL_ROWS, _EVAL_BYTES // source.columns.row_bytes)
            # A token takes few bytes and may unfold into very many, so only rows of floats are judged by their size.
            if size > self.batch_size and source.columns.starts_with_floats and not self.hooks.by_call["on_eval_batch"]:
                return Arrays(given, source.context, Order(len(source.columns), size, source.context), source.columns)
        return source

    def evaluate(self, source: Source, give_up: Callable[[], Any]) -> Figures | None:
        model, world = self.tree.model, self.recipe.world
        others = nn.ModuleList(self.others.values())
        with state.buffers_kept(model) if world.size > 1 else nullcontext(), modes.kept(others):
            others.eval()
            world.copy_from_leader(list(model.buffers()))  # one model is evaluated: the one that is saved
            return evaluation.evaluate(self.scorers, source, self.recipe, self.eval_tally, self.hooks, give_up)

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

    @contextmanager
    def steady(self) -> Iterator[None]:
        """Process-wide settings for repeatable bits, and a preprocess module that learns nothing."""
        determinism: Any = torch.utils.deterministic
        debug, fill = torch.get_deterministic_debug_mode(), determinism.fill_uninitialized_memory
        benchmark = torch.backends.cudnn.benchmark
        with ExitStack() as stack:
            if "preprocess" in self.others:
                stack.enter_context(modes.kept(self.others["preprocess"]))
                self.others["preprocess"].eval()
            if self.recipe.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.recipe.device))
            try:
                torch.set_deterministic_debug_mode(max(debug, 1))
                determinism.fill_uninitialized_memory = fill and debug > 0
                torch.backends.cudnn.benchmark = False
                yield
            finally:
                torch.set_deterministic_debug_mode(debug)
                determinism.fill_uninitialized_memory = fill
                torch.backends.cudnn.benchmark = benchmark

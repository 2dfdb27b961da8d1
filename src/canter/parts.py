"""A trainer's parts, which outlive each `fit`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from canter import data
from canter.core import devices
from canter.core.signals import StopRequest
from canter.core.tensors import buffers_kept
from canter.data import classes
from canter.data.columns import Placement
from canter.data.options import Splits
from canter.data.rows import Arrays
from canter.data.source import Context, Source
from canter.display import counting
from canter.display.pipe import Pipe
from canter.execution.eager import EagerExecutor
from canter.execution.executor import BoundPhase
from canter.execution.reader import Reader, Validations
from canter.history.records import Figures
from canter.hooks.base import Hooks
from canter.losses.carry import Carry
from canter.losses.declared import unwrapped
from canter.losses.function import LossFn
from canter.losses.objective import Objective, Phase
from canter.metrics.sums import MetricSums
from canter.metrics.whole import Whole
from canter.optim import scheduling
from canter.optim.joint import AnyOptimizer, members
from canter.optim.scaler import LossScaler
from canter.optim.state import move_state
from canter.passes import evaluate
from canter.runs import job, loading
from canter.runs.calls import Describer
from canter.runs.fits import Calls
from canter.runs.folder import Run
from canter.runs.script import Script
from canter.runs.staging import Staging
from canter.runs.writer import RunWriter
from canter.state import modes
from canter.state.train_state import TrainState
from canter.step import StepConfig

_READING_BATCH_SIZE = 64  # if no fit has given one


class Parts:
    def __init__(
        self,
        *,
        model: nn.Module,
        phases: dict[str, Phase],
        preprocess: Any,
        metrics: Mapping[str, Any],
        hooks: Hooks,
        config: StepConfig,
        run: Run | None,
        seed: int,
        compile: bool | str,
        shows: bool,
        settings: dict[str, Any],
    ) -> None:
        """`settings` are the arguments that make this job what it is, apart from the model and the phases."""
        self.config, self.world, self.hooks, self.stop = config, config.world, hooks, StopRequest()
        self.seed, self.compile, self.shows = seed, compile, shows and config.world.leads
        self.phases = [_bind(name, phases, model, preprocess, config.device) for name in phases]
        self.other_modules = _other_modules(phases, preprocess)
        _move([model, *self.other_modules.values()], config.device)
        for phase in self.phases:
            move_state(phase.optimizer)

        # With several phases, or a separate loss for validation, some loss may give the metrics no outputs.
        evaluated_apart = any(
            isinstance(each.loss, Objective) and each.loss.eval is not None for each in phases.values()
        )
        names: list[str] = []  # of the classes. It is changed in place
        self.new_sums = partial(MetricSums, dict(metrics), config.device, names, len(phases) > 1)
        in_training = {name: each for name, each in metrics.items() if not isinstance(each, Whole) or each.train}
        sums = MetricSums(in_training, config.device, names, optional=len(phases) > 1 or evaluated_apart)

        this_job, fits = job.Job(lambda: job.describe(model, phases, settings) | staging.describe()), Calls()
        more = {f"hook:{name}": hook for name, hook in hooks.stateful().items()} | {"job": this_job, "fits": fits}
        scaler = LossScaler(config.scales_loss)
        self.state = TrainState(self.world, model, self.other_modules, self.phases, scaler, sums, self.new_sums, more)
        self.writer = RunWriter(run, self.state, fits)
        staging = Staging(self.state, self.phases, next(iter(phases.values())))
        self.script = Script(self.writer, this_job, staging, config.sharded)

        self.describer = Describer()
        self.fit_batch_size: int | None = None  # the latest fit's, for validation
        self.joined, self.settings = False, settings
        self.runs_alike = 1  # that this process is expected to train with the same graphs
        self.sweep_tag: dict[str, Any] = {}

    def join_sweep(self, seed: int, run: Run | None, runs_alike: int, tag: dict[str, Any]) -> None:
        """Before its first fit: become one run of a sweep, which shows the progress of all."""
        self.seed = self.settings["seed"] = seed
        self.shows, self.runs_alike, self.sweep_tag = False, runs_alike, tag
        self.writer.use_folder(run)

    def begin_stage(self, optimizer: AnyOptimizer | None, schedule: Any) -> Callable[[], None]:
        """Returns a function that takes it back."""
        move_state(optimizer)
        return self.script.staging.begin(optimizer, schedule)

    def open_for_fit(
        self, given: Any, batch_size: int | None, shuffle: bool | None, val_batch_size: int | None
    ) -> Source:
        norms = any(module.training and modes.is_batch_norm(module) for module in self.state.model.modules())
        carries = bool(self.state.carries)
        shuffle = not carries if shuffle is None else bool(shuffle)
        context = Context(self._placement(), self.world, self.seed, self._bar, training=True, shuffle=shuffle)
        names = classes.for_training(given, self.state.classes)
        context = replace(context, no_lone_row=norms, in_sequence=carries, classes=tuple(names))
        source = data.open_source(given, batch_size, context)
        if source.weights is not None:
            self.state.sums.check_takes_weights()
        _move([each for each in source.augment or () if isinstance(each, nn.Module)], self.world.device)
        self.state.classes[:] = names
        self.fit_batch_size = val_batch_size or source.batch_size or self.fit_batch_size
        return source

    def open_for_reading(
        self, given: Any, batch_size: int | None, predicting: bool = False, shuffle: bool = False
    ) -> Source:
        size = batch_size or self.fit_batch_size or self.script.loaded_batch_size or _READING_BATCH_SIZE
        carries = bool(self.state.carries) and not predicting
        how = {"shuffle": shuffle, "predicting": predicting, "in_sequence": carries}
        names = () if predicting else tuple(self.state.classes)
        context = Context(self._placement(), self.world, self.seed, self._bar, classes=names, **how)
        source = data.open_source(given, size if data.is_rows(given) else None, context)
        if source.weights is not None:
            self.new_sums().check_takes_weights()
        return source

    def open_splits(self, given: Any, batch_size: int | None, until_closed: ExitStack) -> dict[str, Source]:
        """Validation data, by the names of its `Splits`. One set by itself has the name ""."""
        sources = {}
        for split, each in (given.sets if isinstance(given, Splits) else {"": given}).items():
            try:
                sources[split] = until_closed.enter_context(closing(self.open_for_reading(each, batch_size)))
            except (TypeError, ValueError) as error:
                if not split:
                    raise
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"Split {split!r}: {error}") from error
        return sources

    def _bar(self, rows: int) -> Any:
        return counting.caching(rows, self.shows)

    def check_weights_for(self, source: Source) -> None:
        """Before the model reads data outside a fit."""
        with self.noting() if self.script.weights == "initial" and self.writer.run else nullcontext():
            loading.refuse_other_weights(self.script, source)
        self.check_headings(source)

    def noting(self) -> Any:
        """A context in which canter's messages are printed, as they are during a fit."""
        return Pipe(self.state.progress, self.state.history, lambda: None).noting() if self.shows else nullcontext()

    def _placement(self) -> Placement:
        for phase in self.phases:
            phase.loss_fn.read_dtype()
        return Placement(self.world.device, self.phases[-1].loss_fn.data_dtype())

    def check_headings(self, source: Source, remember: bool = False) -> None:
        if isinstance(source, Arrays):
            self.script.job.check_headings(source.columns.headings, remember)

    def eager_executors(
        self, config: StepConfig, see_loss: Callable[[str, Tensor], None] | None = None
    ) -> list[EagerExecutor]:
        state = self.state
        return [EagerExecutor(phase, config, state.sums, state.plan, state.stale, see_loss) for phase in self.phases]

    def readers(self, validations: Validations | None = None) -> list[Reader]:
        """One for each phase: for one pass, or for a fit's validations."""
        return [
            Reader(eager, self.state.plan, self.compile, validations) for eager in self.eager_executors(self.config)
        ]

    def evaluate(
        self,
        readers: Sequence[Reader],
        splits: dict[str, Source],
        sums: Mapping[str, MetricSums],
        stop: StopRequest | None,
    ) -> dict[str, Figures] | None:
        """By split. In a fit, which has a `stop`, None if a signal came on the way."""
        by_split = {}
        with self.evaluating():
            for split, source in splits.items():
                figures = evaluate.evaluate(readers, source, self.config, sums[split], self.hooks, stop, split or None)
                if figures is None:
                    return None
                by_split[split] = figures
                if stop is None and not self.state.batch_form:  # so that `predict` knows labelled data for what it is
                    self.state.earlier_form = source.form or []
        return by_split

    @contextmanager
    def evaluating(self, sampling: bool = False) -> Iterator[None]:
        """Everything in eval mode, and afterwards as it was."""
        model = self.state.model
        with ExitStack() as stack:
            stack.enter_context(modes.lock(model))
            stack.enter_context(devices.as_current(self.world.device))
            stack.enter_context(self.state.optimizer_modes.evaluating())
            for module in self.other_modules.values():
                stack.enter_context(modes.evaluating(module))
            stack.enter_context(modes.evaluating(model, sampling and not self.state.modes.active))
            if self.world.size > 1:
                stack.enter_context(buffers_kept(model))
                self.world.copy_from_leader(list(model.buffers()))  # one model is evaluated: the one that is saved
            yield

    def join_processes(self) -> None:
        """Once: give every process the first one's weights, and split them if asked to."""
        if not self.joined and self.world.size > 1:
            modules = [self.state.model, *self.other_modules.values()]
            self.world.copy_from_leader([t for module in modules for t in (*module.parameters(), *module.buffers())])
            if self.config.sharded:
                from canter.distributed import sharding

                optimizers = [each for optimizer in self.state.optimizers.values() for each in members(optimizer)]
                sharding.shard(self.state.model, optimizers, self.world)
        self.joined = True


def _bind(name: str, phases: dict[str, Phase], model: nn.Module, preprocess: Any, device: torch.device) -> BoundPhase:
    phase = phases[name]
    loss_fn, schedule = LossFn(model, phase.loss, preprocess), scheduling.bind(phase.schedule, phase.optimizer)
    return BoundPhase(
        name, loss_fn, phase.optimizer, schedule, Carry(phase.loss, device), phase.every, len(phases) == 1
    )


def _other_modules(phases: dict[str, Phase], preprocess: Any) -> dict[str, nn.Module]:
    """Modules besides the model, which move to its device and are saved with it."""
    named = {"preprocess": preprocess}
    for name, phase in phases.items():
        named[f"criterion:{name}"] = phase.loss.fn if isinstance(phase.loss, Objective) else unwrapped(phase.loss)
    return {name: module for name, module in named.items() if isinstance(module, nn.Module)}


def _move(modules: list[nn.Module], device: torch.device) -> None:
    for module in modules:
        if any(tensor.device != device for tensor in [*module.parameters(), *module.buffers()]):
            module.to(device)

"""The public methods. They check arguments and wire the parts together; `loop` and `step` do the work."""

import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from canter import assembly, display, evaluation, fitting, loading, resuming, schedules, seeds, state
from canter.distributed import world as worlds
from canter.errors import check_choice, check_counts
from canter.history import Figures, History
from canter.hooks.base import Hook, Hooks
from canter.interrupts import Halt
from canter.losses.objective import Objective, Scorer
from canter.metrics.tally import Tally
from canter.optimizer_modes import OptimizerModes
from canter.plan import Plan
from canter.recipe import PRECISIONS, Recipe, Scaler
from canter.records import Record
from canter.rig import Rig
from canter.runs import saves
from canter.runs.folder import Run, find_save
from canter.runs.job import Job
from canter.runs.saver import Saver
from canter.runs.tree import Tree


class Trainer:
    """Trains, evaluates and predicts with a plain PyTorch model.

    model       Any `nn.Module`. It is moved to `device`, and stays yours.
    loss        A criterion `(output, target)`, a `canter.Objective`, a dict of `canter.Phase`, or None if the model
                returns its own loss.
    optimizer   Any `torch.optim.Optimizer`. Without one the trainer can evaluate and predict.
    schedule    `canter.per_step(s)`, `canter.per_epoch(s)`, or one of `canter.schedules`.
    metrics     By name: `canter.metrics`, torchmetrics objects, or functions `(output, target)` that give a mean.
    hooks       `canter.Hook` instances, called in order.
    preprocess  A function or module applied to the inputs of every batch. It is never trained.
    accumulate  How many batches make one step.
    clip        The greatest joint norm of the gradients.
    run_dir     A folder, or a `canter.Run`, to save to and resume from.
    seed        With the place in the run, it fixes the order of the data and every random draw.
    device      "auto", "cpu" or "cuda".
    precision   "fp32", "bf16" or "fp16".
    compile     "auto" compiles the step when the run repays it; False never; True always, or raises.
    shard       On several processes, split the parameters and the optimizer's state between them.
    progress    Whether to show the run.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Any = None,
        optimizer: Optimizer | None = None,
        *,
        schedule: Any = None,
        metrics: Mapping[str, Any] | None = None,
        hooks: Iterable[Hook] = (),
        preprocess: Any = None,
        accumulate: int = 1,
        clip: float | None = None,
        run_dir: str | PathLike[str] | Run | None = None,
        seed: int = 0,
        device: str | torch.device = "auto",
        precision: str = "fp32",
        compile: bool | str = "auto",
        shard: bool = False,
        progress: bool = True,
    ) -> None:
        check_counts(accumulate=accumulate or 0)
        check_counts(0, seed=-1 if seed is None else seed)
        check_choice("precision", precision, PRECISIONS)
        check_choice("compile", compile, ("auto", True, False))
        if clip is not None and (isinstance(clip, bool) or not isinstance(clip, Real) or not float(clip) > 0):
            raise ValueError(f"clip is the greatest norm of the gradients and must be above 0, but it is {clip!r}.")
        if preprocess is not None and not callable(preprocess):
            raise TypeError(f"preprocess must be a function or a module, but it is {preprocess!r}.")
        metrics = {} if metrics is None else metrics
        if not isinstance(metrics, Mapping) or "loss" in metrics:
            raise TypeError('metrics must be a dict by name, such as {"accuracy": Accuracy()}, with none named "loss".')
        model, self._optimizer = assembly.bare(model), optimizer
        phases = assembly.phases(model, loss, optimizer, schedule)
        scorers = {name: Scorer(model, phase.loss, preprocess) for name, phase in phases.items()}
        timing = {name: schedules.bind(phase.schedule, phase.optimizer) for name, phase in phases.items()}
        optimizers = {name: phase.optimizer for name, phase in phases.items() if phase.optimizer is not None}
        others, all_hooks = assembly.modules(phases, preprocess), Hooks(hooks, self)

        world = worlds.join(worlds.pick_device(device))
        assembly.move([model, *others.values()], list(optimizers.values()), world.device)
        optional = len(phases) > 1 or (isinstance(loss, Objective) and loss.eval is not None)
        tally, scaler = Tally(metrics, world.device, optional), Scaler(precision == "fp16")
        recipe = Recipe(
            world,
            tally,
            scaler,
            PRECISIONS[precision],
            int(accumulate),
            clip,
            shard and world.size > 1,
            compile is not False,
        )

        settings = {"accumulate": accumulate, "clip": clip, "seed": seed, "precision": precision}
        settings |= {"preprocess": preprocess, "metrics": sorted(metrics)}  # type: ignore[dict-item]
        parts: dict[str, Any] = {name: state.ModuleState(module) for name, module in others.items()}
        parts |= {f"optimizer:{name}": state.OptimizerState(each, model) for name, each in optimizers.items()}
        parts |= {f"schedule:{name}": each for name, each in timing.items()} | {"scaler": scaler}
        parts |= {f"hook:{name}": hook for name, hook in all_hooks.stateful().items()}
        parts["optimizer modes"] = optimizer_modes = OptimizerModes(list(optimizers.values()))
        new_tally = partial(Tally, dict(metrics), world.device, len(phases) > 1)
        tree = Tree(world, model, tally, new_tally(), Job(lambda: assembly.describe(model, phases, settings)), parts)
        saver = Saver(run_dir if run_dir is None or isinstance(run_dir, Run) else Run(run_dir), tree)
        self._rig = Rig(
            phases, scorers, timing, others, recipe, new_tally, optimizer_modes, all_hooks, Halt(),
            tree, saver, int(seed), compile, progress,
        )  # fmt: skip
        self._open: weakref.WeakSet[Any] = weakref.WeakSet()  # the latest fit's generator, while anyone holds it
        weakref.finalize(self, _close_all, self._open)  # at exit, while it can still save

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ARGUMENTS:
            raise AttributeError(
                f"trainer.{name} cannot be assigned: it is fixed when the trainer is built. Build a new Trainer on the "
                "same model, or change the optimizer in place through its param_groups or add_param_group."
            )
        super().__setattr__(name, value)

    @property
    def model(self) -> nn.Module:
        return self._rig.tree.model

    @property
    def optimizer(self) -> Optimizer | None:
        return self._optimizer

    @property
    def step(self) -> int:
        """Finished updates."""
        return self._rig.tree.progress.step

    @property
    def epoch(self) -> int:
        """Finished epochs."""
        return self._rig.tree.progress.epoch

    @property
    def history(self) -> History:
        return self._rig.tree.history

    @property
    def plan(self) -> Plan:
        """How the step runs: `.compiled`, and the `.reason`."""
        return self._rig.tree.plan

    @property
    def device(self) -> torch.device:
        return self._rig.recipe.device

    @property
    def rank(self) -> int:
        """This process's number among several. Process 0 prints and writes."""
        return self._rig.recipe.world.rank

    @property
    def settings(self) -> dict[str, Any]:
        """What job this is, as the run records it, without the details of the model and the schedule."""
        job = self._rig.tree.job
        settings = (job.settings or job.describe()) | job.stage
        return {name: value for name, value in settings.items() if "." not in name}

    def stop(self) -> None:
        """End `fit` after this step."""
        self._rig.halt.stop()

    def fit(
        self,
        train: Any,
        val: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        validate_every: int | None = None,
        **options: Any,
    ) -> History:
        """Train until the run has `epochs` or `steps` in total; with neither, until it is stopped.

        batch_size      For data given as rows. On several processes it is the size over all of them.
        validate_every  Steps between records. By default there is one at each epoch's end.
        val_batch_size  For validation data given as rows; by default the training batch size.
        best, best_mode The figure that decides the best weights ("val/loss"), and "min" or "max" if its name leaves
                        that open.
        nonfinite       "raise" at a step whose loss or gradient is not finite, or "skip" and count it.
        profile         Split each record's time into data, forward, backward and update.
        """
        options |= {"epochs": epochs, "steps": steps, "batch_size": batch_size}
        options |= {"shuffle": shuffle, "validate_every": validate_every}
        for _ in self._begin(fitting.Request.of(train, val, options, _ARGUMENTS), yields=False):
            pass
        return self.history

    def iterate(self, train: Any, val: Any = None, **arguments: Any) -> Iterator[Record]:
        """As `fit`, yielding each record. Between records the model, its modes and the random streams are yours."""
        return self._begin(fitting.Request.of(train, val, arguments, _ARGUMENTS), yields=True)

    def _begin(self, request: fitting.Request, yields: bool) -> Iterator[Record]:
        self._close()
        if any(phase.optimizer is None for phase in self._rig.phases.values()):
            raise ValueError("fit needs an optimizer: Trainer(model, loss, torch.optim.Adam(model.parameters())).")
        records = fitting.fit(self._rig, request, yields)
        self._open.add(records)
        return records

    def _close(self) -> None:
        """End an `iterate` that its caller left unfinished."""
        if any(records.gi_running for records in self._open):
            raise RuntimeError("A hook cannot call fit or load on the trainer that is running it.")
        _close_all(self._open)

    def evaluate(self, data: Any, batch_size: int | None = None) -> Figures:
        """The mean loss and the metrics over all of `data`."""
        with self._reading(data, batch_size, "evaluate") as source:
            figures = self._rig.evaluate(source, self._rig.new_tally(), None)
        assert figures is not None
        if self._rig.hooks.by_call["on_eval"]:
            with seeds.borrowed(self.device):
                self._rig.hooks.call("on_eval", figures=figures)
        return figures

    def predict(self, data: Any, batch_size: int | None = None) -> Any:
        """The model's outputs for these inputs, on the CPU and in order. Outputs of differing lengths are a list."""
        with self._reading(data, batch_size, "predict") as source, self._rig.evaluating(sampling=True):
            return evaluation.predict(next(iter(self._rig.scorers.values())), source, self._rig.recipe)

    @contextmanager
    def _reading(self, data: Any, batch_size: int | None, use: str) -> Iterator[Any]:
        check_counts(batch_size=batch_size)
        self._rig.join_processes()
        with closing(self._rig.open(data, batch_size, use)) as source:
            with self._noting() if self._rig.weights == "initial" and self._rig.saver.run else nullcontext():
                loading.refuse_other_weights(self._rig, source)
            self._rig.check_headings(source)
            yield source

    def _noting(self) -> Any:
        """A context in which canter's messages are printed, as they are during a fit."""
        rig = self._rig
        shows = rig.shows and rig.recipe.world.leads
        return display.Pipe(rig.tree.progress, rig.tree.history, lambda: None).noting() if shows else nullcontext()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the whole state as a folder at `path`. On several processes, all must call this."""
        rig = self._rig
        loading.refuse_gone_weights(rig)
        rig.hooks.claim()
        saves.write(Path(path).expanduser().absolute(), saves.encode(rig.tree.collect()), rig.recipe.world)

    def load(self, path: str | PathLike[str]) -> None:
        """Take up the whole state of a save, or of a run folder's newest. `fit` then goes on from there."""
        self._close()
        rig = self._rig
        rig.join_processes()
        rig.hooks.claim()
        resuming.load(rig, rig.recipe.world.lead(lambda: find_save(path)))

    def load_weights(self, path: str | PathLike[str], *, epoch: int = 0, step: int = 0) -> None:
        """Start from a safetensors file, a save, or a run folder's last weights, counting from `epoch` and `step`."""
        check_counts(0, epoch=epoch, step=step)
        self._close()
        rig, progress = self._rig, self._rig.tree.progress
        if (epoch or step) and progress.attempts:
            raise ValueError("epoch= and step= say where a new trainer starts, but this one has already trained.")
        with self._noting():
            loading.load_weights(rig, path)
        if epoch or step:
            progress.epoch, progress.step = epoch, step

    def load_best(self) -> None:
        """Put the run's best weights into the model, with the state that its preprocess and criterion had then."""
        loading.load_best(self._rig)


_ARGUMENTS = list(inspect.signature(Trainer).parameters)


def _close_all(generators: Iterable[Any]) -> None:
    for generator in list(generators):
        generator.close()

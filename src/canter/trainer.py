"""The public methods. They check arguments and wire the parts together; `loop` and `step` do the work."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from canter import arguments as checks
from canter.arguments import FitArguments
from canter.core import devices, seeds
from canter.core.errors import check_counts
from canter.data.source import Source
from canter.distributed import world as worlds
from canter.execution.plan import Plan
from canter.fitting import fit
from canter.history.records import Figures, History, Record
from canter.hooks.base import Hook, Hooks
from canter.optim.joint import Joint
from canter.parts import Parts
from canter.passes import predict
from canter.passes.inputs import Inputs
from canter.runs import loading, saves
from canter.runs.folder import Run, find_save
from canter.step import StepConfig


class Trainer:
    """Trains, evaluates and predicts with a plain PyTorch model.

    model       Any `nn.Module`. It is moved to `device`, and stays yours.
    loss        A criterion `(output, target)`, a `canter.Objective`, a dict of `canter.Phase`, or None if the model
                returns its own loss.
    optimizer   Any `torch.optim.Optimizer`, or a list of them. Without one the trainer can evaluate and predict.
    schedule    `canter.per_step(s)`, `canter.per_epoch(s)`, one of `canter.schedules`, or a function from the step to
                the rate. With a list of optimizers, also a list.
    metrics     By name: `canter.metrics`, torchmetrics objects, or functions `(output, target)` that give a mean.
    hooks       `canter.Hook` instances, called in order.
    preprocess  A function or module applied to the inputs of every batch. It is never trained.
    accumulate  How many batches make one step.
    clip        The greatest joint norm of the gradients.
    run_dir     A folder, or a `canter.Run`, to save to and resume from.
    seed        With the place in the run, it fixes the order of the data and every random draw.
    device      "auto" is the one that the model is on, or else a GPU if there is one. Or name it, as "cpu" or "mps".
    precision   "fp32", "bf16" or "fp16".
    compile     "auto" picks the tier that ends the job soonest. False, "traced" and True name one: eager, a graph of
                torch's own kernels, or native code.
    shard       On several processes, split the parameters and the optimizer's state between them.
    progress    Whether to show the run.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Any = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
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
        checks.check_settings(accumulate, clip, seed, precision, compile, preprocess)
        metrics, model, self._has_phases = checks.metrics(metrics), checks.bare(model), isinstance(loss, Mapping)
        phases, all_hooks = checks.phases(model, loss, optimizer, schedule), Hooks(hooks, self)
        world = worlds.join(devices.pick(device, (*model.parameters(), *model.buffers())))
        config = StepConfig(
            world=world,
            autocast_dtype=checks.PRECISIONS[precision],
            accumulate=int(accumulate),
            clip=clip,
            sharded=shard and world.size > 1,
            fast_kernels=compile is not False,
        )
        settings: dict[str, Any] = {"accumulate": accumulate, "clip": clip, "seed": seed, "precision": precision}
        self._parts = Parts(
            model=model,
            phases=phases,
            preprocess=preprocess,
            metrics=metrics,
            hooks=all_hooks,
            config=config,
            run=run_dir if run_dir is None or isinstance(run_dir, Run) else Run(run_dir),
            seed=int(seed),
            compile=compile,
            shows=progress,
            settings=settings | {"preprocess": preprocess, "metrics": sorted(metrics)},
        )
        self._open: weakref.WeakSet[Any] = weakref.WeakSet()  # the latest fit's generator, while anyone holds it
        weakref.finalize(self, _close_all, self._open)  # at exit, while it can still save

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ARGUMENTS:
            raise AttributeError(
                f"trainer.{name} cannot be assigned: it is fixed when the trainer is built. Build a new Trainer on the "
                "same model, give fit an optimizer= or a schedule=, or change the optimizer through its param_groups."
            )
        super().__setattr__(name, value)

    @property
    def model(self) -> nn.Module:
        return self._parts.state.model

    @property
    def optimizer(self) -> Optimizer | list[Optimizer] | None:
        """The one in use, which a stage may have given. With phases, None."""
        optimizer = None if self._has_phases else self._parts.phases[0].optimizer
        return list(optimizer.members) if isinstance(optimizer, Joint) else optimizer

    @property
    def step(self) -> int:
        """Finished updates."""
        return self._parts.state.progress.step

    @property
    def epoch(self) -> int:
        """Finished epochs."""
        return self._parts.state.progress.epoch

    @property
    def history(self) -> History:
        return self._parts.state.history

    @property
    def plan(self) -> Plan:
        """How the step runs: its `.tier`, and the `.reason`."""
        return self._parts.state.plan

    @property
    def device(self) -> torch.device:
        return self._parts.world.device

    @property
    def rank(self) -> int:
        """This process's number among several. Process 0 prints and writes."""
        return self._parts.world.rank

    @property
    def settings(self) -> dict[str, Any]:
        """What job this is, as the run records it, without the details of the model and the schedule."""
        job = self._parts.script.job
        settings = (job.settings or job.describe()) | job.stage
        return {name: value for name, value in settings.items() if "." not in name}

    def stop(self) -> None:
        """End `fit` after this step."""
        self._parts.stop.stop()

    def fit(
        self,
        train: Any,
        val: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        validate_every: int | None = None,
        **options: Any,
    ) -> History:
        """Train until the run has `epochs` or `steps` in total; with neither, until it is stopped.

        batch_size      For data given as rows. On several processes it is the size over all of them.
        shuffle         For data given as rows. By default they are shuffled, unless the objective has a carry.
        optimizer, schedule
                        Begin a stage with these. Its schedule spans that stage alone.
        validate_first  Also validate before the first step.
        validate_every  Steps between records. By default there is one at each epoch's end.
        val_batch_size  For validation data given as rows; by default the training batch size.
        best, best_mode The figure that decides the best weights ("val/loss"), and "min" or "max" if its name leaves
                        that open.
        nonfinite       "raise" at a step whose loss or gradient is not finite, or "skip" and count it.
        profile         Split each record's time into data, forward, backward and update.
        """
        options |= {"epochs": epochs, "steps": steps, "batch_size": batch_size}
        options |= {"shuffle": shuffle, "validate_every": validate_every}
        for _ in self._begin(FitArguments.of(train, val, options, _ARGUMENTS), yields=False):
            pass
        return self.history

    def iterate(self, train: Any, val: Any = None, **arguments: Any) -> Iterator[Record]:
        """As `fit`, yielding each record. Between records the model, its modes and the random streams are yours."""
        return self._begin(FitArguments.of(train, val, arguments, _ARGUMENTS), yields=True)

    def _begin(self, arguments: FitArguments, yields: bool) -> Iterator[Record]:
        self._close()
        if self._has_phases and (arguments.optimizer is not None or arguments.schedule is not None):
            raise ValueError("With phases, each canter.Phase holds its own optimizer and schedule: give fit neither.")
        if arguments.optimizer is not None:
            arguments = replace(arguments, optimizer=checks.as_optimizer(arguments.optimizer, self.model))
        elif any(phase.optimizer is None for phase in self._parts.phases):
            raise ValueError("fit needs an optimizer: Trainer(model, loss, torch.optim.Adam(model.parameters())).")
        records = fit.fit(self._parts, arguments, yields)
        self._open.add(records)
        return records

    def _close(self) -> None:
        """End an `iterate` that its caller left unfinished."""
        if any(records.gi_running for records in self._open):
            raise RuntimeError("A hook cannot call fit or load on the trainer that is running it.")
        _close_all(self._open)

    def evaluate(self, data: Any, batch_size: int | None = None) -> Figures:
        """The mean loss and the metrics over all of `data`, or over each of its `Splits`."""
        check_counts(batch_size=batch_size)
        parts = self._parts
        parts.join_processes()
        with ExitStack() as until_the_end:
            splits = parts.open_splits(data, batch_size, until_the_end)
            for source in splits.values():
                parts.check_weights_for(source)
            by_split = parts.evaluate(parts.readers(), splits, defaultdict(parts.new_sums), None)
        assert by_split is not None  # only a fit's validation can be cut short
        figures = Figures.of_splits(by_split)
        if parts.hooks.by_call["on_eval"]:
            with seeds.borrowed(self.device):
                parts.hooks.call("on_eval", figures=figures)
        return figures

    def predict(
        self,
        data: Any,
        batch_size: int | None = None,
        stream: bool = False,
        *,
        inputs: Sequence[int | str] | None = None,
    ) -> Any:
        """The model's outputs, on the CPU and in order. Outputs of differing lengths are a list.

        Labels, ids and file names in the data are passed over. `inputs` lists the positions or keys of the parts that
        go into the model, where that is not plain. With `stream`, it returns an iterator of each batch's outputs.
        """
        check_counts(batch_size=batch_size)
        parts = self._parts
        source, chosen = self._open_inputs(data, batch_size, inputs)
        job, evaluating = (parts.readers()[0], source, parts.config, chosen), partial(parts.evaluating, sampling=True)
        if stream:
            return predict.batch_by_batch(*job, evaluating)
        with closing(source), evaluating():
            return predict.all_at_once(*job)

    def export(self, path: str | PathLike[str], example: Any, *, inputs: Sequence[int | str] | None = None) -> None:
        """Write `preprocess` and the model, in eval mode, as a `torch.export` file that takes any batch size.

        `example` is some data, as for `predict`. None of it goes into the file.
        """
        from canter.passes.export import export

        parts = self._parts
        if parts.config.sharded:
            raise ValueError("A sharded model cannot be exported. Load the run on one process, and export it there.")
        source, chosen = self._open_inputs(example, None, inputs)
        with closing(source), parts.evaluating(), torch.no_grad(), seeds.borrowed(self.device):
            source.start(0)
            first = source.take(1)[0] or source.spare()
            place = Path(path).expanduser().absolute()
            parts.world.lead(lambda: export(parts.phases[0].loss_fn, chosen.of(first.batch), place, bool(inputs)))

    def _open_inputs(self, data: Any, batch_size: int | None, named: Any) -> tuple[Source, Inputs]:
        parts, loss_fn = self._parts, self._parts.phases[0].loss_fn
        parts.join_processes()
        inputs = Inputs(self.model, loss_fn.preprocess, parts.state.batch_form if loss_fn.has_criterion else [], named)
        source = parts.open_for_reading(inputs.narrow(data), batch_size, predicting=True)
        parts.check_weights_for(source)
        return source, inputs

    def save(self, path: str | PathLike[str]) -> None:
        """Write the whole state as a folder at `path`. On several processes, all must call this."""
        parts = self._parts
        loading.refuse_gone_weights(parts.script)
        parts.hooks.claim()
        saves.write(Path(path).expanduser().absolute(), saves.encode(parts.state.collect()), parts.world)

    def load(self, path: str | PathLike[str]) -> None:
        """Take up the whole state of a save, or of a run folder's newest. `fit` then goes on from there."""
        self._close()
        parts = self._parts
        parts.join_processes()
        parts.hooks.claim()
        parts.script.load(parts.world.lead(lambda: find_save(path)))

    def load_weights(self, path: str | PathLike[str], *, epoch: int = 0, step: int = 0) -> None:
        """Start from a safetensors file, a save, or a run folder's last weights, counting from `epoch` and `step`."""
        check_counts(0, epoch=epoch, step=step)
        self._close()
        progress = self._parts.state.progress
        if (epoch or step) and progress.attempts:
            raise ValueError("epoch= and step= say where a new trainer starts, but this one has already trained.")
        with self._parts.noting():
            loading.load_weights(self._parts.script, path)
        if epoch or step:
            progress.move_to(epoch, step)

    def load_best(self) -> None:
        """Put the run's best weights into the model, with the state that its preprocess and criterion had then."""
        loading.load_best(self._parts.script)


_ARGUMENTS = list(inspect.signature(Trainer).parameters)


def _close_all(generators: Iterable[Any]) -> None:
    for generator in list(generators):
        generator.close()

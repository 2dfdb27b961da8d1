"""What a sweep returns."""

import html
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from canter.core import nested
from canter.history import ranking, tables
from canter.history.ranking import Setting
from canter.history.records import History
from canter.sweeps import grid, task
from canter.sweeps.task import Outcome, Recipe, Task
from canter.trainer import Trainer

_SHOWN_SETTINGS = 20


class SweepResult:
    def __init__(self, recipe: Recipe, tasks: list[Task]) -> None:
        self._recipe, self._tasks = recipe, tasks
        self._outcomes: dict[str, Outcome] = {}  # by name
        self._by_setting: dict[int, list[Task]] = {}
        for each in tasks:
            self._by_setting.setdefault(each.setting, []).append(each)
        self._leader: int | None = None  # the best setting so far

    def _add(self, done: Task, outcome: Outcome) -> None:
        """Weights that no folder holds are kept only while their setting may be the best."""
        self._outcomes[done.name] = outcome
        if all(each.name in self._outcomes for each in self._by_setting[done.setting]):
            rivals = sorted({done.setting, done.setting if self._leader is None else self._leader})
            self._leader, *behind = self._best_first(rivals)
            for each in (each for setting in behind for each in self._by_setting[setting]):
                self._outcomes[each.name].model = None

    def _setting(self, at: int) -> Setting:
        tasks = self._by_setting[at]
        return Setting(
            grid.labelled(tasks[0].settings), [self._outcomes[each.name].entry for each in tasks], len(tasks)
        )

    def _best_first(self, places: list[int]) -> list[int]:
        settings = {at: self._setting(at) for at in places}
        name, sign = ranking.deciding_figure([run for each in settings.values() for run in each.runs])
        return sorted(places, key=lambda at: ranking.place(settings[at].mean(name), sign))

    @property
    def _entries(self) -> list[ranking.Entry]:
        return [self._outcomes[each.name].entry for each in self._tasks]

    @property
    def figure(self) -> str:
        """The one that ranks the settings: that by which each run's best record was chosen."""
        return ranking.deciding_figure(self._entries)[0]

    @property
    def best(self) -> dict[str, Any] | None:
        """The grid's values in the setting with the best mean. None if every setting had a run that failed."""
        if self._leader is None or math.isnan(self._setting(self._leader).mean(self.figure)):
            return None
        return dict(self._by_setting[self._leader][0].settings)

    @property
    def histories(self) -> list[History]:
        """In the order of the rows of `to_pandas`."""
        return [self._outcomes[each.name].history() for each in self._tasks]

    @property
    def errors(self) -> dict[str, str]:
        """The traceback of each run that failed, by the run's name."""
        outcomes = [self._outcomes[each.name] for each in self._tasks]
        return {each.entry.name: each.traceback or each.entry.error for each in outcomes if each.entry.error}

    def to_pandas(self) -> Any:
        """A row for each run: its settings, fold, seed, state and error, and the figures of its best record."""
        import pandas as pd

        rows = []
        for each, entry in zip(self._tasks, self._entries):
            about = each.settings | {"fold": each.fold, "seed": each.seed, "state": entry.state}
            figures = {k: v for k, v in entry.record.items() if not k.startswith("time/") and k not in each.settings}
            rows.append(about | figures | {"error": entry.error or None})
        return pd.DataFrame(rows)

    def summary(self) -> Any:
        """A data frame with a row for each setting, the best first: each figure's mean and standard deviation."""
        import pandas as pd

        rows, figures = [], ranking.figure_names(self._entries)
        for at in self._best_first(list(self._by_setting)):
            setting = self._setting(at)
            row = self._by_setting[at][0].settings | {
                "runs": setting.planned,
                "failed": setting.planned - setting.finished,
            }
            for name in figures:
                row |= {name: setting.mean(name), f"{name} std": setting.std(name)}
            rows.append(row)
        return pd.DataFrame(rows)

    def trainers(self, settings: Mapping[str, Any] | None = None) -> Iterator[Trainer]:
        """One for each run of the best setting, or of the one given, with that run's best weights."""
        return (task.restored(self._recipe, each, self._outcomes[each.name]) for each in self._runs_of(settings))

    def predict(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        apply: Callable[[Any], Any] | None = None,
    ) -> Any:
        """The mean of the outputs of those trainers, after `apply` has turned each into, say, probabilities."""
        return _mean(_applied(apply, trainer.predict(data, batch_size)) for trainer in self.trainers(settings))

    def out_of_fold(
        self, *, settings: Mapping[str, Any] | None = None, apply: Callable[[Any], Any] | None = None
    ) -> Any:
        """For each row of the data, the mean output of the runs that held it out. NaN if none did."""
        (_, _, folds), tasks = self._recipe.data.content, self._runs_of(settings)
        if folds is None:
            raise ValueError("Out-of-fold predictions need a sweep with folds=.")
        totals: list[torch.Tensor] = []
        counts = torch.zeros(self._recipe.rows)
        for each, trainer in zip(tasks, self.trainers(settings)):
            held_out = task.data_of(self._recipe, each)[1]
            output, index = _applied(apply, trainer.predict(replace(held_out, weights=None))), np.array(held_out.subset)
            tensors = [_as_floats(tensor) for tensor in nested.tensors(output)]
            if not all(tensor.shape[:1] == (len(index),) for tensor in tensors):
                raise ValueError(
                    "Out-of-fold predictions need outputs of one shape for each row. Pick them with apply=."
                )
            totals = totals or [tensor.new_zeros(len(counts), *tensor.shape[1:]) for tensor in tensors]
            for total, tensor in zip([*totals, counts], [*tensors, torch.ones(len(index))]):
                total.index_add_(0, torch.from_numpy(index), tensor)
        return nested.with_tensors(output, [total / counts.view(-1, *[1] * (total.dim() - 1)) for total in totals])

    def _runs_of(self, settings: Mapping[str, Any] | None) -> list[Task]:
        settings = self.best if settings is None else settings
        if settings is None:
            raise ValueError("There is no best setting, since each had a run that failed. See result.errors.")
        found = [
            tasks for tasks in self._by_setting.values() if grid.name_of(tasks[0].settings) == grid.name_of(settings)
        ]
        if not found:
            raise ValueError(f"The sweep has no setting {dict(settings)}.")
        outcomes = [self._outcomes[each.name] for each in found[0]]
        if errors := [each.entry.error for each in outcomes if each.entry.error]:
            raise ValueError(f"A run of that setting failed: {errors[0]}")
        if self._recipe.run is None and outcomes[0].model is None:
            raise ValueError("Without run_dir, a sweep keeps the weights of its best setting alone.")
        return found[0]

    def _rows(self) -> tuple[list[list[str]], list[str]]:
        rows = ranking.setting_rows([self._setting(at) for at in self._best_first(list(self._by_setting))])
        more, remarks = len(rows) - 1 - _SHOWN_SETTINGS, ranking.remarks(self._entries)
        if more > 0:
            remarks.insert(0, f"And {more:,} more settings.")
        return rows[: _SHOWN_SETTINGS + 1], remarks

    def __repr__(self) -> str:
        rows, remarks = self._rows()
        return "\n".join([*tables.fitted(rows, needed=rows[0].index(self.figure) + 1), *map(tables.wrapped, remarks)])

    def _repr_html_(self) -> str:
        rows, remarks = self._rows()
        return tables.as_html(rows) + "".join(f"<p>{html.escape(line)}</p>" for line in remarks)


def _applied(apply: Callable[[Any], Any] | None, output: Any) -> Any:
    """One run's outputs, as they are to be averaged."""
    if apply is not None:
        output = apply(output)
    elif isinstance(output, Mapping) and "loss" in output:  # a model that is given labels may add each batch's loss
        output = {name: value for name, value in output.items() if name != "loss"}
    for leaf in nested.leaves(output):
        if not (leaf is None or isinstance(leaf, torch.Tensor)):
            raise TypeError(
                f"Only tensors can be averaged over runs, but the outputs hold a {type(leaf).__name__}. Give an "
                "apply= that returns tensors, and convert the result."
            )
    return output


def _as_floats(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _mean(outputs: Iterator[Any]) -> Any:
    first, count = next(outputs), 1
    totals = list(map(_as_floats, nested.tensors(first)))
    for output in outputs:
        totals = [total + tensor for total, tensor in zip(totals, nested.tensors(output), strict=True)]
        count += 1
    return nested.with_tensors(first, [total / count for total in totals])

"""Hooks that copy the history to other tools. Only the first process writes."""

import time
from os import PathLike, fspath
from typing import Any

from canter.hooks.base import Event, Hook


def _figures(record: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in record.items() if name != "step"}


class TensorBoard(Hook):
    """Write each record as scalars to `log_dir`."""

    def __init__(self, log_dir: str | PathLike[str]) -> None:
        self.log_dir = fspath(log_dir)
        self.writer: Any = None

    def on_start(self, trainer: Any, event: Event) -> None:
        if trainer.rank == 0 and not event.replayed:
            from torch.utils.tensorboard import SummaryWriter

            self.on_end(trainer, event)
            # TensorBoard drops what an earlier process wrote from this step on: the run is about to redo it.
            records = trainer.history.records
            after = int(records[-1]["step"]) + 1 if records else 0
            self.writer = SummaryWriter(self.log_dir, purge_step=after)

    def on_record(self, trainer: Any, event: Event) -> None:
        if self.writer is not None:
            for name, value in _figures(event.record).items():
                self.writer.add_scalar(name, value, event.step)
            self.writer.flush()

    def on_end(self, trainer: Any, event: Event) -> None:
        if self.writer is not None:
            self.writer.close()
            self.writer = None


class MLflow(Hook):
    """Log the settings and each record to one MLflow run, which a resumed run goes on with."""

    def __init__(self, experiment: str = "canter", tracking_uri: str | None = None, run_name: str | None = None):
        self.experiment, self.tracking_uri, self.run_name = experiment, tracking_uri, run_name
        self.run_id: str | None = None
        self.client: Any = None
        self.logged: set[int] = set()  # the steps that an earlier process has logged

    def on_start(self, trainer: Any, event: Event) -> None:
        if trainer.rank != 0 or event.replayed:
            return
        from mlflow import MlflowClient

        self.client = MlflowClient(self.tracking_uri)
        if self.run_id is None:
            found = self.client.get_experiment_by_name(self.experiment)
            experiment = found.experiment_id if found else self.client.create_experiment(self.experiment)
            self.run_id = self.client.create_run(experiment, run_name=self.run_name).info.run_id
            for name, value in trainer.settings.items():
                self.client.log_param(self.run_id, _key(name), value)
        self.client.update_run(self.run_id, status="RUNNING")
        self.logged = {metric.step for metric in self.client.get_metric_history(self.run_id, "epoch")}

    def on_record(self, trainer: Any, event: Event) -> None:
        if self.client is not None and event.step not in self.logged:
            from mlflow.entities import Metric

            now = int(time.time() * 1000)
            metrics = [Metric(_key(name), value, now, event.step) for name, value in _figures(event.record).items()]
            self.client.log_batch(self.run_id, metrics)

    def on_end(self, trainer: Any, event: Event) -> None:
        if self.client is not None:
            self.client.set_terminated(self.run_id)

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = state["run_id"]


def _key(name: str) -> str:
    """MLflow allows only these characters in a name."""
    return "".join(char if char.isalnum() or char in "_-. /" else "_" for char in name)

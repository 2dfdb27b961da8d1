import pytest
from support import classes, hook, trainer

import canter


def crash_and_resume(folder, logger):
    """The first process logs past its last save."""

    def crash(t, e):
        if t.epoch == 4:
            raise ZeroDivisionError

    def fit(*more):
        return trainer(hooks=[logger(), *more], run_dir=folder / "run").fit(
            classes(), classes(), epochs=5, batch_size=8
        )

    with pytest.raises(ZeroDivisionError):
        fit(hook(on_epoch=crash))
    return fit()


def test_tensorboard_has_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    history = crash_and_resume(tmp_path, lambda: canter.hooks.TensorBoard(tmp_path / "board"))
    events = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("val/loss")
    assert [event.step for event in events] == history["step"]
    assert [event.value for event in events] == pytest.approx(history["val/loss"])


def test_mlflow_has_one_run_with_each_step_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/store.db"
    history = crash_and_resume(tmp_path, lambda: canter.hooks.MLflow("mine", uri))
    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    logged = sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "val/loss"))
    assert logged == list(zip(history["step"], history["val/loss"]))
    assert (run.info.status, run.data.params["lr"]) == ("FINISHED", "0.1")

"""Several validation sets, and validation before the first step."""

import pytest
import torch
from support import Killed, assert_same, classes, dies_at, figures, hook, mlp, sgd, trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

import canter
from canter import hooks, metrics
from canter.report import page, text
from canter.runs import reader

DATA = classes(24)
NEAR, FAR = DATA, (DATA[0][:10], (DATA[1][:10] + 1) % 3)  # the better it gets on one, the worse on the other
SPLITS, METRICS = canter.Splits(near=NEAR, far=FAR), {"c": metrics.ConfusionMatrix()}


def test_each_split_has_the_figures_that_it_would_have_alone(compile):
    both = trainer(metrics=METRICS, compile=compile)
    both.fit(DATA, SPLITS, epochs=3, batch_size=2)
    for name, data in SPLITS.sets.items():
        alone = trainer(metrics=METRICS, compile=compile)
        alone.fit(DATA, data, epochs=3, batch_size=2)
        for figure in ("loss", "c", "c/f1"):
            assert both.history[f"{name}/{figure}"] == pytest.approx(alone.history[f"val/{figure}"])
            assert both.evaluate(SPLITS)[f"{name}/{figure}"] == pytest.approx(alone.evaluate(data)[figure])
        assert (
            both.history.tables[f"{name}/c"]
            == alone.history.tables["val/c"]
            == both.evaluate(SPLITS).tables[f"{name}/c"]
        )


def test_the_first_decides_unless_another_is_named():
    def run(val, **options):
        return trainer(hooks=options.pop("hooks", ())).fit(DATA, val, epochs=30, batch_size=8, **options)

    first, named = run(SPLITS), run(SPLITS, best="far/loss")
    assert first.best["near/loss"] == min(first["near/loss"]) and named.best["far/loss"] == min(named["far/loss"])
    assert first.best["epoch"] != named.best["epoch"]
    stopped = run(canter.Splits(far=FAR, near=NEAR), hooks=[hooks.EarlyStop()])
    assert figures(run(SPLITS, hooks=[hooks.EarlyStop("far/loss")])) == figures(stopped) and len(stopped.records) < 30


def test_a_plateau_schedule_watches_the_first():
    model = mlp()
    optimizer = sgd(model)
    schedule = ReduceLROnPlateau(optimizer, patience=0)
    history = trainer(model, optimizer=optimizer, schedule=schedule).fit(DATA, SPLITS, epochs=3, batch_size=8)
    assert schedule.best == history["near/loss"][-1]


def test_they_reach_the_log_the_hooks_and_the_report(tmp_path, capsys):
    seen = set()
    watcher = hook(on_eval_batch=lambda t, e: seen.add(e.split), on_eval=lambda t, e: seen.update(e.figures))
    trainer(run_dir=tmp_path, progress=True, hooks=[watcher], clip=1.0).fit(DATA, SPLITS, epochs=2, batch_size=8)
    run = reader.read(tmp_path)
    for shown in (capsys.readouterr().out, text.one(run), page.render([run])):
        assert "near/loss" in shown and "far/loss" in shown
    assert seen == {"near", "far", "near/loss", "far/loss"} and "gradient norm" in page.render([run])
    assert [line.get_label() for line in run.history.plot().axes[0].lines] == ["train", "near", "far"]


@pytest.mark.parametrize("name", ["train", "time", "lr", "a/b", ""])
def test_a_reserved_name(name):
    with pytest.raises(ValueError, match="cannot be named"):
        canter.Splits(**{name: DATA})


def test_faults_are_found_before_the_first_step():
    fitted = trainer()
    for val, options, words in (
        (canter.Splits(near=NEAR, far=(DATA[0][:0], DATA[1][:0])), {}, "Split 'far': The data is empty"),
        (canter.Splits(near=NEAR, far=(DATA[0], DATA[1] + 5)), {}, "labels of split 'far'"),
        (SPLITS, {"best": "test/loss"}, "begin with near, far"),
        (None, {"validate_first": True}, "needs validation data"),
    ):
        with pytest.raises(ValueError, match=words):
            fitted.fit(DATA, val, epochs=1, batch_size=8, **options)
    assert fitted.step == 0


def test_validating_first_adds_a_record_and_changes_nothing_else(tmp_path):
    def run(folder, *more, first=True):
        fitted = trainer(mlp(torch.nn.Dropout()), hooks=[hooks.EarlyStop(patience=2), *more], run_dir=folder)
        fitted.fit(DATA, FAR, epochs=40, batch_size=8, validate_first=first)
        return fitted

    with_it, without = run(None), run(None, first=False)
    opening, *rest = figures(with_it.history)
    assert opening == {"step": 0, "epoch": 0, "val/loss": trainer(mlp(torch.nn.Dropout())).evaluate(FAR, 8)["loss"]}
    assert rest == figures(without.history)
    for step in (1, 4):
        with pytest.raises(Killed):
            run(tmp_path, dies_at(step))
    assert_same(run(tmp_path), with_it)


def test_the_weights_before_training_can_be_the_best(tmp_path):
    model = mlp()
    fitted = trainer(model, optimizer=sgd(model, maximize=True), run_dir=tmp_path)
    assert fitted.fit(DATA, DATA, epochs=2, batch_size=8, validate_first=True).best["step"] == 0
    fitted.load_best()
    torch.testing.assert_close(model.state_dict(), mlp().state_dict())
    assert reader.read(tmp_path).history.best["step"] == 0


def test_the_piped_log_has_the_deciding_figure_and_the_best_record(capsys):
    model = mlp()
    turn = hook(on_epoch=lambda t, e: t.optimizer.param_groups[0].update(maximize=e.epoch >= 20))
    history = trainer(model, hooks=[turn], progress=True).fit(DATA, DATA, epochs=25, batch_size=8)
    assert history.best["epoch"] == 20 and "\nepoch 20 " in capsys.readouterr().out
    trainer(metrics=METRICS, progress=True).fit(DATA, DATA, epochs=1, batch_size=8, best="val/c/f1")
    assert "val/c/f1 0." in capsys.readouterr().out

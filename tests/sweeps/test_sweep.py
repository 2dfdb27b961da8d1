"""Sweeps in this process."""

import copy
import gc
import math
import random
import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import GroupKFold, KFold
from support import classes, contents, hook, sgd
from torch import nn
from typer.testing import CliRunner

import canter
from canter.cli import app
from canter.sweeps import folds

X, Y = DATA = classes(30)
SHORT = {"epochs": 2, "batch_size": 8, "workers": 1}


def build(lr=0.1, width=8, **options):
    model = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 3))
    options = {"metrics": {"accuracy": canter.metrics.Accuracy()}, "progress": False} | options
    return canter.Trainer(model, F.cross_entropy, sgd(model, lr), **options)


def by_hand(lr, seed, train, held_out):
    torch.manual_seed(seed)
    fitted = build(lr, seed=seed)
    fitted.fit((X[train], Y[train]), (X[held_out], Y[held_out]), epochs=2, batch_size=8)
    fitted.load_best()
    return fitted


@pytest.mark.parametrize("is_saved", [False, True])
def test_it_equals_the_loops_written_by_hand(is_saved, tmp_path):
    splitter, run_dir, before = (
        KFold(3, shuffle=True, random_state=1),
        tmp_path if is_saved else None,
        torch.get_rng_state(),
    )
    result = canter.sweep(build, DATA, grid={"lr": [0.01, 0.3]}, folds=splitter, seeds=2, run_dir=run_dir, **SHORT)
    assert torch.get_rng_state().equal(before)
    pairs, table = list(splitter.split(X)), result.to_pandas()
    runs = {lr: [by_hand(lr, seed, *pair) for pair in pairs for seed in (0, 1)] for lr in (0.01, 0.3)}
    losses = {lr: [each.history.best["val/loss"] for each in fitted] for lr, fitted in runs.items()}
    assert table["val/loss"].tolist() == losses[0.01] + losses[0.3]
    assert table[["lr", "fold", "seed"]].iloc[-3].tolist() == [0.3, 1, 1]
    best = min(losses, key=lambda lr: np.mean(losses[lr]))
    first = result.summary().iloc[0]
    assert result.best == {"lr": best} and result.histories[0]["val/loss"] == runs[0.01][0].history["val/loss"]
    assert (first["val/loss"], first["val/loss std"]) == pytest.approx(
        (np.mean(losses[best]), np.std(losses[best], ddof=1))
    )

    outputs = torch.stack([each.predict(X) for each in runs[best]])
    torch.testing.assert_close(result.predict(DATA, apply=lambda o: o.softmax(1)), outputs.softmax(2).mean(0))
    for fold, (_, held_out) in enumerate(pairs):
        torch.testing.assert_close(result.out_of_fold()[held_out], outputs[2 * fold : 2 * fold + 2, held_out].mean(0))
    for average in (result.out_of_fold, lambda apply: result.predict(X, apply=apply)):
        with pytest.raises(TypeError, match="hold a ndarray"):
            average(apply=lambda o: o.numpy())


@given(labels=st.lists(st.integers(0, 3), min_size=5, max_size=40), count=st.integers(2, 5), form=st.integers(0, 2))
def test_a_number_of_folds_is_stratified(labels, count, form):
    y = np.array(labels)
    rows = [(y[:, None], y), (y, pd.DataFrame({"y": y * 1.0})), list(zip(y, labels))][form]
    pairs, _ = folds.of(count, canter.Batches(rows, 1))
    assert sorted(np.concatenate([held_out for _, held_out in pairs])) == list(range(len(y)))
    assert all(len(train) + len(held_out) == len(y) and not set(train) & set(held_out) for train, held_out in pairs)
    assert np.ptp([np.bincount(y[held_out], minlength=4) for _, held_out in pairs], axis=0).max() <= 1


def test_labels_that_are_noise_score_at_chance():
    x, y = classes(300, width=4)
    result = canter.sweep(
        lambda: build(0.3, 128), (x, y), folds=3, epochs=30, batch_size=50, workers=1, best="train/loss"
    )
    summary = result.summary().iloc[0]
    assert abs(summary["val/accuracy"] - 1 / 3) < 0.09 and summary["train/accuracy"] > 0.45


def test_weights_groups_and_the_arguments_of_fit_in_the_grid():
    pairs = GroupKFold(2).split(X, groups=np.arange(30) // 5)
    data, grid = canter.Batches(DATA, 4, weights=torch.rand(30)), [{"batch_size": 5, "epochs": 1}, {"epochs": 2}]
    result = canter.sweep(build, data, grid=grid, folds=pairs, workers=1, best="train/loss")
    assert [history["step"][-1] for history in result.histories] == [3, 3, 8, 8]


def test_a_failed_run_is_recorded_and_its_setting_is_not_ranked(tmp_path, capsys):
    def unlucky(lr):
        if lr == 0.3 and torch.initial_seed() == 1:
            raise KeyError("no luck")
        return build(lr)

    grid = {"lr": [0.3, 1e30, 1e-4]}
    result = canter.sweep(unlucky, DATA, DATA, grid=grid, seeds=2, run_dir=tmp_path, progress=True, **SHORT)
    table = result.to_pandas()
    assert table["state"].tolist() == ["finished", "failed", "failed", "failed", "finished", "finished"]
    assert table["val/loss"][0] < table["val/loss"][4:].min() and result.best == {"lr": 1e-4}
    assert "no luck" in table["error"][1] and "NonFiniteError" in table["error"][2] and len(result.errors) == 3
    assert result.summary()["failed"].tolist() == [0, 1, 2] and math.isnan(result.summary()["val/loss"][1])
    for shown in (capsys.readouterr().out, CliRunner().invoke(app, ["show", str(tmp_path)]).output):
        assert "3 of 6 runs failed" in shown and "no luck" in shown and "1 of 2" in shown


def test_a_larger_grid_runs_only_what_is_new(tmp_path):
    def counting(lr):
        return build(lr, hooks=[hook(on_step=lambda t, e: steps.append(lr))])

    steps = []
    canter.sweep(counting, DATA, grid={"lr": [0.1]}, folds=2, run_dir=tmp_path, **SHORT)
    before, steps = contents(tmp_path), []
    larger = canter.sweep(counting, DATA, grid={"lr": [0.2, 0.1]}, folds=2, run_dir=tmp_path, **SHORT)
    assert set(steps) == {0.2} and before.items() < contents(tmp_path).items()
    assert larger.to_pandas().equals(canter.sweep(build, DATA, grid={"lr": [0.2, 0.1]}, folds=2, **SHORT).to_pandas())
    with pytest.raises(canter.RunError, match="another job"):
        canter.sweep(counting, DATA, grid={"lr": [0.1]}, folds=3, run_dir=tmp_path, **SHORT)
    with pytest.raises(canter.RunError, match="already done 2 epochs"):
        canter.sweep(counting, DATA, grid={"lr": [0.1]}, folds=2, run_dir=tmp_path, **SHORT | {"epochs": 1})
    assert canter.sweep(lambda lr: 1 / 0, DATA, grid={"lr": [0.1]}, folds=2, run_dir=tmp_path, **SHORT).errors
    assert before.items() < contents(tmp_path).items()


def test_a_generator_of_the_datas_own_is_the_same_for_each_run():
    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, row):
            return X[row] + torch.randn(4, generator=self.own[0]) + self.own[1].random() + self.own[2].random(), Y[row]

    data = Noisy(X)
    data.own = torch.Generator(), np.random.default_rng(0), random.Random(0)
    result = canter.sweep(lambda name: build(), data, grid={"name": ["a", "b"]}, **SHORT)
    assert result.histories[0]["train/loss"] == result.histories[1]["train/loss"]


def test_partial_functions_differ_by_their_arguments():
    grid = {"rate": [partial(min, 0.1), partial(min, 0.2)]}
    assert canter.sweep(lambda rate: build(rate(1)), DATA, grid=grid, **SHORT).to_pandas()["lr"].tolist() == [0.1, 0.2]


def test_out_of_fold_with_a_model_that_returns_its_loss():
    class OwnLoss(nn.Linear):
        def forward(self, x, labels):
            return {"loss": F.cross_entropy(logits := super().forward(x), labels), "logits": logits}

    def own():
        return canter.Trainer(model := OwnLoss(4, 3), None, sgd(model), progress=False)

    assert canter.sweep(own, {"x": X, "labels": Y}, folds=2, **SHORT).out_of_fold()["logits"].shape == (30, 3)


def test_sweeps_side_by_side_in_one_folder(tmp_path):
    for name, seeds in (("two", 2), ("three", 3)):
        canter.sweep(build, DATA, DATA, grid={"lr": [0.1]}, seeds=seeds, run_dir=tmp_path / name, **SHORT)
    shown = CliRunner().invoke(app, ["show", str(tmp_path)]).output
    assert re.search(r"two +2 +1\.\d+ ±", shown) and re.search(r"three +3 +1\.\d+ ±", shown)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_build_that_hands_back_the_same_objects(workers):
    once, stopper, weight = build(), canter.hooks.EarlyStop(), torch.randn(3, 4)

    def on(model):
        return canter.Trainer(model, F.cross_entropy, sgd(model))

    def same_weight():
        model = nn.Linear(4, 3)
        model.weight = nn.Parameter(weight)
        return on(model)

    def same_statistics():
        return on(nn.Sequential(norm, nn.Linear(4, 3)))

    norm, same_layers = nn.BatchNorm1d(4, affine=False), lambda: on(nn.Sequential(once.model))
    for again in (lambda: once, same_layers, lambda: build(hooks=[stopper]), same_weight, same_statistics):
        with pytest.raises(ValueError, match="build has returned the same"):
            canter.sweep(again, DATA, folds=2, **SHORT | {"workers": workers})
    assert canter.sweep(lambda: on(copy.deepcopy(once.model)), DATA, seeds=2, **SHORT).best == {}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"grid": {"lr": 0.1}}, "list of values"),
        ({"grid": {"lr": []}}, "empty"),
        ({"grid": {"lr": [0.1, 0.1]}}, "Two settings"),
        ({"grid": {"seed": [1]}}, "seeds="),
        ({"grid": {"depth": [1]}}, "cannot be called"),
        ({"grid": {"epochs": [1]}}, "both in the grid"),
        ({"grid": {"lr": range(999), "width": range(999)}}, "100,000"),
        ({"folds": 1}, "at least 2"),
        ({"folds": 2, "val": DATA}, "Leave out val"),
        ({"folds": [([0, 1], [1, 2])]}, "row 1"),
        ({"folds": [([0], [30])]}, "from 0 to 29"),
        ({"epoch": 3}, "Did you mean epochs"),
        ({"workers": 0}, "workers"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        canter.sweep(lambda lr=0.1, width=3: build(), DATA, **SHORT | options)


def test_short_runs_share_one_graph_whatever_their_rates(monkeypatch):
    from canter.private.fx import Trace

    traces, tiers, settle = [], set(), Trace.settle
    monkeypatch.setattr(Trace, "settle", lambda self: traces.append(self.digest) or settle(self))
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)

    def watched(lr):
        return build(lr, hooks=[hook(on_end=lambda t, e: tiers.add(t.plan.tier))])

    options = {"steps": 160, "batch_size": 2}
    canter.sweep(watched, DATA, grid={"lr": [0.1]}, **options)
    assert tiers == {"eager"}
    tiers.clear()
    canter.sweep(watched, DATA, grid={"lr": np.linspace(0.01, 0.1, 12)}, **options)
    assert tiers == {"traced"} and len(traces) == 1


def test_only_the_best_settings_weights_stay_in_memory():
    result = canter.sweep(build, DATA, DATA, grid={"lr": [0.01, 0.2, 0.02]}, **SHORT)
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is canter.Trainer and each._parts.sweep_tag]
    with pytest.raises(ValueError, match="best setting alone"):
        result.predict(X, settings={"lr": 0.01})


def test_show_and_report_take_a_folder(tmp_path):
    grid = {"lr": [0.01, 0.3], "name": ["<b>$x^$", "a/../" + "long" * 30]}
    result = canter.sweep(
        lambda lr, name: build(lr), DATA, DATA, grid=grid, seeds=2, run_dir=tmp_path / "sweep", **SHORT
    )
    for lr, width in ((0.01, 8), (0.3, 8), (0.3, 9)):
        build(lr, width, run_dir=tmp_path / f"own/{lr}/{width}").fit(DATA, DATA, epochs=2, batch_size=8)
    (tmp_path / "own/0.01/8/history.jsonl").write_text("{\n")

    def run(*arguments):
        done = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "80"}, catch_exceptions=False)
        assert done.exit_code == 0
        return done.output

    lines = run("show", tmp_path / "sweep").splitlines()
    assert max(map(len, lines)) < 80 and lines[-9].split()[:4] == ["lr", "name", "seed", "val/loss"]
    assert [float(line.split()[3]) for line in lines[-8:]] == sorted(result.to_pandas()["val/loss"].round(4))
    assert re.search(r"run +model\.0 +state +val/loss", run("show", tmp_path / "own"))
    for name, chart in (("sweep", "val/loss by lr"), ("own", "val/loss by model.0")):
        run("report", tmp_path / name, "-o", tmp_path / "page.html")
        assert chart in (tmp_path / "page.html").read_text() and "<b>" not in (tmp_path / "page.html").read_text()

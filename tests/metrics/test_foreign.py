"""torchmetrics objects and plain functions."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import torchmetrics as tm
from support import Scale, assert_same, classes, sgd, trainer
from torch import nn

import canter
from canter.metrics import foreign

X = torch.randn(2000, generator=torch.Generator().manual_seed(0))
Y = (X + X.roll(1) > 2.5).float()


def f1(output, target):
    said = (output > 1.5).float()
    return 2 * (said * target).sum() / (said.sum() + target.sum()).clamp(min=1)


def fit(function, compile=False, folder=None, **totals):
    options = {"metrics": {"m": function}, "compile": compile, "run_dir": folder}
    fitted = trainer(model := Scale(), F.binary_cross_entropy_with_logits, sgd(model, 0), **options)
    history = fitted.fit((X, Y), (X, Y), batch_size=32, **totals or {"epochs": 1})
    return history["train/m"] + history["val/m"]


@pytest.mark.parametrize("function", [f1, lambda o, t: F.mse_loss(o, t).sqrt()])
def test_a_function_that_is_no_mean_gives_its_value_for_the_whole_pass(function, compile, tmp_path):
    fit(function, compile, tmp_path, steps=20)
    assert fit(function, compile, tmp_path) == pytest.approx([float(function(X, Y))] * 2)


def test_a_pass_too_large_to_hold_is_averaged_only_if_that_is_right(monkeypatch):
    monkeypatch.setattr(foreign, "_MOST_HELD", 2000)
    assert fit(lambda o, t: (o > t).float().mean()) == pytest.approx([(X > Y).float().mean().item()] * 2)
    with pytest.raises(ValueError, match=r"'m'.*not a mean over rows"):
        fit(f1)


def test_single_values_of_batches_that_cannot_be_joined_are_refused():
    batches = [(torch.ones(2, length), torch.zeros(2, length)) for length in (1, 3)]
    with pytest.raises(ValueError, match="one value for each thing"):
        trainer(Scale(), F.mse_loss, metrics={"m": lambda o, t: o.mean()}).evaluate(batches)
    assert trainer(Scale(), F.mse_loss, metrics={"m": F.l1_loss}).evaluate(batches)["m"] == 1


@pytest.mark.parametrize("size", [1, 2, 4, 6])
def test_torchmetrics_need_not_guess_at_logits(size, compile):
    data = torch.tensor([-2, -0.5, -3, -0.2, 0.1, 0.3]), torch.tensor([0, 0, 0, 0, 1, 1])
    both = tm.MetricCollection({"auroc": tm.AUROC("binary"), "mae": tm.MeanAbsoluteError()})
    fitted = trainer(model := Scale(), nn.BCEWithLogitsLoss(), sgd(model, 0), metrics={"m": both}, compile=compile)
    history = fitted.fit(data, data, epochs=1, batch_size=size, shuffle=False)
    assert history["train/m/auroc"] == history["val/m/auroc"] == [1]
    assert history["val/m/mae"] == pytest.approx([(data[0] - data[1]).abs().mean().item()])


def accuracy():
    return tm.Accuracy("multiclass", num_classes=3)


@pytest.mark.parametrize("make", [lambda: tm.MinMaxMetric(accuracy()), lambda: tm.wrappers.Running(accuracy(), 4)])
def test_wrappers_resume_to_the_same_bits(make, tmp_path):
    def run(folder, **total):
        fitted = trainer(metrics={"m": make()}, run_dir=folder)
        fitted.fit(classes(40), classes(16, seed=2), batch_size=8, **total)
        fitted.evaluate(classes(3))
        return fitted

    for steps in (1, 7, 7):
        run(tmp_path, steps=steps)
    assert_same(run(tmp_path, epochs=4), run(None, epochs=4))


def test_an_evaluation_inside_a_validation_disturbs_neither():
    inner = []
    nested = type("Nested", (canter.Hook,), {"on_eval_batch": lambda _, t, e: inner.append(t.evaluate(classes(5)))})
    watched, plain = (trainer(metrics={"m": accuracy()}, hooks=hooks) for hooks in ([nested()], []))
    for each in (watched, plain):
        each.fit(classes(), classes(), epochs=1, batch_size=8)
    assert_same(watched, plain)
    assert inner == [plain.evaluate(classes(5))] * 3


@pytest.mark.parametrize("size", [1, 2, 4, 6])
def test_a_score_outside_0_to_1_shows_that_all_are_logits(size):
    logits, labels = torch.tensor([0.1, 0.3, -2, -0.5, -3, -0.2]), torch.tensor([1, 1, 0, 0, 0, 0])
    metrics = {"auroc": torchmetrics.AUROC("binary")}
    judge = canter.Trainer(nn.Identity(), lambda o, t: F.softplus(-o * (2 * t - 1)).mean(), metrics=metrics)
    assert judge.evaluate((logits, labels), size)["auroc"] == 1


def test_a_value_for_each_column_is_taken_over_the_whole_pass():
    outputs = torch.tensor([1, 1, 1, 1, 6.0])[:, None].repeat(1, 2)
    judge = canter.Trainer(nn.Identity(), F.mse_loss, metrics={"mae": lambda o, t: (o - t).abs().mean(0)})
    assert judge.evaluate((outputs, torch.zeros(5, 2)), 4)["mae"] == 2

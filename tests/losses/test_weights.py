"""A row of weight n counts as n such rows."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics as sk
from support import TIER, classes, mlp, sgd, trainer
from torch import nn

import canter
from canter import Batches, metrics

X, Y = classes(24)
W = torch.arange(24) % 4
VALUES = torch.randn(24, 3, generator=torch.Generator().manual_seed(3))


def by_row(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


LOSSES = {
    "classes": (F.cross_entropy, Y),
    "class weights": (nn.CrossEntropyLoss(torch.tensor([1.0, 3, 0.5]), ignore_index=2, label_smoothing=0.1), Y),
    "a sum": (nn.MSELoss(reduction="sum"), VALUES),
    "per row": (canter.per_row(nn.L1Loss(reduction="sum")), VALUES),
    "flattened": (lambda o, t: F.binary_cross_entropy_with_logits(o.flatten(), t.flatten()), VALUES.sigmoid()),
    "two terms": (lambda o, t: F.mse_loss(o[:, 0], t[:, 0]) + 2 * F.huber_loss(o[:, 1:], t[:, 1:]), VALUES),
    "batchmean": (lambda o, t: F.kl_div(o.log_softmax(1), t, reduction="batchmean"), VALUES.softmax(1)),
    "values by row": (canter.per_row(lambda o, t: (o - t).abs().amax(1)), VALUES),
}


@pytest.mark.parametrize("name", LOSSES)
def test_whole_weights_equal_repeated_rows(name, compile):
    loss, target = LOSSES[name]
    weighted, repeated = (trainer(m, loss, sgd(m, 0.01), compile=how) for m, how in ((mlp(), compile), (mlp(), False)))
    data = Batches((X, target), 8, weights=W)
    batches = [
        tuple(t.repeat_interleave(w, 0) for t in pair) for *pair, w in zip(X.split(8), target.split(8), W.split(8))
    ]
    ours, theirs = weighted.fit(data, data, epochs=2, shuffle=False), repeated.fit(batches, batches, epochs=2)
    torch.testing.assert_close(weighted.model.state_dict(), repeated.model.state_dict(), rtol=1e-4, atol=1e-4)
    for figure in ("train/loss", "val/loss"):
        assert ours[figure] == pytest.approx(theirs[figure], rel=1e-4)
    assert weighted.plan.tier == TIER[compile] and not weighted.plan.refusal


@pytest.mark.parametrize("turn", [lambda t: t.T, lambda t: t.permute(1, 0)])
def test_a_transposed_square_is_not_taken_for_rows(turn, compile):
    fitted = trainer(loss=lambda o, t: F.mse_loss(turn(o), turn(t)), compile=compile)
    with pytest.raises(ValueError, match="which row each is of"):
        fitted.fit(Batches((X, VALUES), 3, weights=W), epochs=1)
    assert fitted.step == 0


@pytest.mark.parametrize("loss", [F.cross_entropy, nn.CrossEntropyLoss(reduction="none"), canter.Objective(by_row)])
@pytest.mark.parametrize("rows", [(X, Y), list(zip(X, Y))], ids=["arrays", "a list"])
def test_they_follow_their_rows_through_a_shuffle_and_accumulation(loss, rows, compile):
    weights, twin = torch.rand(24), mlp()
    fitted = trainer(loss=loss, accumulate=5, compile=compile)
    history = fitted.fit(Batches(rows, 5, weights=weights), (X, Y), epochs=1)
    expected = (by_row(twin, (X, Y)) * weights).sum() / weights.sum()
    expected.backward()
    sgd(twin).step()
    torch.testing.assert_close(fitted.model.state_dict(), twin.state_dict())
    assert history["train/loss"] == pytest.approx([expected.item()])
    assert history["val/loss"] == pytest.approx([F.cross_entropy(twin(X), Y).item()])


def test_a_batch_of_weight_zero_changes_nothing(compile):
    one, other = (trainer(compile=compile) for _ in range(2))
    one.fit(Batches((X, Y), 8, weights=[1] * 8 + [0] * 8 + [1] * 8), epochs=1, shuffle=False)
    other.fit([(X[:8], Y[:8]), (X[16:], Y[16:])], epochs=1)
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict())


def test_the_metrics_equal_scikit_learns(compile):
    weights, scores = np.random.default_rng(0).random(24) * 3, VALUES.softmax(1).double()
    chosen = {"accuracy": metrics.Accuracy(), "top": metrics.TopK(2), "c": metrics.ConfusionMatrix()}
    chosen |= {"perplexity": metrics.Perplexity(), "auc": metrics.ROCAUC()}
    chosen["kappa"] = metrics.Whole(
        lambda o, t, sample_weight: sk.cohen_kappa_score(t, o.argmax(1), sample_weight=sample_weight)
    )
    model = nn.Linear(3, 3, bias=False)
    nn.init.eye_(model.weight)
    fitted = trainer(model, optimizer=sgd(model, 0), metrics=chosen, compile=compile)
    data, how = Batches((VALUES, Y), 5, weights=weights), {"sample_weight": weights}
    record, guesses = fitted.fit(data, data, epochs=7).records[-1], VALUES.argmax(1)
    expected = {
        "loss": sk.log_loss(Y, scores / scores.sum(1, keepdim=True), **how),
        "accuracy": sk.accuracy_score(Y, guesses, **how),
        "top": sk.top_k_accuracy_score(Y, scores, **how),
        "c/f1": sk.f1_score(Y, guesses, average="macro", **how),
        "auc": sk.roc_auc_score(Y, scores, multi_class="ovr", **how),
        "kappa": sk.cohen_kappa_score(Y, guesses, **how),
    }
    for name, value in (expected | {"perplexity": np.exp(expected["loss"])}).items():
        assert (record[f"train/{name}"], record[f"val/{name}"]) == pytest.approx((value, value), rel=1e-5)
    np.testing.assert_allclose(fitted.history.tables["val/c"].counts, sk.confusion_matrix(Y, guesses, **how))


def test_the_metrics_of_regression_equal_scikit_learns():
    chosen = {"mae": metrics.MAE(), "rmse": metrics.RMSE(), "r2": metrics.R2(), "own": metrics.Whole(sk.r2_score)}
    fitted, target = canter.Trainer(nn.Identity(), F.mse_loss, metrics=chosen), X[:, :3] + VALUES + 1000
    got = fitted.evaluate(Batches((VALUES + 1000, target), 5, weights=W))
    pair, how = (target.double(), (VALUES + 1000).double()), {"sample_weight": W}
    assert got["mae"] == pytest.approx(sk.mean_absolute_error(*pair, **how))
    assert got["rmse"] ** 2 == pytest.approx(sk.mean_squared_error(*pair, **how))
    assert got["r2"] == pytest.approx(sk.r2_score(*pair, **how)) == pytest.approx(got["own"], rel=1e-3)


def test_a_weighted_run_is_saved_and_shown(tmp_path):
    from canter.report import page
    from canter.runs import reader

    def run(weights):
        fitted = trainer(metrics={"c": metrics.ConfusionMatrix()}, run_dir=tmp_path)
        return fitted.fit(Batches((X, Y), 8, weights=weights), epochs=1).tables

    assert run(W / 7) == run(W / 7) == reader.read(tmp_path).tables
    assert "Confusion" in page.render([reader.read(tmp_path)])
    with pytest.raises(canter.RunError, match="weights"):
        run(W / 3)


class Bias(metrics.Metric):
    def sums(self, output, target):
        return torch.stack([output.sum(), torch.ones_like(output).sum()])


@pytest.mark.parametrize(
    ("weights", "options", "words"),
    [
        (W - 1, {}, "row 0 is negative"),
        (W / W, {}, "row 0 is missing"),
        ([None] * 24, {}, "weights holds text or other objects"),
        (pd.Series([None, *W[1:].tolist()], dtype="Int64"), {}, "missing"),
        (W[1:], {}, "each of the 24 rows"),
        (W * 0, {}, "All the weights are zero"),
        (W, {"metrics": {"bias": Bias()}}, "'bias' cannot take"),
        (W, {"metrics": {"f": lambda o, t: o.mean()}}, "'f' cannot take"),
        (W, {"metrics": {"w": metrics.Whole(lambda o, t: 0)}}, "'w' cannot take"),
        (W, {"metrics": {"t": torchmetrics.Accuracy("multiclass", num_classes=3)}}, "'t' cannot take"),
        (W, {"loss": lambda o, t: o.square().mean()}, "one value for each row"),
        (W, {"loss": lambda o, t: F.cross_entropy(o, t) + o.square().mean()}, "one value for each row"),
        (W, {"loss": lambda o, t: F.cross_entropy(o[1:], t[1:])}, "which row"),
        (W, {"loss": canter.Objective(lambda m, b: by_row(m, b).mean())}, "already a mean"),
    ],
)
def test_what_cannot_be_weighted_is_refused_before_the_first_step(weights, options, words):
    fitted = trainer(**options)
    with pytest.raises(ValueError, match=words):
        fitted.fit(Batches((X, Y), 8, weights=weights), epochs=1)
    assert fitted.step == 0

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference
from support import TIER, classes, trainer
from torch import nn

import canter
from canter import metrics


def evaluate(output, target, size, loss=F.cross_entropy, **named):
    return canter.Trainer(nn.Identity(), loss, metrics=named).evaluate((output, target), size)


@given(
    st.integers(0, 1000),
    st.integers(1, 60),
    st.integers(3, 7),
    st.integers(1, 20),
    st.sampled_from(["ids", "column", "one-hot"]),
)
def test_classification_matches_scikit_learn(seed, rows, count, size, form):
    rng = np.random.default_rng(seed)
    scores, y = rng.normal(size=(rows, count)), rng.integers(count, size=rows)
    target = {"ids": y, "column": y[:, None], "one-hot": np.eye(count)[y]}[form]
    got = evaluate(
        scores,
        target,
        size,
        a=metrics.Accuracy(),
        k=metrics.TopK(2),
        c=metrics.ConfusionMatrix(),
        p=metrics.Perplexity(),
    )
    guess, every, table = scores.argmax(1), list(range(count)), got.tables["c"]
    assert got["a"] == got["c"] == pytest.approx(reference.accuracy_score(y, guess))
    assert got["k"] == pytest.approx(reference.top_k_accuracy_score(y, scores, k=2, labels=every))
    assert got["p"] == pytest.approx(math.exp(reference.log_loss(y, torch.tensor(scores).softmax(1), labels=every)))
    assert table.counts == reference.confusion_matrix(y, guess, labels=every).tolist()
    loss_fns = {
        "recall": reference.recall_score,
        "precision": reference.precision_score,
        "f1": reference.f1_score,
        "iou": reference.jaccard_score,
    }
    for name, score in loss_fns.items():
        assert getattr(table, name) == pytest.approx(score(y, guess, labels=every, average=None, zero_division=0))
        assert got[f"c/{name}"] == pytest.approx(score(y, guess, average="macro", zero_division=0))
        over_targets = score(y, guess, labels=np.unique(y), average="macro", zero_division=0)
        assert table.target_averages[name] == pytest.approx(over_targets)


@given(st.integers(0, 1000), st.integers(1, 40), st.integers(1, 3), st.integers(1, 20))
def test_regression_matches_scikit_learn(seed, rows, width, size):
    output, target = np.random.default_rng(seed).normal(size=(2, rows, width))
    got = evaluate(
        output, target[:, 0] if width == 1 else target, size, F.mse_loss, mae=metrics.MAE(), rmse=metrics.RMSE()
    )
    assert got["mae"] == pytest.approx(reference.mean_absolute_error(target, output))
    assert got["rmse"] == pytest.approx(reference.mean_squared_error(target, output) ** 0.5)


@pytest.mark.parametrize("shape", [(12,), (12, 1), (4, 3)])
def test_binary_outputs_turn_where_their_loss_says(shape):
    logits, y = torch.randn(shape), torch.randint(2, shape)
    right = ((logits > 0) == y).double().mean().item()
    assert evaluate(logits, y, 5, F.binary_cross_entropy_with_logits, a=metrics.Accuracy())["a"] == pytest.approx(right)
    assert evaluate(logits.sigmoid(), y, 5, nn.BCELoss(), a=metrics.Accuracy())["a"] == pytest.approx(right)


def test_labels_that_the_criterion_ignores_do_not_count():
    scores, y = torch.randn(6, 3, 5), torch.randint(3, (6, 5))
    got = evaluate(scores, y, 4, nn.CrossEntropyLoss(ignore_index=0), a=metrics.Accuracy(), p=metrics.Perplexity())
    assert got["a"] == pytest.approx((scores.argmax(1) == y)[y != 0].double().mean().item())
    assert got["p"] == pytest.approx(math.exp(got["loss"]))


def test_every_kind_of_metric_agrees_in_training_and_validation(compile):
    import torchmetrics

    named = {
        "own": metrics.Accuracy(),
        "matrix": metrics.ConfusionMatrix(["cat", "dog", "eel"]),
        "top1": metrics.TopK(1),
        "object": torchmetrics.Accuracy("multiclass", num_classes=3),
        "mean": lambda output, target: (output.argmax(1) == target).float().mean().item(),
        "rows": lambda output, target: output.argmax(1) == target,
    }
    fitted = trainer(metrics=named, compile=compile)
    history = fitted.fit(classes(22), classes(9, seed=2), epochs=2, batch_size=5)
    for side, rows in (("train", 22), ("val", 9)):
        assert all(history[f"{side}/{name}"] == pytest.approx(history[f"{side}/own"]) for name in named)
        assert sum(history.tables[f"{side}/matrix"].support) == rows
    assert fitted.plan.tier == TIER[compile]
    assert str(history.tables["val/matrix"]).splitlines()[0].split()[:6] == [
        "target",
        "cat",
        "dog",
        "eel",
        "rows",
        "recall",
    ]


def test_a_length_that_equals_the_number_of_classes():
    y = torch.randint(9, (4, 9))
    last = F.one_hot(y, 9).float()
    assert evaluate(last, y, 4, lambda o, t: F.cross_entropy(o.transpose(1, 2), t), a=metrics.Accuracy())["a"] == 1
    assert evaluate(last.transpose(1, 2), y, 4, a=metrics.Accuracy())["a"] == 1


def test_a_function_may_view_a_convolutions_output():
    flat = {"flat": lambda output, target: output.view(len(output), -1).mean(1)}
    data = torch.randn(24, 16, 20, 20), torch.randn(24, 16, 16, 16)
    assert trainer(nn.Conv2d(16, 16, 5), F.mse_loss, metrics=flat).fit(data, data, epochs=1, batch_size=8)["val/flat"]

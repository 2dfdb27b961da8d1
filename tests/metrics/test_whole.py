"""Metrics of all the rows at once, beside scikit-learn's."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from support import Killed, assert_same, classes, dies_at, trainer
from torch import nn

import canter
from canter import metrics

RANKING = {"auc": metrics.ROCAUC(), "ap": metrics.AveragePrecision()}


def evaluate(loss, output, target, chosen=RANKING, size=7, weights=None):
    data = canter.Batches((output, target), size, weights=weights)
    return canter.Trainer(nn.Identity(), loss, metrics=chosen).evaluate(data)


@given(
    seed=st.integers(0, 99), size=st.integers(1, 40), columns=st.sampled_from([(), (1,), (3,)]), weighted=st.booleans()
)
def test_yes_or_no_labels_with_ties(seed, size, columns, weighted):
    torch.manual_seed(seed)
    scores, labels = (torch.randn(40, *columns) * 2).round() * 20, torch.randint(2, (40, *columns))
    weights = torch.rand(40) * (torch.rand(40) > 0.1) if weighted else None
    got = evaluate(F.binary_cross_entropy_with_logits, scores, labels, size=size, weights=weights)
    pair = labels.squeeze(-1), scores.squeeze(-1)
    assert got["auc"] == pytest.approx(sk.roc_auc_score(*pair, sample_weight=weights))
    assert got["ap"] == pytest.approx(sk.average_precision_score(*pair, sample_weight=weights))


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("kind", ["logits", "log-probabilities", "probabilities"])
def test_classes(count, kind):
    logits, labels = torch.randn(60, count) * 3, torch.arange(60) % count
    loss, output = {
        "logits": (F.cross_entropy, logits),
        "log-probabilities": (F.nll_loss, logits.log_softmax(1)),
        "probabilities": (lambda o, t: o.mean(), logits.softmax(1)),
    }[kind]
    got, chances = evaluate(loss, output, labels), logits.double().softmax(1)
    chances = chances[:, 1] if count == 2 else chances
    assert got["auc"] == pytest.approx(sk.roc_auc_score(labels, chances, multi_class="ovr"))
    assert got["ap"] == pytest.approx(sk.average_precision_score(labels, chances))


def test_probabilities_of_two_classes_rank_by_the_second_however_small():
    yes, labels = torch.logspace(-30, -20, 20), (torch.arange(20) >= 10).long()
    assert evaluate(lambda o, t: o.mean(), torch.stack([1 - yes, yes], 1), labels)["auc"] == 1


def test_a_function_pairs_a_column_of_outputs_with_the_targets():
    output, target = torch.randn(20, 1), torch.randn(20)
    got = evaluate(F.mse_loss, output, target, {"worst": metrics.Whole(lambda o, t: (o - t).abs().max())})
    assert got["worst"] == (output[:, 0] - target).abs().max()


def test_ignored_labels_do_not_count_in_a_segmentation():
    logits, labels = torch.randn(9, 2, 3, 3), torch.randint(3, (9, 3, 3))
    got, kept = evaluate(nn.CrossEntropyLoss(ignore_index=2), logits, labels), labels != 2
    assert got["auc"] == pytest.approx(sk.roc_auc_score(labels[kept], (logits[:, 1] - logits[:, 0])[kept]))


def test_one_class_has_no_figure_and_a_regression_is_refused():
    assert math.isnan(evaluate(F.binary_cross_entropy_with_logits, torch.randn(9), torch.ones(9))["auc"])
    with pytest.raises(ValueError, match="must be 0 or 1"):
        evaluate(F.mse_loss, torch.randn(9), torch.randn(9))


@pytest.mark.parametrize("target", [torch.randn(20), torch.full((20,), 0.1), torch.randn(20, 2)])
def test_r2(target):
    output = torch.randn_like(target)
    got = evaluate(F.mse_loss, output, target, {"r2": metrics.R2()})["r2"]
    assert got == pytest.approx(sk.r2_score(target.double(), output.double()) if target.std() > 1e-6 else 0)


def test_a_function_gets_every_row_once(compile):
    (x, y), calls = classes(600), []

    def counts(output, target):
        calls.append(target.bincount().tolist())
        return {"rows": len(output), "sum": target.sum()}

    chosen = {"n": metrics.Whole(counts), "held_out": metrics.Whole(lambda o, t: len(t), train=False)}
    record = trainer(metrics=chosen, compile=compile).fit((x, y), (x[:70], y[:70]), epochs=1, batch_size=2).records[0]
    assert calls == [y[:70].bincount().tolist(), y.bincount().tolist()]
    assert (record["train/n/rows"], record["val/held_out"]) == (600, 70) and "train/held_out" not in record


def test_the_rows_in_hand_are_saved(tmp_path, compile):
    def run(folder, *hooks):
        fitted = trainer(metrics=RANKING, run_dir=folder and canter.Run(folder, every=2), hooks=hooks, compile=compile)
        fitted.fit(classes(), classes(), epochs=2, batch_size=4, best="val/auc")
        return fitted

    with pytest.raises(Killed):
        run(tmp_path, dies_at(9))
    assert_same(run(tmp_path), run(None))


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr("canter.metrics.whole._MOST_HELD", 100)
    with pytest.raises(ValueError, match="train=False"):
        trainer(metrics=RANKING).fit(classes(), epochs=1, batch_size=4)


@pytest.mark.parametrize("function", [sk.r2_score, partial(sk.r2_score, multioutput="variance_weighted")])
def test_a_bare_function_of_scikit_learn_is_refused_since_it_takes_the_target_first(function):
    with pytest.raises(TypeError, match="Wrap it in"):
        trainer(metrics={"r2": function})

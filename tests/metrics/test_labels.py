"""What kind of label a metric has comes from a fact or from the user."""

import pytest
import torch
import torch.nn.functional as F
from support import Scale, classes, sgd, trainer
from torch import nn

import canter
from canter.metrics import Accuracy, ConfusionMatrix, Perplexity, TopK

torch.manual_seed(0)
BITS, IDS, SEQUENCES = torch.randint(2, (40,)).float(), torch.arange(40) % 3, torch.randint(3, (40, 12))
MANY, HOT = (torch.rand(40, 6) < 0.5).float(), F.one_hot(SEQUENCES, 3).float()
NOISE = 0.1 * torch.randn(40)


def fit(loss, output, target, metric, compile=False):
    fitted = trainer(model := Scale(), loss, sgd(model, 0), metrics={"m": metric}, compile=compile)
    history = fitted.fit((output, target), (output, target), epochs=1, batch_size=8)
    assert history["train/m"] == pytest.approx(history["val/m"])
    return history["val/m"][0]


def squared(output, target):
    return (output - target).square().mean()


PERFECT = {
    "multi-label": (nn.MultiLabelSoftMarginLoss(), 10 * MANY - 5, MANY),
    "labels -1 and 1": (nn.SoftMarginLoss(), 6 * BITS - 3, 2 * BITS - 1),
    "one-hot sequences": (lambda o, t: F.cross_entropy(o.flatten(0, 1), t.flatten(0, 1)), 9 * HOT, HOT),
    "MSE on 0 and 1": (F.mse_loss, BITS + NOISE, BITS),
    "MSE on one-hot rows": (F.mse_loss, HOT[:, 0] + 1, HOT[:, 0]),
    "labels from 1": (lambda o, t: F.cross_entropy(o, t - 1), 9.0 * F.one_hot(IDS), IDS + 1),
    "a sigmoid in the loss": (lambda o, t: F.binary_cross_entropy(o.sigmoid(), t), BITS / 2 - 0.25, BITS),
    "classes first": (lambda o, t: F.nll_loss(o.log_softmax(1), t), HOT[:, :3].transpose(1, 2), SEQUENCES[:, :3]),
}


@pytest.mark.parametrize("case", PERFECT)
def test_perfect_scores_are_read_as_the_loss_shows(case, compile):
    assert fit(*PERFECT[case], Accuracy(), compile) == 1


OPEN = {
    "multi-label": (squared, 10 * MANY - 5, MANY, "multilabel", {"task": "multilabel"}),
    "estimates": (squared, BITS + NOISE, BITS, "threshold=", {"threshold": 0.5}),
    "logits": (squared, 4 * BITS - 2, BITS, 'task="binary"', {"task": "binary"}),
    "one-hot sequences": (squared, HOT, HOT, "class_dim=-1", {"class_dim": -1}),
    "shifted": (
        lambda o, t: F.cross_entropy(o[1:], t[:-1]),
        HOT[:, 0],
        SEQUENCES[:, 0],
        "task=",
        {"task": "multiclass"},
    ),
}


@pytest.mark.parametrize("case", OPEN)
def test_what_the_loss_leaves_open_is_asked_for(case, compile):
    *job, words, answer = OPEN[case]
    with pytest.raises(ValueError, match=words):
        fit(*job, Accuracy(), compile)
    assert fit(*job, Accuracy(**answer), compile) == 1


def test_probabilities_are_not_taken_for_logits():
    with pytest.raises(ValueError, match=r"threshold=0\.5"):
        fit(squared, 0.2 + 0.6 * BITS, BITS, Accuracy(task="binary"))


@pytest.mark.parametrize("metric", [Accuracy(), ConfusionMatrix()])
@pytest.mark.parametrize("shape", [(40,), (40, 3)])
def test_a_regression_has_no_accuracy(shape, metric, compile):
    model = Scale()
    with pytest.raises(ValueError, match="regression"):
        trainer(model, F.mse_loss, metrics={"m": metric}, compile=compile).fit(
            (torch.randn(shape), torch.randn(shape)), epochs=1, batch_size=8
        )
    assert model.w == 1


def test_labels_are_checked_on_every_batch(compile):
    (x, y), loss = classes(24), lambda o, t: o.square().mean()
    batches = [(x, y)] * 3 + [(x, y + 1)]
    fitted = trainer(loss=loss, metrics={"a": Accuracy()}, compile=compile)
    with pytest.raises(ValueError, match="from 0 to 2"):
        fitted.fit(lambda: iter(batches), epochs=1)
    assert fitted.step == 3


def test_top_k_ranks_classes_under_a_binary_loss(compile):
    scores, labels = torch.randn(400, 20), torch.randint(20, (400,))
    expected = (scores.topk(5).indices == labels[:, None]).any(1).double().mean().item()
    got = fit(F.binary_cross_entropy_with_logits, scores, F.one_hot(labels, 20).float(), TopK(5), compile)
    assert got == pytest.approx(expected) and 0.2 < got < 0.3


def test_perplexity_of_soft_rows_and_of_probabilities():
    scores, soft = torch.randn(40, 3), torch.rand(40, 3).softmax(1)
    assert fit(F.cross_entropy, scores, soft, Perplexity()) == pytest.approx(F.cross_entropy(scores, soft).exp().item())
    chances = torch.rand(40)
    expected = F.binary_cross_entropy(chances, BITS).exp().item()
    assert fit(F.binary_cross_entropy, chances, BITS, Perplexity()) == pytest.approx(expected, rel=1e-5)


def test_macro_f1_counts_a_class_that_is_only_predicted():
    tester = canter.Trainer(nn.Identity(), F.cross_entropy, metrics={"c": ConfusionMatrix()})
    figures = tester.evaluate((F.one_hot(torch.tensor([0, 0, 1, 2])).float(), torch.tensor([0, 0, 1, 1])))
    assert figures["c/f1"] == pytest.approx(5 / 9)


def test_the_loss_may_show_probabilities_or_scaled_logits():
    labels = torch.arange(8) % 2
    probabilities = F.one_hot(labels) * 0.6 + 0.2
    judge = canter.Trainer(
        nn.Identity(), lambda o, t: F.nll_loss(o.log(), t), metrics={"p": canter.metrics.Perplexity()}
    )
    assert judge.evaluate((probabilities, labels))["p"] == pytest.approx(1 / 0.8)
    metrics = {"a": canter.metrics.Accuracy()}
    judge = canter.Trainer(nn.Identity(), lambda o, t: F.binary_cross_entropy_with_logits(o / 0.1, t), metrics=metrics)
    assert judge.evaluate((labels * 0.6 - 0.3, labels))["a"] == 1


def test_as_many_classes_as_positions_leave_the_dimension_open():
    labels = torch.randint(4, (8, 4))
    loss = canter.Objective(lambda m, b: canter.Loss(b[0].mean(), output=b[0], target=b[1]))

    def accuracy(**options):
        judge = canter.Trainer(nn.Identity(), loss, metrics={"a": canter.metrics.Accuracy(**options)})
        return judge.evaluate((F.one_hot(labels).float().mT, labels))["a"]

    assert accuracy(class_dim=1) == 1
    with pytest.raises(ValueError, match="class_dim"):
        accuracy()

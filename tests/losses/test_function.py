"""Each form of loss gives its true mean."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import Scale, against_plain, classes, mlp, sgd, trainer
from torch import nn

import canter
from canter import metrics


@pytest.mark.parametrize(
    "loss",
    [
        F.mse_loss,
        nn.MSELoss(),
        lambda o, t: ((o - t) ** 2).mean(),
        lambda o, t: (t.float() - o).abs().mean(),
        lambda o, t: ((o[:, 0] - t) ** 2).mean(),
        lambda o, t: (t[:, None] == t).float().diagonal().mean() + 0 * o.mean(),
    ],
)
def test_column_outputs_pair_with_flat_targets(loss, compile):
    model, x = Scale(), torch.arange(4.0)[:, None]
    fitted = trainer(model, loss, sgd(model, 0), metrics={"same": loss}, compile=compile)
    history = fitted.fit((x, x[:, 0] + 1), epochs=1, batch_size=4)
    assert history["train/loss"] == history["train/same"] == [1.0]


WEIGHTS = torch.tensor([0.2, 1.0, 5.0])


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(WEIGHTS),
        nn.CrossEntropyLoss(ignore_index=1),
        partial(F.cross_entropy, weight=WEIGHTS, ignore_index=0, label_smoothing=0.1),
        lambda o, t: F.nll_loss(o.log_softmax(1), t, ignore_index=2),
    ],
)
@pytest.mark.cpu_only
def test_weighted_and_ignoring_criteria_give_one_figure_and_one_gradient(loss, compile):
    (x, y), model = classes(12), mlp()
    for size in (1, 5):
        assert trainer(model, loss).evaluate((x, y), size)["loss"] == pytest.approx(loss(model(x), y).item())
    against_plain(model, (x, y), 2, loss=loss, accumulate=6, compile=compile)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(reduction="sum"),
        lambda o, t: F.cross_entropy(o, t, reduction="sum"),
        canter.summed(lambda o, t: F.cross_entropy(o, t, reduction="none").sum()),
    ],
)
def test_a_summed_criterion_backpropagates_its_sum_and_reports_per_row(loss, compile):
    (x, y), model = classes(12), mlp()
    twin, mean = copy.deepcopy(model), F.cross_entropy(model(x), y).item()
    history = trainer(model, loss, accumulate=3, compile=compile).fit((x, y), epochs=1, batch_size=5)
    loss(twin(x), y).backward()
    sgd(twin).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert history["train/loss"] == pytest.approx([mean])


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_per_row_divides_once(reduction, compile):
    one, other = trainer(loss=canter.per_row(nn.CrossEntropyLoss(reduction=reduction)), compile=compile), trainer()
    for each in (one, other):
        each.fit(classes(), epochs=1, batch_size=5)
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict())


def test_logs_and_a_validation_objective(compile):
    def both(model, x):
        return {"loss": model(x).mean() * 2, "size": x.mean(), "constant": 3.0}

    model, rows = Scale(), torch.tensor([1.0, 1, 1, 1, 6])
    objective = canter.Objective(both, eval=lambda model, x: model(x).mean() * 10)
    history = trainer(model, objective, sgd(model, 0), compile=compile).fit(rows, rows, epochs=1, batch_size=4)
    assert [history[name] for name in ("train/loss", "train/size", "train/constant", "val/loss")] == [
        [4],
        [2],
        [3],
        [20],
    ]


@pytest.mark.parametrize("kind", ["bare", "tuple", "attribute"])
def test_a_model_may_return_its_own_loss(kind, compile):
    class Result:
        def __init__(self, loss):
            self.loss = loss

    class Own(Scale):
        def forward(self, x, y):
            loss = F.mse_loss(self.w * x, y)
            return {"bare": loss, "tuple": (self.w * x, loss), "attribute": Result(loss)}[kind]

    fitted = trainer(model := Own(), None, sgd(model, 0), compile=compile)
    assert fitted.fit({"x": torch.ones(3), "y": torch.full((3,), 3.0)}, epochs=1, batch_size=2)["train/loss"] == [4.0]


def test_an_objective_may_need_gradients_in_validation():
    def slope(model, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    fitted = trainer(Scale(3.0), canter.Objective(slope, needs_grad=True))
    assert fitted.evaluate(torch.ones(4)) == {"loss": 9.0}
    assert fitted.fit(torch.ones(4), torch.ones(4), epochs=1, batch_size=4)["val/loss"] == pytest.approx([2.4**2])


@pytest.mark.parametrize(
    ("loss", "sums"),
    [
        (lambda o, t: 1e-3 * torch.ones(3).sum() + F.mse_loss(o, t), False),
        (lambda o, t: (1 / len(t)) * ((o - t) ** 2).sum(), False),
        (canter.summed(lambda o, t: F.mse_loss(o, t, reduction="sum") / 2), True),
        (canter.summed(lambda o, t: (o - t).norm() ** 2), True),
    ],
)
def test_a_criterion_of_ones_own_is_a_mean_unless_declared_a_sum(loss, sums, compile):
    model, (x, y) = Scale(), torch.randn(2, 12)
    twin = copy.deepcopy(model)
    history = trainer(model, loss, accumulate=3, compile=compile).fit((x, y), epochs=1, batch_size=5)
    (whole := loss(twin(x), y)).backward()
    sgd(twin).step()
    assert [model.w.item(), *history["train/loss"]] == pytest.approx(
        [twin.w.item(), whole.item() / (12 if sums else 1)], rel=1e-5
    )


@pytest.mark.cpu_only
def test_two_terms_over_the_same_labels_share_their_count():
    def loss(o, t):
        return F.cross_entropy(o, t, WEIGHTS, ignore_index=0) + F.cross_entropy(o * 2, t, WEIGHTS, ignore_index=0)

    (x, y), model = classes(), mlp()
    assert trainer(model, loss).evaluate((x, y), 1)["loss"] == pytest.approx(loss(model(x), y).item())


def test_a_half_precision_model_is_judged_on_whole_targets():
    data = torch.full((2,), 1000.0), torch.full((2,), 1001.5)
    assert trainer(Scale().bfloat16(), F.l1_loss, metrics={"mae": metrics.MAE()}).evaluate(data) == {
        "loss": 1.5,
        "mae": 1.5,
    }


COLUMN_LOSSES = {
    "target changed inside a torch loss": lambda o, t: F.mse_loss(o, (2 * t).float() / 2),
    "target cast in arithmetic": lambda o, t: (o - t.float()).square().mean(),
}


@pytest.mark.parametrize("name", COLUMN_LOSSES)
def test_a_column_still_pairs_with_targets_that_the_criterion_converts(name, compile):
    fitted = trainer(Scale(), COLUMN_LOSSES[name], compile=compile)
    assert fitted.fit((torch.arange(8.0)[:, None], torch.arange(8)), epochs=1, batch_size=4)["train/loss"] == [0]


def test_a_batch_of_ignored_labels_adds_nothing_beside_a_term_of_ones_own(compile):
    def loss(output, target):
        return F.cross_entropy(output, target) + 1e-4 * output.logsumexp(1).square().mean()

    x, y = classes(8)
    y[:4] = -100
    both, counted = trainer(loss=loss, compile=compile), trainer(loss=loss, compile=compile)
    both.fit((x, y), epochs=1, batch_size=4, shuffle=False)
    counted.fit((x[4:], y[4:]), epochs=1, batch_size=4, shuffle=False)
    torch.testing.assert_close(both.model.state_dict(), counted.model.state_dict())
    assert both.evaluate((x, y)) == pytest.approx(counted.evaluate((x[4:], y[4:])))


def test_a_binary_loss_may_mask_its_missing_labels():
    def loss(output, target):
        return (F.binary_cross_entropy_with_logits(output, target, reduction="none") * (target >= 0)).mean()

    against_plain(mlp(), (classes()[0], torch.randint(-1, 2, (24, 3)).float()), 8, loss=loss)

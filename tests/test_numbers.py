"""Every reported number is the true one."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import Scale, against_plain, classes, hook, mean_of_model, mlp, sgd, trainer
from torch import nn

import canter
from canter import metrics, optimizers, schedules


@pytest.mark.parametrize("size", [1, 2, 4, 5])
def test_a_short_last_batch_counts_by_its_rows(size, compile):
    model, rows = Scale(), torch.tensor([1.0, 1, 1, 1, 6])
    history = trainer(model, mean_of_model(), sgd(model, 0), compile=compile).fit(rows, rows, epochs=1, batch_size=size)
    assert history["train/loss"] == history["val/loss"] == [2.0]


def test_rmse_takes_one_root(compile):
    model, data = Scale(), (torch.tensor([0.0, 0, 3, 4]), torch.zeros(4))
    fitted = trainer(model, F.mse_loss, sgd(model, 0), metrics={"rmse": metrics.RMSE()}, compile=compile)
    assert fitted.fit(data, epochs=1, batch_size=2)["train/rmse"] == [2.5]
    assert fitted.evaluate(data, 2)["rmse"] == 2.5


def test_print_history_and_return_value_agree(capsys):
    model, data = Scale(), (torch.tensor([2.0, 4, 9]), torch.zeros(3))
    fitted = trainer(model, F.l1_loss, sgd(model, 0), metrics={"mae": metrics.MAE()}, progress=True)
    history = fitted.fit(data, epochs=1, batch_size=1)
    assert history is fitted.history and history["train/mae"] == [5.0]
    assert "train/loss 5.0000  train/mae 5.0000" in capsys.readouterr().out


def tokens(model, x):
    return canter.Loss(model(x).mean(), weight=x.numel())


def test_accumulation_weights_by_tokens(compile):
    model = Scale(0.0)
    batches = [torch.tensor([[4.0]]), torch.tensor([[0.0, 0, 0]])]
    trainer(model, canter.Objective(tokens), sgd(model, 1), accumulate=2, compile=compile).fit(batches, epochs=1)
    assert model.w.item() == -1.0


def test_a_short_last_group_is_a_whole_update(compile):
    model = Scale(0.0)
    fitted = trainer(model, mean_of_model(), sgd(model, 1), accumulate=4, compile=compile)
    fitted.fit(torch.ones(10), epochs=1, batch_size=2)
    assert (model.w.item(), fitted.step) == (-2.0, 2)


def test_validation_counts_updates_across_epochs(compile):
    at, data = [], classes(24)
    fitted = trainer(accumulate=4, hooks=[hook(on_eval=lambda t, e: at.append(t.step))], compile=compile)
    history = fitted.fit(data, data, steps=15, batch_size=2, validate_every=5)
    assert at == history["step"] == [5, 10, 15] and fitted.epoch == 5


def test_each_phase_has_its_own_gradients_steps_and_clipping(compile):
    model = nn.ModuleDict({"g": Scale(0.0), "d": Scale(0.0)})
    both = canter.Objective(lambda m, x: (100 * m["g"](x) + 100 * m["d"](x)).mean())
    phases = {name: canter.Phase(both, torch.optim.Adam(model[name].parameters())) for name in "g"}
    phases["d"] = canter.Phase(both, sgd(model["d"], 1), every=2)
    fitted = canter.Trainer(model, phases, clip=0.5, progress=False, compile=compile)
    history = fitted.fit(torch.ones(4), steps=10, batch_size=2)
    assert phases["g"].optimizer.state[model["g"].w]["step"] == 10
    assert model["d"].w.item() == pytest.approx(-2.5) and fitted.plan.compiled == compile
    assert {"train/g", "train/d", "train/loss", "lr/g", "lr/d"} <= set(history)
    assert fitted.evaluate(torch.ones(4)).keys() == {"g", "d", "loss"}


def test_one_cycle_knows_the_total(compile):
    model, rates = mlp(), []
    watch = hook(on_step=lambda t, e: rates.append(e.lr))
    trainer(model, schedule=schedules.OneCycle(), accumulate=4, hooks=[watch], compile=compile).fit(
        classes(20), epochs=2, batch_size=2
    )
    reference = torch.optim.lr_scheduler.OneCycleLR(optimizer := sgd(model), 0.1, total_steps=6)
    for rate in rates:
        assert rate == pytest.approx(reference.get_last_lr()[0])
        optimizer.step(), reference.step()
    assert len(rates) == 6


def test_an_fp16_overflow_is_neither_an_update_nor_a_schedule_step(compile):
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    fitted = trainer(
        model,
        canter.Objective(lambda m, x: m(x).float().mean()),
        optimizer,
        schedule=canter.per_step(scheduler),
        precision="fp16",
        compile=compile,
    )
    history = fitted.fit(
        torch.tensor([0.1, 0.1, 100, 0.1, 0.1]).repeat_interleave(2)[:, None], epochs=1, batch_size=2, shuffle=False
    )
    assert fitted.step == scheduler.last_epoch == optimizer.state[model.weight]["step"] == 4
    assert history["skipped"] == [1]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_stays_near_fp32(precision, compile):
    one, other = trainer(precision=precision, compile=compile), trainer()
    for each in (one, other):
        each.fit(classes(), epochs=3, batch_size=8)
    assert one.history["train/loss"] == pytest.approx(other.history["train/loss"], abs=0.02)
    assert one.history["train/loss"] != other.history["train/loss"]
    assert one.predict(classes()[0]).dtype == torch.float32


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


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_batch_that_counts_nothing_adds_nothing(accumulate, compile):
    def masked(model, batch):
        x, mask = batch
        return canter.Loss((model(x) ** 2 * mask).sum() / mask.sum(), weight=mask.sum())

    full, empty = (torch.ones(2), torch.ones(2)), (torch.ones(2), torch.zeros(2))
    results = []
    for batches, group in (([full, empty, empty, full], accumulate), ([full, full], 1)):
        model = Scale()
        fitted = trainer(
            model,
            canter.Objective(masked),
            torch.optim.Adam(model.parameters(), 0.1),
            accumulate=group,
            compile=compile,
        )
        results.append([*fitted.fit(batches, epochs=1)["train/loss"], model.w.item()])
    assert results[0] == pytest.approx(results[1])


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


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_non_finite_step_is_named_and_leaves_the_weights(fault, compile):
    model = Scale()
    rows = torch.tensor([1.0, 1, math.nan if fault == "loss" else 0, 1])
    root = canter.Objective(lambda model, x: model(x).sqrt().mean())
    fitted = trainer(model, root, compile=compile)
    with pytest.raises(canter.NonFiniteError, match=f"(?i){fault}.* at step 3"):
        fitted.fit(rows, epochs=1, batch_size=1, shuffle=False)
    assert fitted.step == 2 and model.w.isfinite()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
def test_a_void_update_leaves_the_weights_under_any_optimizer(kind):
    weight = torch.ones(3, requires_grad=True)
    optimizer = kind([weight])
    for void in (True, False, True):
        before, weight.grad = weight.detach().clone(), torch.full((3,), math.nan if void else 1.0)
        optimizers.step(optimizer, True, unless=torch.tensor(void))
        assert weight.equal(before) == void


def test_non_finite_steps_can_be_skipped_and_are_counted(compile):
    (x, y), model = classes(), mlp(nn.BatchNorm1d(8))
    x[5] = math.nan
    fitted = trainer(model, compile=compile)
    history = fitted.fit((x, y), epochs=2, batch_size=4, nonfinite="skip")
    assert history["skipped"] == [1, 1] and fitted.step == 10
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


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


def test_a_failed_step_leaves_the_running_statistics(compile):
    (x, y), model = classes(), mlp(nn.BatchNorm1d(8))
    x[5] = math.nan
    with pytest.raises(canter.NonFiniteError):
        trainer(model, compile=compile).fit((x, y), epochs=1, batch_size=4, shuffle=False)
    assert model[1].running_mean.isfinite().all() and model[1].running_mean.any()

"""What the loop does between steps."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Scale, assert_same, classes, hook, mlp, sgd, trainer
from torch import nn

import canter
from canter import metrics, schedules


def test_print_history_and_return_value_agree(capsys):
    model, data = Scale(), (torch.tensor([2.0, 4, 9]), torch.zeros(3))
    fitted = trainer(model, F.l1_loss, sgd(model, 0), metrics={"mae": metrics.MAE()}, progress=True)
    history = fitted.fit(data, epochs=1, batch_size=1)
    assert history is fitted.history and history["train/mae"] == [5.0]
    assert "train/loss 5.0000  train/mae 5.0000" in capsys.readouterr().out


def test_validation_counts_updates_across_epochs(compile):
    at, data = [], classes(24)
    fitted = trainer(accumulate=4, hooks=[hook(on_eval=lambda t, e: at.append(t.step))], compile=compile)
    history = fitted.fit(data, data, steps=15, batch_size=2, validate_every=5)
    assert at == history["step"] == [5, 10, 15] and fitted.epoch == 5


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


DATA = classes()


def test_stop_ends_the_fit_with_a_record_and_the_trainer_goes_on(compile):
    stop = hook(on_step=lambda t, e: t.step == 4 and t.stop())
    fitted, straight = trainer(hooks=[stop], compile=compile), trainer(compile=compile)
    assert fitted.fit(DATA, DATA, epochs=2, batch_size=4)["step"] == [4]
    for each in (fitted, straight):
        each.fit(DATA, DATA, epochs=2, batch_size=4)
    assert_same(fitted, straight)


@pytest.mark.parametrize(
    "compile", [False, True, pytest.param(True, marks=[pytest.mark.inductor, pytest.mark.slow], id="native")]
)
def test_watching_changes_no_bit(compile):
    def look(t, event):
        torch.rand(2), np.random.rand(), t.evaluate(DATA)

    def fit(val=None, profile=False, **options):
        model = mlp(nn.Dropout(), nn.BatchNorm1d(8))
        fitted = trainer(model, optimizer=torch.optim.Adam(model.parameters()), clip=0.5, compile=compile, **options)
        fitted.fit(DATA, val, epochs=2, batch_size=4, profile=profile)
        return fitted

    needs = ("output", "input_grads", "output_grads")
    watchers = [hook(on_step=look, on_epoch=look), hook(2, needs, on_grads=look)]
    plain = fit()
    for other in (fit(DATA, hooks=watchers), profiled := fit(profile=True)):
        torch.testing.assert_close(other.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    parts = [profiled.history[f"time/{part}"][-1] for part in ("data", "forward", "backward", "update")]
    assert min(parts) > 0 and sum(parts) <= profiled.history["time/train"][-1]
    assert {"time/per_sample", "time/data"} <= set(plain.history)


def test_a_rate_set_by_hand_is_where_a_schedule_goes_on_from():
    rates = []
    fitted = trainer(schedule=canter.schedules.OneCycle(), hooks=[hook(on_step=lambda t, e: rates.append(e.lr))])
    fitted.fit(DATA, epochs=2, batch_size=4)
    fitted.optimizer.param_groups[0]["lr"] = 1e-3
    fitted.fit(DATA, epochs=4, batch_size=4)
    assert rates[12] == 1e-3 == max(rates[12:])


def test_a_hook_may_evaluate_after_an_evaluation():
    seen = []
    trainer(hooks=[hook(on_eval=lambda t, e: seen.append(t.evaluate(DATA)))]).fit(DATA, DATA, epochs=2, batch_size=8)
    assert len(seen) == 2

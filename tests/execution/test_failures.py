"""Steps that are not finite."""

import copy
import math

import pytest
import torch
from support import (
    Scale,
    classes,
    mlp,
    sgd,
    trainer,
)
from torch import nn

import canter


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


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_non_finite_step_is_named_and_leaves_the_weights(fault, compile):
    model = Scale()
    rows = torch.tensor([1.0, 1, math.nan if fault == "loss" else 0, 1])
    root = canter.Objective(lambda model, x: model(x).sqrt().mean())
    fitted = trainer(model, root, compile=compile)
    with pytest.raises(canter.NonFiniteError, match=f"(?i){fault}.* at step 3"):
        fitted.fit(rows, epochs=1, batch_size=1, shuffle=False)
    assert fitted.step == 2 and model.w.isfinite()


def test_non_finite_steps_can_be_skipped_and_are_counted(compile):
    (x, y), model = classes(), mlp(nn.BatchNorm1d(8))
    x[5] = math.nan
    fitted = trainer(model, compile=compile)
    history = fitted.fit((x, y), epochs=2, batch_size=4, nonfinite="skip")
    assert history["skipped"] == [1, 1] and fitted.step == 10
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_a_failed_step_leaves_the_running_statistics(compile):
    (x, y), model = classes(), mlp(nn.BatchNorm1d(8))
    x[5] = math.nan
    with pytest.raises(canter.NonFiniteError):
        trainer(model, compile=compile).fit((x, y), epochs=1, batch_size=4, shuffle=False)
    assert model[1].running_mean.isfinite().all() and model[1].running_mean.any()


@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_a_later_phase_that_is_not_finite_undoes_the_earlier(nonfinite, compile):
    model = nn.ModuleDict({"a": nn.Linear(2, 1), "b": nn.Linear(2, 1)})
    first = canter.Phase(
        canter.Objective(lambda m, x: m["a"](x).square().mean()), torch.optim.Adam(model["a"].parameters())
    )
    second = canter.Phase(canter.Objective(lambda m, x: m["b"](x).mean() * math.nan), sgd(model["b"]))
    before, fitted = (
        copy.deepcopy(model.state_dict()),
        canter.Trainer(model, {"a": first, "b": second}, compile=compile),
    )
    try:
        assert "train/a" not in fitted.fit(torch.ones(8, 2), epochs=1, batch_size=4, nonfinite=nonfinite)
    except canter.NonFiniteError:
        assert nonfinite == "raise"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not first.optimizer.state


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}])
def test_a_host_that_does_not_wait_still_finds_the_failed_step(options, monkeypatch):
    """As on a GPU: each step's fate stays a tensor, and is read only now and then."""
    x, y = classes(22)
    calm, fitted = (trainer(clip=1.0, compile=True, **options) for _ in range(2))
    calm.fit(list(zip(x.split(4), y.split(4))), epochs=2)
    monkeypatch.setattr("canter.fitting.fit._may_run_ahead", lambda *_: True)
    fitted.fit(list(zip(x.split(4), y.split(4))), epochs=2)
    torch.testing.assert_close(fitted.model.state_dict(), calm.model.state_dict())
    assert fitted.history["train/loss"] == pytest.approx(calm.history["train/loss"])
    x[9], failing = torch.nan, fitted.step + (2 if options else 3)
    with pytest.raises(canter.NonFiniteError, match=f"step {failing}"):
        fitted.fit(list(zip(x.split(4), y.split(4))), epochs=3)
    assert all(p.isfinite().all() for p in fitted.model.parameters())

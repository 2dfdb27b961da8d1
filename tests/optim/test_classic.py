"""The update rules of the classic trainers."""

import numpy as np
import pytest
import torch
from support import Scale, trainer
from torch import nn

import canter
from canter import schedules
from canter.optim import ClassicSGD, spare_biases

RATES = {1: 0.1, 3: 0.05, 6: 0.2}


def by_the_equations(rule, p, gradient, m=0.9, wd=0.01):
    b, r = None, None
    for step in range(1, 9):
        r, g = RATES.get(step, r), gradient(p)
        if rule == "torch7":
            d = g + wd * p
            b = d if b is None else m * b + (1 - m) * d
            p = p - r * b
        elif rule == "nnx":
            b = g if b is None else m * b + (1 - m) * g
            p = (1 - wd) * p - r * b
        else:
            b = m * (0 if b is None else b) - r * g
            p = p * (1 - wd * r) + b
    return p


@pytest.mark.parametrize("how", ["alone", False, True, pytest.param("native", marks=pytest.mark.inductor)])
@pytest.mark.parametrize("rule", ["torch7", "nnx", "crepe"])
def test_the_rules_match_their_equations(rule, how, tmp_path):
    def build():
        model = Scale().double()
        return model, ClassicSGD(model.parameters(), 1, 0.9, 0.01, rule)

    if how == "alone":
        model, optimizer = build()
        for step in range(1, 9):
            optimizer.param_groups[0]["lr"] = RATES.get(step, optimizer.param_groups[0]["lr"])
            optimizer.zero_grad(), model.w.sin().backward(), optimizer.step()
    else:
        for steps in (4, 8):  # momentum outlasts a resume
            model, optimizer = build()
            loss = canter.Objective(lambda m, x: m(x).sin().mean())
            fitted = trainer(
                model, loss, optimizer, schedule=schedules.Table(RATES), run_dir=tmp_path, compile=bool(how)
            )
            fitted.fit(torch.ones(8), steps=steps, batch_size=1)
            assert "outside" not in fitted.plan.reason
    assert model.w.item() == pytest.approx(by_the_equations(rule, 1.0, np.cos), abs=1e-10)


def test_biases_are_spared():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.GRU(2, 2))
    assert [len(group["params"]) for group in spare_biases(model)] == [4, 4]
    groups = torch.optim.SGD(spare_biases(model, norms=True), 0.1, weight_decay=0.5).param_groups
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [(3, 0.5), (5, 0)]

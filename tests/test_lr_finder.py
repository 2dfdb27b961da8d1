"""The rate finder."""

import random

import torch
from support import assert_same, classes, mlp, trainer
from torch import nn

import canter
from canter import schedules

DATA = classes()


def test_the_rate_finder_leaves_no_trace():
    def build():
        model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.1))
        return trainer(model, optimizer=torch.optim.Adam(model.parameters()), schedule=schedules.InverseTime(0.1))

    swept, plain = build(), build()
    for each in (swept, plain):
        each.fit(DATA, epochs=1, batch_size=8)
    before = torch.get_rng_state(), random.getstate()
    sweep = canter.find_lr(swept, (DATA[0], DATA[0][:, :3].argmax(1)), 8, high=100)
    assert torch.get_rng_state().equal(before[0]) and random.getstate() == before[1]
    assert sweep.rates[0] == 1e-6 and 1e-4 < sweep.suggestion < 1 and sweep.plot().axes
    for each in (swept, plain):
        each.fit(DATA, epochs=2, batch_size=8)
    assert_same(swept, plain)

"""The hooks that come with canter."""

import torch
from support import TIER, Scale, classes, mean_of_model, sgd, trainer

from canter import hooks

DATA = classes()


def test_with_no_epoch_limit_a_time_limit_ends_the_fit(compile):
    fitted = trainer(hooks=[hooks.TimeLimit(0.05)], compile=compile)
    assert fitted.fit(DATA, batch_size=4)["step"][-1] == fitted.step > 0


def test_no_epoch_runs_after_the_limit():
    assert trainer().fit(DATA, epochs=3, batch_size=24)["epoch"] == [1, 2, 3]


def test_the_moving_average_is_what_is_validated_and_kept(compile):
    model, average = Scale(0.0), hooks.MovingAverage(0.5)
    fitted = trainer(model, mean_of_model(), sgd(model, 1), hooks=[average], compile=compile)
    history = fitted.fit(torch.ones(3), torch.ones(1), epochs=1, batch_size=1)
    assert (model.w, history["val/loss"], fitted.plan.tier) == (-3, [-2.125], TIER[compile])
    fitted.load_best()
    assert model.w == -2.125

"""Schedules."""

import pytest
import torch
from support import Scale, classes, hook, mean_of_model, sgd, trainer

from canter import schedules

DATA = classes()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (schedules.InverseTime(0.5), [1 / (1 + t / 2) for t in range(6)]),
        (schedules.InverseTime(0.5, by="sample"), [1 / (1 + t / 2) for t in (0, 2, 4, 5, 7, 9)]),
        (schedules.Table({2: 0.5, 5: 0.1}), [1, 0.5, 0.5, 0.5, 0.1, 0.1]),
        (schedules.Table({2: 0.5}, by="epoch"), [1, 1, 1, 0.5, 0.5, 0.5]),
        (schedules.WarmupLinear(2), [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (schedules.WarmupCosine(0.5), [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
    ],
)
def test_the_rate_that_each_step_uses(schedule, rates, compile):
    seen, model = [], Scale(0.0)
    watch = hook(on_step=lambda t, e: seen.append(e.lr))
    for each in ([watch], []):
        model.w.data.zero_()
        trainer(model, mean_of_model(), sgd(model, 1), schedule=schedule, hooks=each, compile=compile).fit(
            torch.ones(5), epochs=2, batch_size=2
        )
        assert model.w.item() == pytest.approx(-sum(rates))
    assert seen == pytest.approx(rates)


def test_a_schedule_that_needs_the_length_says_so():
    with pytest.raises(ValueError, match="steps="):
        trainer(schedule=schedules.OneCycle()).fit(lambda: iter([DATA]), epochs=1)

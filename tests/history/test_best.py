"""Which record is the best."""

import pytest
import torch
from support import Scale, classes, sgd, trainer

import canter
from canter import metrics

DATA = classes()


def test_a_chosen_loss_decides_the_best():
    model = Scale(0.0)
    objective = canter.Objective(lambda m, x: {"loss": -m(x).mean(), "gap": (m.w - 2).abs()})
    fitted = trainer(model, objective, sgd(model, 1))
    assert (
        fitted.fit(torch.ones(1), torch.ones(1), epochs=4, batch_size=1, best="val/gap", best_mode="min").best["epoch"]
        == 2
    )
    with pytest.raises(ValueError, match="lower or higher"):
        fitted.fit(torch.ones(1), torch.ones(1), epochs=5, batch_size=1, best="val/gap")
    with pytest.raises(ValueError, match="val/acc"):
        trainer(metrics={"accuracy": metrics.Accuracy()}).fit(DATA, DATA, epochs=1, batch_size=8, best="val/acc")

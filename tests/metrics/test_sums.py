"""Means over batches of unequal size."""

import pytest
import torch
import torch.nn.functional as F
from support import Scale, mean_of_model, sgd, trainer

from canter import metrics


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

"""Prediction from data as it is held, a batch at a time, and in little memory."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from support import classes, mlp, python, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import canter

X, Y = classes(70)
NAMES, IDS = [f"{at}.png" for at in range(70)], torch.arange(70)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, mask=None):
        return self.body(x if mask is None else x * mask)


FORMS = {
    "labels": (X, Y),
    "a data set": TensorDataset(X, Y, IDS),
    "file names": (X, NAMES),
    "a column of names first": (pd.Series(NAMES), X.numpy(), Y),
    "a loader": DataLoader(list(zip(X, Y, NAMES)), 8),
    "names first": canter.Batches(list(zip(NAMES, X)), 8),
}


@pytest.mark.parametrize("name", FORMS)
def test_labels_ids_and_names_are_passed_over(name):
    untrained, trained = trainer(), trainer(Masked())
    trained.fit((X, Y), steps=1, batch_size=8)
    for each in (untrained, trained):
        torch.testing.assert_close(each.predict(FORMS[name]), each.model(X))


def test_a_dict_gives_what_the_model_names():
    fitted, mask = trainer(Masked()), X > 0
    rows = {"x": X, "mask": mask, "id": IDS, "label": Y, "file": np.array(NAMES)}
    for data in (
        rows,
        DataLoader([{key: column[at] for key, column in rows.items() if key != "file"} for at in IDS], 9),
    ):
        torch.testing.assert_close(fitted.predict(data), fitted.model(X, mask))


def test_an_optional_input_is_still_given_and_doubt_is_an_error(tmp_path):
    fitted, mask = trainer(Masked(), run_dir=tmp_path), X > 0
    with pytest.raises(ValueError, match=r"inputs=\[0\]"):
        fitted.predict((X, mask, Y))
    torch.testing.assert_close(fitted.predict((IDS, X, mask), inputs=[1, 2]), fitted.model(X, mask))
    fitted.fit((X, Y), (X, Y), steps=1, batch_size=8)
    loaded = trainer(Masked(), run_dir=tmp_path)
    loaded.load_best()
    torch.testing.assert_close(loaded.predict((X, mask)), fitted.model(X, mask))
    torch.testing.assert_close(loaded.predict((X, Y)), fitted.model(X))


def test_evaluate_shows_what_labelled_data_looks_like():
    untrained = trainer(Masked())
    untrained.evaluate((X, Y))
    torch.testing.assert_close(untrained.predict((X, Y)), untrained.model(X))


def test_a_stream_reads_as_it_is_asked_and_leaves_the_process_alone(compile):
    def batches():
        for x in X.split(2):
            read.append(len(x))
            yield x

    read, model = [], mlp(nn.Dropout())
    fitted = trainer(model, compile=compile)
    stream = fitted.predict(batches(), stream=True)
    first = next(stream)
    assert len(read) == 1 and model.training and torch.is_grad_enabled() and not first.requires_grad
    torch.testing.assert_close(torch.cat([first, *stream]), model.eval()(X))
    torch.testing.assert_close(list(fitted.predict((X, Y), 2, stream=True)), list(model(X).split(2)))


def test_a_stream_cannot_put_rows_back_in_order():
    with pytest.raises(ValueError, match="stream=True"):
        trainer().predict(DataLoader(TensorDataset(X), 8, sampler=IDS.flip(0).tolist()), stream=True)


MEMORY = """
import torch, canter
from bench.fresh import peak_megabytes

class First(torch.nn.Module):
    def forward(self, x):
        return {"wide": x.expand(-1, 1000) + 1, "view": (x.expand(-1, 5000) + 2)[:, :50]}

trainer, x = canter.Trainer(First(), compile=False), torch.randn(50_000, 1)
trainer.predict(x[:999])
before = peak_megabytes()
for data in (x, lambda: iter(x.split(64))):
    result = trainer.predict(data)
    assert result["view"].equal(x.expand(-1, 50) + 2)
    del result
print(peak_megabytes() - before)
"""


def test_peak_memory_is_about_the_results_size():
    assert int(python("-c", MEMORY).stdout) < 1.3 * 50_000 * 1050 * 4 / 2**20


def test_outputs_that_change_their_shape_on_the_way():
    batches = [X[:8], X[8:16], X[16:20, :2]]
    rows = canter.Trainer(nn.Identity(), F.mse_loss).predict(batches)
    torch.testing.assert_close(rows, [row for batch in batches for row in batch])

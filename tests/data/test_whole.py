"""Data is never narrowed, dropped or mispaired."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from support import Scale, assert_same, classes, hook, mean_of_model, trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, get_worker_info

import canter

X, Y = classes(22)
FORMS = {
    **{kind: (X, Y.numpy().astype(kind)) for kind in ("uint16", "uint32", "uint64")},
    "torch uint16": (X, Y.to(torch.uint16)),
    "csr": (scipy.sparse.csr_matrix(X.numpy()), Y),
    "coo": (scipy.sparse.coo_array(X.numpy()), Y),
    "series of vectors": (pd.Series(list(X.numpy())), Y),
    "series of lists": (pd.Series(X.tolist()), pd.Series(Y.numpy())),
    "polars": (pl.DataFrame(X.numpy()), pl.Series(Y.numpy()).cast(pl.UInt32)),
    "arrow": (pa.table(dict(zip("abcd", X.t().numpy()))), pa.chunked_array([Y.numpy()])),
    "nothing masked": (np.ma.masked_invalid(X.numpy()), Y),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_result_of_clean_tensors(form, compile, tmp_path):
    clean, other = trainer(compile=compile), trainer(compile=compile, run_dir=tmp_path)
    clean.fit((X, Y), (X, Y), epochs=2, batch_size=4), other.fit(FORMS[form], FORMS[form], epochs=2, batch_size=4)
    assert_same(clean, other)


@pytest.mark.cpu_only
def test_a_sparse_tensor_stays_sparse(tmp_path):
    clean, other = trainer(), trainer(run_dir=tmp_path)
    clean.fit((X, Y), epochs=2, batch_size=4), other.fit((X.to_sparse(), Y), epochs=2, batch_size=4)
    torch.testing.assert_close(clean.model.state_dict(), other.model.state_dict())


MASKED = np.ma.masked_equal(Y.numpy(), 2)
SHUFFLED = pd.DataFrame(X.numpy()).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("train", "options", "words"),
    [
        ((SHUFFLED, pd.Series(Y.numpy())), {}, "different orders"),
        (canter.Batches((SHUFFLED, Y), 2, subset=pd.Series(Y.numpy()) > 0), {"batch_size": None}, "different orders"),
        (canter.Batches((SHUFFLED, Y), 2, subset=SHUFFLED.index[:4]), {"batch_size": None}, "is a pandas Index"),
        ((X, MASKED), {}, r"data\[1\] has masked values"),
        ([(X, MASKED)], {"batch_size": None}, "masked"),
        ((X, pl.Series([None, *Y[1:].tolist()])), {}, "missing"),
        ((X, np.full(22, 2**63, "u8")), {}, "int64"),
        ((X, Y), {"val": (X, Y + 1)}, "validation labels run from 1 to 3"),
        ((X, Y), {"val": [(X, Y), (X, Y + 1)]}, "validation labels run from 0 to 3"),
        ((X, Y), {"val": []}, "empty"),
        ((X, Y), {"epoch": 3}, r"no argument epoch=\. Did you mean epochs=\?"),
        ((X, Y), {"clip": 1}, "argument of Trainer"),
        (canter.Batches([{"x": 1.0}, {"x": 1.0, "y": 2}], 2), {"batch_size": None}, "keys"),
    ],
)
def test_a_mistake_is_named_before_step_1(train, options, words, compile):
    fitted = trainer(compile=compile)
    with pytest.raises((ValueError, TypeError), match=words):
        fitted.fit(train, **{"epochs": 1, "batch_size": 4} | options)
    assert fitted.step == 0


@pytest.mark.parametrize(
    ("rows", "pad", "batch"),
    [([[1], [0.5, 2]], 0, [[1, 0], [0.5, 2]]), ([np.ones(1, "u1"), np.ones(2, "u1")], -100, [[1, -100], [1, 1]])],
)
def test_padding_narrows_nothing(rows, pad, batch):
    assert canter.Trainer(nn.Identity()).predict(canter.Batches(rows, 2, pad=pad)).tolist() == batch


class Files(Dataset):
    rows, offset = 40, 0.0

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return torch.tensor(1 / (index - 23) + self.offset)


@pytest.mark.parametrize(
    "data", [canter.Batches(Files(), 8, workers=n) for n in (0, 1)] + [DataLoader(Subset(Files(), range(40)), 8)]
)
def test_a_row_that_fails_to_load_is_named(data):
    with pytest.raises(ZeroDivisionError, match="row 23"):
        trainer(Scale(), mean_of_model()).fit(data, epochs=1)


def test_a_worker_sees_the_users_dataset():
    def start(worker):
        get_worker_info().dataset.offset = 100.0

    (rows := Files()).rows = 8
    assert (
        trainer(Scale(), mean_of_model()).evaluate(DataLoader(rows, 4, num_workers=1, worker_init_fn=start))["loss"]
        > 99
    )


@pytest.mark.parametrize("form", ["dataset", "list", "tensors"])
def test_data_may_grow_between_epochs(form, compile):
    (files := Files()).rows, listed, tensors = 8, [1.0] * 8, TensorDataset(torch.ones(8))

    def grow(t, e):
        files.rows = min(23, files.rows + 8)
        listed.extend([1.0] * 8)
        tensors.tensors = (torch.ones(len(listed)),)

    data = canter.Batches({"dataset": files, "list": listed, "tensors": tensors}[form], 4)
    loss = canter.Objective(lambda m, x: m(x[0] if form == "tensors" else x).mean())
    assert trainer(Scale(), loss, hooks=[hook(on_epoch=grow)], compile=compile).fit(data, epochs=3)["step"] == [
        2,
        6,
        12,
    ]


def test_a_batch_keeps_its_own_kind_of_dict():
    class Attributes(dict):
        def __getattr__(self, name):
            return self[name] if name in self else object.__getattribute__(self, name)

    assert (
        trainer(Scale(), canter.Objective(lambda m, b: m(b.x).mean())).evaluate([Attributes(x=X)])["loss"] == X.mean()
    )

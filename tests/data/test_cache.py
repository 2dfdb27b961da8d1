"""`Batches(cache=)` and `augment=`."""

import os
import random
import signal
import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TIER, Killed, assert_same, classes, dies_at, mlp, plain_loop, python, sgd, trainer
from torch import nn
from torch.utils.data import Dataset

import canter
from canter import Batches

X, Y = classes(300)


class Rows(Dataset):
    def __init__(self, row, length=300):
        self.row, self.length = row, length

    def __len__(self):
        return self.length

    def __getitem__(self, number):
        return self.row(number)


class Files(Dataset):
    """It notes each load, and the process that made it, in a file."""

    def __init__(self, folder, scale=1):
        self.folder, self.scale, self.log = folder / "rows", scale, folder / "log"
        self.names = {f"{at}.npy" for at in range(300)}

    def __len__(self):
        return len(self.names)

    def __getitem__(self, number):
        with self.log.open("a") as log:
            print(os.getpid(), file=log)
        if number == 280 and os.environ.get("DIE"):
            os.kill(os.getpid(), signal.SIGKILL)
        return np.load(self.folder / f"{number}.npy") * self.scale, number % 3

    def loads(self):
        lines = self.log.read_text().split()
        self.log.unlink()
        return lines


@pytest.fixture
def files(tmp_path):
    (tmp_path / "rows").mkdir()
    for at, row in enumerate(X):
        np.save(tmp_path / f"rows/{at}.npy", row.numpy())
    return Files(tmp_path)


def read(data, **options):
    return canter.Trainer(nn.Identity(), progress=False).predict(Batches(data, 64, **options))


def test_each_row_is_loaded_once_on_every_core(files, compile):
    data, cached, plain = Batches(files, 16, cache=True), trainer(compile=compile), trainer(compile=compile)
    cached.fit(data, data, epochs=2)
    cached.evaluate(data)
    loads = files.loads()
    assert 300 <= len(loads) <= 308 and len(set(loads)) > min(2, len(os.sched_getaffinity(0)) - 1)
    plain.fit((X, torch.arange(300) % 3), (X, torch.arange(300) % 3), epochs=2, batch_size=16)
    assert_same(cached, plain)


ROWS = {
    "bytes": lambda n: (torch.full((2, 3), n % 256, dtype=torch.uint8), n),
    "a dict": lambda n: dict(sorted({"a": np.float32(n), "b": [n, 0.5], "c": n > 9}.items(), reverse=n % 2 > 0)),
    "lengths": lambda n: (list(range(n % 5)), torch.ones(n % 3, 2).bfloat16(), f"é{n}"),
    "lists": lambda n: [torch.tensor(n), ["a", f"word {n}"]],
    "types": lambda n: (np.arange(3, dtype=">i2")[::-1].astype("<i2"), n if n % 2 else n + 0.5),
}


@settings(max_examples=16)
@given(name=st.sampled_from(list(ROWS)), length=st.integers(1, 40), on_disk=st.booleans())
def test_it_gives_the_batches_that_the_data_set_would(tmp_path_factory, name, length, on_disk):
    def batches(cache):
        seen = []
        keep = canter.Objective(lambda model, batch: seen.append(batch) or torch.zeros(()))
        data = Batches(Rows(ROWS[name], length), 7, pad=0, cache=cache)
        canter.Trainer(nn.Identity(), keep, progress=False).evaluate(data)
        return [repr(batch if name != "a dict" else sorted(batch.items())) for batch in seen]

    assert batches((on_disk and tmp_path_factory.mktemp("cache")) or True) == batches(False)


def test_a_data_set_that_draws_is_refused():
    own, draws = np.random.default_rng(0), [lambda: torch.rand(()), random.random, np.random.rand]
    late = [lambda n, draw=draw: X[n] + (0 * draw() if n == 150 else 0) for draw in draws]
    for row in (*late, lambda n: X[n] * (own.random() < 1), lambda n: X[n] + np.random.default_rng().random()):
        with pytest.raises(ValueError, match="augment="):
            read(Rows(row), cache=True)


def test_errors_name_the_row_or_the_way_out():
    with pytest.raises(ZeroDivisionError, match="row 150 of the Rows"):
        read(Rows(lambda n: 1 / (n - 150)), cache=True)
    with pytest.raises(ValueError, match="row 150 is"):
        read(Rows(lambda n: (n, n) if n == 150 else (n,)), cache=True)
    with pytest.raises(ValueError, match='cache="some/folder"'):
        read(Rows(lambda n: torch.zeros(1000), 10**12), cache=True)


def test_a_cache_on_disk_is_reused_until_anything_changes(files, tmp_path):
    def loads(data, expected):
        assert read(data, cache=tmp_path / "cache").equal(expected)
        return len(files.loads())

    assert loads(files, X) >= 300 and loads(Files(tmp_path), X) < 9
    np.save(tmp_path / "rows/7.npy", np.zeros(4, np.float32))
    changed = X * (torch.arange(300) != 7)[:, None]
    assert loads(files, changed) >= 300 and loads(Files(tmp_path, scale=2), 2 * changed) >= 300
    os.truncate(tmp_path / "cache/column-0.bin", 99)
    assert loads(Files(tmp_path, scale=2), 2 * changed) >= 300
    for bump in (0, 1):  # in a row that is not among those tried
        assert read(Rows(lambda n, bump=bump: bump * (n == 5), 9), cache=tmp_path / "cache").sum() == bump
    with pytest.raises(ValueError, match="other files"):
        read(files, cache=tmp_path / "rows")


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_files_that_a_table_names_are_watched(files, tmp_path, table):
    frame = table({"path": [str(files.folder / f"{at}.npy") for at in range(20)]})
    data = Rows(lambda n: np.load(frame["path"][n]), 20)
    assert read(data, cache=tmp_path / "cache").equal(X[:20])
    np.save(files.folder / "7.npy", np.zeros(4, np.float32))
    assert not read(data, cache=tmp_path / "cache")[7].any()


def test_an_open_file_is_read_by_one_process(tmp_path):
    def row(number):
        file.seek(16 * number)
        time.sleep(0.001)
        return np.frombuffer(file.read(16), np.float32).copy()

    X.numpy().tofile(tmp_path / "rows")
    with (tmp_path / "rows").open("rb", buffering=0) as file:
        assert read(Rows(row), cache=True).equal(X)


def test_a_kill_while_it_fills_loses_only_the_last_rows(files, tmp_path):
    code = f"""
import pathlib, runpy
job = runpy.run_path({__file__!r}, run_name="job")
folder = pathlib.Path({str(tmp_path)!r})
assert job["read"](job["Files"](folder), cache=folder / "cache", workers=1).equal(job["X"])
"""
    assert python("-c", code, check=False, DIE="1").returncode == -signal.SIGKILL
    files.loads()
    with (tmp_path / "cache/column-0.bin").open("ab") as file:
        file.write(b"half a chunk")
    python("-c", code)
    assert len(files.loads()) < 60


def test_a_sweep_fills_it_once(files):
    def build():
        return trainer(nn.Linear(4, 3))

    files.targets = [at % 3 for at in range(300)]
    assert not canter.sweep(build, Batches(files, 50, cache=True), folds=3, epochs=1, workers=1).errors
    assert len(files.loads()) <= 308


def test_augment_comes_before_preprocess_and_in_training_alone(compile):
    data = Batches((X[:24], Y[:24]), 8, augment=[lambda x: x + 1, torch.square])
    fitted, twin = trainer(preprocess=lambda x: x / 2, compile=compile), mlp()
    history = fitted.fit(data, data, epochs=2, shuffle=False)
    plain_loop(twin, sgd(twin), ((X[:24] + 1).square() / 2, Y[:24]), 8, 2)
    torch.testing.assert_close(fitted.model.state_dict(), twin.state_dict())
    assert history["val/loss"][-1] == pytest.approx(F.cross_entropy(twin(X[:24] / 2), Y[:24]).item())
    torch.testing.assert_close(fitted.predict(data), twin(X[:24] / 2))
    assert fitted.plan.tier == TIER[compile] and not fitted.plan.refusal


def test_its_draws_resume(tmp_path, compile):
    def run(folder, *hooks):
        fitted = trainer(run_dir=folder and canter.Run(folder, every=2), hooks=hooks, compile=compile)
        fitted.fit(Batches((X[:24], Y[:24]), 4, augment=lambda x: x + torch.randn_like(x)), epochs=2)
        return fitted

    with pytest.raises(Killed):
        run(tmp_path, dies_at(9))
    assert_same(run(tmp_path), run(None))

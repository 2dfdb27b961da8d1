"""Sweeps on real processes."""

import os
import runpy
import signal
import subprocess
import sys
import time

import joblib
import numpy as np
import psutil
import torch
import torch.nn.functional as F
from support import ROOT, classes, environment
from torch import nn

import canter
from canter.runs import collection

JOB = ROOT / "tests/sweeps/job.py"
SHORT = {"steps": 5, "batch_size": 64, "grid": {"lr": [0.1, 0.2]}, "folds": 2}


def builder():
    """A function that only cloudpickle can send, as a notebook's is."""

    def build(lr):
        if lr == 13 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        model = nn.Sequential(nn.Linear(4, 300), nn.Dropout(0.1), nn.Linear(300, 3))
        return canter.Trainer(model, F.cross_entropy, torch.optim.SGD(model.parameters(), lr), progress=False)

    parent = os.getpid()
    return build


def workers_of(process):
    return [
        child
        for child in process.children()
        if child.status() != psutil.STATUS_ZOMBIE and "popen_loky" in " ".join(child.cmdline())
    ]


def test_the_number_of_workers_changes_no_bit_and_arrays_are_shared():
    class Mapped(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            if os.getpid() != parent and not index % 99:
                address, maps = self.tensors[0].data_ptr(), psutil.Process().memory_maps(grouped=False)
                spans = [each.addr.split("-") for each in maps if "joblib_memmapping" in each.path]
                assert any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)
            return super().__getitem__(index)

    parent, (x, y) = os.getpid(), classes(20_000)
    options = SHORT | {"folds": [(np.arange(0, 200), np.arange(200, 300)), (np.arange(100, 300), np.arange(100))]}
    one, two = (canter.sweep(builder(), Mapped(x, y), workers=workers, **options) for workers in (1, 2))
    assert not two.errors and one.to_pandas().equals(two.to_pandas()) and one.predict(x[:9]).equal(two.predict(x[:9]))
    assert not workers_of(psutil.Process())


def test_a_worker_that_dies_fails_its_own_run_alone():
    result = canter.sweep(builder(), classes(), workers=2, steps=2, batch_size=8, grid={"lr": [0.1, 13]})
    assert result.to_pandas()["state"].tolist() == ["finished", "failed"] and "process died" in repr(result)


def test_a_dask_cluster():
    from dask.distributed import Client

    data, build = classes(200), builder()
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
        with joblib.parallel_config("dask"):
            there = canter.sweep(build, data, **SHORT)
        assert all(client.run(lambda: "canter.sweeps.task" in sys.modules).values())
    assert there.to_pandas().equals(canter.sweep(build, data, workers=1, **SHORT).to_pandas())


def test_ctrl_c_saves_every_worker_and_a_kill_takes_them_along(tmp_path):
    def running():
        found = collection.read(tmp_path).views.values()
        return [view for view in found if view.state == "running" and view.history.records]

    for how in (signal.SIGINT, signal.SIGKILL):
        command = [sys.executable, JOB, tmp_path, "9999"]
        process = psutil.Popen(command, env=environment(), stderr=subprocess.PIPE, start_new_session=True)
        while len(running()) < 2 and process.poll() is None:
            time.sleep(0.05)
        workers = workers_of(process)
        os.killpg(process.pid, how) if how == signal.SIGINT else process.kill()
        errors = process.communicate(timeout=60)[1]
        assert how == signal.SIGKILL or errors.rstrip().endswith(b"KeyboardInterrupt"), errors
        time.sleep(0.5)
        assert len(workers) == 2 and not [w for w in workers if w.is_running() and w.status() != psutil.STATUS_ZOMBIE]
        views = list(collection.read(tmp_path).views.values())
        assert [view.state for view in views] == ["interrupted"] * 2
        if how == signal.SIGINT:
            assert all(view.saves[-1].step >= view.history["step"][-1] and "signal" in view.reason for view in views)
    table, epochs = runpy.run_path(JOB)["table"], 1 + max(len(view.history.records) for view in views)
    assert table(tmp_path, epochs, workers=1) == table(None, epochs, workers=1)

"""Real processes on loopback."""

import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_model
from support import ROOT, environment, mlp, python
from torch import nn

import canter
from canter.runs import reader

JOBS = ROOT / "tests/distributed/jobs.py"
FEATURES = "features", "features_resumed"


def launch(size, folder, *names, restarts=0):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={size}",
        f"--max-restarts={restarts}",
    ]
    done = python(*(torchrun if size > 1 else []), JOBS, folder, *names)
    return [torch.load(folder / f"{rank}-of-{size}.pt") for rank in range(size)], done.stdout


def test_any_number_of_processes_gives_one_result(tmp_path):
    ((one,), _), (two, _) = launch(1, tmp_path, "same", "features"), launch(2, tmp_path, "same", "begin", *FEATURES)
    three, _ = launch(3, tmp_path, "same", "go_on")
    for process in two + three:
        torch.testing.assert_close(process["same"], one["same"], rtol=1e-6, atol=1e-8)
    for process in two:
        torch.testing.assert_close(process["features"], one["features"], rtol=1e-6, atol=1e-8)
        torch.testing.assert_close(process["features_resumed"], process["features"], rtol=0, atol=0)
    torch.testing.assert_close(three[0]["go_on"], [one["same"][0]] * 2, rtol=1e-6, atol=1e-8)
    torch.testing.assert_close(canter.read_weights(tmp_path / "moved-sharded"), one["same"][0]["weights"])
    assert {path.suffix for path in tmp_path.glob("moved-sharded/saves/*/**/*") if path.is_file()} == {
        ".json",
        ".safetensors",
    }


def test_the_cases_on_two_processes(tmp_path):
    names = "uneven", "streams", "together", "decay", "held", "different_rows", "time_first", "whole_metric"
    processes, output = launch(2, tmp_path, *names)
    for got in processes:
        assert got["time_first"] == pytest.approx(35 / 6) and got["whole_metric"] == 4
        assert got["uneven"] == [2.0, 10.0, 2.0]
        torch.testing.assert_close(got["streams"], [[5, -(6 + 7 + 8 + 14 + 15.0), (1 + 2 + 3 + 65) / 8]] * 2)
        assert got["together"]["stop"] == (3, None) and got["together"]["term"] == (3, "143")
        assert got["together"]["nan"][0] == 3 and "step 4" in got["together"]["nan"][1]
        assert got["decay"][5] == pytest.approx(0.05) and len(got["decay"]) == 10
        assert got["held"] < 0.6 and "different rows" in got["different_rows"]
    for name in ("stop", "term", "nan"):
        assert [save.step for save in reader.read(tmp_path / name).saves] == [3]
        mlp().load_state_dict(canter.read_weights(tmp_path / name))
    assert output.count("Trained 10 steps") == 1


def test_resuming_gives_the_same_bits(tmp_path):
    for got in launch(2, tmp_path, "resumes")[0]:
        torch.testing.assert_close(got["resumes"][0::2], got["resumes"][1::2], rtol=0, atol=0)
    for name in ("plain", "sharded"):
        load_model(mlp(nn.Dropout(), nn.BatchNorm1d(8)).double(), tmp_path / name / "best.safetensors")


@pytest.mark.slow
def test_torchrun_restarts_resume(tmp_path):
    resumed, calm, restarts = launch(2, tmp_path, "restart", restarts=1)[0][0]["restart"]
    torch.testing.assert_close(resumed, calm, rtol=0, atol=0)
    assert restarts == "1"


def test_the_others_fail_clearly_when_one_dies(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, JOBS, tmp_path, "dies"]
    first, second = (
        subprocess.Popen(command, env=environment(RANK=rank, **group), stderr=subprocess.PIPE, text=True)
        for rank in "01"
    )
    assert "PeerError: Process 0 of 2 lost the others" in first.communicate(timeout=90)[1]
    assert second.wait() == 1

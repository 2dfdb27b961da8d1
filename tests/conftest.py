import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and idle threads spin

import pytest
import torch
from hypothesis import HealthCheck, settings

from canter.execution.graphs import shared
from canter.private import inductor

settings.register_profile("quick", deadline=None, derandomize=True, max_examples=25, suppress_health_check=HealthCheck)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _surroundings(request, monkeypatch):
    """Graphs run as they were traced, and on the CPU, unless the test is marked otherwise."""
    torch.manual_seed(0)
    shared.forget()
    if request.node.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if not request.node.get_closest_marker("inductor"):
        monkeypatch.setattr(inductor, "compile_graph", run_as_traced)


def run_as_traced(graph, inputs):
    return graph


@pytest.fixture(params=[False, "traced", True], ids=["eager", "traced", "compiled"])
def compile(request):
    return request.param


@pytest.fixture
def builds(monkeypatch):
    """Every graph that reaches the compiler."""
    seen, build = [], inductor.compile_graph
    monkeypatch.setattr(inductor, "compile_graph", lambda graph, *rest: seen.append(graph) or build(graph, *rest))
    return seen


@pytest.fixture
def compiling_is_free(monkeypatch):
    """So "auto" compiles even a short run."""
    monkeypatch.setattr("canter.execution.rule._start", lambda *args: 0)
    monkeypatch.setattr("canter.execution.rule._GUARDS", 0)

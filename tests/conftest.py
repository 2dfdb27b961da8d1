import functools
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and idle threads spin

import pytest
import torch
from hypothesis import HealthCheck, settings

from canter.execution.graphs import shared
from canter.private import inductor

settings.register_profile("quick", deadline=None, derandomize=True, max_examples=25, suppress_health_check=HealthCheck)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="train on the stand-in for a GPU")


def pytest_configure(config):
    if config.getoption("--stand-in"):
        import stand_in

        stand_in.install()
        torch.testing.assert_close = functools.partial(torch.testing.assert_close, check_device=False)


def pytest_collection_modifyitems(config, items):
    """On the stand-in, tests run in the tier that a GPU has by default. Those of `devices/` choose their own."""

    def is_for_a_device(item):
        compile = getattr(item, "callspec", None) and item.callspec.params.get("compile")
        return item.path.parent.name == "devices" or not (compile or {"inductor", "cpu_only"} & set(item.keywords))

    if config.getoption("--stand-in"):
        items[:] = filter(is_for_a_device, items)


@pytest.fixture(autouse=True)
def _surroundings(request, monkeypatch):
    """No real GPU is used, and graphs run as they were traced unless the test is marked otherwise."""
    torch.manual_seed(0)
    shared.forget()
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

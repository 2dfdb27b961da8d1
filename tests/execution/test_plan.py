"""Which tier "auto" picks, and when it moves up."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support import assert_same, classes, environment, hook, mlp, trainer
from torch import nn

import canter
from canter.execution import planner, rule

DATA = classes()


def plan_for(epochs, hooks=(), data=DATA, **arguments):
    fitted = trainer(hooks=[hook(6, on_step=lambda t, e: t.stop()), *hooks])
    fitted.fit(data, epochs=epochs, **arguments or {"batch_size": 4})
    return fitted.plan


def test_the_tier_follows_the_length_of_the_run(builds):
    short, middling, long = map(plan_for, (3, 2000, 10**7))
    assert [plan.tier for plan in (short, middling, long)] == ["eager", "traced", "native"]
    assert "18 steps" in short.reason and len(builds) == 1
    assert [plan.compiled for plan in (short, middling, long)] == [False, False, True]


def test_without_a_compiler_a_long_run_is_traced(monkeypatch):
    monkeypatch.setenv("CXX", "/nowhere/g++")
    plan = plan_for(10**7)
    assert plan.tier == "traced" and "no C++ compiler" in plan.reason


def test_lengths_that_vary_need_one_graph(builds):
    batches = [(torch.randn(4, length, 4), torch.zeros(4, length, 3)) for length in range(2, 9)]
    fitted = trainer(loss=nn.MSELoss(), hooks=[hook(7, on_step=lambda t, e: t.stop())])
    fitted.fit(batches, epochs=10**7)
    assert fitted.plan.compiled and len(builds) == 1


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.skipif(not planner.ahead.IS_POSSIBLE, reason="needs fork")
def test_a_run_that_may_stop_early_does_not_wait_for_the_compiler(two_threads, builds):
    plan = plan_for(10**7, [canter.hooks.EarlyStop(monitor="train/loss")])
    assert plan.tier == "traced" and "while the compiler works" in plan.reason and not builds


@pytest.mark.skipif(not planner.ahead.IS_POSSIBLE, reason="needs fork")
def test_the_move_to_native_code_is_at_one_step_however_the_run_is_cut(two_threads, tmp_path, monkeypatch):
    monkeypatch.setattr(rule, "traced_steps_before_native", lambda *_: 9)
    tiers = {}

    def run(folder, stop=10**6):
        hooks = [
            hook(stop, on_step=lambda t, e: t.stop()),
            hook(follow=lambda: tiers.update({fitted.step: fitted.plan.tier})),
        ]
        fitted = trainer(mlp(nn.Dropout()), run_dir=folder, hooks=hooks)
        fitted.fit(DATA, epochs=3, batch_size=4)
        return fitted

    straight = run(None)
    assert list(tiers.values()) == ["eager"] + 9 * ["traced"] + 8 * ["native"] and torch.get_num_threads() == 2
    for stop in (1, 7, 10, 11):
        run(tmp_path, stop)
    assert_same(run(tmp_path), straight)


SCRIPT = """
import sys, torch, support, canter.execution.rule
from canter.private import inductor
torch.set_num_threads(2)
canter.execution.rule.traced_steps_before_native = lambda *args: 3
watch = support.hook(on_step=lambda t, e: t.step == 3 and (print("traced", flush=True), sys.stdin.readline()))
fitted = support.trainer(hooks=[watch])
fitted.fit(support.classes(), epochs=2, batch_size=4)
from torch._dynamo.utils import counters
print(fitted.plan.tier, counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""


def started(cache):
    env = environment(TORCHINDUCTOR_CACHE_DIR=str(cache))
    process = subprocess.Popen([sys.executable, "-c", SCRIPT], stdin=-1, stdout=-1, text=True, env=env)
    assert process.stdout.readline() == "traced\n"
    return process


@pytest.mark.skipif(not planner.ahead.IS_POSSIBLE, reason="needs fork")
def test_the_compiler_works_in_a_child_and_leaves_its_result_in_the_cache(tmp_path):
    assert started(tmp_path).communicate("\n")[0] == "native 1 0\n"


@pytest.mark.skipif(not planner.ahead.IS_POSSIBLE, reason="needs fork")
def test_that_child_does_not_outlive_a_killed_run(tmp_path):
    with started(tmp_path) as process:
        (child,) = map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())
        assert os.getpgid(child) == child
        process.kill()

    def is_alive():
        status = subprocess.run(["ps", "-o", "stat=", "-p", str(child)], capture_output=True, text=True).stdout
        return status.strip() and not status.startswith("Z")

    deadline = time.monotonic() + 30
    while is_alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_alive() and not list(tmp_path.rglob("*.so"))

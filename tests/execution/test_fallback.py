"""When no graph can be had, the run goes on, and the plan says whose fault it is."""

import inspect
import pkgutil

import pytest
import torch
from support import against_plain, classes, mlp, python, trainer
from torch import nn

import canter
from canter.core.errors import GraphBugWarning
from canter.execution.graphs import shared
from canter.kernels import products
from canter.metrics import sums
from canter.private import dynamo, eager, inductor, optimizers, tracing

pytestmark = pytest.mark.usefixtures("compiling_is_free")
DATA = classes()


@pytest.mark.parametrize(
    "name",
    [
        "torch._dynamo.run",
        "torch.fx.experimental.proxy_tensor.make_fx",
        "torch._inductor.inductor_prims.force_stride_order",
        "torch.nn.modules.module._has_any_global_hook",
    ],
)
def test_without_a_private_name_auto_trains_and_says_why(name, monkeypatch):
    trainer(compile=True).fit(DATA, steps=1, batch_size=8)  # torch's own imports are done by now
    shared.forget()
    monkeypatch.delattr(name)
    fitted = against_plain(mlp(), DATA, 8)
    assert not fitted.plan.compiled and "private interface has changed" in fitted.plan.reason
    assert name.rpartition(".")[2] in fitted.plan.reason


def test_nor_does_a_name_that_is_read_on_import_stop_it():
    script = """
import support, torch.utils._python_dispatch, canter.execution.rule
canter.execution.rule._start, canter.execution.rule._GUARDS = lambda *args: 0, 0
import torch._dynamo
del torch.utils._python_dispatch.TorchDispatchMode
for compile in (False, "auto"):
    print(support.against_plain(support.mlp(), support.classes(), 8, compile=compile).plan.reason)
"""
    assert "private interface has changed" in python("-c", script).stdout.splitlines()[1]


def gone(*args, **kwargs):
    raise AttributeError("it is gone")


@pytest.mark.parametrize("compile", [False, "auto"])
@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.LBFGS])
def test_eager_steps_need_no_private_name(compile, make, monkeypatch, tmp_path):
    def fit(folder):
        model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 300), nn.Linear(300, 3))
        fitted = trainer(model, optimizer=make(model.parameters(), 1e-3), compile=compile, clip=1.0, run_dir=folder)
        fitted.fit(classes(256), DATA, steps=3, batch_size=128)
        return fitted

    # These use no private name, or have their own way round a missing one.
    spared = {
        "plain_name",
        "hugging_face_checksum",
        "watch_workers",
        "has_compiler",
        "is_observed",
        "is_recompile_limit",
        "frames_being_read",
    }
    for module in (dynamo, eager, inductor, optimizers, tracing):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and name not in spared and not function.__closure__:
                monkeypatch.setattr(function, "__code__", gone.__code__)
    for tried_once in ("canter.optim.stepping._fused_kernel_works", "canter.kernels.eager._work_here"):
        monkeypatch.setattr(tried_once, pkgutil.resolve_name(tried_once).__wrapped__)
    fitted = fit(tmp_path)
    assert fitted.step == 3 and fitted.predict(DATA[0]).shape == (24, 3)
    assert compile is False or "private interface has changed" in fitted.plan.reason


@pytest.mark.parametrize("compile", ["auto", True])
def test_a_bug_in_a_rewrite_is_reported_as_canters(compile, monkeypatch):
    monkeypatch.setattr(products, "_TINY", None)
    fitted = trainer(compile=compile)
    with pytest.warns(GraphBugWarning, match="canter has a bug in kernels/products"):
        if compile is True:
            with pytest.raises(canter.CompileError, match="canter has a bug"):
                fitted.fit(DATA, epochs=1, batch_size=8)
        else:
            fitted.fit(DATA, epochs=1, batch_size=8)
            assert fitted.step == 3 and "canter has a bug" in fitted.plan.reason


def test_so_is_code_of_canters_that_cannot_be_captured(monkeypatch):
    """And it fails any test that does not expect it."""
    source = "def as_wide(scalar):\n    print(end='')\n    return scalar.detach().double()"
    exec(compile(source, sums.__file__, "exec"), made := {})
    monkeypatch.setattr("canter.execution.graphs.step_graphs.as_wide", made["as_wide"])
    with pytest.raises(GraphBugWarning, match="canter has a bug in metrics/sums"):
        trainer().fit(DATA, epochs=1, batch_size=8)


def test_a_model_that_cannot_be_captured_is_named():
    class Talks(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    reason = against_plain(mlp(Talks()), DATA, 8).plan.reason
    assert "test_fallback.py" in reason and "canter has" not in reason


def test_a_batch_that_plain_pytorch_refuses_gives_its_error(compile):
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes") as raised:
        trainer(compile=compile).fit(classes(width=5), steps=1, batch_size=8)
    assert not isinstance(raised.value, canter.CompileError)

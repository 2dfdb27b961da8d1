"""What a graph could get silently wrong, and the plan."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import TIER, against_plain, assert_same, classes, hook, mlp, sgd, trainer
from torch import nn

import canter

DATA = classes()


class Layer(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work, self.temperature, self.calls, self.notes = work, 1.0, 0, []

    def forward(self, x):
        return self.work(self, x)


def cool(model):
    model[1].temperature *= 0.8


def test_a_changing_temperature_needs_one_graph(builds):
    layer = Layer(lambda self, x: x / self.temperature + (1 - self.temperature))
    against_plain(mlp(layer), DATA, 8, epochs=15, after_epoch=cool, compile=True)
    assert len(builds) == 1


def test_a_float_in_a_closure_may_change_each_step(builds):
    knob = {"beta": 0.0}
    loss = canter.Objective(lambda m, b: F.cross_entropy(m(b[0]), b[1]) + knob["beta"] * m[0].weight.square().sum())
    results = []
    for compile in (False, True):
        knob["beta"] = 0.0
        results.append(
            trainer(loss=loss, hooks=[hook(on_step=lambda t, e: knob.update(beta=t.step / 50))], compile=compile)
        )
        results[-1].fit(DATA, epochs=3, batch_size=4)
    torch.testing.assert_close(*(each.model.state_dict() for each in results))
    assert len(builds) == 1


def test_a_float_that_cannot_be_a_tensor_ends_in_eager_steps(compiling_is_free):
    layer = Layer(lambda self, x: F.leaky_relu(x, self.temperature))
    fitted = against_plain(mlp(layer), DATA, 12, epochs=16, after_epoch=cool)
    assert not fitted.plan.compiled and "graphs" in fitted.plan.reason


def counts(self, x):
    self.calls += 1
    return x * (1 + self.calls / 100)


def notes(self, x):
    self.notes.append(1)
    return x * (1 + len(self.notes) / 100)


UNSAFE = {
    "branches": lambda self, x: x if x.sum() > 0 else -x,
    "prints": lambda self, x: print("hello") or x,
    "counts": counts,
    "notes": notes,
    "numpy": lambda self, x: x + float(np.random.rand()),
    "numpy array": lambda self, x: x + torch.from_numpy(np.random.rand(8)).float(),
    "random": lambda self, x: x * random.uniform(0.5, 1.5),
    "checkpoint": lambda self, x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_what_cannot_be_captured_runs_eagerly_or_raises(name, compiling_is_free):
    auto, eager, strict = (trainer(mlp(Layer(UNSAFE[name])), compile=compile) for compile in ("auto", False, True))
    for each in (auto, eager):
        each.fit(DATA, epochs=2, batch_size=8)
    assert_same(auto, eager)
    assert not auto.plan.compiled and "cannot be compiled" in auto.plan.reason
    with pytest.raises(canter.CompileError, match="cannot be compiled"):
        strict.fit(DATA, epochs=1, batch_size=8)
    torch.testing.assert_close(strict.model.state_dict(), mlp(Layer(None)).state_dict(), rtol=0, atol=0)
    assert strict.step == strict.model[1].calls == 0


def once(change):
    def after_epoch(model):
        if not hasattr(model, "changed"):
            change(model)
            model.changed = "yes"

    return after_epoch


CHANGES = {
    "forward hook": lambda m: m[0].register_forward_hook(lambda module, args, output: output * 2),
    "pre-hook": lambda m: m[2].register_forward_pre_hook(lambda module, args: args[0] * 2),
    "backward hook": lambda m: m[2].register_full_backward_hook(lambda module, grads, _: (grads[0] * 3,)),
    "parameter hook": lambda m: m[0].weight.register_hook(lambda grad: grad * 3),
    "late parameter hook": lambda m: m[0].weight.register_post_accumulate_grad_hook(lambda p: [p.grad.mul_(3)].clear()),
    "freeze": lambda m: m[0].requires_grad_(False),
    "swap a layer": lambda m: m.__setitem__(1, nn.Sigmoid()),
    "new data in a weight": lambda m: setattr(m[0].weight, "data", m[0].weight.data * 2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_mid_run_takes_effect(name, compiling_is_free):
    fitted = against_plain(mlp(), DATA, 8, lambda m: sgd(m, momentum=0.9), 3, after_epoch=once(CHANGES[name]))
    assert fitted.plan.compiled == (name not in ("backward hook", "parameter hook", "late parameter hook"))


@pytest.mark.parametrize("name", ["forward hook", "freeze", "new data in a weight"])
def test_a_change_in_mid_epoch_takes_effect(name):
    results = [
        trainer(hooks=[hook(on_step=lambda t, e: t.step == 3 and CHANGES[name](t.model))], compile=c)
        for c in (False, True)
    ]
    for each in results:
        each.fit(DATA, epochs=1, batch_size=4)
    torch.testing.assert_close(*(each.model.state_dict() for each in results))


@pytest.mark.parametrize(
    "make", [lambda m: sgd(m, momentum=0.9, dampening=0.5), lambda m: torch.optim.Adam(m.parameters())]
)
def test_a_layer_unfrozen_in_mid_run_starts_its_own_state(make, compile):
    model = mlp()
    model[0].requires_grad_(False)
    against_plain(model, DATA, 8, make, 3, after_epoch=lambda m: m.requires_grad_(), compile=compile)


def test_a_global_hook_is_noticed(compiling_is_free):
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output * 1.1):
        assert "global" in against_plain(mlp(), DATA, 8).plan.reason


def test_an_optimizer_hook_still_fires():
    calls, optimizer = [], sgd(model := mlp())
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    fitted = trainer(model, optimizer=optimizer, compile=True)
    fitted.fit(DATA, epochs=1, batch_size=8)
    assert len(calls) == 3 and "outside the graph" in fitted.plan.reason


def test_an_fp32_block_keeps_its_backward_in_fp32():
    class Exact(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x.float())

    against_plain(Exact(4, 3), DATA, 8, precision="bf16", compile=True, close={"rtol": 1e-6, "atol": 1e-6})


def test_a_custom_function_keeps_its_own_backward():
    class Straight(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * 0.5

    against_plain(mlp(Layer(lambda self, x: Straight.apply(x))), DATA, 8, compile=True)


def test_a_model_that_writes_through_a_view_keeps_its_layout(compile):
    def work(self, x):
        x.view(len(x), -1)[:, ::2] *= 2
        return x.flatten(1)

    model = nn.Sequential(nn.Conv2d(8, 32, 5), Layer(work), nn.Linear(32 * 144, 3))
    against_plain(model, (torch.randn(24, 8, 16, 16), DATA[1]), 8, lambda m: sgd(m, 0.001), compile=compile)


@pytest.mark.parametrize("part", ["all", "child"])
def test_a_model_that_the_user_compiled_trains(part, compile):
    model, plain = mlp(), trainer()
    if part == "child":
        model[0] = torch.compile(model[0], backend="eager")
    fitted = trainer(torch.compile(model, backend="eager") if part == "all" else model, compile=compile)
    for each in (fitted, plain):
        each.fit(DATA, epochs=1, batch_size=8)
    torch.testing.assert_close(list(model.parameters()), list(plain.model.parameters()))


@pytest.mark.inductor
def test_a_stray_index_raises_as_it_does_eagerly():
    ids = torch.zeros(64, 64, dtype=torch.int64)
    model = nn.Sequential(nn.Embedding(5, 128), nn.Flatten(), nn.Linear(64 * 128, 3))
    fitted, before = trainer(model, compile=True), copy.deepcopy(model.state_dict())
    with pytest.raises(IndexError):
        fitted.fit((ids + 5, ids[:, 0]), epochs=1, batch_size=32)
    torch.testing.assert_close(model.state_dict(), before)


def test_guards_are_checked_once_for_many_steps(monkeypatch):
    from canter.execution.graphs.capture import Capture

    checks, check = [], Capture.__call__
    monkeypatch.setattr(Capture, "__call__", lambda *args: checks.append(1) or check(*args))
    trainer(compile=True).fit(classes(1000), epochs=1, batch_size=1)
    assert len(checks) < 100


READS = {
    "rate": lambda t: t.optimizer.param_groups[0]["lr"],
    "group held by itself": lambda t: t.group["lr"],
    "step": lambda t: 1.0 if t.step < 25 else 0.1,
}


@pytest.mark.parametrize("what", READS)
def test_a_loss_may_read_the_rate_or_the_step(what):
    def fit(compile):
        loss = canter.Objective(lambda m, b: F.cross_entropy(m(b[0]), b[1]) * (1 + READS[what](fitted)))
        fitted = trainer(loss=loss, schedule=canter.schedules.WarmupLinear(), compile=compile)
        fitted.group = fitted.optimizer.param_groups[0]
        fitted.fit(classes(80), epochs=1, batch_size=2)
        assert fitted.plan.tier == TIER[compile]
        return fitted.model.state_dict()

    torch.testing.assert_close(fit(True), fit(False))


def test_a_held_view_of_a_parameter_is_refused():
    model = mlp(Layer(lambda self, x: x @ self.transposed))
    model[1].transposed = model[3].weight.t()[:, :1].expand(8, 8)
    with pytest.raises(canter.CompileError, match="computed from a parameter"):
        trainer(model, compile=True).fit(DATA, epochs=1, batch_size=8)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


def routed(self, x):
    y, chosen = torch.zeros_like(x), x[:, 0] > 0
    y[chosen], y[~chosen] = x[chosen] @ x[:8].sin(), x[~chosen].cos()
    return y


def slope(self, x):
    return torch.autograd.grad(x.sin().square().sum(), x, create_graph=True)[0]


def cached(self, x):
    keys = torch.cat([x.new_empty(0), x.view(2, 4, 2, 4).transpose(1, 2)], -2)
    return (keys @ keys.mT).reshape(8, 8)


ONE_GRAPH = {
    "a mask": lambda self, x: x + x[x > 0].mean(),
    "routed rows": routed,
    "a float in a function": lambda self, x: Reversed.apply(x, self.temperature),
    "a derivative": slope,
    "an empty cache": cached,
}


@pytest.mark.parametrize(
    ("name", "tier"),
    [
        *((name, "traced") for name in ONE_GRAPH),
        *(pytest.param(name, True, marks=pytest.mark.inductor) for name in ("a mask", "an empty cache")),
    ],
)
def test_what_can_be_one_graph(name, tier):
    assert not against_plain(mlp(Layer(ONE_GRAPH[name])), DATA, 8, compile=tier).plan.refusal


def physics(model, batch):
    x = batch["x"].requires_grad_()
    (first,) = torch.autograd.grad(model(x)[:, 0].sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
    return (second + first).square().mean() * (2 if batch["doubled"] else 1)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its Dynamo does not capture requires_grad_()")
def test_derivatives_in_the_inputs_and_batches_with_names_and_numbers(builds):
    results = [trainer(loss=canter.Objective(physics), compile=compile) for compile in (False, "traced", True)]
    for each in results:
        extras = [
            {"files": [f"{at}-{row}.png" for row in range(8)], "number": 2 + at, "doubled": True} for at in range(3)
        ]
        each.fit([{"x": x.clone()} | more for x, more in zip(DATA[0].split(8), extras)], epochs=2)
        torch.testing.assert_close(each.model.state_dict(), results[0].model.state_dict())
        assert not each.plan.refusal
    assert len(builds) == 1

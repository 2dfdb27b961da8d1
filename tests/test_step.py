"""The user's model and optimizer run as they would in a plain loop."""

import copy
import math

import pytest
import schedulefree
import torch
import torch.nn.functional as F
from support import Scale, against_plain, assert_same, classes, hook, mlp, plain_loop, sgd, trainer
from torch import nn

import canter

DATA, IMAGES = classes(), (torch.randn(48, 3, 32, 32), torch.randint(32, (48,)))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adagrad])
def test_without_compiling_the_bits_are_the_plain_loops(kind):
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.MaxPool2d(6), nn.Flatten(), nn.Linear(800, 900))
    twin = copy.deepcopy(model)
    trainer(model, optimizer=kind(model.parameters(), 0.01), clip=0.5, compile=False).fit(
        IMAGES, epochs=1, batch_size=16, shuffle=False
    )
    plain_loop(twin, kind(twin.parameters(), 0.01), IMAGES, 16, clip=0.5)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


class After(nn.Module):
    """A convolution large enough for any rewrite, and then `work`."""

    def __init__(self, work):
        super().__init__()
        self.conv, self.work, self.calls = nn.Conv2d(3, 32, 3), work, 0

    def forward(self, x):
        return self.work(self, self.conv(x)).view(len(x), 32, -1).mean(2)


def writes_late(self, x):
    self.calls += 1
    if self.calls > 2:
        x.view(len(x), -1)[:, ::2] = 0
    return x


def test_a_write_through_a_view_lands_whenever_it_first_happens():
    assert against_plain(After(writes_late), IMAGES, 16).model.calls == 6


def insists(self, x):
    assert x.is_contiguous()
    return x


@torch.jit.script
def scripted(x):
    return x.view(x.size(0), -1)


@pytest.mark.parametrize("compile", ["auto", True])
@pytest.mark.parametrize("work", [insists, lambda _, x: x.view(size=(len(x), -1)), lambda _, x: scripted(x)])
def test_a_convolution_gives_its_usual_layout(work, compile):
    against_plain(After(work), IMAGES, 16, compile=compile)


@pytest.mark.parametrize("compile", ["auto", pytest.param(True, marks=pytest.mark.inductor)])
@pytest.mark.parametrize(("mean", "deviation"), [(280, 10), (100, 1)])
def test_batch_norm_far_from_zero_is_as_precise_as_in_the_plain_loop(mean, deviation, compile):
    x, y, got = IMAGES[0] * deviation + mean, IMAGES[1], []
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten())

    def gradient(model, x):
        F.cross_entropy(model(x), y).backward()
        return model[0].weight.grad

    exact, plain = gradient(copy.deepcopy(model).double(), x.double()), gradient(copy.deepcopy(model), x)
    watch = hook(on_grads=lambda t, e: got.append(e.grads["0.weight"].clone()))
    trainer(model, optimizer=sgd(model, 0), hooks=[watch], compile=compile).fit([(x, y)] * 2, epochs=1)
    assert max((each - exact).norm() for each in got) <= 3 * (plain - exact).norm()


def test_a_forward_that_the_user_compiled_stays_compiled():
    runs, model = [], mlp()
    counting = lambda graph, _: lambda *args: runs.append(1) or graph(*args)  # noqa: E731
    model.forward = torch.compile(lambda x: model[2](model[0](x)), fullgraph=True, backend=counting)
    trainer(model).fit(DATA, epochs=2, batch_size=4)
    model(DATA[0][:4])
    assert len(runs) == 13


def test_an_optimizers_own_zero_grad_is_called(compile):
    class Counting(torch.optim.SGD):
        cleared = 0

        def zero_grad(self):
            self.cleared += 1
            super().zero_grad(set_to_none=False)

    assert (
        against_plain(mlp(), DATA, 8, lambda m: Counting(m.parameters(), 0.1), compile=compile).optimizer.cleared == 6
    )


@pytest.mark.parametrize("options", [{"clip": 0.1}, {"accumulate": 2}])
@pytest.mark.parametrize("order", [1, -1])
def test_complex_and_real_parameters_together(order, options):
    class Mixed(nn.Sequential):
        def forward(self, x):
            return super().forward(x).abs()

    model = Mixed(*[Scale(1 + 1j), Scale(2.0)][::order])
    against_plain(model, DATA, 4, lambda m: torch.optim.Adam(m.parameters(), 0.01), **options)


def test_a_head_replaced_after_the_optimizer_was_built_is_an_error(compile):
    optimizer = sgd(model := mlp())
    model[2] = nn.Linear(8, 3)
    with pytest.raises(ValueError, match=r"2\.weight.*add_param_group"):
        trainer(model, optimizer=optimizer, compile=compile).fit(DATA, epochs=1, batch_size=8)
    assert model[0].weight.equal(mlp()[0].weight)


def test_an_optimizer_may_hold_a_weight_outside_the_model_and_only_part_of_the_model(compile):
    model, heat = mlp(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model[2].parameters(), heat], 0.1)
    trainer(model, lambda o, t: F.cross_entropy(o / heat, t), optimizer, compile=compile).fit(
        DATA, epochs=1, batch_size=8
    )
    assert heat != 1


@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_a_later_phase_that_is_not_finite_undoes_the_earlier(nonfinite, compile):
    model = nn.ModuleDict({"a": nn.Linear(2, 1), "b": nn.Linear(2, 1)})
    first = canter.Phase(
        canter.Objective(lambda m, x: m["a"](x).square().mean()), torch.optim.Adam(model["a"].parameters())
    )
    second = canter.Phase(canter.Objective(lambda m, x: m["b"](x).mean() * math.nan), sgd(model["b"]))
    before, fitted = (
        copy.deepcopy(model.state_dict()),
        canter.Trainer(model, {"a": first, "b": second}, compile=compile),
    )
    try:
        assert "train/a" not in fitted.fit(torch.ones(8, 2), epochs=1, batch_size=4, nonfinite=nonfinite)
    except canter.NonFiniteError:
        assert nonfinite == "raise"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not first.optimizer.state


def test_a_schedule_free_optimizer_is_in_eval_mode_for_validation_and_afterwards(compile, tmp_path):
    def build(folder=None):
        optimizer = schedulefree.AdamWScheduleFree((model := mlp()).parameters(), 0.05)
        return trainer(model, optimizer=optimizer, run_dir=folder, compile=compile)

    fitted, unwatched, twin = build(), build(), build()
    history = fitted.fit(DATA, DATA, epochs=3, batch_size=8, shuffle=False)
    unwatched.fit(DATA, epochs=3, batch_size=8, shuffle=False)
    twin.optimizer.train(), plain_loop(twin.model, twin.optimizer, DATA, 8, 3), twin.optimizer.eval()
    assert history["val/loss"][-1] == pytest.approx(F.cross_entropy(twin.model(DATA[0]), DATA[1]).item())
    torch.testing.assert_close(fitted.model.state_dict(), unwatched.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(fitted.model.state_dict(), twin.model.state_dict())

    build(tmp_path).fit(DATA, DATA, steps=4, batch_size=8, shuffle=False)
    (resumed := build(tmp_path)).fit(DATA, DATA, epochs=3, batch_size=8, shuffle=False)
    assert_same(resumed, fitted)
    resumed.load_best()
    assert resumed.evaluate(DATA)["loss"] == history.best["val/loss"]

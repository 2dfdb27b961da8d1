"""The user's model and optimizer run as they would in a plain loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import TIER, Scale, against_plain, classes, hook, mean_of_model, mlp, plain_loop, sgd, trainer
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


@pytest.mark.parametrize("compile", ["auto", pytest.param(True, marks=[pytest.mark.inductor, pytest.mark.slow])])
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


@pytest.mark.cpu_only
def test_a_forward_that_the_user_compiled_stays_compiled():
    runs, model = [], mlp()
    counting = lambda graph, _: lambda *args: runs.append(1) or graph(*args)  # noqa: E731
    model.forward = torch.compile(lambda x: model[2](model[0](x)), fullgraph=True, backend=counting)
    trainer(model).fit(DATA, epochs=2, batch_size=4)
    model(DATA[0][:4])
    assert len(runs) == 13


@pytest.mark.parametrize("options", [{"clip": 0.1}, {"accumulate": 2}])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.cpu_only
def test_complex_and_real_parameters_together(order, options):
    class Mixed(nn.Sequential):
        def forward(self, x):
            return super().forward(x).abs()

    model = Mixed(*[Scale(1 + 1j), Scale(2.0)][::order])
    against_plain(model, DATA, 4, lambda m: torch.optim.Adam(m.parameters(), 0.01), **options)


def tokens(model, x):
    return canter.Loss(model(x).mean(), weight=x.numel())


def test_accumulation_weights_by_tokens(compile):
    model = Scale(0.0)
    batches = [torch.tensor([[4.0]]), torch.tensor([[0.0, 0, 0]])]
    trainer(model, canter.Objective(tokens), sgd(model, 1), accumulate=2, compile=compile).fit(batches, epochs=1)
    assert model.w.item() == -1.0


def test_a_short_last_group_is_a_whole_update(compile):
    model = Scale(0.0)
    fitted = trainer(model, mean_of_model(), sgd(model, 1), accumulate=4, compile=compile)
    fitted.fit(torch.ones(10), epochs=1, batch_size=2)
    assert (model.w.item(), fitted.step) == (-2.0, 2)


def test_each_phase_has_its_own_gradients_steps_and_clipping(compile):
    model = nn.ModuleDict({"g": Scale(0.0), "d": Scale(0.0)})
    both = canter.Objective(lambda m, x: (100 * m["g"](x) + 100 * m["d"](x)).mean())
    phases = {name: canter.Phase(both, torch.optim.Adam(model[name].parameters())) for name in "g"}
    phases["d"] = canter.Phase(both, sgd(model["d"], 1), every=2)
    fitted = canter.Trainer(model, phases, clip=0.5, progress=False, compile=compile)
    history = fitted.fit(torch.ones(4), steps=10, batch_size=2)
    assert phases["g"].optimizer.state[model["g"].w]["step"] == 10
    assert model["d"].w.item() == pytest.approx(-2.5) and fitted.plan.tier == TIER[compile]
    assert {"train/g", "train/d", "train/loss", "lr/g", "lr/d"} <= set(history)
    assert fitted.evaluate(torch.ones(4)).keys() == {"g", "d", "loss"}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_stays_near_fp32(precision, compile):
    one, other = trainer(precision=precision, compile=compile), trainer()
    for each in (one, other):
        each.fit(classes(), epochs=3, batch_size=8)
    assert one.history["train/loss"] == pytest.approx(other.history["train/loss"], abs=0.02)
    assert one.history["train/loss"] != other.history["train/loss"]
    assert one.predict(classes()[0]).dtype == torch.float32


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_batch_that_counts_nothing_adds_nothing(accumulate, compile):
    def masked(model, batch):
        x, mask = batch
        return canter.Loss((model(x) ** 2 * mask).sum() / mask.sum(), weight=mask.sum())

    full, empty = (torch.ones(2), torch.ones(2)), (torch.ones(2), torch.zeros(2))
    results = []
    for batches, group in (([full, empty, empty, full], accumulate), ([full, full], 1)):
        model = Scale()
        fitted = trainer(
            model,
            canter.Objective(masked),
            torch.optim.Adam(model.parameters(), 0.1),
            accumulate=group,
            compile=compile,
        )
        results.append([*fitted.fit(batches, epochs=1)["train/loss"], model.w.item()])
    assert results[0] == pytest.approx(results[1])

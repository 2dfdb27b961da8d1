"""A step that cannot be one graph runs in pieces, and still equals the plain loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import against_plain, assert_same, classes, hook, mlp, plain_loop, sgd, trainer
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import canter

DATA = classes()
tiers = pytest.mark.parametrize("tier", ["traced", True])


def hardest(output, target):
    losses = F.cross_entropy(output, target, reduction="none")
    return losses.mean() if losses.std() < 0.1 else losses[losses > losses.median()].mean()


def block(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.GELU(), nn.Linear(8, 8))


class Blocks(nn.Module):
    """`join` is what cannot be captured."""

    def __init__(self, join, make=block):
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, 8), nn.ModuleList([make(), make(), make()])
        self.head = nn.Linear(8, 3)
        self.join, self.calls = join, 0

    def forward(self, x):
        self.calls += 1
        return self.head(self.blocks[2](self.join(*self.blocks[:2], self.stem(x))))


@pytest.mark.parametrize("tier", ["traced", True, pytest.param(True, marks=pytest.mark.inductor, id="native")])
def test_the_model_without_its_loss(tier):
    fitted = against_plain(mlp(nn.BatchNorm1d(8)), DATA, 8, loss=hardest, compile=tier)
    assert fitted.plan.tier != "eager" and "Graphs run the model" in fitted.plan.reason
    assert f'test_pieces.py", line {hardest.__code__.co_firstlineno + 2}, in hardest' in fitted.plan.reason


@pytest.mark.inductor
def test_backward_gets_sizes_that_forward_took_from_the_data():
    class Positive(nn.Module):
        def forward(self, x):
            return x + torch.cat([x[x[:, 0] > 0], x]).sin().sum(0) / 10

    fitted = against_plain(mlp(Positive()), DATA, 8, loss=hardest, compile=True)
    assert fitted.plan.compiled and "Graphs run the model" in fitted.plan.reason


def tangent(a, b, x):
    with forward_ad.dual_level():
        y = forward_ad.unpack_dual(a(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    return b(y)


JOINS = {
    "branch": lambda a, b, x: b(y) if (y := a(x)).sum() > 0 else y,
    "twice": lambda a, b, x: b(a(a(x))),
    "written to": lambda a, b, x: b(a(x).relu_()),
    "checkpoints": lambda a, b, x: checkpoint(b, checkpoint(a, x, use_reentrant=False), use_reentrant=False),
    "one checkpoint": lambda a, b, x: checkpoint(lambda x: b(a(x)).sin(), x, use_reentrant=False),
    "second derivative": lambda a, b, x: b(torch.autograd.grad(a(x).square().sum(), x, create_graph=True)[0]),
    "two backwards": lambda a, b, x: b(y := a(x)) * torch.autograd.grad(y.sum(), x, retain_graph=True)[0],
    "batched backward": lambda a, b, x: (
        b(y := a(x))
        * torch.autograd.grad(y, x, torch.ones(2, *y.shape), retain_graph=True, is_grads_batched=True)[0][1]
    ),
    "forward mode": tangent,
    "some rows": lambda a, b, x: b(x) + a(x[x[:, 0] >= x[:3, 0].min()]).mean(0),
}


@tiers
@pytest.mark.parametrize("name", JOINS)
def test_the_modules_between_breaks(name, tier):
    model = Blocks(JOINS[name])
    fitted = against_plain(model, DATA, 8, lambda m: sgd(m, momentum=0.9, weight_decay=0.1), 3, compile=tier)
    assert "Graphs run 'blocks." in fitted.plan.reason and model.calls == 9
    assert not any("_compiled_call_impl" in vars(module) for module in model.modules())


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_second_derivatives_through_a_recurrent_layer(kind, compiling_is_free):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = kind(8, 8)

        def forward(self, x):
            return self.rnn(x.view(2, -1, 8))[0].flatten(0, 1)

    with torch.backends.mkldnn.flags(enabled=False):
        model = Blocks(JOINS["second derivative"], Recurrent)
        against_plain(model, DATA, 8, compile="traced" if kind is nn.GRU else "auto")


@pytest.mark.inductor
@pytest.mark.slow
def test_sizes_that_vary_as_native_code():
    assert against_plain(Blocks(JOINS["some rows"]), DATA, 8, epochs=4, compile=True).plan.compiled


class Takes(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = block()

    def forward(self, x, other=None, time=1.0, shows=False):
        hidden = self.layers(x) * time + (x.sin() if other is x else 0)
        return (hidden, hidden.tanh()) if shows else hidden


def doubled_on_the_way(a, b, x):
    hidden, y = a(x, shows=True)
    hidden.register_hook(lambda grad: 2 * grad)
    return b(y)


ARGUMENTS = {
    "floats": lambda a, b, x: b(a(a(x, time=0.3), time=0.9)),
    "one tensor twice": lambda a, b, x: b(a(x, x), x),
    "a hook between two outputs": doubled_on_the_way,
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_and_results_keep_their_meaning(name):
    against_plain(Blocks(ARGUMENTS[name], Takes), DATA, 8, compile="traced")


def test_pieces_that_take_turns():
    model = Blocks(lambda a, b, x: (a, b)[int(x.sum() * 100) % 2](x))
    model.blocks[2] = nn.Identity()
    assert "Graphs run" in against_plain(model, DATA, 8, epochs=4, compile="traced").plan.reason


def test_modules_of_one_kind_share_their_programs(builds):
    trainer(Blocks(lambda a, b, x: b(a(x))), compile=True).fit(DATA, epochs=1, batch_size=8)
    assert len(builds) == 2  # a forward and a backward


@tiers
def test_a_checkpoint_draws_the_same_masks_again(tier):
    def fit(join):
        torch.manual_seed(0)
        fitted = trainer(Blocks(join, lambda: block(nn.Dropout())), compile=tier)
        fitted.fit(DATA, epochs=2, batch_size=8)
        return fitted

    assert_same(fit(JOINS["checkpoints"]), fit(lambda a, b, x: b(a(x))))


def test_a_reentrant_checkpoint_does_too(compiling_is_free):
    def fit(compile):
        torch.manual_seed(0)
        model = Blocks(
            lambda a, b, x: checkpoint(lambda x: b(a(x)), x, use_reentrant=True), lambda: block(nn.Dropout())
        )
        fitted = trainer(model, compile=compile)
        fitted.fit(DATA, epochs=2, batch_size=8)
        return fitted

    torch.testing.assert_close(fit("auto").model.state_dict(), fit(False).model.state_dict())


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.idle = block(), nn.Linear(8, 2)

    def forward(self, x):
        return {"used": self.used(x), "idle": self.idle(x), "given": x, "top": x.argmax(1), "name": "two"}


@tiers
def test_an_unused_output_gives_its_weights_no_gradient(tier):
    model = Blocks(lambda a, b, x: b(a(x)["used"])["used"] + a(x)["given"], TwoHeads)
    model.blocks[2] = block()
    idle = copy.deepcopy(model.blocks[0].idle.state_dict())
    against_plain(model, DATA, 8, lambda m: sgd(m, weight_decay=0.5), compile=tier)
    torch.testing.assert_close(model.blocks[0].idle.state_dict(), idle, rtol=0, atol=0)


@tiers
def test_eager_code_may_view_what_a_piece_returns(tier):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Sequential(nn.Conv2d(8, 32, 5), nn.BatchNorm2d(32), nn.ReLU())
            self.head = nn.Linear(32 * 144, 3)

        def forward(self, x):
            print(end="")
            return self.head(self.features(x).view(len(x), -1))

    against_plain(Net(), (torch.randn(24, 8, 16, 16), DATA[1]), 8, lambda m: sgd(m, 0.001), compile=tier)


def test_spectral_norm_and_an_optimizer_with_a_closure():
    model = Blocks(lambda a, b, x: b(a(x)))
    nn.utils.spectral_norm(model.head)
    twin = Blocks(model.join)
    nn.utils.spectral_norm(twin.head)
    twin.load_state_dict(model.state_dict())
    for each, compile in ((model, "traced"), (twin, False)):
        fitted = trainer(each, optimizer=torch.optim.LBFGS(each.parameters(), 0.1, max_iter=3), compile=compile)
        fitted.fit(DATA, steps=2, batch_size=8)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_write_to_what_backward_needs_is_an_error_as_in_plain_pytorch():
    def join(a, b, x):
        y = a(x)
        x.mul_(2)
        return b(y)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        trainer(Blocks(join), compile="traced").fit(DATA, steps=1, batch_size=8)


def test_a_wrong_piece_is_dropped_before_it_changes_anything(compiling_is_free, monkeypatch):
    class Wrong(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1.1 if torch.compiler.is_compiling() else 1)

    model = Blocks(lambda a, b, x: b(a(x)), lambda: Wrong(8, 8))
    with pytest.raises(canter.CompileError, match="dropped at step 1"):
        trainer(copy.deepcopy(model), compile="traced").fit(DATA, steps=1, batch_size=8)
    monkeypatch.setattr("canter.execution.rule.best_tier", lambda times, steps, highest: highest)
    fitted = against_plain(model, DATA, 8)
    assert fitted.plan.tier == "eager" and "dropped" in fitted.plan.reason


@tiers
def test_resuming_gives_the_same_bits(tier, tmp_path):
    def run(folder, stop=10**6):
        torch.manual_seed(0)
        model = Blocks(JOINS["some rows"], lambda: block(nn.Dropout(0.2)))
        fitted = trainer(model, run_dir=folder, compile=tier, hooks=[hook(stop, on_step=lambda t, e: t.stop())])
        fitted.fit(DATA, epochs=4, batch_size=8)
        return fitted

    for stop in (1, 2, 5):
        run(tmp_path, stop)
    assert_same(run(tmp_path), run(None))


def test_in_bf16():
    model = Blocks(lambda a, b, x: b(a(x)))
    twin, fitted = copy.deepcopy(model), trainer(model, compile="traced", precision="bf16")
    fitted.fit(DATA, epochs=1, batch_size=8, shuffle=False)
    plain_loop(twin, sgd(twin), DATA, 8)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0.05, atol=0.01)

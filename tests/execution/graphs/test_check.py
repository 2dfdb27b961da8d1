"""No graph changes anything before it has agreed with plain PyTorch."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import against_plain, assert_same, classes, hook, mlp, plain_loop, sgd, trainer
from torch import nn

import canter
from canter.execution.graphs import check, shared
from canter.kernels import products, stock
from canter.optim import rules
from canter.private import scratch

DATA = classes(48)
native = pytest.mark.inductor
pytestmark = pytest.mark.usefixtures("compiling_is_free")


class Layer(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        return self.work(self, x)


def in_graph(wrong, right):
    return wrong if torch.compiler.is_compiling() else right


def wrong_product(monkeypatch):
    fused = products.fused
    monkeypatch.setattr(products, "fused", lambda a, b: fused(a, b) * 1.01)
    return mlp()


def wrong_update(monkeypatch):
    rule = rules.RULES[torch.optim.SGD]
    monkeypatch.setitem(
        rules.RULES, torch.optim.SGD, rules.Rule(lambda *a: rule.update(*a) * 0.999, rule.buffers, rule.fused)
    )
    return mlp()


FAULTS = {
    "rewrite": wrong_product,
    "update": wrong_update,
    "gradient": lambda _: mlp(Layer(lambda self, x: in_graph(1.02 * x - 0.02 * x.detach(), x))),
    "buffer": lambda _: mlp(Layer(lambda self, x: x + 0 * self.steps.add_(in_graph(2, 1)))),
    "NaN": lambda _: mlp(Layer(lambda self, x: x * in_graph(torch.nan, 1))),
}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_graph_is_dropped_and_the_run_ends_as_the_plain_loop(fault, accumulate, monkeypatch):
    model = FAULTS[fault](monkeypatch)
    strict = trainer(copy.deepcopy(model), compile=True, accumulate=accumulate)
    with pytest.raises(canter.CompileError, match="dropped at step 1: it disagrees"):
        strict.fit(DATA, epochs=1, batch_size=8)
    torch.testing.assert_close(dict(strict.model.named_parameters()), dict(model.named_parameters()), rtol=0, atol=0)

    twin, fitted = copy.deepcopy(model), trainer(model, accumulate=accumulate)
    fitted.fit(DATA, epochs=2, batch_size=8, shuffle=False)
    plain_loop(twin, sgd(twin), DATA, 8 * accumulate, 2)
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))
    # The rewrites and the rule are native code's. The model's own faults show in the traced tier too.
    assert fitted.plan.tier == ("traced" if fault in ("rewrite", "update") else "eager")
    assert "dropped at step 2" in fitted.plan.reason
    assert fault != "buffer" or model[1].steps == 12


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
def test_a_wrong_gradient_is_found_behind_dropout_and_an_optimizer_that_normalises_it(kind):
    model = mlp(nn.Dropout(), Layer(lambda self, x: in_graph(1.05 * x - 0.05 * x.detach(), x) + torch.randn_like(x)))
    with pytest.raises(canter.CompileError, match=r"dropped at step 1.*'0\.weight'"):
        trainer(model, optimizer=kind(model.parameters()), compile=True).fit(DATA, epochs=1, batch_size=8)


def test_a_fault_that_shows_later_is_found_at_the_same_step_after_a_resume(tmp_path):
    def later(self, x):
        self.steps.add_(1)
        return x * in_graph(1 + (self.steps > 30) / 10, 1)

    def run(folder, stop=None):
        stopping = hook(stop or 10**6, on_step=lambda t, e: t.stop())
        fitted = trainer(mlp(Layer(later)), run_dir=folder, hooks=[stopping])
        fitted.fit(DATA, epochs=14, batch_size=8)
        return fitted

    for stop in (10, 40, 70):
        run(tmp_path, stop)
    resumed, straight = run(tmp_path), run(None)
    assert_same(resumed, straight)
    assert resumed.plan.reason == straight.plan.reason and "dropped at step 66" in resumed.plan.reason


def test_a_graph_that_differs_in_the_resumed_process_is_checked_at_once(tmp_path, monkeypatch):
    trainer(run_dir=tmp_path, compile=True).fit(DATA, steps=3, batch_size=8)
    shared.forget()
    with pytest.raises(canter.CompileError, match="dropped at step 4"):
        trainer(wrong_product(monkeypatch), run_dir=tmp_path, compile=True).fit(DATA, steps=9, batch_size=8)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("tier", ["traced", True, pytest.param(True, marks=[native, pytest.mark.slow], id="native")])
def test_checks_change_no_bit_of_a_sound_run(tier, accumulate, monkeypatch):
    def run():
        model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.2), Layer(lambda self, x: x + torch.randn_like(x) / 9))
        options = {"accumulate": accumulate, "metrics": {"a": canter.metrics.Accuracy()}, "clip": 1.0, "compile": tier}
        fitted = trainer(model, optimizer=torch.optim.Adam(model.parameters()), **options)
        fitted.fit(DATA, epochs=3, batch_size=8)
        return fitted

    monkeypatch.setattr(check, "FIRST_WAIT", 1), monkeypatch.setattr(check, "GROWTH", 1)
    always = run()
    monkeypatch.setattr(check.Schedule, "steps_until_due", lambda *_: 10**6)
    assert_same(always, never := run())
    assert len(always.history["time/check"]) == 3 and "time/check" not in never.history


DRAWS = {
    "channels": lambda x: F.dropout1d(x.view(-1, 4, 2), 0.3).flatten(1),
    "alpha": lambda x: F.alpha_dropout(x, 0.3, True),
    "gumbel": lambda x: F.gumbel_softmax(x, hard=True),
    "rrelu": lambda x: F.rrelu(x, training=True),
    "mixup": lambda x: x.lerp(x[torch.randperm(len(x))], torch.rand(())),
    "sampled": lambda x: x * x.gather(1, torch.multinomial(x.detach().softmax(1), 1)),
    "coins": lambda x: x * torch.bernoulli(x.detach().sigmoid()),
    "unused": lambda x: (torch.rand(3), F.dropout(x, 0.0), F.dropout(x, 0.5, False) * torch.rand_like(x))[2],
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(-1, 1, 4, 2)] * 3, dropout_p=0.4).flatten(1),
}  # fmt: skip


@pytest.mark.parametrize("tier", ["traced", True])
@pytest.mark.parametrize("name", DRAWS)
def test_plain_execution_makes_the_graphs_draws(name, tier):
    fitted = trainer(mlp(Layer(lambda self, x: DRAWS[name](x))), compile=tier)
    assert fitted.fit(DATA, epochs=1, batch_size=8)["time/check"]


@pytest.mark.parametrize(("kind", "width"), [(nn.GRU, 6), (nn.LSTM, 6), (nn.LSTM, 300)])
def test_dropout_between_recurrent_layers_raises_no_alarm(kind, width):
    layer = Layer(lambda self, x: self.rnn(x.view(-1, 4, 2))[0][:, :, :2].flatten(1))
    layer.rnn = kind(2, width, 2, batch_first=True, dropout=0.3)
    assert trainer(mlp(layer), compile=True).fit(DATA, steps=2, batch_size=8)["time/check"]


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(6))

    def forward(self, x):
        return F.avg_pool1d(x * self.w, 3, 2, ceil_mode=True).sum()


@native
@pytest.mark.parametrize("mended", [True, False])
def test_a_pool_whose_last_window_is_cut_short(mended, monkeypatch):
    if not mended:  # as long as the compiler has this fault, the check finds it
        monkeypatch.delitem(stock.RESAMPLING, torch.ops.aten.avg_pool2d_backward.default)
    fitted = trainer(model := Pooled(), None, sgd(model, 1), compile=mended or "auto")
    fitted.fit([torch.ones(1, 1, 6)], epochs=6)
    assert (-model.w).tolist() == pytest.approx([2, 2, 4, 2, 5, 3])


class Momentum(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = mlp()
        self.key = copy.deepcopy(self.query).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            for query, key in zip(self.query.parameters(), self.key.parameters()):
                key.data = key.data * 0.9 + query.data * 0.1
        return self.query(x) - self.key(x.flip(1))


@native
@pytest.mark.parametrize("mended", [True, False])
def test_a_weight_that_is_given_new_memory_never_becomes_scratch(mended, monkeypatch):
    if not mended:
        monkeypatch.setattr(scratch, "_escaping", lambda body: scratch._names(body[-1]))
    assert against_plain(Momentum(), DATA, 8).plan.compiled == mended


@native
def test_a_graph_that_fails_as_it_runs_is_dropped():
    order = torch.tensor([1, 0, 3, 2, 7, 6, 5, 4])
    against_plain(mlp(Layer(lambda self, x: x.index_copy(1, order, x))), DATA, 8)


@pytest.mark.parametrize("tier", ["traced", True, pytest.param(True, marks=[native, pytest.mark.slow], id="native")])
def test_a_dropped_trainer_frees_its_model_and_data(tier):
    def trial():
        (x, y), model = classes(), mlp()
        trainer(model, compile=tier).fit((x, y), epochs=1, batch_size=8)
        return [weakref.ref(each) for each in (model, model[0].weight, x.untyped_storage())]

    references = trial()
    gc.collect(), gc.collect()
    assert [each() for each in references] == [None] * 3

"""Validation, `evaluate` and `predict` through graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, classes, hook, mlp, trainer
from torch import nn

import canter
from canter.execution.eager import EagerExecutor

DATA = classes(163)
tiers = pytest.mark.parametrize("tier", ["traced", True])
METRICS = {"accuracy": canter.metrics.Accuracy(), "confusion": canter.metrics.ConfusionMatrix()}


@pytest.fixture
def eager_batches(monkeypatch):
    seen, forward = [], EagerExecutor.forward
    monkeypatch.setattr(EagerExecutor, "forward", lambda *args, **kwargs: seen.append(1) or forward(*args, **kwargs))
    return seen


@pytest.mark.parametrize("tier", ["traced", True, pytest.param(True, marks=pytest.mark.inductor, id="native")])
def test_figures_and_outputs_are_the_plain_ones(tier, eager_batches):
    model = mlp(nn.BatchNorm1d(8), nn.Dropout())
    fitted = trainer(model, metrics=METRICS, compile=tier)
    figures, outputs = fitted.evaluate(DATA, 4), fitted.predict(DATA[0], 4)
    assert len(eager_batches) == 2 * 3  # two checks, and the short last batch
    expected = model.eval()(DATA[0])
    torch.testing.assert_close(outputs, expected)
    assert figures["loss"] == pytest.approx(F.cross_entropy(expected, DATA[1]).item())
    assert figures["accuracy"] == figures["confusion"] == (expected.argmax(1) == DATA[1]).double().mean()


@tiers
def test_validation_follows_the_weights_and_changes_none(tier, eager_batches):
    fitted, plain, blind = (trainer(metrics=METRICS, compile=compile) for compile in (tier, False, tier))
    fitted.fit(DATA, DATA, epochs=3, batch_size=8)
    assert len(eager_batches) < 10
    plain.fit(DATA, DATA, epochs=3, batch_size=8)
    blind.fit(DATA, epochs=3, batch_size=8)
    assert fitted.history["val/loss"] == pytest.approx(plain.history["val/loss"], rel=1e-5)
    torch.testing.assert_close(fitted.model.state_dict(), blind.model.state_dict(), rtol=0, atol=0)


def test_auto_reads_little_data_eagerly_and_much_through_a_graph(eager_batches):
    trainer().evaluate(DATA, 1)
    assert len(eager_batches) == 163
    trainer().evaluate(classes(30_000), 1)
    assert len(eager_batches) < 163 + 10


@tiers
def test_hooks_and_other_metrics_see_each_batch(tier):
    seen = []
    watch = hook(on_eval_batch=lambda t, e: seen.append((e.output, e.target, e.loss)))
    fitted = trainer(metrics={"top": lambda output, target: output.amax(1).mean()}, hooks=[watch], compile=tier)
    figures, expected = fitted.evaluate(DATA, 4), fitted.model(DATA[0])
    outputs, targets, losses = zip(*seen)
    torch.testing.assert_close([torch.cat(outputs), torch.cat(targets)], [expected, DATA[1]])
    assert losses[9] == pytest.approx(F.cross_entropy(outputs[9], targets[9]).item())
    assert figures["top"] == pytest.approx(expected.amax(1).mean().item())


@tiers
def test_bad_batches_are_treated_as_eagerly(tier):
    batches = [(x.clone(), y.clone()) for x, y in zip(*(column.split(4) for column in DATA))]
    fitted, plain = (trainer(metrics=METRICS, compile=compile) for compile in (tier, False))
    batches[9][1].fill_(-100)
    assert dict(fitted.evaluate(batches)) == pytest.approx(dict(plain.evaluate(batches)))
    batches[10][0].fill_(torch.nan)
    assert torch.tensor(fitted.evaluate(batches)["loss"]).isnan()
    batches[11][1].fill_(7)
    with pytest.raises(ValueError, match="out of range"):
        fitted.evaluate(batches)


@tiers
def test_lengths_that_vary(tier, eager_batches):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    batches = [torch.randn(4, 2, 3 + at % 7) for at in range(40)]
    torch.testing.assert_close(trainer(model, compile=tier).predict(batches), torch.cat(list(map(model, batches))))
    assert len(eager_batches) < 10


def test_in_inference_mode_and_in_threads():
    def predict(seed):
        with torch.inference_mode(seed == 0):
            return trainer(models[seed], compile="traced").predict(DATA[0], 4)

    models = [mlp(seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(predict, range(4))), [model(DATA[0]) for model in models])


def test_outputs_lie_as_the_model_lays_them():
    model, x = nn.Conv2d(8, 32, 5), torch.randn(66, 8, 16, 16)
    outputs = trainer(model, compile="traced").predict(x, 2)
    torch.testing.assert_close(outputs.view(66, -1), model(x).view(66, -1))


def test_a_forward_hook_that_collects_sees_each_row_once():
    model, seen = mlp(), []
    model[0].register_forward_hook(lambda module, args, output: seen.append(output))
    trainer(model, compile=True).predict(DATA[0], 4)
    torch.testing.assert_close(torch.cat(seen), F.linear(DATA[0], model[0].weight, model[0].bias))


def test_an_encoder_that_zeroes_its_padding_does_so_in_every_batch():
    class Encoder(nn.TransformerEncoder):
        def forward(self, x):
            return super().forward(x, src_key_padding_mask=x[..., 0] == 0)

    model, x = Encoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1), torch.randn(80, 5, 4)
    x[11::2, 3:] = 0
    torch.testing.assert_close(*(trainer(model, compile=compile).predict(x, 2) for compile in ("traced", False)))


def test_a_graph_that_is_dropped_late_stays_dropped_after_a_resume(tmp_path):
    class Drifts(nn.Linear):
        def forward(self, x):
            is_wrong = torch.compiler.is_compiling() and not self.training
            return super().forward(x) * (1 + is_wrong * (self.bias[0] > 0.3) / 10)

    def run(folder, stop=10**6):
        torch.manual_seed(0)
        stopping = hook(stop, on_step=lambda t, e: t.stop())
        nn.init.zeros_((model := Drifts(4, 3)).bias)
        fitted = trainer(model, run_dir=folder, compile="traced", hooks=[stopping])
        fitted.fit((DATA[0] / 9, DATA[1] * 0), DATA, epochs=30, batch_size=163, val_batch_size=8)
        return fitted

    for stop in (14, 27):
        run(tmp_path, stop)
    assert_same(resumed := run(tmp_path), run(None))
    assert "evaluation was dropped" in resumed.plan.reason


def test_a_wrong_graph_is_dropped():
    class Wrong(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1.1 if torch.compiler.is_compiling() else 1)

    fitted = trainer(Wrong(4, 3), compile="traced")
    torch.testing.assert_close(fitted.predict(DATA[0], 4), fitted.model(DATA[0]))
    assert "prediction was dropped" in fitted.plan.reason

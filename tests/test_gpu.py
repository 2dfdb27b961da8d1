"""`make gpu` runs these. They skip without a GPU."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import Scale, against_plain, assert_same, classes, hook, mean_of_model, mlp, plain_loop, sgd, trainer
from torch import nn

import canter

pytestmark = pytest.mark.gpu
DATA = classes(70)
CLOSE = {"rtol": 2e-3, "atol": 2e-4}  # cuDNN uses TF32 by default


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(2, 16, 2, batch_first=True), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.rnn(x.view(-1, 2, 2))[0][:, -1])


def conv():
    layers = nn.Conv2d(1, 32, 3, bias=False), nn.BatchNorm2d(32), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(nn.Linear(4, 256), nn.Unflatten(1, (1, 16, 16)), *layers, nn.Linear(32 * 49, 3))


CASES = {
    "adam": lambda: (mlp(), adam, {"clip": 0.3}),
    "accumulate": lambda: (mlp(), adam, {"accumulate": 2}),
    "rmsprop": lambda: (mlp(), lambda m: torch.optim.RMSprop(m.parameters()), {}),
    "conv": lambda: (conv(), lambda m: sgd(m, 0.002, momentum=0.9), {}),
    "gru": lambda: (Recurrent(nn.GRU), sgd, {}),
    "lstm": lambda: (Recurrent(nn.LSTM), sgd, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_equal_to_the_plain_loop(case, compile):
    model, make, options = CASES[case]()
    fitted = against_plain(model, DATA, 8, make, close=CLOSE, compile=compile, **options)
    assert fitted.device.type == "cuda" and fitted.predict(DATA[0]).is_cpu


@pytest.mark.parametrize("source", ["arrays", "loader"])
def test_a_step_replays_as_one_graph_and_never_waits(source, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(1) or replay(self))
    x, y = classes(1600)
    data = canter.Batches((x, y), 8) if source == "arrays" else list(zip(x.split(8), y.split(8)))
    model = mlp(nn.Dropout())
    fitted = trainer(
        model,
        optimizer=adam(model),
        schedule=canter.schedules.OneCycle(),
        metrics={"c": canter.metrics.ConfusionMatrix()},
        compile=True,
    )
    records = fitted.iterate(data, epochs=2)
    next(records), replays.clear()
    with warnings.catch_warnings(record=True, action="always") as waits:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            next(records)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(waits) < 30, [str(wait) for wait in waits[:5]]
    assert len(replays) >= 198


def test_resuming_gives_the_same_bits(tmp_path, compile):
    def run(folder, stop=None):
        model = mlp(nn.Dropout(0.3), nn.BatchNorm1d(8))
        noisy = canter.Objective(lambda m, b: F.cross_entropy(m(b[0] + torch.randn_like(b[0])), b[1]))
        hooks = [canter.hooks.MovingAverage(0.9), hook(stop or 10**6, on_step=lambda t, e: t.stop())]
        fitted = trainer(
            model,
            noisy,
            adam(model),
            schedule=canter.schedules.WarmupCosine(3),
            hooks=hooks,
            run_dir=folder,
            compile=compile,
        )
        fitted.fit(DATA, DATA, epochs=3, batch_size=8)
        return fitted

    run(tmp_path, 5), run(tmp_path, 18)
    assert_same(run(tmp_path), run(None))


def test_each_replay_draws_a_new_mask():
    outputs, model = [], nn.Sequential(nn.Linear(4, 64), nn.Dropout())
    watch = hook(needs=["output"], on_step=lambda t, e: outputs.append(e.output))
    trainer(model, hooks=[watch], compile=True).fit(classes(48), epochs=1, batch_size=8)
    assert len({str((output == 0).tolist()) for output in outputs}) == 6


def test_changes_reach_a_replayed_step():
    class Warm(nn.Sequential):
        temperature = 1.0

        def forward(self, x):
            return super().forward(x) / self.temperature

    model = Warm(*mlp())
    against_plain(
        model,
        DATA,
        7,
        epochs=3,
        after_epoch=lambda m: setattr(m, "temperature", m.temperature * 2),
        close=CLOSE,
        compile=True,
    )


def test_a_non_finite_step_is_named(compile):
    rows = torch.ones(50)
    rows[20] = math.nan
    fitted = trainer(Scale(), mean_of_model(), compile=compile)
    with pytest.raises(canter.NonFiniteError, match="step 21"):
        fitted.fit(rows, epochs=1, batch_size=1, shuffle=False)
    assert fitted.model.w.item() == pytest.approx(-1)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision(precision, compile):
    against_plain(mlp(), DATA, 10, precision=precision, compile=compile, close={"rtol": 0.05, "atol": 0.02})


def test_many_lengths():
    model = nn.Sequential(nn.Conv1d(4, 3, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    twin, batches = (
        copy.deepcopy(model).cuda(),
        [(torch.randn(4, 4, n), torch.randint(3, (4,))) for n in (5, 9, 3, 12, 7)],
    )
    trainer(model, compile=True).fit(batches, epochs=1)
    for batch in batches:
        plain_loop(twin, sgd(twin), [column.cuda() for column in batch], 4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **CLOSE)


def test_the_time_split_changes_nothing(compile):
    one, other = trainer(compile=compile), trainer(compile=compile)
    one.fit(DATA, epochs=2, batch_size=10), other.fit(DATA, epochs=2, batch_size=10, profile=True)
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict())
    assert min(other.history[f"time/{part}"][-1] for part in ("forward", "backward", "update")) > 0

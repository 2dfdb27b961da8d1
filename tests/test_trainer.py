"""The public methods, their errors, and what they leave alone."""

import copy
import gc
import random
import signal
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Scale, against_plain, assert_same, classes, hook, mlp, python, sgd, trainer
from torch import nn
from torch.optim import lr_scheduler

import canter

DATA = classes()


def test_totals_and_a_second_fit():
    fitted, straight = trainer(), trainer()
    fitted.fit(DATA, epochs=2, batch_size=5)
    with pytest.raises(ValueError, match=r"epochs=trainer\.epoch \+ n"):
        fitted.fit(DATA, epochs=2, batch_size=5)
    fitted.fit(DATA, epochs=4, batch_size=5)
    straight.fit(DATA, epochs=4, batch_size=5)
    assert_same(fitted, straight)


def test_a_second_fit_keeps_a_rate_set_by_hand_and_takes_new_data(compile):
    fitted = trainer(compile=compile)
    fitted.fit(DATA, DATA, steps=3, batch_size=4)
    fitted.optimizer.param_groups[0]["lr"] = 0.0
    before, other = copy.deepcopy(fitted.model.state_dict()), (DATA[0][:10] * 50, DATA[1][:10])
    history = fitted.fit(other, other, steps=5, batch_size=5)
    torch.testing.assert_close(fitted.model.state_dict(), before)
    assert history["lr"] == [0.1, 0.0] and history["step"] == [3, 5]
    assert history.best["step"] == 5 and history["val/loss"][1] > history["val/loss"][0]


def test_iterate_hands_the_process_back_between_records():
    model, handler = mlp(nn.Dropout()), signal.getsignal(signal.SIGINT)
    fitted, straight = trainer(model, compile=False), trainer(mlp(nn.Dropout()))
    for record in fitted.iterate(DATA, batch_size=4):
        assert signal.getsignal(signal.SIGINT) is handler
        model.eval(), torch.rand(3)
        if record["epoch"] == 3:
            break
    straight.fit(DATA, epochs=3, batch_size=4)
    assert_same(fitted, straight)


def streams():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def test_nothing_outside_the_users_objects_changes(tmp_path, monkeypatch, capfd, compile):
    monkeypatch.chdir(tmp_path)
    model = mlp(nn.Dropout()).eval()
    fitted = trainer(model, compile=compile)

    def process():
        settings = torch.get_num_threads(), torch.get_deterministic_debug_mode(), signal.getsignal(signal.SIGTERM)
        return streams(), settings, [module.training for module in model.modules()]

    before = process()
    fitted.fit(DATA, DATA, epochs=2, batch_size=4)
    fitted.evaluate(DATA), fitted.predict(DATA[0])
    assert process() == before
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


def test_the_seed_decides_the_run():
    results = [
        trainer(mlp(nn.Dropout()), seed=seed).fit(DATA, epochs=1, batch_size=4)["train/loss"] for seed in (1, 1, 2)
    ]
    assert results[0] == results[1] != results[2]


def test_sparse_gradients_train():
    model, data = nn.Embedding(5, 3, sparse=True), (torch.arange(24) % 5, DATA[1])
    against_plain(model, data, 4, lambda m: torch.optim.SparseAdam(m.parameters()), accumulate=2)


def test_preprocess_sees_inputs_everywhere_and_learns_nothing(compile):
    norm = nn.BatchNorm1d(4)
    norm.running_mean += 3
    fitted, clean = trainer(preprocess=norm, compile=compile), trainer()
    x = (DATA[0] - 3) / (1 + norm.eps) ** 0.5
    fitted.fit(DATA, epochs=1, batch_size=6), clean.fit((x, DATA[1]), epochs=1, batch_size=6)
    torch.testing.assert_close(fitted.predict(DATA[0]), clean.predict(x))
    assert fitted.evaluate(DATA) == pytest.approx(clean.evaluate((x, DATA[1])))
    assert norm.training and norm.weight.grad is None and (norm.running_mean == 3).all()


def test_inputs_are_spread_into_the_model(compile):
    class Two(nn.Linear):
        def forward(self, a, b):
            return super().forward(a - b)

    model, (x, y) = Two(4, 3), DATA
    fitted = against_plain(model, (x, x.flip(0), y), 6, compile=compile)
    named = {"b": x.flip(0), "a": x}
    assert fitted.evaluate((named, y)) == fitted.evaluate((x, x.flip(0), y))
    torch.testing.assert_close(fitted.predict(named, 5), model(x, x.flip(0)))


def test_fit_runs_in_a_thread_and_under_no_grad():
    fitted = trainer()
    thread = threading.Thread(target=torch.no_grad()(lambda: fitted.fit(DATA, epochs=1, batch_size=6)))
    thread.start(), thread.join()
    assert fitted.step == 4


def test_memory_stays_flat():
    def live():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    counts, batches = [], [torch.ones(2)] * 1000
    noisy = canter.Objective(lambda model, x: {"loss": model(x).mean(), "extra": model(x).sum()})
    watch = hook(500, on_step=lambda t, e: counts.append(live()))
    seen = iter(range(1, 1001))
    watch.on_eval_batch = lambda t, e: next(seen) % 500 or counts.append(live())
    fitted = trainer(Scale(), noisy, hooks=[watch], compile=False)
    fitted.fit(batches, batches, epochs=1)
    assert len(counts) == 4 and counts[1] <= counts[0] and counts[3] <= counts[2]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"optimizer": sgd(mlp())}, "another model"),
        ({"optimizer": torch.optim.Adam}, "must be an instance"),
        ({"loss": nn.MSELoss}, "loss must be"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "must be a scalar"),
        ({"loss": canter.Objective(lambda m, b: {"cost": 1})}, 'no "loss"'),
        ({"loss": canter.Objective(lambda m, b: m(b[0]).sum().detach())}, "trainable parameter"),
        ({"loss": F.mse_loss}, "element by element"),
        ({"metrics": {"a": canter.metrics.Accuracy}}, "metrics\\['a'\\]"),
        ({"metrics": [canter.metrics.Accuracy()]}, "dict by name"),
        ({"hooks": [print]}, "canter.Hook"),
        ({"accumulate": 0}, "accumulate"),
        ({"clip": -1}, "clip"),
        ({"precision": "half"}, "'bf16'"),
        ({"compile": "yes"}, "'auto'"),
        ({"device": "gpu"}, "device"),
        ({"device": "cuda"}, "not available"),
    ],
)
def test_a_mistake_is_named(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        trainer(**options).fit(DATA, epochs=1, batch_size=4)


def test_a_bare_scheduler_is_ambiguous():
    optimizer = sgd(model := mlp())
    with pytest.raises(ValueError, match=r"per_step.*per_epoch"):
        trainer(model, optimizer=optimizer, schedule=lr_scheduler.StepLR(optimizer, 1))


def test_without_an_optimizer_it_evaluates_but_does_not_fit():
    tester = canter.Trainer(model := mlp(), F.cross_entropy, metrics={"accuracy": canter.metrics.Accuracy()})
    figures, output = tester.evaluate(DATA, 5), model(DATA[0])
    accuracy = (output.argmax(1) == DATA[1]).double().mean().item()
    assert figures == pytest.approx({"loss": F.cross_entropy(output, DATA[1]).item(), "accuracy": accuracy})
    assert figures.seconds_per_sample > 0
    with pytest.raises(ValueError, match="needs an optimizer"):
        tester.fit(DATA, epochs=1, batch_size=4)


def test_importing_is_light():
    heavy = "{'torch._dynamo', 'matplotlib', 'rich', 'typer', 'pandas', 'filelock'}"
    code = f"import sys, torch, canter; canter.Trainer; print({heavy} & set(sys.modules), torch.cuda.is_initialized())"
    assert python("-c", code).stdout.strip() == "set() False"


def test_a_lazy_model_can_be_averaged():
    fitted = trainer(nn.LazyLinear(3), hooks=[average := canter.hooks.MovingAverage()])
    fitted.fit(DATA, DATA, epochs=1, batch_size=8)
    assert average.average["weight"].shape == (3, 4)


def test_another_validation_stream_resets_the_best():
    fitted = trainer()
    fitted.fit(DATA, lambda: [DATA], epochs=1, batch_size=8)
    assert fitted.fit(DATA, lambda: [(DATA[0] * 99, DATA[1])], epochs=2, batch_size=8).best["epoch"] == 2


@pytest.mark.parametrize("home", ["", "hooks", "metrics", "optim"])
def test_every_public_name_is_there(home):
    module = getattr(canter, home) if home else canter
    assert all(getattr(module, name) for name in module.__all__)

"""A run that stops anywhere ends with the same bits."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, load_model
from support import ROOT, Scale, assert_same, classes, contents, figures, hook, mean_of_model, mlp, sgd, trainer
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

import canter
from canter import hooks, metrics, schedules
from canter.runs import saves
from canter.runs.folder import find_save

X, Y = DATA = classes(20)


class Crash(Exception):
    pass


def crash_at(step):
    def crash(trainer, event):
        if trainer.step == step + 1:
            raise Crash

    return hook(on_step=crash)


def stop_at(step):
    return hook(on_step=lambda t, e: t.step == step and t.stop())


class Noisy(Dataset):
    def __init__(self):
        self.fetched = set()

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.fetched.add(index)
        return X[index] + torch.tensor(np.random.randn(4)).float() * torch.rand(()), Y[index]


class Shuffling(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in torch.randperm(20).tolist())


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(
        torch.utils.data.TensorDataset(X, Y), 2, shuffle=True, generator=torch.Generator().manual_seed(1)
    )


class Counting(IterableDataset):
    """It knows its place, and must not be replayed."""

    at, served = 0, 0

    def __iter__(self):
        while self.at < 20:
            self.at, self.served = self.at + 1, self.served + 1
            yield Noisy()[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def stateful_stream():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Counting(), 2)


SOURCES = {
    "stateful stream": stateful_stream,
    "arrays": lambda: canter.Batches(DATA, 2),
    "dataset": lambda: canter.Batches(Noisy(), 2),
    "workers": lambda: canter.Batches(Noisy(), 2, workers=2),
    "loader": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "loader with a generator": lambda: DataLoader(Noisy(), 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "stream": lambda: DataLoader(Shuffling(), 2),
    "function": lambda: lambda: iter(DataLoader(Noisy(), 2, shuffle=True)),
    "list": lambda: list(zip(X.split(2), Y.split(2))),
    "stateful": stateful,
}


def full(folder, source="arrays", more=(), seed=0, arguments=None, **options):
    model = mlp(nn.Dropout(0.3), nn.BatchNorm1d(8), seed=seed)
    options = {
        "metrics": {"c": metrics.ConfusionMatrix()},
        "schedule": schedules.WarmupCosine(3),
        "compile": False,
    } | options
    every = [hooks.MovingAverage(0.8), *more]
    fitted = trainer(
        model, optimizer=torch.optim.Adam(model.parameters(), 0.05), hooks=every, run_dir=folder, **options
    )
    if source in ("stream", "function", "stateful stream"):
        arguments = {"steps": 31, "epochs": None} | (arguments or {})
    fitted.fit(SOURCES[source](), DATA, **{"epochs": 3} | (arguments or {}))
    return fitted


def assert_resumed(resumed, straight, folder):
    assert_same(resumed, straight)
    lines = [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]
    assert lines == resumed.history.records
    assert resumed.history.best["step"] == straight.history.best["step"]
    straight.load_best()
    torch.testing.assert_close(load_file(folder / "best.safetensors"), straight.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("source", SOURCES)
def test_stopping_at_every_step(source, tmp_path):
    for step in range(1, 30):
        assert full(tmp_path, source, [stop_at(step)], seed=step - 1).step == step
    assert_resumed(full(tmp_path, source, seed=99), full(None, source), tmp_path)


@pytest.mark.parametrize("source", ["arrays", "workers", "loader"])
def test_stopping_a_compiled_run(source, tmp_path):
    for step in (1, 4, 10, 11, 25):
        full(tmp_path, source, [stop_at(step)], compile=True)
    assert_resumed(full(tmp_path, source, compile=True), full(None, source, compile=True), tmp_path)


@given(
    stops=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    every=st.integers(1, 4),
    accumulate=st.integers(1, 3),
    validate_every=st.sampled_from([None, 3, 4]),
    source=st.sampled_from(sorted(set(SOURCES) - {"workers"})),
)
@settings(max_examples=25)
def test_crashing_anywhere(tmp_path_factory, stops, every, accumulate, validate_every, source):
    folder = tmp_path_factory.mktemp("run")
    options = {"accumulate": accumulate, "arguments": {"validate_every": validate_every}}
    for step in sorted(stops):
        with pytest.raises(Crash):
            full(canter.Run(folder, every=every), source, [crash_at(step)], **options)
    assert_resumed(full(folder, source, **options), full(None, source, **options), folder)


def test_varying_lengths_resume_on_the_same_graphs(tmp_path):
    batches = [torch.randn(3, length) for length in (4, 7, 2, 9, 4)]

    def run(folder, *more):
        fitted = trainer(Scale(), mean_of_model(), run_dir=folder, hooks=more, compile=True)
        fitted.fit(batches, epochs=2)
        return fitted

    run(tmp_path, stop_at(3))
    assert run(tmp_path).plan.memory == run(None).plan.memory


def test_no_consumed_row_is_fetched(tmp_path):
    trainer(run_dir=tmp_path).fit(first := Noisy(), steps=9, batch_size=2)
    trainer(run_dir=tmp_path).fit(second := Noisy(), epochs=1, batch_size=2)
    assert len(second.fetched) == 2 and not first.fetched & second.fetched


def test_a_stream_with_a_state_is_not_replayed(tmp_path):
    for steps in (7, 9):
        trainer(run_dir=tmp_path).fit(loader := stateful_stream(), steps=steps)
    assert loader.dataset.served == 4


def test_a_replay_is_announced(tmp_path, caplog):
    caplog.set_level(logging.INFO, "canter")
    for steps in (3, 5):
        trainer(run_dir=tmp_path).fit(SOURCES["stream"](), steps=steps)
    assert "first 3 batches are replayed" in caplog.text


SCHEDULES = {
    "steps": lambda o: canter.per_epoch(lr_scheduler.MultiStepLR(o, [4])),
    "lambda": lambda o: canter.per_epoch(lr_scheduler.LambdaLR(o, lambda e: np.float64(0.1 if e >= 4 else 1))),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=2),
    "chained": lambda o: canter.per_epoch(
        lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(o, 4), lr_scheduler.ExponentialLR(o, 1)])
    ),
    "sequential": lambda o: canter.per_epoch(
        lr_scheduler.SequentialLR(o, [lr_scheduler.ConstantLR(o, 1), lr_scheduler.ConstantLR(o, 0.1)], [4])
    ),
    "table": lambda o: schedules.Table({5: 0.1}, by="epoch"),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_resume(name, tmp_path, compile):
    for epochs in (2, 6):
        optimizer = sgd(model := Scale(), 1.0)
        fitted = trainer(
            model, mean_of_model(), optimizer, schedule=SCHEDULES[name](optimizer), run_dir=tmp_path, compile=compile
        )
        history = fitted.fit(torch.zeros(2), torch.zeros(2), epochs=epochs, batch_size=1)
    assert history["lr"] == pytest.approx([1, 1, 1, 1, 0.1, 0.1])


OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind.__name__ not in ("Optimizer", "SparseAdam")
]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_torch_optimizer_resumes(kind, tmp_path):
    def run(folder, epochs):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4, False), nn.Linear(4, 4, False), nn.Linear(4, 3, False)).double()
        model[1].weight = model[0].weight
        fitted = trainer(model, optimizer=kind(model.parameters(), lr=0.01), run_dir=folder)
        fitted.fit(DATA, DATA, epochs=epochs, batch_size=10)
        return fitted

    run(tmp_path, 1)
    assert_same(resumed := run(tmp_path, 3), run(None, 3))
    load_model(resumed.model, tmp_path / "best.safetensors")


def scripted(folder, losses, more=(), **arguments):
    """The validation loss follows a script, and the weight counts the epochs."""
    model = Scale(0.0)
    objective = canter.Objective(lambda m, x: -m(x).mean(), lambda m, x: torch.tensor(losses[int(m.w) - 1]))
    fitted = trainer(model, objective, sgd(model, 1), hooks=more, run_dir=folder)
    fitted.fit(torch.ones(1), torch.ones(1), **{"epochs": len(losses), "batch_size": 1} | arguments)
    return fitted


def test_early_stopping_remembers(tmp_path):
    losses = [1, 0.9, 0.95, 0.96, 0.97, 0.5]
    scripted(tmp_path, losses, [hooks.EarlyStop(patience=3), stop_at(4)])
    for _ in range(2):
        fitted = scripted(tmp_path, losses, [hooks.EarlyStop(patience=3)])
        assert fitted.step == fitted.model.w == len(fitted.history["val/loss"]) == 5
    fitted.fit(torch.ones(1), torch.ones(2), epochs=6, batch_size=1)  # new validation data, new patience
    assert fitted.step == 6


def test_the_best_file_outlasts_a_resume(tmp_path):
    scripted(tmp_path, [0.2])
    before = (tmp_path / "best.safetensors").read_bytes()
    scripted(tmp_path, [0.2, 0.7])
    assert (tmp_path / "best.safetensors").read_bytes() == before


@pytest.mark.parametrize(("mode", "epoch"), [(None, 2), ("max", 1)])
def test_load_best_needs_no_folder(mode, epoch):
    fitted = scripted(None, [0.5, 0.2, 0.4], best_mode=mode)
    fitted.load_best()
    assert fitted.model.w == fitted.history.best["epoch"] == epoch


def test_what_a_hook_changes_on_the_model_is_saved(tmp_path, compile):
    class Warm(nn.Sequential):
        def forward(self, x):
            return super().forward(x) / self.temperature

    def steer(trainer, event):
        trainer.model.temperature *= 0.9
        trainer.model[0].requires_grad_()
        trainer.model[1].eval()

    def run(folder, epochs):
        model = Warm(*mlp(nn.Dropout()))
        model.temperature = 1.0
        model[0].requires_grad_(False)
        fitted = trainer(
            model, optimizer=sgd(model, momentum=0.9), hooks=[hook(on_epoch=steer)], run_dir=folder, compile=compile
        )
        fitted.fit(DATA, epochs=epochs, batch_size=5)
        return fitted

    run(tmp_path, 1), run(tmp_path, 2)
    assert_same(run(tmp_path, 4), run(None, 4))


def test_outside_metrics_resume_in_mid_epoch(tmp_path):
    import torchmetrics

    def options():
        return {
            "metrics": {
                "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
                "auc": torchmetrics.AUROC("multiclass", num_classes=3) ** 2,
                "both": torchmetrics.MetricCollection(
                    [
                        kind("multiclass", num_classes=3, average="macro")
                        for kind in (torchmetrics.Precision, torchmetrics.Recall)
                    ]
                ),
            }
        }

    full(tmp_path, more=[stop_at(13)], **options())
    assert_same(full(tmp_path, **options()), full(None, **options()))


def simple(folder, lr=0.1, model=None, data=DATA, size=4, epochs=2, **options):
    model = model or mlp()
    fitted = trainer(model, optimizer=sgd(model, lr, momentum=0.9), run_dir=folder, **options)
    fitted.fit(data, DATA, epochs=epochs, batch_size=size)
    return fitted


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lr": 0.2}, "lr: 0.1 in the run, 0.2 now"),
        ({"size": 5}, "batch_size: 4 in the run, 5 now"),
        ({"model": mlp(nn.ReLU())}, "model.1: Tanh"),
        ({"data": (X, Y.roll(1))}, "data: "),
        ({"seed": 1}, "seed"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, "loss"),
    ],
)
def test_another_job_is_refused(change, words, tmp_path):
    simple(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(canter.RunError, match=rf"(?s){words}.*new run_dir.*load_weights.*accept_changes"):
        simple(tmp_path, epochs=3, **change)
    assert contents(tmp_path) == before


def test_an_accepted_change_takes_effect_and_is_recorded(tmp_path):
    simple(tmp_path)
    simple(canter.Run(tmp_path, accept_changes=True), lr=0.05, size=5, epochs=3)
    history = simple(tmp_path, lr=0.05, size=5, epochs=4).history
    assert history["lr"] == [0.1, 0.1, 0.05, 0.05] and history["step"] == [5, 10, 14, 18]


def test_a_finished_run_says_so_and_is_left_alone(tmp_path, capsys):
    first, before = simple(tmp_path), contents(tmp_path)
    assert_same(simple(tmp_path, progress=True), first)
    assert "already finished" in capsys.readouterr().out and contents(tmp_path) == before


def test_a_moved_folder_extends(tmp_path):
    simple(tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / "b; $(x) é")
    assert_same(simple(tmp_path / "b; $(x) é", epochs=4), simple(None, epochs=4))


@pytest.mark.parametrize("step", [3, 10, 11, 14])
@pytest.mark.parametrize("new_data", [False, True])
def test_a_script_with_two_fits_resumes_in_either(step, new_data, tmp_path):
    def script(folder, *more):
        fitted = trainer(run_dir=folder and canter.Run(folder, every=1), hooks=more)
        fitted.fit(DATA, DATA, epochs=2, batch_size=4)
        fitted.optimizer.param_groups[0]["lr"] *= 0.1
        fitted.fit((X * 2, Y) if new_data else DATA, DATA, epochs=4, batch_size=4)
        return fitted

    with pytest.raises(Crash):
        script(tmp_path, crash_at(step))
    for _ in range(2):
        assert_same(script(tmp_path), script(None))


@pytest.mark.parametrize("step", [5, 7])
def test_the_callers_code_between_epochs_is_not_lost(step, tmp_path):
    def script(folder, *more):
        fitted = trainer(run_dir=folder, hooks=more)
        for _ in fitted.iterate(DATA, epochs=3, batch_size=4):
            fitted.optimizer.param_groups[0]["lr"] *= 0.5
        return fitted

    with pytest.raises(Crash):
        script(tmp_path, crash_at(step))
    assert_same(script(tmp_path), script(None))


def test_save_and_load_by_hand(tmp_path):
    first = trainer(hooks=[stop_at(7)])
    first.fit(DATA, DATA, epochs=3, batch_size=4)
    first.save(tmp_path / "mine"), first.save(tmp_path / "mine")
    second, straight = trainer(mlp(seed=5)), trainer()
    second.load(tmp_path / "mine")
    assert second.step == 7 and [path.name for path in tmp_path.iterdir()] == ["mine"]
    for each in (second, straight):
        each.fit(DATA, DATA, epochs=3, batch_size=4)
    assert_same(second, straight)


def test_starting_from_weights_at_a_given_step(tmp_path):
    source = simple(tmp_path)
    fitted = trainer(mlp(seed=3), schedule=schedules.Table({1: 1.0, 50: 0.0}))
    fitted.load_weights(tmp_path, epoch=7, step=100)
    history = fitted.fit(DATA, epochs=8, batch_size=4)
    assert (history["epoch"], history["step"], history["lr"]) == ([8], [105], [0.0])
    torch.testing.assert_close(fitted.model.state_dict(), source.model.state_dict())
    with pytest.raises(canter.RunError, match="do not fit"):
        trainer(mlp(nn.Linear(8, 8))).load_weights(tmp_path / "best.safetensors")


@pytest.mark.parametrize("part", ["all", "child"])
def test_a_compiled_model_saves_plain_keys(part, tmp_path):
    model = mlp()
    if part == "child":
        model[0] = torch.compile(model[0], backend="eager")
    simple(tmp_path, model=torch.compile(model, backend="eager") if part == "all" else model)
    assert load_file(tmp_path / "best.safetensors").keys() == mlp().state_dict().keys()
    assert simple(tmp_path, epochs=3).step == 15


@pytest.mark.parametrize(("keep", "steps"), [(2, [9, 10]), (None, [3, 5, 6, 9, 10]), (1, [10])])
def test_which_saves_are_kept(keep, steps, tmp_path):
    simple(canter.Run(tmp_path, every=3, keep=keep))
    kept = [int(path.name.split("-")[1][4:]) for path in sorted((tmp_path / "saves").iterdir())]
    assert [step for step in kept if step != 5] == [
        step for step in steps if step != 5
    ]  # the epoch's save may be thinned


def test_tiny_epochs_are_thinned_and_long_ones_saved_by_the_clock(tmp_path):
    simple(canter.Run(tmp_path / "a", keep=None), epochs=300, size=20)
    assert len(list(tmp_path.glob("a/saves/*"))) < 100
    simple(canter.Run(tmp_path / "b", keep=None, minutes=1e-9), epochs=1, size=1)
    assert len(list(tmp_path.glob("b/saves/*"))) > 2


def format_one(folder, epochs):
    """The job behind tests/runs/format-1, which was stopped at step 7. Keep it as it is."""
    x = torch.arange(80.0).view(20, 4).sin()
    data = (x * 64).round() / 64, torch.arange(20) % 3
    model = mlp(nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
    fitted = trainer(
        model,
        F.cross_entropy,
        optimizer,
        schedule=canter.per_epoch(lr_scheduler.MultiStepLR(optimizer, [2])),
        metrics={"confusion": metrics.ConfusionMatrix()},
        hooks=[hooks.MovingAverage(0.5), hooks.EarlyStop()],
        run_dir=folder,
    )
    fitted.fit(data, data, batch_size=4, **({"epochs": epochs} if epochs else {"steps": 7}))
    return fitted


def test_a_format_1_run_opens_whole_and_goes_on(tmp_path):
    shutil.copytree(ROOT / "tests/runs/format-1", tmp_path / "run")
    resumed, straight = format_one(tmp_path / "run", 3), format_one(None, 3)
    torch.testing.assert_close(figures(resumed.history), figures(straight.history), rtol=1e-3, atol=1e-3)
    assert resumed.history["lr"] == pytest.approx([0.01, 0.01, 0.001])


@pytest.mark.parametrize("between", [False, True])
def test_relative_totals_and_a_kill_between_two_fits(between, tmp_path):
    def script(folder, dies=False):
        fitted = trainer(run_dir=folder)
        fitted.fit(DATA, DATA, steps=3, batch_size=4)
        if not dies:
            fitted.fit(DATA, DATA, steps=fitted.step + 9, batch_size=4)
        return fitted

    script(tmp_path, between)
    for _ in range(2):
        assert_same(script(tmp_path), script(None))


def test_changed_class_weights_are_another_job(tmp_path):
    simple(tmp_path, loss=nn.CrossEntropyLoss(torch.ones(3)))
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 1, 50]))
    with pytest.raises(canter.RunError, match="50"):
        simple(tmp_path, loss=loss, epochs=3)
    simple(canter.Run(tmp_path, accept_changes=True), loss=loss, epochs=3)
    assert loss.weight[2] == 50


@pytest.mark.cpu_only
def test_buffers_that_grow_or_start_empty_and_tensors_in_attributes(tmp_path):
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(1))
            self.register_buffer("first", None, persistent=False)
            self.loose = torch.zeros(8)

        def forward(self, x):
            self.seen = torch.cat([self.seen, x.detach().mean()[None]])
            self.first = x.detach().mean(0) if self.first is None else self.first
            self.loose = 0.9 * self.loose + x.detach().mean(0)
            return x + self.seen.mean() + self.first + self.loose

    simple(tmp_path, model=mlp(Remembers()))
    assert_same(*(simple(folder, model=mlp(Remembers()), epochs=3) for folder in (tmp_path, None)))


def keys(value, depth):
    if not isinstance(value, dict) or not depth:
        return None
    return {key: keys(item, depth - 1) for key, item in value.items()}


def test_a_save_has_the_keys_of_the_stored_format(tmp_path):
    """Otherwise the format has changed, and needs a new number and a migration."""
    trainer(preprocess=torch.nn.Identity(), run_dir=tmp_path).fit(classes(), classes(), steps=4, batch_size=8)
    now, stored = (saves.read(find_save(folder)) for folder in (tmp_path, ROOT / "tests/runs/format-4"))
    for part in ("progress", "best", "job", "scaler", "model", "modes", "optimizer:loss"):
        assert keys(now[part], 1) == keys(stored[part], 1)
    assert keys(now["progress"]["window"], 1) == keys(stored["progress"]["window"], 1)
    for part in ("plan", "tally", "data"):
        assert keys(now["processes"][0][part], 1) == keys(stored["processes"][0][part], 1)
    assert {name for name in now if ":" not in name} == {name for name in stored if ":" not in name}

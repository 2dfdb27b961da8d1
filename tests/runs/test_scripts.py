"""Each fit trains, and a rerun repeats the script."""

import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, Scale, assert_same, classes, figures, hook, mean_of_model, mlp, sgd, trainer
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import canter
from canter import hooks, schedules
from canter.runs import saves

DATA, OTHER = classes(20), classes(12, seed=2)


class Counter(canter.Hook):
    def __init__(self):
        self.steps = []

    def on_step(self, trainer, event):
        self.steps.append(event.step)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps[:] = state["steps"]


def test_hooks_that_folds_share_start_afresh_with_each():
    def make():
        return [hooks.EarlyStop(patience=2), hooks.MovingAverage(0.6), Counter()]

    shared = make()
    for seed in range(3):
        one, other = trainer(hooks=shared), trainer(hooks=make())
        for each in (one, other):
            each.fit(classes(seed=seed), OTHER, epochs=30, batch_size=8)
        assert_same(one, other)
        assert 2 < one.epoch < 30 and shared[2].steps == list(range(1, one.step + 1))


def test_trainers_that_take_turns_each_keep_their_state_of_a_hook():
    counter = Counter()
    one, other = trainer(hooks=[counter]), trainer(hooks=[counter])
    for each, steps in ((one, 2), (other, 1), (one, 3)):
        each.fit(DATA, steps=steps, batch_size=4)
    assert counter.steps == [1, 2, 3]


def test_a_fit_after_an_early_stop_trains(tmp_path):
    def script(folder):
        model = mlp()
        model[0].requires_grad_(False)
        fitted = trainer(model, hooks=[hooks.EarlyStop(patience=2)], run_dir=folder)
        fitted.fit(DATA, OTHER, epochs=99, batch_size=4)
        first = fitted.step
        model.requires_grad_()
        fitted.fit(DATA, OTHER, epochs=99, batch_size=4)
        assert first + 10 <= fitted.step < 400
        return fitted

    for _ in range(2):
        assert_same(script(tmp_path), script(None))


@pytest.mark.parametrize("schedule", [schedules.WarmupCosine(0.1), schedules.OneCycle()])
def test_a_new_trainers_schedule_starts_from_the_optimizers_own_rate(schedule):
    optimizer = sgd(model := mlp())
    first, second = (
        trainer(model, optimizer=optimizer, schedule=schedule).fit(DATA, epochs=4, batch_size=4) for _ in "ab"
    )
    assert first["lr"] == second["lr"]


@pytest.mark.parametrize("then", [None, "cosine"])
@pytest.mark.parametrize("first", ["ours", "cosine"])
def test_a_rate_that_a_schedule_left_at_zero_is_an_error(first, then):
    optimizer = sgd(model := mlp())
    kinds = {None: lambda: None, "ours": schedules.WarmupCosine}
    kinds["cosine"] = lambda: canter.per_step(lr_scheduler.CosineAnnealingLR(optimizer, 5))
    trainer(model, optimizer=optimizer, schedule=kinds[first]()).fit(DATA, epochs=1, batch_size=4)
    with pytest.raises(ValueError, match="rate at 0"):
        trainer(model, optimizer=optimizer, schedule=kinds[then]()).fit(DATA, epochs=1, batch_size=4)


def test_short_fits_on_changing_data_draw_new_rows():
    seen, rows, draws = set(), torch.arange(1000.0), set()
    fitted = trainer(
        Scale(), mean_of_model(), hooks=[hook(needs=["batch"], on_step=lambda t, e: seen.update(e.batch.tolist()))]
    )
    for at in range(100):
        rows[at] += 1000
        fitted.fit(rows, steps=fitted.step + 5, batch_size=16)
    assert len({row % 1000 for row in seen}) > 990

    def fresh():
        while True:
            draws.add((batch := torch.rand(1)).item())
            yield batch

    for _ in range(10):
        fitted.fit(fresh(), steps=fitted.step + 5)
    assert len(draws) == 50


def two_stages(folder, rate=0.05, epochs=2):
    fitted = trainer(run_dir=folder)
    fitted.fit(DATA, DATA, epochs=epochs, batch_size=4)
    between = fitted.evaluate(DATA), figures(fitted.history), fitted.predict(DATA[0]).tolist()
    fitted.optimizer.param_groups[0]["lr"] = rate
    fitted.fit(OTHER, DATA, epochs=fitted.epoch + 2, batch_size=4)
    return between, figures(fitted.history)


def test_the_code_between_fits_sees_what_it_saw_and_may_not_change(tmp_path):
    assert two_stages(tmp_path) == two_stages(tmp_path) == two_stages(None)
    with pytest.raises(canter.RunError, match=r"(?s)fit number 2.*lr: 0\.05 in the run, 0\.001 now"):
        two_stages(tmp_path, rate=0.001)
    with pytest.raises(canter.RunError, match=r"(?s)fit number 1.*epochs: 2 in the run, 1 now"):
        two_stages(tmp_path, epochs=1)


def test_a_script_may_leave_out_the_fits_that_are_done(tmp_path):
    first, straight = trainer(run_dir=tmp_path), trainer()
    for epochs in (1, 2, 3):
        first.fit(DATA, epochs=epochs, batch_size=4)
    (second := trainer(run_dir=tmp_path)).fit(DATA, epochs=5, batch_size=4)
    straight.fit(DATA, epochs=5, batch_size=4)
    assert_same(second, straight)


def many_fits(folder, count, reads=()):
    fitted = trainer(run_dir=folder)
    for at in range(1, count + 1):
        fitted.optimizer.param_groups[0]["lr"] *= 0.9
        assert len(fitted.fit(DATA, DATA, epochs=at, batch_size=20).records) == fitted.epoch == at
        if at in reads:
            assert fitted.evaluate(DATA, 20)["loss"] == fitted.history["val/loss"][-1]
    return fitted


def test_a_rerun_of_many_fits_keeps_few_saves_and_reads_each_once(tmp_path, monkeypatch):
    many_fits(tmp_path, 30)
    reads, read = [], saves.read
    monkeypatch.setattr(saves, "read", lambda *args, **kwargs: reads.append(1) or read(*args, **kwargs))
    assert_same(many_fits(tmp_path, 31, reads=(1, 2, 27, 28, 29, 30)), many_fits(None, 31))
    assert len(reads) == 6 and len(list(tmp_path.glob("saves/*"))) <= 7
    with pytest.raises(canter.RunError, match=r"fit number 9.*no longer kept"):
        many_fits(tmp_path, 31, reads=(9,))


class Crash(Exception):
    pass


def unfreeze(fitted, seen):
    if len(fitted.optimizer.param_groups) == 1:
        fitted.model[0].requires_grad_()
        fitted.optimizer.add_param_group({"params": fitted.model[0].parameters(), "lr": 0.01})


def best(fitted, seen):
    if fitted.history.best is not None:
        fitted.load_best()


EDITS = {
    "evaluate": lambda t, seen: seen.append(t.evaluate(OTHER)),
    "predict": lambda t, seen: seen.append(t.predict(OTHER[0]).tolist()),
    "look": lambda t, seen: seen.append((t.step, t.epoch, figures(t.history))),
    "halve the rate": lambda t, seen: t.optimizer.param_groups[0].update(lr=t.optimizer.param_groups[0]["lr"] / 2),
    "shrink a weight": lambda t, seen: t.model[-1].weight.data.mul_(0.5),
    "stop dropout": lambda t, seen: t.model[2].eval(),
    "eval mode": lambda t, seen: t.model.eval(),
    "unfreeze": unfreeze,
    "load the best": best,
}
FITS = st.fixed_dictionaries({
    "data": st.sampled_from([DATA, OTHER]), "val": st.sampled_from([None, OTHER]),
    "batch_size": st.sampled_from([4, 5]), "total": st.sampled_from(["epochs", "steps", "break"]),
    "more": st.integers(1, 3), "edits": st.lists(st.sampled_from(sorted(EDITS)), max_size=3),
})  # fmt: skip


def run_script(fits, folder, crash_at=None):
    def crash(t, e):
        if t.step == crash_at:
            raise Crash

    model, seen = mlp(nn.BatchNorm1d(8), nn.Dropout(0.2)), []
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[1:].parameters(), 0.05)
    fitted = trainer(model, optimizer=optimizer, run_dir=folder, hooks=[hooks.MovingAverage(0.7), hook(on_step=crash)])
    for fit in fits:
        given = fit["data"], fit["val"]
        if fit["total"] == "break":
            last = fitted.epoch + fit["more"]
            for record in fitted.iterate(*given, batch_size=fit["batch_size"]):
                optimizer.param_groups[0]["lr"] *= 0.9
                if record["epoch"] >= last:
                    break
        else:
            done = fitted.epoch if fit["total"] == "epochs" else fitted.step
            fitted.fit(*given, batch_size=fit["batch_size"], **{fit["total"]: done + fit["more"]})
        for edit in fit["edits"]:
            EDITS[edit](fitted, seen)
    return fitted, seen


@settings(max_examples=30)
@given(st.lists(FITS, min_size=1, max_size=4), st.lists(st.integers(1, 25), max_size=3), st.sampled_from([None, 1, 3]))
def test_any_script_stopped_anywhere_ends_as_the_unbroken_one(tmp_path_factory, fits, crashes, every):
    folder = canter.Run(tmp_path_factory.mktemp("run"), every=every)
    straight, expected = run_script(fits, None)
    for step in [*sorted(crashes), None, None]:
        try:
            fitted, seen = run_script(fits, folder, step)
        except Crash:
            continue
        assert_same(fitted, straight)
        assert seen == expected


def test_the_trainers_arguments_cannot_be_assigned():
    fitted = trainer()
    for name in ("optimizer", "model", "hooks"):
        with pytest.raises(AttributeError, match="new Trainer"):
            setattr(fitted, name, None)


def test_a_run_folders_save_goes_on_in_a_trainer_with_no_folder(tmp_path):
    data = torch.randn(20_000, 16), torch.randn(20_000, 1)
    trainer(nn.Linear(16, 1), F.mse_loss, run_dir=tmp_path).fit(data, steps=7, batch_size=1000)
    (second := trainer(nn.Linear(16, 1), F.mse_loss)).load(tmp_path)
    assert second.fit(data, epochs=1, batch_size=1000)["step"] == [20]


def test_a_loader_that_goes_on_in_mid_epoch_leaves_the_users_streams():
    fitted, loader = trainer(), DataLoader(TensorDataset(*DATA), 4, shuffle=True)
    fitted.fit(loader, steps=3)
    before = torch.get_rng_state()
    fitted.fit(loader, steps=6)
    assert torch.get_rng_state().equal(before)


def format_two(folder, epochs):
    """The script behind tests/runs/format-2 to -4, whose second fit was stopped at step 12. Keep it so."""
    x = torch.arange(80.0).view(20, 4).sin()
    data, model = ((x * 64).round() / 64, torch.arange(20) % 3), mlp(nn.BatchNorm1d(8))
    model[0].requires_grad_(False)
    fitted = trainer(
        model,
        optimizer=torch.optim.Adam(model[1:].parameters(), 0.01, eps=1e-3),
        preprocess=nn.BatchNorm1d(4),
        metrics={"confusion": canter.metrics.ConfusionMatrix(), "spread": lambda output, target: output.std()},
        hooks=[hooks.MovingAverage(0.9), hooks.EarlyStop()],
        run_dir=folder,
    )
    fitted.fit(data, data, epochs=2, batch_size=4)
    between = fitted.evaluate(data)
    unfreeze(fitted, None)
    fitted.fit(data, data, batch_size=4, **({"epochs": epochs} if epochs else {"steps": 12}))
    fitted.load_best()
    return between, figures(fitted.history), copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_stored_run_opens_whole_and_goes_on(version, tmp_path):
    shutil.copytree(ROOT / f"tests/runs/format-{version}", tmp_path / "run")
    torch.testing.assert_close(format_two(tmp_path / "run", 4), format_two(None, 4), rtol=1e-3, atol=1e-3)


def test_a_sampler_that_keeps_its_last_draw_is_the_same_data_in_a_rerun(tmp_path):
    class Undersampler(torch.utils.data.Sampler):
        def __len__(self):
            return 16

        def __iter__(self):
            self.drawn = torch.randperm(24)[:16].tolist()
            return iter(self.drawn)

    def script():
        fitted = trainer(run_dir=tmp_path)
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*classes()), 8, sampler=Undersampler())
        fitted.fit(loader, epochs=1)
        fitted.fit(loader, epochs=2)
        return fitted

    assert_same(script(), script())

"""`fit(optimizer=, schedule=)`, lists of optimizers, and schedules that are functions."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TIER, Killed, assert_same, classes, dies_at, hook, mlp, plain_loop, sgd, trainer
from torch import nn
from torch.optim import Adam, lr_scheduler

import canter
from canter import hooks, schedules

DATA, VAL = classes(24), classes(12, seed=2)
UNSHUFFLED = {"batch_size": 8, "shuffle": False}


def test_each_stage_has_a_cycle_of_its_own(compile):
    model = mlp()
    twin = copy.deepcopy(model)
    model[0].requires_grad_(False)
    fitted = canter.Trainer(model, nn.functional.cross_entropy, compile=compile, progress=False)
    fitted.fit(DATA, epochs=2, optimizer=Adam(model[2].parameters(), 0.1), schedule=schedules.OneCycle(), **UNSHUFFLED)
    second = sgd(model.requires_grad_(True), 0.2, momentum=0.9)
    fitted.fit(DATA, epochs=6, optimizer=second, schedule=schedules.OneCycle(), **UNSHUFFLED)
    for optimizer, rate, epochs in ((Adam(twin[2].parameters()), 0.1, 2), (sgd(twin, momentum=0.9), 0.2, 4)):
        cycle = lr_scheduler.OneCycleLR(optimizer, rate, 3 * epochs, cycle_momentum=False)
        plain_loop(twin, optimizer, DATA, 8, epochs, after_step=lambda _, cycle=cycle: cycle.step())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert fitted.optimizer is second and fitted.plan.tier == TIER[compile]


def rates_of(fits, **options):
    seen = []
    fitted = trainer(hooks=[hook(on_step=lambda t, e: seen.append(round(e.lr, 6)))], **options)
    for more in fits:
        fitted.fit(DATA, batch_size=8, **more(fitted) if callable(more) else more)
    return seen


def test_a_schedule_alone_starts_from_the_optimizers_own_rate():
    fits = [{"steps": 2}, {"steps": 6, "schedule": schedules.WarmupLinear()}]
    assert rates_of(fits, schedule=schedules.WarmupLinear()) == [0.1, 0.05, 0.1, 0.075, 0.05, 0.025]


def test_an_optimizer_alone_has_no_schedule_and_stays_in_use():
    fits = [{"steps": 2}, lambda t: {"steps": 4, "optimizer": sgd(t.model, 0.3)}, {"steps": 5}]
    assert rates_of(fits, schedule=schedules.WarmupLinear()) == [0.1, 0.05, 0.3, 0.3, 0.3]


def test_a_function_gives_the_rate_from_the_stages_own_step(compile):
    fits = [{"steps": 3}, {"steps": 5, "schedule": [0.7, 0.6].__getitem__}]
    assert rates_of(fits, schedule=lambda step: 1 / (step + 1), compile=compile) == [1, 0.5, 0.333333, 0.7, 0.6]
    assert rates_of([{"epochs": 2}], schedule=canter.per_epoch(lambda epoch: epoch + 1)) == [1] * 3 + [2] * 3


def test_a_function_may_set_the_rates_itself():
    model = mlp()
    optimizer = sgd(model)
    fits, schedule = [{"steps": 3}], lambda step: optimizer.param_groups[0].update(lr=step / 10)
    assert rates_of(fits, model=model, optimizer=optimizer, schedule=schedule) == [0, 0.1, 0.2]
    with pytest.raises(ValueError, match="for 0 it returned -1"):
        rates_of(fits, schedule=lambda step: -1)


def test_patience_starts_afresh():
    model = mlp()
    fitted = trainer(model, optimizer=sgd(model, 0), hooks=[hooks.EarlyStop(patience=3)])
    fitted.fit(DATA, VAL, epochs=3, batch_size=8)
    fitted.fit(DATA, VAL, epochs=20, batch_size=8, optimizer=sgd(model, 0))
    assert fitted.epoch == 6


def script(folder, *more_hooks, rate=0.05, compile=False, accept=False):
    model = mlp(nn.Dropout(0.2))
    run = folder and canter.Run(folder, every=2, accept_changes=accept)
    options = {"schedule": schedules.OneCycle(), "hooks": [hooks.EarlyStop(patience=9), *more_hooks], "run_dir": run}
    fitted = trainer(model, optimizer=Adam(model[3].parameters()), compile=compile, clip=1.0, **options)
    fitted.fit(DATA, VAL, steps=4, batch_size=8, validate_first=True)
    pair = [sgd(model[0], rate, momentum=0.9), Adam(model[3].parameters(), 0.01)]
    own = [canter.per_step(lr_scheduler.StepLR(pair[0], 2, 0.5)), schedules.WarmupCosine(2)]
    fitted.fit(DATA, VAL, steps=9, batch_size=8, optimizer=pair, schedule=own)
    fitted.fit(DATA, VAL, steps=12, batch_size=8)
    fitted.fit(DATA, VAL, steps=16, batch_size=8, schedule=lambda step: [0.1 / (step + 1), 0.01])
    return fitted


@settings(max_examples=12)
@given(steps=st.lists(st.integers(1, 16), min_size=1, max_size=3, unique=True))
def test_a_script_of_stages_resumes_anywhere(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("run")
    for step in sorted(steps):
        with pytest.raises(Killed):
            script(folder, dies_at(step))
    assert_same(script(folder), script(None))
    assert_same(script(folder), script(None))


def test_it_resumes_in_a_graph(tmp_path):
    with pytest.raises(Killed):
        script(tmp_path, dies_at(7), compile="traced")
    assert_same(script(tmp_path, compile="traced"), script(None, compile="traced"))


def test_a_changed_stage_is_refused_until_it_is_accepted(tmp_path):
    with pytest.raises(Killed):
        script(tmp_path, dies_at(7))
    with pytest.raises(canter.RunError, match=r"stage lr: 0\.05 in the run, 0\.4 now"):
        script(tmp_path, rate=0.4)
    assert script(tmp_path, rate=0.4, accept=True).history["lr"][-4] == pytest.approx(0.2)


def second_stage(fitted, steps=9):
    fitted.fit(
        DATA, steps=steps, batch_size=8, optimizer=Adam(fitted.model.parameters()), schedule=schedules.OneCycle()
    )
    return fitted


def first_stage(**options):
    fitted = trainer(**options)
    fitted.fit(DATA, steps=3, batch_size=8)
    return fitted


def test_a_stage_that_raised_goes_on_when_it_is_given_again():
    fitted = first_stage(hooks=[dies_at(5)])
    with pytest.raises(Killed):
        second_stage(fitted)
    assert_same(second_stage(fitted), second_stage(first_stage()))


def test_a_save_from_a_stage_waits_for_its_optimizer(tmp_path):
    whole = second_stage(first_stage(hooks=[hook(on_step=lambda t, e: e.step == 5 and t.save(tmp_path / "save"))]))
    loaded = trainer()
    loaded.load(tmp_path / "save")
    with pytest.raises(canter.RunError, match="same optimizer="):
        loaded.fit(DATA, steps=9, batch_size=8)
    assert_same(second_stage(loaded), whole)

    model = mlp()
    built_so = trainer(model, optimizer=Adam(model.parameters()), schedule=schedules.OneCycle())
    built_so.load(tmp_path / "save")
    built_so.fit(DATA, steps=9, batch_size=8)
    assert_same(built_so, whole)


def test_after_load_a_stage_goes_on_only_if_it_was_cut_short(tmp_path):
    saving = hook(on_step=lambda t, e: e.step == 5 and t.save(tmp_path / "middle"))
    whole, cycle = first_stage(hooks=[saving]), schedules.OneCycle()
    whole.fit(DATA, steps=9, batch_size=8, optimizer=Adam(whole.model.parameters()), schedule=cycle)
    whole.save(tmp_path / "end")
    whole.load(tmp_path / "middle")
    whole.fit(DATA, steps=9, batch_size=8, optimizer=whole.optimizer, schedule=cycle)
    assert_same(whole, second_stage(first_stage()))

    loaded = trainer()
    loaded.load(tmp_path / "end")
    assert_same(second_stage(loaded, steps=15), second_stage(whole, steps=15))


def test_stages_that_differ_only_in_their_weights_are_told_apart():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    fitted = trainer(model, hooks=[dies_at(2)])
    with pytest.raises(Killed):
        fitted.fit(DATA, steps=4, batch_size=8, optimizer=Adam(model[0].parameters()))
    fitted.fit(DATA, steps=4, batch_size=8, optimizer=Adam(model[1].parameters()))
    assert fitted.optimizer.state[model[1].bias]["step"] == 2


def test_a_refused_stage_changes_nothing():
    fitted = first_stage()
    optimizer = fitted.optimizer
    with pytest.raises(ValueError, match="totals"):
        second_stage(fitted, steps=3)
    with pytest.raises(ValueError, match="another model"):
        fitted.fit(DATA, steps=5, batch_size=8, optimizer=sgd(mlp()))
    assert fitted.optimizer is optimizer and "stage optimizer" not in fitted.settings


def test_a_schedule_that_a_later_fit_stretches_resumes(tmp_path):
    def run(folder):
        fitted = trainer(schedule=schedules.WarmupLinear(), run_dir=folder)
        for steps in (3, 6):
            fitted.fit(DATA, steps=steps, batch_size=8)
        return fitted

    assert_same(run(tmp_path), run(tmp_path))


@pytest.mark.parametrize("kind", [torch.optim.Muon, torch.optim.RMSprop])
def test_a_list_of_optimizers_takes_one_backward(kind, compile):
    def pair(model):
        matrices, biases = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
        return [kind(matrices, 0.01), torch.optim.AdamW(biases, 0.02)]

    model, twin = mlp(), mlp()
    fitted = trainer(model, optimizer=pair(model), clip=0.3, compile=compile)
    history = fitted.fit(DATA, epochs=2, **UNSHUFFLED)
    optimizers, norms = pair(twin), []
    for x, y in [*zip(DATA[0].split(8), DATA[1].split(8))] * 2:
        twin.zero_grad()
        nn.functional.cross_entropy(twin(x), y).backward()
        norms.append(nn.utils.clip_grad_norm_(twin.parameters(), 0.3).item())
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-3)  # Muon works in bf16
    assert history["grad_norm"] == pytest.approx([sum(norms[:3]) / 3, sum(norms[3:]) / 3], rel=1e-2)
    assert history["lr/1"] == [0.02] * 2 and fitted.plan.tier == TIER[compile] and len(fitted.optimizer) == 2


def test_lists_that_cannot_work():
    model = mlp()
    with pytest.raises(ValueError, match="same parameter"):
        trainer(model, optimizer=[sgd(model), sgd(model[0])])
    with pytest.raises(ValueError, match="must be alone"):
        trainer(model, optimizer=[sgd(model[0]), torch.optim.LBFGS(model[2].parameters())])
    with pytest.raises(ValueError, match="each of the 2"):
        trainer(model, optimizer=[sgd(model[0]), sgd(model[2])], schedule=[None])

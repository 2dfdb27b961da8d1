"""What the five classic trainers do, where no other test shows it, and the bugs that they had."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Scale, assert_same, classes, hook, mean_of_model, mlp, sgd, trainer
from torch import nn

import canter
from canter import hooks, metrics, schedules
from canter.optim import ClassicSGD, spare_biases

DATA = classes()
RATES = {1: 0.1, 3: 0.05, 6: 0.2}


def by_the_equations(rule, p, gradient, m=0.9, wd=0.01):
    b, r = None, None
    for step in range(1, 9):
        r, g = RATES.get(step, r), gradient(p)
        if rule == "torch7":
            d = g + wd * p
            b = d if b is None else m * b + (1 - m) * d
            p = p - r * b
        elif rule == "nnx":
            b = g if b is None else m * b + (1 - m) * g
            p = (1 - wd) * p - r * b
        else:
            b = m * (0 if b is None else b) - r * g
            p = p * (1 - wd * r) + b
    return p


@pytest.mark.parametrize("how", ["alone", False, True, pytest.param("native", marks=pytest.mark.inductor)])
@pytest.mark.parametrize("rule", ["torch7", "nnx", "crepe"])
def test_the_rules_match_their_equations(rule, how, tmp_path):
    def build():
        model = Scale().double()
        return model, ClassicSGD(model.parameters(), 1, 0.9, 0.01, rule)

    if how == "alone":
        model, optimizer = build()
        for step in range(1, 9):
            optimizer.param_groups[0]["lr"] = RATES.get(step, optimizer.param_groups[0]["lr"])
            optimizer.zero_grad(), model.w.sin().backward(), optimizer.step()
    else:
        for steps in (4, 8):  # momentum outlasts a resume
            model, optimizer = build()
            loss = canter.Objective(lambda m, x: m(x).sin().mean())
            fitted = trainer(
                model, loss, optimizer, schedule=schedules.Table(RATES), run_dir=tmp_path, compile=bool(how)
            )
            fitted.fit(torch.ones(8), steps=steps, batch_size=1)
            assert "outside" not in fitted.plan.reason
    assert model.w.item() == pytest.approx(by_the_equations(rule, 1.0, np.cos), abs=1e-10)


def test_biases_are_spared():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.GRU(2, 2))
    assert [len(group["params"]) for group in spare_biases(model)] == [4, 4]
    groups = torch.optim.SGD(spare_biases(model, norms=True), 0.1, weight_decay=0.5).param_groups
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [(3, 0.5), (5, 0)]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (schedules.InverseTime(0.5), [1 / (1 + t / 2) for t in range(6)]),
        (schedules.InverseTime(0.5, by="sample"), [1 / (1 + t / 2) for t in (0, 2, 4, 5, 7, 9)]),
        (schedules.Table({2: 0.5, 5: 0.1}), [1, 0.5, 0.5, 0.5, 0.1, 0.1]),
        (schedules.Table({2: 0.5}, by="epoch"), [1, 1, 1, 0.5, 0.5, 0.5]),
        (schedules.WarmupLinear(2), [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (schedules.WarmupCosine(0.5), [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
    ],
)
def test_the_rate_that_each_step_uses(schedule, rates, compile):
    seen, model = [], Scale(0.0)
    watch = hook(on_step=lambda t, e: seen.append(e.lr))
    for each in ([watch], []):
        model.w.data.zero_()
        trainer(model, mean_of_model(), sgd(model, 1), schedule=schedule, hooks=each, compile=compile).fit(
            torch.ones(5), epochs=2, batch_size=2
        )
        assert model.w.item() == pytest.approx(-sum(rates))
    assert seen == pytest.approx(rates)


def test_a_schedule_that_needs_the_length_says_so():
    with pytest.raises(ValueError, match="steps="):
        trainer(schedule=schedules.OneCycle()).fit(lambda: iter([DATA]), epochs=1)


def test_standardize():
    x = torch.randint(255, (5, 2, 3), dtype=torch.uint8)
    flat = x.flatten(1).numpy().astype("f4")
    expected = (flat - flat.mean(1, keepdims=True)) / (flat.std(1, ddof=1, keepdims=True) + 1e-8)
    got = canter.Trainer(nn.Flatten(), preprocess=canter.standardize).predict(x)
    torch.testing.assert_close(got, torch.tensor(expected))


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"precision": "fp16"}])
def test_a_hook_sees_the_true_step(options, compile):
    model, seen = mlp(), {}
    twin, (x, y) = copy.deepcopy(model), DATA

    def look(t, e):
        seen.update(grads=copy.deepcopy(e.grads), loss=e.loss, output=e.output, x=e.batch[0], y=e.target)
        seen.update(input_grads=e.input_grads, output_grads=e.output_grads)

    watch = hook(needs=("batch", "output", "target", "input_grads", "output_grads"), on_grads=look)
    size = 24 // options.get("accumulate", 1)
    trainer(model, hooks=[watch], clip=1e-3, compile=compile, **options).fit(
        DATA, steps=1, batch_size=size, shuffle=False
    )
    output = twin(given := x.clone().requires_grad_())
    output.retain_grad()
    (loss := F.cross_entropy(output, y)).backward()
    expected = {"grads": {name: p.grad for name, p in twin.named_parameters()}, "loss": loss.item(), "output": output}
    expected |= {"x": x, "y": y, "input_grads": given.grad, "output_grads": output.grad}
    torch.testing.assert_close(
        seen, expected, check_dtype=False, atol=2e-3 if "precision" in options else 1e-6, rtol=1e-4
    )


def test_a_hook_may_change_the_gradients(compile):
    fitted = trainer(hooks=[hook(on_grads=lambda t, e: [grad.zero_() for grad in e.grads.values()])], compile=compile)
    fitted.fit(DATA, epochs=1, batch_size=6)
    torch.testing.assert_close(fitted.model.state_dict(), mlp().state_dict())


def test_hooks_run_in_order_as_often_as_they_ask(compile):
    calls = []
    names = ["on_start", "on_grads", "on_step", "on_eval_batch", "on_eval", "on_record", "on_epoch", "on_end"]
    watch = hook(2, **{name: lambda t, e, name=name: calls.append(f"{name[3:]} {e.step}") for name in names})
    trainer(hooks=[watch], compile=compile).fit(DATA, [DATA], epochs=1, batch_size=8)
    assert calls == ["start 0", "grads 2", "step 2", "eval_batch 3", "eval 3", "record 3", "epoch 3", "end 3"]


def test_what_was_not_asked_for_is_not_kept():
    with pytest.raises(AttributeError, match=r'needs = \("output",\)'):
        trainer(hooks=[hook(on_step=lambda t, e: e.output)]).fit(DATA, epochs=1, batch_size=8)


def test_a_test_pass_shows_hooks_its_batches_and_leaves_training_mode():
    seen, model = [], mlp(nn.Dropout())
    watch = hook(on_eval_batch=lambda t, e: seen.append((e.batch[0], e.target, model.training)))
    canter.Trainer(model, F.cross_entropy, hooks=[watch]).evaluate(DATA, 10)
    x, y, modes = zip(*seen)
    assert torch.cat(x).equal(DATA[0]) and torch.cat(y).equal(DATA[1]) and not any(modes) and model.training


def test_with_no_epoch_limit_a_time_limit_ends_the_fit(compile):
    fitted = trainer(hooks=[hooks.TimeLimit(0.05)], compile=compile)
    assert fitted.fit(DATA, batch_size=4)["step"][-1] == fitted.step > 0


def test_no_epoch_runs_after_the_limit():
    assert trainer().fit(DATA, epochs=3, batch_size=24)["epoch"] == [1, 2, 3]


def test_the_moving_average_is_what_is_validated_and_kept(compile):
    model, average = Scale(0.0), hooks.MovingAverage(0.5)
    fitted = trainer(model, mean_of_model(), sgd(model, 1), hooks=[average], compile=compile)
    history = fitted.fit(torch.ones(3), torch.ones(1), epochs=1, batch_size=1)
    assert (model.w, history["val/loss"], fitted.plan.compiled) == (-3, [-2.125], compile)
    fitted.load_best()
    assert model.w == -2.125


def test_a_chosen_loss_decides_the_best():
    model = Scale(0.0)
    objective = canter.Objective(lambda m, x: {"loss": -m(x).mean(), "gap": (m.w - 2).abs()})
    fitted = trainer(model, objective, sgd(model, 1))
    assert (
        fitted.fit(torch.ones(1), torch.ones(1), epochs=4, batch_size=1, best="val/gap", best_mode="min").best["epoch"]
        == 2
    )
    with pytest.raises(ValueError, match="lower or higher"):
        fitted.fit(torch.ones(1), torch.ones(1), epochs=5, batch_size=1, best="val/gap")
    with pytest.raises(ValueError, match="val/acc"):
        trainer(metrics={"accuracy": metrics.Accuracy()}).fit(DATA, DATA, epochs=1, batch_size=8, best="val/acc")


def test_the_rate_finder_leaves_no_trace():
    def build():
        model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.1))
        return trainer(model, optimizer=torch.optim.Adam(model.parameters()), schedule=schedules.InverseTime(0.1))

    swept, plain = build(), build()
    for each in (swept, plain):
        each.fit(DATA, epochs=1, batch_size=8)
    before = torch.get_rng_state(), random.getstate()
    sweep = canter.find_lr(swept, (DATA[0], DATA[0][:, :3].argmax(1)), 8, high=100)
    assert torch.get_rng_state().equal(before[0]) and random.getstate() == before[1]
    assert sweep.rates[0] == 1e-6 and 1e-4 < sweep.suggestion < 1 and sweep.plot().axes
    for each in (swept, plain):
        each.fit(DATA, epochs=2, batch_size=8)
    assert_same(swept, plain)

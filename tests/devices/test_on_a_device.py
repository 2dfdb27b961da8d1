"""What only a device shows. `test_stand_in.py` runs these, in a process that has the stand-in."""

import pytest
import stand_in
import torch
import torch.nn.functional as F
from support import TIER, Killed, assert_same, classes, dies_at, figures, hook, mlp, trainer
from torch import nn

import canter
from canter import metrics
from canter.core import devices
from gpu import checks

pytestmark = pytest.mark.skipif(not hasattr(torch, stand_in.NAME), reason="needs --stand-in")
X, Y = DATA = classes(80)
FORMS = {
    "arrays": canter.Batches(DATA, 8),
    "rows": canter.Batches(list(zip(X, Y)), 8),
    "batches": list(zip(X.split(8), Y.split(8))),
}
ALL_CHECKS = checks.EAGER_CHECKS | checks.CHECKS


@pytest.mark.parametrize("name", ALL_CHECKS)
def test_the_checks_of_make_gpu(name):
    ALL_CHECKS[name]("auto")


@pytest.mark.parametrize(
    "name",
    ["equals the plain loop: Adam, clipped", "resumes: dropout and BatchNorm", "names a step that is not finite"],
)
def test_some_of_them_in_a_graph(name):
    ALL_CHECKS[name]("traced")


class Counting(canter.Hook):
    """What the device does in the seventh step."""

    def on_start(self, trainer, event):
        self.trainer = trainer

    def follow(self):
        if self.trainer.step == 7:
            self.counts = stand_in.counts.copy()
        stand_in.counts.clear()


def network():
    torch.manual_seed(0)
    return mlp(nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8), nn.BatchNorm1d(8))


def counts_of_a_step(data, make=torch.optim.Adam, **options):
    model, counting = network(), Counting()
    trainer(model, optimizer=make(model.parameters()), hooks=[counting], **options).fit(data, steps=9)
    return counting.counts


def counts_of_a_plain_step():
    model = network().to(stand_in.NAME)
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in FORMS["batches"][:2]:
        stand_in.counts.clear()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.to(stand_in.NAME)), y.to(stand_in.NAME))
        loss.backward()
        optimizer.step()
        loss.item()
    return stand_in.counts.copy()


@pytest.mark.parametrize(("form", "copies_in"), [("arrays", 0), ("rows", 2), ("batches", 2)])
def test_the_default_step_waits_once(form, copies_in, tmp_path, monkeypatch):
    monkeypatch.setattr("canter.loop._STRETCH", 1000)
    plain, extras = counts_of_a_plain_step(), {"metrics": {"a": metrics.Accuracy()}, "clip": 1.0, "run_dir": tmp_path}
    assert (plain["waits"], plain["copies in"]) == (3, 2)  # for two copies from memory that is not pinned, and the loss
    for counts in (counts_of_a_step(FORMS[form]), counts_of_a_step(FORMS[form], **extras)):
        assert (counts["waits"], counts["copies in"]) == (1, copies_in)
        assert counts["_fused_adam_"] == counts["_foreach_copy_"] == 1
    assert counts_of_a_step(FORMS[form], torch.optim.RMSprop)["waits"] == 1


@pytest.mark.parametrize("form", ["rows", "batches"])
def test_the_next_batch_is_sent_before_the_wait(form, monkeypatch):
    sent, read = [], devices.read
    monkeypatch.setattr(devices, "read", lambda values: sent.append(stand_in.counts["copies in"]) or read(values))
    monkeypatch.setattr("canter.loop._STRETCH", 1000)
    start = hook(on_start=lambda t, e: stand_in.counts.clear())
    trainer(compile=False, hooks=[start]).fit(FORMS[form], steps=4)
    assert sent == [2, 6, 8, 8]  # two tensors a batch. The first step runs by itself, and the last has no next


def test_sending_ahead_changes_no_bit_and_keeps_an_error_for_its_step():
    def batches():
        for at, (x, y) in enumerate(FORMS["batches"]):
            yield x + torch.randn(x.shape) + 1 // (7 - at), y

    ahead, one_by_one = trainer(network()), trainer(network(), hooks=[hook(on_step=lambda t, e: None)])
    for fitted in (ahead, one_by_one):
        with pytest.raises(ZeroDivisionError):
            fitted.fit(batches, epochs=1)
    assert_same(ahead, one_by_one)
    assert ahead.step == 7


def test_a_failed_step_leaves_batch_norm_alone_and_a_stray_label_is_named():
    x, fitted = X.clone(), trainer(network())
    x[20] = torch.nan
    fitted.fit((x, Y), epochs=1, batch_size=8, nonfinite="skip")
    assert fitted.step == 9 and all(buffer.isfinite().all() for buffer in fitted.model.buffers())
    stray = trainer(loss=lambda o, t: o.mean(), metrics={"a": metrics.Accuracy()})
    for call in (lambda data: stray.fit(data, epochs=1), stray.evaluate):
        with pytest.raises(ValueError, match="no class"):
            call(lambda: iter([(X, Y + 5)]))


def test_a_model_stays_on_its_device_unless_another_is_named():
    model = mlp().to(stand_in.NAME)
    assert trainer(model).device == model[0].weight.device == torch.device(stand_in.NAME, 0)
    assert trainer(model, device="cpu").device.type == model[0].weight.device.type == "cpu"
    for device, words in (("cuda", "not available"), (f"{stand_in.NAME}:1", "not available")):
        with pytest.raises(ValueError, match=words):
            trainer(device=device)


class Total(canter.Hook):
    needs = ("output",)
    total = 0

    def on_step(self, trainer, event):
        self.total = self.total + event.output.sum(0)

    def state_dict(self):
        return {"total": self.total, "on the host": torch.ones(2)}

    def load_state_dict(self, state):
        self.total = state["total"]
        assert state["on the host"].is_cpu


class OwnAdamW(torch.optim.AdamW):
    pass


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, OwnAdamW, torch.optim.NAdam, torch.optim.AdamW])
def test_all_state_comes_back_where_it_was(kind, tmp_path):
    def run(folder, *hooks):
        model = mlp()
        model.scale = nn.Parameter(torch.tensor(1.0))
        model.register_forward_hook(lambda module, inputs, output: output * module.scale)
        fitted = trainer(
            model, optimizer=kind(model.parameters()), hooks=[Total(), *hooks], run_dir=canter.Run(folder, every=2)
        )
        fitted.fit(DATA, steps=5, batch_size=8)
        return fitted

    with pytest.raises(Killed):
        run(tmp_path / "a", dies_at(3))
    resumed = run(tmp_path / "a")
    assert_same(resumed, run(tmp_path / "b"))
    for state in resumed.optimizer.state.values():
        assert {key for key, value in state.items() if value.is_cpu} == {"step", "mu_product"} & state.keys()


def test_a_run_that_began_on_the_cpu_is_planned_anew(tmp_path, compiling_is_free):
    for device, steps, tier in (("cpu", 3, "native"), ("auto", 6, "eager")):
        fitted = trainer(device=device, run_dir=tmp_path)
        fitted.fit(DATA, steps=steps, batch_size=8)
        assert (fitted.step, fitted.plan.tier) == (steps, tier)


@pytest.mark.filterwarnings("ignore:kthvalue")
def test_strict_kernels_are_asked_for_only_by_a_run_that_is_to_resume(tmp_path):
    def modes(run_dir, of_output=lambda output: 0):
        seen = []

        def loss(output, target):
            seen.append(torch.get_deterministic_debug_mode())
            return F.cross_entropy(output, target) + of_output(output)

        fitted = trainer(
            network(), loss, run_dir=run_dir, hooks=[hook(on_step=lambda t, e: t.model[0].bias.kthvalue(1))]
        )
        fitted.fit(DATA, steps=2, batch_size=8)
        assert torch.get_deterministic_debug_mode() == 0
        return seen, fitted

    assert modes(None)[0] == modes(canter.Run(tmp_path / "a", deterministic=False))[0] == [0, 0]
    assert modes(tmp_path / "b")[0] == [2, 2]
    (seen, fitted), (_, unsaved) = (
        modes(each, lambda o: o.flatten().kthvalue(1).values) for each in (tmp_path / "c", None)
    )
    assert seen == [2, 1, 1] and "kthvalue has no deterministic kernel" in fitted.plan.reason
    torch.testing.assert_close(fitted.model[1].running_mean, unsaved.model[1].running_mean)


def test_a_recurrent_layer_with_dropout_is_seeded_once():
    stand_in.counts.clear()
    trainer(checks.Recurrent(nn.GRU, 0.2)).fit(DATA, steps=3, batch_size=8)
    assert stand_in.counts["seeds"] <= 2  # and once by torch.manual_seed, as the test builds the model


def test_arrays_with_no_room_are_sent_batch_by_batch(monkeypatch):
    monkeypatch.setattr(devices, "_LITTLE_DATA", 0)
    data, there = canter.Batches(DATA, 8, weights=torch.rand(80)), trainer()
    there.fit(data, epochs=1)
    monkeypatch.setattr(stand_in.options, "memory", 1000)
    assert counts_of_a_step(data)["waits"] == 1
    sent = trainer()
    sent.fit(data, epochs=1)
    assert_same(there, sent)


@pytest.mark.parametrize("compile", ["auto", "traced"])
def test_a_device_without_float64_as_apples_is(compile, monkeypatch, tmp_path):
    def run(folder, *hooks, device="auto"):
        model, chosen = mlp(), {"a": metrics.Accuracy(), "c": metrics.ConfusionMatrix(), "auc": metrics.ROCAUC()}
        options = {"metrics": chosen, "hooks": hooks, "run_dir": folder and canter.Run(folder, every=2), "clip": 1.0}
        fitted = trainer(
            model, optimizer=torch.optim.Adam(model.parameters()), device=device, compile=compile, **options
        )
        data = canter.Batches((X[:40].double().numpy(), Y[:40]), 8, weights=torch.arange(40) % 3)
        fitted.fit(data, data, epochs=2)
        return fitted

    monkeypatch.setattr(stand_in.options, "has_float64", False)
    monkeypatch.setattr(devices, "_without_float64", set())
    with pytest.raises(Killed):
        run(tmp_path / "a", dies_at(8))
    resumed = run(tmp_path / "a")
    assert_same(resumed, run(tmp_path / "b"))
    torch.testing.assert_close(figures(resumed.history), figures(run(None, device="cpu").history), rtol=1e-4, atol=1e-5)
    assert resumed.plan.tier == TIER.get(compile, "eager") and not resumed.plan.refusal
    assert compile == "traced" or counts_of_a_step(FORMS["arrays"], metrics={"a": metrics.Accuracy()})["waits"] == 1

"""A criterion gets what it would get in a plain loop, and its figure is weighted by the count that is known."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Scale, against_plain, classes, mlp, plain_loop, sgd, trainer
from torch import nn
from torch.utils.data import DataLoader

import canter

WEIGHTS = torch.tensor([1.0, 5, 20])


def figure(loss, output, target, size):
    return canter.Trainer(nn.Identity(), loss).evaluate((output, target), size)["loss"]


def by_rows(loss, output, target, size):
    return sum(float(loss(o, t)) * len(t) for o, t in zip(output.split(size), target.split(size))) / len(target)


def nearest(output, target):
    return (output[:, None] - target).square().sum(-1).min(0).values.mean()


def test_a_pairwise_loss_stays_pairwise(compile):
    x = torch.randn(16, 2)
    assert figure(nearest, x, x.flip(0), 16) == 0
    against_plain(nn.Linear(2, 2), (x, x.flip(0)), 8, loss=nearest, compile=compile)


def padded(output, lengths):
    mask = torch.arange(output.shape[1]) < lengths[:, None]
    return (output.square() * mask).sum() / mask.sum()


def one_hot(output, y):
    return -(output.log_softmax(1) * (y[:, None] == torch.arange(output.shape[1]))).sum(1).mean()


def ordinal(output, y):
    return F.binary_cross_entropy_with_logits(output, (y[:, None] > torch.arange(output.shape[1])).float())


@pytest.mark.parametrize("loss", [padded, one_hot, ordinal])
@pytest.mark.cpu_only
def test_a_broadcast_that_is_meant_holds_when_the_sizes_are_equal(loss, compile):
    against_plain(nn.Linear(4, 10), (torch.randn(20, 4), torch.randint(1, 10, (20,))), 10, loss=loss, compile=compile)


def contrastive(output, target):
    return F.cross_entropy(output @ output.t(), torch.arange(len(output))) + 0 * target.sum()


# Each takes an output N×K and a target N. In some the rows affect each other.
CRITERIA = [
    padded, one_hot, ordinal, contrastive, nn.CrossEntropyLoss(ignore_index=0), nn.MultiMarginLoss(),
    lambda o, t: F.cross_entropy(o, t, torch.arange(1.0, o.shape[1] + 1, dtype=o.dtype), label_smoothing=0.1),
    lambda o, t: F.nll_loss(o.log_softmax(1), t, reduction="sum") / 3,
    lambda o, t: (o[:, :1] - t).square().mean(),
    lambda o, t: (o[:, 0, None] * t[None]).sin().sum(),
    lambda o, t: F.l1_loss(o[:, 0], t.double(), weight=t.double() + 1),
    lambda o, t: F.mse_loss(o[:, 0], t.double()).sqrt(),
    lambda o, t: (o.t() * t).cos().mean(),
    lambda o, t: torch.maximum(o.sum(1, keepdim=True), t.to(o.dtype)).mean(),
    lambda o, t: F.kl_div(o.log_softmax(1), F.one_hot(t, o.shape[1]).to(o.dtype), reduction="batchmean"),
]  # fmt: skip


@pytest.mark.parametrize(("compile", "examples"), [(False, 150), (True, 20)])
@pytest.mark.cpu_only
def test_any_criterion_at_any_sizes_gives_the_plain_update(compile, examples):
    @settings(max_examples=examples)
    @given(st.lists(st.sampled_from(CRITERIA), min_size=1, max_size=2), *[st.integers(2, 4)] * 3, st.integers(0, 3))
    def holds(terms, size, outputs, batches, more):
        def loss(output, target):
            return sum(term(output, target) for term in terms)

        torch.manual_seed(0)
        rows, model = size * batches + more, nn.Linear(3, outputs).double()
        data, twin = (torch.randn(rows, 3).double(), torch.randint(1, outputs, (rows,))), copy.deepcopy(model)
        trainer(model, loss, compile=compile).fit(data, epochs=1, batch_size=size, shuffle=False)
        plain_loop(twin, sgd(twin), data, size, loss=loss)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-6 * compile, atol=1e-7 * compile)

    holds()


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, output, target):
        loss = (output - (target - self.centre)).square().mean()
        self.centre.lerp_(target.mean(0), 0.1), self.calls.add_(1)
        return loss


def test_a_criterion_with_a_state_is_called_once_a_batch(compile):
    model, ours, theirs, data = nn.Linear(4, 3), Centred(), Centred(), (torch.randn(24, 4), torch.ones(24, 3))
    twin = copy.deepcopy(model)
    trainer(model, ours, compile=compile).fit(data, epochs=1, batch_size=8, shuffle=False)
    plain_loop(twin, sgd(twin), data, 8, loss=theirs)
    torch.testing.assert_close([model.state_dict(), ours.state_dict()], [twin.state_dict(), theirs.state_dict()])
    assert ours.calls == 3


@pytest.mark.parametrize("as_objective", [False, True])
def test_l1_keeps_its_weights(as_objective, compile):
    def masked(output, target):
        return F.l1_loss(output, target, weight=(target != 100).float())

    model, x, y = nn.Linear(4, 1), torch.randn(32, 4), torch.randn(32, 1)
    y[::2] = 100
    loss = canter.Objective(lambda m, b: masked(m(b[0]), b[1])) if as_objective else masked
    history = trainer(model, loss, sgd(model, 0), compile=compile).fit([(x, y)], epochs=2)
    assert history["train/loss"] == pytest.approx([masked(model(x), y).item()] * 2) and history["train/loss"][0] < 3


def test_a_criterion_that_the_user_compiled_stays_compiled():
    runs = []
    loss = torch.compile(nearest, fullgraph=True, backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))
    trainer(nn.Linear(2, 2), loss).fit((torch.randn(40, 2), torch.randn(40, 2)), epochs=1, batch_size=4)
    assert len(runs) == 10


def test_a_torch_loss_pairs_a_function_of_a_column_output_with_flat_targets(compile):
    x = torch.arange(4.0)[:, None]
    fitted = trainer(model := Scale(), lambda o, t: F.mse_loss(o.abs(), t), sgd(model, 0), compile=compile)
    assert fitted.fit((x, x[:, 0] + 1), epochs=1, batch_size=4)["train/loss"] == [1]


SCORES, LABELS = torch.randn(24, 3, generator=torch.Generator().manual_seed(0)), torch.arange(24) // 8
SOFT, PARTLY = SCORES.flip(0).softmax(1) * (1 + LABELS[:, None]), torch.where(torch.arange(24) < 5, -100, LABELS)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (lambda o, t: F.mse_loss(o, t, weight=t), SOFT),
        (lambda o, t: F.l1_loss(o, t, weight=t), SOFT),
        (lambda o, t: F.huber_loss(o, t, weight=t), SOFT),
        (lambda o, t: 2 * F.cross_entropy(o, t, WEIGHTS) + 1, PARTLY),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.2), PARTLY),
        (nn.CrossEntropyLoss(WEIGHTS), SOFT),
        (nn.KLDivLoss(reduction="batchmean"), SOFT),
        (nn.MultiMarginLoss(weight=WEIGHTS), LABELS),
        (lambda o, t: F.ctc_loss(o.log_softmax(1)[None], t[:, None], [1] * len(t), [1] * len(t)), LABELS % 2 + 1),
    ],
)
@pytest.mark.cpu_only
def test_one_torch_loss_gives_the_whole_sets_value(loss, target):
    assert figure(loss, SCORES, target, 5) == pytest.approx(float(loss(SCORES, target)), rel=1e-5)


def halved_in_place(output, target):
    loss = F.cross_entropy(output, target, reduction="sum")
    loss /= 2
    return loss


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (lambda o, t: F.cross_entropy(o, t, WEIGHTS) + F.cross_entropy(o, t), LABELS),
        (lambda o, t: F.cross_entropy(o, t, reduction="sum") / 32, LABELS),
        (halved_in_place, LABELS),
        (lambda o, t: F.mse_loss(o, t) + 0.02 * o.square().sum(), SOFT),
        (lambda o, t: F.mse_loss(o, t, weight=t).sqrt(), SOFT),
    ],
)
@pytest.mark.cpu_only
def test_any_other_result_is_averaged_by_rows(loss, target, compile):
    expected, model = by_rows(loss, SCORES, target, 5), Scale()
    fitted = trainer(model, loss, sgd(model, 0), compile=compile)
    history = fitted.fit((SCORES, target), (SCORES, target), epochs=1, batch_size=5, shuffle=False)
    assert history["train/loss"] + history["val/loss"] == pytest.approx([expected] * 2)


def test_a_mean_with_a_summed_penalty_is_the_same_after_a_resume(tmp_path):
    def run(folder, epochs):
        torch.manual_seed(0)
        x, model = torch.randn(64, 4), nn.Linear(4, 1)
        fitted = trainer(model, lambda o, t: F.mse_loss(o, t) + 0.02 * o.square().sum(), run_dir=folder, accumulate=2)
        return fitted.fit((x, 3 * x[:, :1]), (x, 3 * x[:, :1]), epochs=epochs, batch_size=16)["val/loss"]

    run(tmp_path, 17)
    assert run(tmp_path, 20) == run(None, 20)


def test_per_row_divides_a_sum_of_ones_own():
    assert figure(canter.per_row(lambda o, t: (o - t).abs().sum()), torch.ones(6, 2), torch.zeros(6, 2), 4) == 2
    with pytest.raises(TypeError, match="takes a criterion"):
        canter.summed(nn.MSELoss)


DETECTIONS = [(torch.zeros(3, 5, 5), {"boxes": torch.zeros(3, 4), "loss": torch.tensor(x)}) for x in (1.0, 1, 1, 1, 6)]


def transposed(rows):
    return tuple(zip(*rows))


@pytest.mark.parametrize("ready", [False, True])
def test_a_detectors_batch_counts_its_images(ready, compile):
    loader, model = DataLoader(DETECTIONS, 4, collate_fn=transposed), Scale()
    objective = canter.Objective(lambda m, b: m(torch.stack([target["loss"] for target in b[1]])).mean())
    data = list(loader) if ready else loader
    history = trainer(model, objective, sgd(model, 0), compile=compile).fit(data, data, epochs=1)
    assert history["train/loss"] == history["val/loss"] == [2]


def test_a_batch_with_time_first_counts_the_rows_that_were_collated(compile):
    rows, model = [torch.full((7,), x) for x in (1.0, 1, 1, 1, 6, 6)], Scale()
    loader = DataLoader(rows, 4, collate_fn=partial(torch.stack, dim=1))
    fitted = trainer(model, canter.Objective(lambda m, x: m(x).mean()), sgd(model, 0), compile=compile)
    assert fitted.fit(loader, epochs=1)["train/loss"] == pytest.approx([16 / 6])


def test_rows_that_the_shapes_leave_open_are_asked_for():
    batches = [{"x": torch.ones(4, 2), "edges": torch.ones(2, 9)}]
    with pytest.raises(ValueError, match=r"Loss\(mean, weight=rows\)"):
        trainer(Scale(), canter.Objective(lambda m, b: m(b["x"]).mean())).fit(batches, epochs=1)


def test_rows_that_affect_each_other_are_evaluated_at_the_given_size():
    fitted = trainer(mlp(nn.BatchNorm1d(8, track_running_stats=False)))
    fitted.fit(data := classes(400), epochs=1, batch_size=8)
    assert fitted.evaluate(data) == fitted.evaluate(data, 8) != fitted.evaluate(data, 256)

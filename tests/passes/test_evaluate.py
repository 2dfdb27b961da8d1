"""Prediction is the model's, row for row, and the process stays the user's."""

import multiprocessing
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import Scale, assert_same, classes, hook, mlp, trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler, SubsetRandomSampler, TensorDataset

import canter

(X, Y), ROWS = classes(), torch.arange(10.0)


class Jittered(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return X[index] + torch.randn(4)


@pytest.mark.parametrize(
    "data", [DataLoader(Jittered(), 8), canter.Batches(X, 8, transform=lambda x: x + torch.randn_like(x)), X]
)
def test_each_prediction_draws_anew_from_the_users_stream(data):
    model = mlp(nn.Dropout()).eval()
    model[1].train(data is X)
    tester, outputs = canter.Trainer(model), []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        outputs += [tester.predict(data), tester.predict(data)]
    assert outputs[0].equal(outputs[4]) and not outputs[0].equal(outputs[1]) and not outputs[0].equal(outputs[2])


def test_a_new_head_on_a_model_in_eval_mode_predicts_in_eval_mode():
    model = mlp().eval()
    model[2] = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(8))
    torch.testing.assert_close(canter.Trainer(model).predict(X), model.eval()(X))


@pytest.mark.cpu_only
def test_lazy_layers_follow_the_users_seed_and_resume(tmp_path, compile):
    def run(seed, folder=None, epochs=2):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Dropout(), nn.LazyLinear(3))
        (fitted := trainer(model, run_dir=folder, compile=compile)).fit((X, Y), (X, Y), epochs=epochs, batch_size=8)
        return fitted

    assert len({run(seed).history["train/loss"][0] for seed in range(3)}) == 3
    run(0, tmp_path, 1)
    assert_same(run(0, tmp_path), run(0))


class Subclass(DataLoader):
    pass


class Shuffled:
    def __len__(self):
        return 10

    def __iter__(self):
        return iter(random.sample(range(10), 10))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": [[7, 2, 9], [0, 1], [8, 3, 4, 6, 5]]},
        {"batch_size": 3, "sampler": Shuffled()},
        {"batch_size": 3, "sampler": SubsetRandomSampler(range(10))},
        {"batch_size": 3, "drop_last": True},
    ],
)
def test_any_loader_gives_every_row_in_order_or_an_error(options):
    for dataset in (TensorDataset(ROWS), list(ROWS)):
        assert canter.Trainer(Scale()).predict(DataLoader(dataset, **options)).equal(ROWS)
    with pytest.raises(ValueError, match="shuffle=False"):
        canter.Trainer(Scale()).predict(Subclass(list(ROWS), **options))


def test_buckets_of_like_length_come_back_in_order():
    rows = [torch.full((2 + at % 2,), float(at)) for at in range(6)]
    torch.testing.assert_close(
        canter.Trainer(Scale()).predict(DataLoader(rows, batch_sampler=[[1, 3, 5], [4, 2, 0]])), rows
    )


@pytest.mark.parametrize("sampler", [RandomSampler(ROWS, num_samples=4), SubsetRandomSampler([1, 2]), [5, 2, 7]])
def test_a_sampler_of_some_rows_is_refused(sampler):
    with pytest.raises(ValueError, match="Subset"):
        canter.Trainer(Scale()).predict(DataLoader(TensorDataset(ROWS), 2, sampler=sampler))


def test_predicting_from_several_threads():
    fitted, x = trainer(mlp(nn.BatchNorm1d(8), nn.Dropout())), torch.randn(4000, 4)
    fitted.fit((X, Y), steps=2, batch_size=8)
    expected, ids, done = fitted.predict(x), [], threading.Event()

    def draw():
        while not done.wait(0.0005):
            ids.append(random.getrandbits(64))

    with ThreadPoolExecutor(3) as pool:
        pool.submit(draw)
        outputs = list(pool.map(fitted.predict, [x] * 10))
        figures = list(pool.map(fitted.evaluate, [(x, Y[:1].expand(4000))] * 4))
        done.set()
    assert all(output.equal(expected) for output in outputs) and figures == figures[:1] * 4
    assert fitted.model[1].num_batches_tracked == 2 and fitted.model.training and len(set(ids)) == len(ids) > 1


def test_fitting_in_several_threads_gives_each_its_bits_and_puts_the_process_back():
    alone, *others = (trainer(mlp(nn.Dropout())) for _ in range(4))
    before = torch.get_rng_state(), torch.get_deterministic_debug_mode()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda each: each.fit((X, Y), (X, Y), epochs=20, batch_size=2), others))
    assert torch.get_rng_state().equal(before[0]) and torch.get_deterministic_debug_mode() == before[1]
    alone.fit((X, Y), (X, Y), epochs=20, batch_size=2)
    for each in others:
        assert_same(each, alone)


def test_a_hook_may_predict_in_another_thread():
    def look(t, e):
        with ThreadPoolExecutor(1) as pool:
            losses.append(F.cross_entropy(pool.submit(t.predict, X).result(timeout=60), Y).item())

    losses = []
    history = trainer(hooks=[hook(on_epoch=look)]).fit((X, Y), (X, Y), epochs=2, batch_size=8)
    assert losses == pytest.approx(history["val/loss"])


def test_a_pool_in_a_hook_gets_the_users_signal_handlers():
    def score(t, e):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            found.append(pool.apply(signal.getsignal, [signal.SIGTERM]))

    found = []
    trainer(hooks=[hook(on_epoch=score)]).fit((X, Y), epochs=8, batch_size=24)
    assert found == [signal.getsignal(signal.SIGTERM)] * 8


DATA = classes()


def test_predict_keeps_order_structure_and_ragged_rows():
    class Both(Scale):
        def forward(self, x):
            return {"twice": 2 * x, "total": x.sum(1).squeeze()}

    x = torch.arange(10.0).view(5, 2)
    torch.testing.assert_close(canter.Trainer(Both()).predict(x, 2), {"twice": 2 * x, "total": x.sum(1)})
    rows = canter.Trainer(Scale()).predict([torch.ones(2, 3), torch.ones(1, 4)])
    assert [row.shape for row in rows] == [(3,), (3,), (4,)]


def test_a_criterion_module_is_evaluated_in_eval_mode():
    class Noisy(nn.Dropout):
        def forward(self, output, target):
            return F.cross_entropy(super().forward(output), target)

    assert trainer(loss=Noisy()).evaluate(DATA) == pytest.approx(trainer().evaluate(DATA))


def test_predict_keeps_a_list_with_an_item_for_each_row():
    class Detector(nn.Module):
        def forward(self, x):
            return [{"boxes": row.expand(3, -1)} for row in x]

    torch.testing.assert_close(canter.Trainer(Detector()).predict(DATA[0], 2), Detector()(DATA[0]))


def test_a_stream_that_drops_its_last_rows_is_refused():
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.arange(5.0))

    with pytest.raises(ValueError, match="drop_last"):
        canter.Trainer(nn.Identity()).predict(DataLoader(Rows(), 2, drop_last=True))

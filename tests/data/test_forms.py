"""Data as users hold it."""

import random
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from support import Scale, assert_same, classes, hook, mean_of_model, mlp, plain_loop, sgd, trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import canter

X, Y = classes(22)
ORDER = np.random.default_rng(0).permutation(22)


def read_only(array):
    array.flags.writeable = False
    return array


def mapped(folder):
    np.save(folder / "x.npy", X.numpy())
    return np.load(folder / "x.npy", mmap_mode="r"), Y


def hugging_face(_):
    import datasets

    return datasets.Dataset.from_dict({"x": X.tolist(), "y": Y.tolist()})


FORMS = {
    "float64 and int32": lambda _: (X.double().numpy(), Y.int().numpy()),
    "column labels": lambda _: (X, Y[:, None]),
    "float labels": lambda _: (X, Y.double().numpy()),
    "byte labels": lambda _: (X, Y.byte()),
    "read-only": lambda _: (read_only(X.numpy().copy()), Y),
    "reversed": lambda _: (X.flip(0).numpy()[::-1], Y.flip(0).numpy()[::-1]),
    "big-endian": lambda _: (X.numpy().astype(">f4"), Y.numpy().astype(">i2")),
    "lists": lambda _: (X.tolist(), Y.tolist()),
    "frame": lambda _: (pd.DataFrame(X.numpy(), index=ORDER), pd.Series(Y.numpy(), index=ORDER)),
    "mixed frame": lambda _: (pd.DataFrame(X.numpy()).astype({1: "float64", 2: "Float64"}), pd.DataFrame(Y.numpy())),
    "mapped": mapped,
    "tensor dataset": lambda _: TensorDataset(X, Y),
    "subset": lambda _: torch.utils.data.Subset(TensorDataset(X, Y), range(22)),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_result_of_clean_tensors(form, tmp_path, compile):
    clean, other = (trainer(metrics={"accuracy": canter.metrics.Accuracy()}, compile=compile) for _ in "ab")
    clean.fit((X, Y), (X, Y), epochs=2, batch_size=4, val_batch_size=5)
    other.fit(data := FORMS[form](tmp_path), data, epochs=2, batch_size=4, val_batch_size=5)
    assert_same(clean, other)


def test_a_hugging_face_dataset_is_rows():
    clean, other = trainer(), trainer(loss=canter.Objective(lambda m, b: F.cross_entropy(m(b["x"]), b["y"])))
    clean.fit((X, Y), epochs=2, batch_size=4), other.fit(hugging_face(None), epochs=2, batch_size=4)
    assert_same(clean, other)


@pytest.mark.parametrize(
    ("data", "size", "words"),
    [
        ((X, Y[:20]), 4, r"data\[0\] has 22, data\[1\] has 20"),
        ((X, Y + 1), 4, "from 1 to 3.*0 to 2"),
        ((X, Y * 0.5), 22, "whole numbers"),
        ([(X, Y + 1)], None, "0 to 2"),
        ((X[:0], Y[:0]), 4, "empty"),
        ([], None, "empty"),
        ((pd.DataFrame({"a": [1.0], "town": ["Oslo"]}), Y[:1]), 1, "'town'.*text"),
        ((X[:2], pd.Series([1, None], dtype="Int64")), 1, "missing"),
        ((pd.DataFrame(X.numpy(), index=ORDER), pd.Series(Y.numpy(), index=ORDER[::-1])), 4, "different orders"),
        (([[1, 2], [3]], [0, 1]), 2, "different lengths"),
        (X, 4, "tuple"),
        ((X, Y), None, "needs batch_size"),
        ([(X, Y)], 4, "ready batches"),
        ("train.csv", 4, "Data must be"),
        (lambda: (X, Y), None, "iterable of batches"),
    ],
)
def test_bad_data_is_named_before_any_update(data, size, words, compile):
    fitted = trainer(compile=compile)
    with pytest.raises((ValueError, TypeError), match=words):
        fitted.fit(data, epochs=1, batch_size=size)
    torch.testing.assert_close(fitted.model.state_dict(), mlp().state_dict())


def test_whole_number_inputs_are_cast_for_a_model_that_takes_floats(compile):
    pixels = (X * 10).to(torch.int16)
    clean, other = trainer(compile=compile), trainer(compile=compile)
    (
        clean.fit((pixels.float(), Y), epochs=1, batch_size=4),
        other.fit((pd.DataFrame(pixels.numpy()), Y), epochs=1, batch_size=4),
    )
    assert_same(clean, other)


def batches_of(data, model=None, loss=None, **arguments):
    seen = []
    watch = hook(needs=["batch"], on_step=lambda t, e: seen.append(e.batch))
    trainer(model or Scale(), loss or mean_of_model(), hooks=[watch]).fit(data, **{"epochs": 1} | arguments)
    return seen


@pytest.mark.parametrize("loader", [False, True])
def test_batch_norm_never_gets_a_lone_row(loader):
    data, model = classes(65), mlp(nn.BatchNorm1d(8))
    arguments = {} if loader else {"batch_size": 64}
    seen = batches_of(DataLoader(TensorDataset(*data), 64) if loader else data, model, F.cross_entropy, **arguments)
    assert [len(y) for _, y in seen] == [65]
    expected = F.cross_entropy(model.eval()(data[0]), data[1]).item()
    assert trainer(model).evaluate(data, 64)["loss"] == pytest.approx(expected)


def test_fewer_rows_than_a_batch_are_one_step(compile):
    fitted = trainer(compile=compile)
    fitted.fit(classes(40), epochs=3, batch_size=128)
    assert fitted.step == 3


@pytest.mark.parametrize(("rows", "sizes"), [(10, [4, 4]), (12, [4, 4, 4])])
def test_drop_last_drops_only_a_partial_batch(rows, sizes):
    assert [len(x) for x in batches_of(canter.Batches(torch.ones(rows), 4, drop_last=True))] == sizes


def test_every_row_comes_once_an_epoch_in_a_new_order():
    first, second = torch.cat(batches_of(torch.arange(50.0), epochs=2, batch_size=7)).split(50)
    assert first.sort()[0].equal(torch.arange(50.0)) and second.sort()[0].equal(first.sort()[0])
    assert not first.equal(second)


def test_precut_batches_stay_whole():
    cut = torch.arange(24.0).view(6, 4)
    seen = torch.stack(batches_of(canter.Precut(cut)))
    assert not seen.equal(cut) and seen[seen[:, 0].argsort()].equal(cut)


def test_length_buckets_pad_little_and_lose_nothing():
    rows = [torch.ones(length) for length in torch.randint(1, 60, (200,))]
    seen = batches_of(canter.Batches(rows, 8, pad=0, lengths=len))
    assert sum(map(len, seen)) == 200 and sum(x.sum() for x in seen) == sum(map(len, rows))
    assert sum(x.numel() for x in seen) < 1.1 * sum(map(len, rows))
    with pytest.raises(ValueError, match="pad=0"):
        batches_of(canter.Batches(rows, 8))


def test_each_field_has_its_own_padding():
    rows = [{"x": [1.0] * n, "y": [2] * n} for n in (1, 2)]
    loss = canter.Objective(lambda m, b: m(b["x"]).mean())
    (batch,) = batches_of(canter.Batches(rows, 2, pad={"x": 0, "y": -100}), loss=loss, shuffle=False)
    assert batch["x"].tolist() == [[1, 0], [1, 1]] and batch["y"].tolist() == [[2, -100], [2, 2]]


def test_a_batch_transform_draws_afresh_and_repeatably():
    noisy = canter.Batches(torch.zeros(4), 2, transform=lambda x: x + torch.rand(2))
    one, other = (torch.cat(batches_of(noisy, epochs=2)) for _ in "ab")
    assert one.equal(other) and len(one.unique()) == 8


class Seven(IterableDataset):
    def __iter__(self):
        return iter([(X[:3], Y[:3])] * 7)


@pytest.mark.parametrize("data", [Seven(), lambda: iter(Seven()), DataLoader(Seven(), None)])
def test_batches_with_no_length(data, compile):
    fitted = trainer(compile=compile)
    assert len(fitted.fit(data, data, epochs=2)["val/loss"]) == 2 and fitted.step == 14


def test_a_used_up_generator_is_an_error():
    with pytest.raises(ValueError, match=r"epoch 2.*used up"):
        trainer().fit(iter(Seven()), epochs=2)
    with pytest.raises(ValueError, match="used up"):
        trainer().fit(Seven(), iter(Seven()), epochs=2)


def test_an_endless_source_goes_on_in_a_second_fit():
    source, seen = (torch.tensor([float(n)]) for n in range(10**9)), []
    fitted = trainer(
        Scale(), mean_of_model(), hooks=[hook(needs=["batch"], on_step=lambda t, e: seen.append(e.batch.item()))]
    )
    fitted.fit(source, steps=3), fitted.fit(source, steps=5)
    assert seen == [0, 1, 2, 3, 4] and fitted.history["step"] == [3, 5]


class Noise(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), random.random(), np.random.rand()])


def test_draws_differ_everywhere_and_do_not_depend_on_workers():
    forms = canter.Batches(Noise(), 2), canter.Batches(Noise(), 2, workers=2), DataLoader(Noise(), 2, num_workers=2)
    first, *others = (torch.cat(batches_of(form, epochs=2)) for form in forms)
    assert len(first.unique()) == 48 and all(other.equal(first) for other in others)


def test_workers_can_be_spawned():
    spawned = DataLoader(
        torch.utils.data.Subset(TensorDataset(X, Y), range(8)), 4, num_workers=1, multiprocessing_context="spawn"
    )
    assert torch.cat([y for _, y in batches_of(spawned, mlp(), F.cross_entropy)]).equal(Y[:8])


def test_a_loader_with_its_own_generator_keeps_its_order(compile):
    loaders = [DataLoader(TensorDataset(X, Y), 4, True, generator=torch.Generator().manual_seed(3)) for _ in "ab"]
    fitted, twin = trainer(compile=compile), mlp()
    fitted.fit(loaders[0], epochs=2)
    for batch in [*loaders[1], *loaders[1]]:
        plain_loop(twin, sgd(twin), batch, 4)
    torch.testing.assert_close(fitted.model.state_dict(), twin.state_dict())


def test_a_stock_loader_over_tensors_is_not_read_row_by_row(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    assert len(trainer().fit(DataLoader(TensorDataset(X, Y), 4, True), epochs=1)["train/loss"]) == 1


@pytest.mark.parametrize(
    "form", [lambda a: a, lambda a: a[::-1], pd.DataFrame, lambda a: pd.DataFrame(a).astype({0: "f4"})]
)
def test_the_set_is_never_copied_whole(form):
    x, y = form(np.zeros((500_000, 4))), torch.zeros(500_000, dtype=torch.int64)
    fitted = trainer()
    tracemalloc.start()
    fitted.fit((x, y), steps=2, batch_size=64)
    assert tracemalloc.get_traced_memory()[1] < 6e6
    tracemalloc.stop()


def test_columns_in_another_order_are_refused():
    frame, fitted = pd.DataFrame(X.numpy(), columns=list("abcd")), trainer()
    fitted.fit((frame, Y), epochs=1, batch_size=8)
    with pytest.raises(ValueError, match="order"):
        fitted.predict(frame[list("dcba")])


@pytest.mark.parametrize(
    ("loss", "labels", "words"),
    [(F.cross_entropy, Y % 2, "one output"), (nn.BCEWithLogitsLoss(), Y % 2 + 1, "from 1 to 2")],
)
def test_a_single_output_with_the_wrong_loss_or_labels(loss, labels, words):
    with pytest.raises(ValueError, match=words):
        trainer(nn.Linear(4, 1), loss).fit((X, labels), epochs=1, batch_size=8)


def test_an_error_inside_the_model_describes_the_batch():
    with pytest.raises(TypeError, match=r"(?s)float32\[22, 4\], int64\[22\].*inputs="):
        trainer().predict((X, Y), inputs=[0, 1])
    with pytest.raises(TypeError, match=r"canter\.Batches"):
        trainer().fit([(X[0], 1)], epochs=1)


def test_nan_in_the_data_is_pointed_out():
    spoilt = X.clone()
    spoilt[0, 2] = torch.nan
    with pytest.raises(canter.NonFiniteError, match=r"Tensor 0 of the batch.*\[0, 2\]"):
        trainer().fit((spoilt, Y), epochs=1, batch_size=8, shuffle=False)
    with pytest.warns(UserWarning, match="validation loss is not finite"):
        trainer().fit((X, Y), (spoilt, Y), epochs=1, batch_size=8)


@pytest.mark.parametrize("size", [1, 7, 16])
@pytest.mark.cpu_only
def test_predict_joins_a_recurrent_state_and_ignores_a_shuffle(size):
    model, x = nn.GRU(4, 3, 2, batch_first=True), torch.randn(22, 5, 4)
    torch.testing.assert_close(canter.Trainer(model).predict(DataLoader(x, size, shuffle=True)), model(x))


def test_a_stream_may_reuse_its_buffer():
    def reusing():
        buffer = torch.empty(2, 4)
        return ((buffer.copy_(x), y) for x, y in zip(X.split(2), Y.split(2)))

    one, other = trainer(accumulate=4), trainer(accumulate=4)
    one.fit(reusing, epochs=1), other.fit((X, Y), epochs=1, batch_size=2, shuffle=False)
    assert_same(one, other)


def test_a_sampler_may_grow_and_give_keys():
    class Growing:
        def set_epoch(self, epoch):
            self.keys = "abcdef"[: 2 + 2 * epoch]

        def __len__(self):
            return 2 if "keys" not in vars(self) else len(self.keys)

        def __iter__(self):
            return iter(self.keys)

    rows = {key: torch.tensor(float(at)) for at, key in enumerate("abcdef")}
    assert torch.cat(batches_of(DataLoader(rows, 2, sampler=Growing()), epochs=2)).tolist() == [0, 1, 0, 1, 2, 3]


def test_a_tokenizers_batch_keeps_its_type(compile):
    from transformers import BatchEncoding

    class Own(Scale):
        def forward(self, x):
            return (self.w * x).mean()

    batches = [BatchEncoding({"x": torch.ones(2)})]
    assert trainer(Own(), None, compile=compile).fit(batches, epochs=1)["train/loss"] == [1]
    assert trainer(Own(), canter.Objective(lambda m, b: m(b.x))).evaluate(batches) == {"loss": 1}


def test_standardize():
    x = torch.randint(255, (5, 2, 3), dtype=torch.uint8)
    flat = x.flatten(1).numpy().astype("f4")
    expected = (flat - flat.mean(1, keepdims=True)) / (flat.std(1, ddof=1, keepdims=True) + 1e-8)
    got = canter.Trainer(nn.Flatten(), preprocess=canter.standardize).predict(x)
    torch.testing.assert_close(got, torch.tensor(expected))

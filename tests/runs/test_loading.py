"""What comes back is the whole model, from the same job."""

import copy
import gc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import Scale, assert_same, classes, mean_of_model, mlp, trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import canter
from canter.demo import digits

(X, Y), VAL = classes(40), classes(12, seed=2)


class Centre(nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.register_buffer("mean", mean)

    def forward(self, x):
        return x - self.mean


def test_the_best_comes_with_its_preprocessing(tmp_path):
    val = VAL[0] + 5, VAL[1]
    history = trainer(preprocess=Centre(X.mean(0) + 5), run_dir=tmp_path).fit((X + 5, Y), val, epochs=5, batch_size=8)
    (fresh := trainer(mlp(seed=1), preprocess=Centre(torch.zeros(4)), run_dir=tmp_path)).load_best()
    assert fresh.evaluate(val)["loss"] == history.best["val/loss"]
    with pytest.raises(canter.RunError, match="preprocess=Centre"):
        trainer(run_dir=tmp_path).load_best()


def test_the_best_comes_with_the_criterions_weights_and_all_else_that_was_trained(tmp_path):
    class Head(nn.Linear):
        def forward(self, output, target):
            return F.cross_entropy(super().forward(output) * self.heat[0], target)

    class Cooling(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * self.scale

    def build():
        model, head = Cooling(*mlp()), Head(3, 3)
        model.scale, head.heat = 1.0, [nn.Parameter(torch.ones(()))]
        cool = type("Cool", (canter.Hook,), {"on_epoch": lambda *_: setattr(model, "scale", model.scale * 1.1)})
        optimizer = torch.optim.Adam([*model.parameters(), *head.parameters(), *head.heat], 0.05)
        return trainer(model, head, optimizer, hooks=[cool()], run_dir=tmp_path)

    first = build()
    history = first.fit((X, Y), VAL, epochs=12, batch_size=8)
    assert history.best["epoch"] < 12
    for each in (first, build()):
        each.load_best()
        assert each.evaluate(VAL)["loss"] == history.best["val/loss"]


def test_a_new_trainer_on_a_runs_folder_does_not_answer_from_random_weights(tmp_path):
    (first := trainer(run_dir=tmp_path)).fit((X, Y), VAL, epochs=2, batch_size=8)
    fresh = trainer(run_dir=tmp_path)
    for read in (lambda: fresh.evaluate(VAL, 8), lambda: fresh.predict(X)):
        with pytest.raises(canter.RunError, match="load_best"):
            read()
    fresh.model.load_state_dict(canter.read_weights(tmp_path))
    assert fresh.evaluate(VAL, 8) == first.evaluate(VAL)


def test_a_script_that_takes_a_baseline_can_be_rerun(tmp_path):
    def script():
        fitted = trainer(run_dir=tmp_path)
        return fitted.evaluate(VAL), fitted.fit((X, Y), VAL, epochs=2, batch_size=8)["val/loss"]

    assert script() == script()


def test_load_weights_says_which_it_took(tmp_path, capsys):
    trainer(run_dir=tmp_path).fit((X, Y), VAL, epochs=2, batch_size=8)
    trainer(progress=True).load_weights(tmp_path)
    said = capsys.readouterr().out
    assert "last weights" in said and "step 10" in said and "best.safetensors" in said


@pytest.mark.parametrize("by", ["a rerun", "load_best"])
def test_a_damaged_best_file_is_found_and_rebuilt(by, tmp_path):
    history = trainer(run_dir=tmp_path).fit((X, Y), VAL, epochs=2, batch_size=8)
    whole = (path := tmp_path / "best.safetensors").read_bytes()
    path.write_bytes(whole[:-16] + bytes(16))
    with pytest.raises(canter.RunError, match="checksum"):
        trainer().load_weights(path)
    fresh = trainer(run_dir=tmp_path)
    if by == "a rerun":
        fresh.fit((X, Y), VAL, epochs=2, batch_size=8)
        assert path.read_bytes() == whole
    fresh.load_best()
    assert fresh.evaluate(VAL)["loss"] == history.best["val/loss"] and path.read_bytes() == whole


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(
    "make", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.Tensor.cdouble, torch.Tensor.cfloat]
)
@pytest.mark.cpu_only
def test_sparse_and_complex_buffers_are_saved(make, tmp_path):
    def build(values, **options):
        model = mlp()
        model.register_buffer("held", make(values))
        return trainer(model, **options)

    build(torch.eye(4), run_dir=tmp_path).fit((X, Y), VAL, epochs=2, batch_size=8)
    from_run, from_file = build(torch.ones(4, 4), run_dir=tmp_path), build(2 * torch.eye(4))
    from_run.load_best(), from_file.load_weights(tmp_path / "best.safetensors")
    for each in (from_run, from_file):
        torch.testing.assert_close(each.model.held, make(torch.eye(4)))
    assert "0.weight" in load_file(tmp_path / "best.safetensors")


def test_what_the_caller_does_after_leaving_iterate_is_not_saved(tmp_path):
    fitted = trainer(model := Scale(), mean_of_model(), run_dir=tmp_path)
    records = fitted.iterate(torch.ones(4), -torch.ones(4), batch_size=4)
    while next(records)["epoch"] < 60:
        pass
    last = model.w.item()
    fitted.load_best()
    del records
    gc.collect()
    assert canter.read_weights(tmp_path)["w"] == last != model.w


def test_the_moving_average_of_a_short_run_is_a_trained_model():
    (x, y), model = digits(), nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    options = {"hooks": [canter.hooks.MovingAverage()], "metrics": {"a": canter.metrics.Accuracy()}}
    fitted = trainer(model, optimizer=torch.optim.Adam(model.parameters(), 0.003), **options)
    assert fitted.fit((x[:1400], y[:1400]), (x[1400:], y[1400:]), steps=220, batch_size=64)["val/a"][-1] > 0.92


def test_a_loaded_moving_average_can_be_applied(tmp_path):
    averages = [canter.hooks.MovingAverage() for _ in "ab"]
    first, second = (trainer(hooks=[average]) for average in averages)
    first.fit((X, Y), epochs=1, batch_size=8), first.save(tmp_path / "save"), second.load(tmp_path / "save")
    trained = copy.deepcopy(first.model[0].weight)
    averages[0].apply(), averages[1].apply()
    assert_same(first, second)
    assert not first.model[0].weight.equal(trained)


class Holds(Dataset):
    def __init__(self, contents):
        self.contents = contents

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return X[index], Y[index]


class Subclass(DataLoader):
    pass


ROWS = TensorDataset(X, Y)
OTHER_DATA = {
    "split": lambda n: DataLoader(ROWS, 8, sampler=SubsetRandomSampler(range(n, n + 32))),
    "split in a subclass": lambda n: Subclass(ROWS, 8, sampler=SubsetRandomSampler(range(n, n + 32))),
    "weights": lambda n: DataLoader(ROWS, 8, sampler=WeightedRandomSampler(torch.arange(40.0) + n, 32)),
    "frame": lambda n: DataLoader(Holds(pd.DataFrame({"file": list("ab") * 20, "label": Y.numpy() + n})), 8),
    "text in a frame": lambda n: DataLoader(Holds(pd.DataFrame({"label": ["cat"] * 39 + ["dog" * n]})), 8),
    "polars": lambda n: DataLoader(Holds(pl.DataFrame({"label": Y.numpy() + n})), 8),
    "dict": lambda n: DataLoader(Holds({"ids": X, "labels": Y + n}), 8),
}


@pytest.mark.parametrize("side", ["train", "val"])
@pytest.mark.parametrize("name", OTHER_DATA)
def test_other_rows_are_another_job(name, side, tmp_path):
    def run(number, epochs):
        data = {"train": DataLoader(ROWS, 8), "val": None} | {side: OTHER_DATA[name](number)}
        trainer(run_dir=tmp_path).fit(**data, epochs=epochs)

    run(0, 1), run(0, 2)
    with pytest.raises(canter.RunError, match="data"):
        run(1, 3)


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_in_another_order_are_refused_in_any_table_and_process(kind, tmp_path):
    def table(names, order=range(4)):
        return kind({name: X[:, at].numpy() for name, at in zip(names, order)})

    (first := trainer(run_dir=tmp_path)).fit((table("abcd"), Y), (table("abcd"), Y), epochs=1, batch_size=8)
    (fresh := trainer(run_dir=tmp_path)).load_best()
    for each in (first, fresh):
        torch.testing.assert_close(each.predict(table("Abcd")), first.model(X))
        for names in ("bacd", "bAcd"):
            with pytest.raises(ValueError, match="order"):
                each.predict(table(names, [1, 0, 2, 3]))


@pytest.mark.parametrize("loader", [False, True])
@pytest.mark.parametrize("stop", [17, 20])
def test_a_hugging_face_stream_resumes_and_reshuffles(stop, loader, tmp_path):
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    def run(folder, **total):
        seen, rows = [], datasets.Dataset.from_dict({"x": np.arange(80.0)}).to_iterable_dataset(num_shards=8)
        rows = rows.shuffle(seed=0, buffer_size=1).with_format("torch")
        loss = canter.Objective(lambda m, b: seen.append(b["x"].tolist()) or (m(b["x"]) / 80).sin().mean())
        fitted = trainer(Scale(), loss, run_dir=folder)
        fitted.fit(StatefulDataLoader(rows, 8) if loader else rows.batch(8), **total)
        return fitted, seen

    _, before = run(tmp_path, steps=stop)
    (resumed, after), (straight, seen) = run(tmp_path, epochs=4), run(None, epochs=4)
    assert_same(resumed, straight)
    assert resumed.history["step"] == [10, 20, 30, 40] and before + after == seen and seen[:10] != seen[10:20]


@pytest.mark.parametrize("stop", [7, 10])
def test_a_loader_subclass_with_a_generator_resumes(stop, tmp_path):
    def run(folder, steps):
        train, val = (Subclass(ROWS, 8, shuffle=True, generator=torch.Generator().manual_seed(1)) for _ in "ab")
        (fitted := trainer(run_dir=folder)).fit(train, val, steps=steps)
        return fitted

    run(tmp_path, stop)
    assert_same(run(tmp_path, 20), run(None, 20))


class Lookahead(torch.optim.Optimizer):
    """It shares its groups with the optimizer inside it, and keeps the rest of its state in attributes."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.inner, self.count = torch.optim.SGD(self.param_groups, momentum=0.9), 0
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    def step(self, closure=None):
        self.inner.step()
        self.count += 1
        for slow, p in zip(self.slow, self.param_groups[0]["params"]) if self.count % 3 == 0 else ():
            p.data.copy_(slow.lerp_(p.data, 0.5))


def test_an_optimizer_that_wraps_another_resumes(tmp_path, compile):
    def run(folder, epochs):
        options = {"schedule": canter.schedules.InverseTime(0.1), "run_dir": folder, "compile": compile}
        (fitted := trainer(model := mlp(), optimizer=Lookahead(model.parameters()), **options)).fit(
            (X, Y), epochs=epochs, batch_size=8
        )
        return fitted

    run(tmp_path, 1)
    assert_same(run(tmp_path, 3), run(None, 3))


def test_a_number_that_the_user_sets_outlasts_load_best():
    (fitted := trainer(mlp(nn.Dropout(0.1)))).fit((X, Y), VAL, epochs=1, batch_size=8)
    fitted.model[1].p = 0.4
    fitted.load_best()
    assert fitted.model[1].p == 0.4


def test_load_best_leaves_the_users_tensors_alone():
    class Remembers(nn.Linear):
        def forward(self, x):
            self.seen = x
            return super().forward(x)

    (x, y), test = classes(), torch.zeros(8, 4)
    batches = list(zip(x.clone().split(8), y.split(8)))
    fitted = trainer(Remembers(4, 3))
    fitted.fit(batches, epochs=3, best="train/loss", best_mode="max", validate_every=1)
    fitted.load_best()
    fitted.model(test)
    fitted.load_best()
    assert torch.equal(torch.cat([rows for rows, _ in batches]), x) and not test.any()


def test_a_preprocess_function_may_have_another_name(tmp_path):
    first = trainer(preprocess=lambda x: -x, run_dir=tmp_path)
    best = min(first.fit(classes(), classes(), epochs=2, batch_size=8)["val/loss"])
    second = trainer(preprocess=torch.neg, run_dir=tmp_path)
    second.load_best()
    assert second.evaluate(classes())["loss"] == best


def test_other_labels_behind_an_index_list_are_another_job(tmp_path):
    class Split(torch.utils.data.Dataset):
        def __init__(self, x, y):
            self.x, self.y, self.rows = x, y, list(range(16))

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, at):
            return self.x[self.rows[at]], self.y[self.rows[at]]

    x, y = classes()
    trainer(run_dir=tmp_path).fit(Split(x, y), epochs=1, batch_size=8)
    with pytest.raises(canter.RunError, match="another job"):
        trainer(run_dir=tmp_path).fit(Split(x, 2 - y), epochs=2, batch_size=8)

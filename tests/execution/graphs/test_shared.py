"""Trainers in one process share graphs, and get from them what they would have built themselves."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, classes, mlp, sgd, trainer
from torch import nn

import canter
from canter.execution.graphs import shared

DATA = classes(48)


def fit(seed=0, rate=0.1, middle=lambda: nn.Dropout(0.1), make=torch.optim.Adam, data=DATA, size=8, **options):
    model = mlp(nn.BatchNorm1d(8), middle(), seed=seed)
    options = {"loss": nn.CrossEntropyLoss(), "compile": True, "metrics": {"a": canter.metrics.Accuracy()}} | options
    fitted = trainer(model, optimizer=make(model.parameters(), rate), seed=seed, **options)
    fitted.fit(data, data, epochs=2, batch_size=size, val_batch_size=2)
    return fitted


def test_other_weights_rates_and_data_need_no_new_graph(builds):
    fit()
    assert len(builds) == 2  # the step, and validation
    fit(seed=1, rate=0.01, data=classes(48, seed=5))
    assert len(builds) == 2


OTHERS = {
    "dropout": {"middle": lambda: nn.Dropout(0.4)},
    "loss": {"loss": nn.CrossEntropyLoss(label_smoothing=0.2)},
    "function": {"loss": lambda output, target: F.cross_entropy(output * 2, target)},
    "optimizer": {"make": torch.optim.Adamax},
    "clip": {"clip": 0.01},
    "accumulate": {"accumulate": 2},
    "precision": {"precision": "bf16"},
    "metric": {"metrics": {"a": canter.metrics.TopK(2)}},
    "preprocess": {"preprocess": torch.sin},
    "data": {"data": (DATA[0].double(), DATA[1].int())},
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_trainer_with_other_settings_gets_the_bits_that_it_would_alone(name):
    alone = fit(**OTHERS[name], compile="traced")
    shared.forget()
    fit(compile="traced", clip=0.5 if name == "clip" else None)
    assert_same(fit(**OTHERS[name], compile="traced"), alone)


def test_trainers_may_take_turns_and_run_in_threads():
    def start(seed):
        fitted = trainer(mlp(nn.Dropout(), seed=seed), compile="traced", seed=seed)
        return fitted, fitted.iterate(DATA, epochs=3, batch_size=8)

    alone, in_turn, threaded = ([start(seed) for seed in (0, 1)] for _ in range(3))
    for _, records in alone:
        list(records)
    list(zip(*(records for _, records in in_turn)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(list, (records for _, records in threaded)))
    for others in (in_turn, threaded):
        for (one, _), (other, _) in zip(alone, others):
            assert_same(one, other)


def test_nothing_of_a_trainer_is_kept():
    def trial():
        x, y = classes(48)
        weights = torch.ones(3)
        fitted = fit(
            data=(x, y), compile="traced", loss=lambda output, target: F.cross_entropy(output, target, weights)
        )
        fitted.predict(x, 1)
        state = fitted.optimizer.state[fitted.model[0].weight]["exp_avg"]
        storages = [tensor.untyped_storage() for tensor in (x, y, weights, fitted.model[0].weight, state)]
        return list(map(weakref.ref, (fitted, fitted.model, fitted.optimizer, *storages)))

    references = trial()
    gc.collect(), gc.collect()
    assert [each() for each in references] == [None] * 8


def test_the_cache_is_bounded_and_a_full_one_refuses_no_trainer(monkeypatch):
    monkeypatch.setattr(shared, "_MOST_MODELS", 2), monkeypatch.setattr(shared, "_MOST_GRAPHS", 2)
    for width, slope in [(3, 0.1), (4, 0.1), *((5, slope / 10) for slope in range(1, 9))]:
        model = nn.Sequential(nn.Linear(4, width), nn.LeakyReLU(slope))
        trainer(model, optimizer=sgd(model), compile="traced").fit(DATA, steps=1, batch_size=8)
    assert len(shared._recent) == 2 and all(len(each.programs) <= 5 for each in shared._recent.values())

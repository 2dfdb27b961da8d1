"""Many runs of a small net, each contender in a fresh process with an empty cache.

Twenty runs are four rates by five folds, validated after every epoch.
"""

import contextlib
import importlib
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.model_selection import GridSearchCV, StratifiedKFold

from bench import job_list, job_runs
from bench.fresh import child, forget_peak, peak_megabytes
from bench.loops import Terminal
from bench.timing import heads, row

JOB = job_list.Job(job_list.table_net, job_list.ADAMW, partial(job_list.table, 16_000), 64, 20)
RATES, FOLDS = [3e-4, 1e-3, 3e-3, 1e-2], StratifiedKFold(5, shuffle=True, random_state=0)


def _one_run(train, x, y, rate, rows, held_out):
    job = replace(JOB, optimizer=partial(torch.optim.AdamW, lr=rate))
    with contextlib.redirect_stdout(Terminal()):
        data = [(torch.from_numpy(x[each]), torch.from_numpy(y[each])) for each in (rows, held_out)]
        return train(job, job.start(0), *data)["accuracy"]


def by_hand(train, processes, x, y):
    import joblib

    runs = [joblib.delayed(_one_run)(train, x, y, rate, *pair) for rate in RATES for pair in FOLDS.split(x, y)]
    return np.reshape(joblib.Parallel(processes)(runs), (len(RATES), -1)).mean(1).max()


def _network(inputs=None, outputs=None):
    return JOB.build()


def skorch(x, y):
    import skorch

    options = {"max_epochs": JOB.epochs, "batch_size": JOB.batch, "iterator_train__shuffle": True, "train_split": None}
    net = skorch.NeuralNetClassifier(
        _network(), criterion=torch.nn.CrossEntropyLoss, optimizer=torch.optim.AdamW, verbose=0, **options
    )
    return _search(net, x, y)


def estimator(x, y):
    from canter.sklearn import Classifier

    return _search(Classifier(_network, epochs=JOB.epochs, batch_size=JOB.batch, weight_decay=0.01), x, y)


def _search(net, x, y):
    return GridSearchCV(net, {"lr": RATES}, cv=FOLDS, n_jobs=-1, refit=False).fit(x, y).best_score_


def _build(lr):
    import canter

    model, metrics = JOB.build(), {"accuracy": canter.metrics.Accuracy()}
    return canter.Trainer(model, F.cross_entropy, torch.optim.AdamW(model.parameters(), lr), metrics=metrics)


def sweep(x, y):
    import canter

    result = canter.sweep(_build, (x, y), grid={"lr": RATES}, folds=FOLDS, epochs=JOB.epochs, batch_size=JOB.batch)
    return result.summary()["val/accuracy"].max()


TUNED = partial(job_runs.by_hand, tuned=True)
CONTENDERS = {
    "the tuned loop, 20 times": (partial(by_hand, TUNED, 1), ()),
    "the tuned loop under joblib": (partial(by_hand, TUNED, -1), ()),
    "Keras on JAX, 20 times": (partial(by_hand, job_runs.keras, 1), ("bench.keras_models",)),
    "skorch under `GridSearchCV`": (skorch, ("skorch",)),
    "`canter.sklearn` under `GridSearchCV`": (estimator, ("canter.sklearn",)),
    "`canter.sweep`": (sweep, ("canter.sweeps.sweep", "pandas")),
}


def sweeps(options):
    heads("Twenty runs: seconds from after the imports to the result", "", "seconds", "the best rate's accuracy")
    for name in CONTENDERS:
        if not options.only or any(each in name for each in options.only):
            with tempfile.TemporaryDirectory() as cache:
                run = child(cache, name, module="bench.sweeps")
            row(name, f"{run['seconds']:.1f}", f"{run['accuracy']:.3f}")


def memory(options):
    import canter

    def noting_memory(lr):
        peaks.append(peak_megabytes())
        return _build(lr)

    heads("Peak memory in the course of a sweep of 500 runs in this process", "runs", "MB")
    data, grid, peaks = tuple(column[:512] for column in JOB.data()), {"lr": np.geomspace(1e-4, 1e-2, 100)}, []
    forget_peak()
    canter.sweep(noting_memory, data, grid=grid, folds=5, epochs=2, batch_size=64, workers=1, progress=False)
    after_each = [*peaks[-499:], peak_megabytes()]  # earlier builds were for the sweep's plan
    for runs in (5, 100, 250, 500):
        row(runs, after_each[runs - 1])


if __name__ == "__main__":
    run, imports = CONTENDERS[sys.argv[1]]
    os.environ["KERAS_BACKEND"] = "jax"
    for name in ("torch._dynamo", *imports):
        importlib.import_module(name)
    x, y = (column.numpy() for column in JOB.data())
    began = time.perf_counter()
    with contextlib.redirect_stdout(Terminal()):
        accuracy = run(x, y)
    print(json.dumps({"seconds": time.perf_counter() - began, "accuracy": float(accuracy)}))

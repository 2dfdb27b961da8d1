"""Jobs that run unchanged on any number of processes: jobs.py FOLDER NAME... Each process saves what they return."""

import math
import os
import signal
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from support import Recurrent, Scale, classes, figures, hook, mean_of_model, mlp, sgd, trainer
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import canter
from canter.private import inductor

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DATA = classes(23, dtype=torch.float64)


def summary(fitted):
    weights = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in fitted.model.state_dict().items()}
    return {"weights": weights, "history": figures(fitted.history), "step": fitted.step}


def large():
    """One of its gradients travels alone. Only the first process's initial weights count."""
    torch.manual_seed(RANK)
    return nn.Sequential(nn.Linear(4, 520), nn.Tanh(), nn.Linear(520, 520), nn.Tanh(), nn.Linear(520, 3)).double()


def standard(data=None, model=None, stop=None, **options):
    model = model or large()
    hooks = [hook(on_step=lambda t, e: t.step == stop and t.stop())] if stop else []
    options |= {
        "metrics": {"c": canter.metrics.ConfusionMatrix()},
        "schedule": canter.schedules.WarmupLinear(),
        "clip": 1.0,
    }
    fitted = trainer(model, nn.CrossEntropyLoss(ignore_index=1), sgd(model, 0.01, momentum=0.9), hooks=hooks, **options)
    fitted.fit(canter.Batches(DATA, 2) if data is None else data, DATA, epochs=2)
    return fitted


class Subclass(DataLoader):
    pass


def same(folder):
    loader = DataLoader(torch.utils.data.Subset(TensorDataset(*DATA), range(23)), 5, shuffle=True)
    batches = list(zip(*(column.split(5) for column in DATA)))
    fits = [standard(), standard(accumulate=3), standard(loader), standard(batches), standard(batches, accumulate=2)]
    fits += [standard(Subclass(TensorDataset(*DATA), 5))]
    fits += [compiled := standard(compile=True, accumulate=2), standard(shard=True, accumulate=2)]
    assert compiled.plan.compiled
    return [*map(summary, fits), *(each.predict(DATA[0], 2) for each in (fits[0], fits[-1]))]


def uneven(folder):
    tester, values = trainer(Scale(), mean_of_model()), torch.tensor([10.0, 0, 0, 0, 0])
    padded = DataLoader(values, 2, sampler=DistributedSampler(values, shuffle=False))
    return [tester.evaluate(data, 2)["loss"] for data in (values, values[:1], padded)]


def time_first(folder):
    batches = [(torch.arange(6.0)[:, None].expand(6, 4), torch.zeros(6, 4))] * 3
    return trainer(Scale(), lambda output, target: output.cumsum(0).mean()).evaluate(batches)["loss"]


def whole_metric(folder):
    data = torch.tensor([0.0, 0, 3, 4]), torch.zeros(4)
    return trainer(Scale(), F.mse_loss, metrics={"m": lambda o, t: o.max() - o.min()}).evaluate(data, 2)["m"]


def streams(folder):
    results = []
    for wrap in (lambda batches: batches, lambda batches: lambda: iter(batches)):
        model, own = Scale(0.0), [torch.full((2,), 1.0 + 10 * RANK + at) for at in range(3 + 2 * RANK)]
        fitted = trainer(model, mean_of_model(), sgd(model, 1))
        fitted.fit(wrap(own), wrap(own), epochs=1)
        results.append([fitted.step, model.w.item(), fitted.history["val/loss"][0] / model.w.item()])
    return results


def together(folder):
    results = {}
    actions = {"stop": lambda t: t.stop(), "term": lambda t: os.kill(os.getpid(), signal.SIGTERM)}
    actions["nan"] = lambda t: t.model[0].register_forward_hook(lambda *args: args[-1] * math.nan)
    for name, act in actions.items():
        hooks = [hook(on_step=lambda t, e, act=act: t.step == 3 and act(t))] if RANK else []
        fitted, left = trainer(hooks=hooks, run_dir=canter.Run(folder / name, every=3 if name == "nan" else None)), None
        try:
            fitted.fit(classes(), epochs=2, batch_size=4)
        except (SystemExit, canter.NonFiniteError) as error:
            left = str(error)[:40]
        results[name] = fitted.step, left
    return results


def decay(folder):
    fitted, rates = (
        trainer(
            schedule=canter.schedules.WarmupLinear(),
            hooks=[hook(on_step=lambda t, e: rates.append(e.lr))],
            progress=True,
        ),
        [],
    )
    fitted.fit(classes(20), epochs=2, batch_size=4)
    return rates


def resumes(folder):
    results = []
    for name, options in {"plain": {}, "compiled": {"compile": True}, "sharded": {"shard": True}}.items():
        for run_dir, stop in ((folder / name, 5), (folder / name, 17), (folder / name, None), (None, None)):
            model = mlp(nn.Dropout(0.2), nn.BatchNorm1d(8)).double()
            fitted = standard(canter.Batches(classes(48), 4), model, stop, run_dir=run_dir, **options)
            results += [] if stop else [summary(fitted)]
    return results


def begin(folder):
    for name in ("moved", "moved-sharded"):
        standard(stop=5, run_dir=folder / name, shard="sharded" in name)


def go_on(folder):
    return [summary(standard(run_dir=folder / name, shard="sharded" in name)) for name in ("moved", "moved-sharded")]


def held(folder):
    model = large()
    whole, optimizer = 3 * sum(p.nbytes for p in model.parameters()), torch.optim.Adam(model.parameters())
    trainer(model, F.cross_entropy, optimizer, shard=True).fit(DATA, DATA, epochs=1, batch_size=8)
    tensors = [*model.parameters(), *(t for state in optimizer.state.values() for t in state.values() if t.dim())]
    return sum(tensor.to_local().untyped_storage().nbytes() for tensor in tensors) / whole


def different_rows(folder):
    try:
        trainer().fit(classes(seed=RANK), epochs=1, batch_size=4)
    except ValueError as error:
        return str(error)


def two_stages(run_dir=None, stop=None, **options):
    """Weights, splits, a whole metric and two optimizers."""
    model = mlp().double()
    weights = torch.arange(23) % 4
    hooks = [hook(on_step=lambda t, e: t.step == stop and t.stop())]
    fitted = trainer(model, metrics={"auc": canter.metrics.ROCAUC()}, hooks=hooks, clip=0.5, run_dir=run_dir, **options)
    train = canter.Batches(DATA, 6, weights=weights)
    val = canter.Splits(plain=DATA, weighted=canter.Batches(DATA, 5, weights=weights))
    fitted.fit(train, val, epochs=1, validate_first=True)
    optimizers = [sgd(model[0], momentum=0.5), torch.optim.Adam(model[2].parameters())]
    fitted.fit(train, val, epochs=3, optimizer=optimizers, schedule=canter.schedules.OneCycle())
    return summary(fitted) | {"stream": torch.cat(list(fitted.predict(DATA, 4, stream=True)))}


def carried(run_dir=None, stop=None):
    torch.manual_seed(0)
    model, text = Recurrent().double(), torch.randint(5, (6, 4, 4))
    hooks = [hook(on_step=lambda t, e: t.step == stop and t.stop())]
    fitted = trainer(model, canter.Objective(Recurrent.loss, carry=None), hooks=hooks, run_dir=run_dir)
    fitted.fit(canter.Precut(text), canter.Precut(text[:3]), epochs=2)
    return summary(fitted)


def features(folder):
    return [two_stages(), carried()]


def features_resumed(folder):
    for job in (two_stages, carried):
        job(folder / job.__name__, stop=7)
    return [job(folder / job.__name__) for job in (two_stages, carried)]


def restart(folder):
    def die(t, e):
        if t.step == 15 and RANK and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)

    results = []
    for run_dir in (canter.Run(folder / "restart", every=4), None):
        fitted = trainer(mlp(nn.Dropout()), hooks=[hook(on_step=die)], run_dir=run_dir)
        fitted.fit(classes(), epochs=4, batch_size=4)
        results.append(summary(fitted))
    return [*results, os.environ["TORCHELASTIC_RESTART_COUNT"]]


def dies(folder):
    trainer(hooks=[hook(on_step=lambda t, e: RANK and os._exit(1))]).fit(classes(), epochs=1, batch_size=4)


if __name__ == "__main__":
    inductor.compile_graph = lambda graph, *rest: graph
    root = Path(sys.argv[1])
    torch.save({name: globals()[name](root) for name in sys.argv[2:]}, root / f"{RANK}-of-{SIZE}.pt")

"""The other ways in, each beside a hand-written loop that does the same work."""

import io
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

import canter
from bench import loops
from bench.timing import heads, interleave, ratios, row, spread
from bench.workloads import WORKLOADS


def ways(options):
    heads("canter's speed as a multiple of a tuned loop that does the same work", "", "traced", "default")
    mlp, online = WORKLOADS["mlp"], WORKLOADS["online"]
    x, y = mlp.data()
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "x.npy"), x.numpy())
        mapped = np.load(Path(folder, "x.npy"), mmap_mode="r")
        indexed = partial(_indexed, x, y, 64)
        pictures = _Pictures(x[:2048], y)
        sequences = [(x[at : at + 32, 0, : 6 + at * 7 % 23], y[at : at + 32]) for at in range(0, 1024, 32)]
        cases = {
            "a stock DataLoader": (mlp, indexed, loops.loader(mlp, (x, y)), {}),
            "decoding and augmenting": (mlp, lambda: DataLoader(pictures, 64, True), canter.Batches(pictures, 64), {}),
            "sequences of 23 lengths": (replace(mlp, build=_Encoder), lambda: sequences, sequences, {}),
            "memory-mapped arrays": (mlp, partial(_indexed, mapped, y, 64), canter.Batches((mapped, y), 64), {}),
            "accumulate=4": (mlp, indexed, canter.Batches((x, y), 64), {"accumulate": 4}),
            "a logging hook, mlp": (mlp, indexed, canter.Batches((x, y), 64), {"hooks": [_Log()]}),
            "a logging hook, online": (
                online,
                partial(_indexed, *online.data(), 1),
                canter.Batches(online.data(), 1),
                {"hooks": [_Log()]},
            ),
        }
        for kind in ("RMSprop", "Adagrad", "Adadelta", "NAdam", "Rprop"):
            workload = replace(mlp, optimizer=partial(getattr(torch.optim, kind), lr=1e-3))
            cases[kind] = workload, indexed, canter.Batches((x, y), 64), {}
        for label, (workload, batches, data, settings) in cases.items():
            runs = {"plain": _tuned(workload, batches, **settings)}
            runs |= {compile: _ours(workload, data, compile=compile, **settings) for compile in ("traced", "auto")}
            seconds, _ = interleave(runs, options.rounds)
            row(label, *(spread(ratios(seconds, compile)) for compile in ("traced", "auto")))

    heads("Time as a multiple of the bare mlp's", "", "")
    extras = {"metrics": {"a": canter.metrics.Accuracy(), "c": canter.metrics.ConfusionMatrix()}}
    extras |= {"schedule": canter.schedules.WarmupCosine(100), "hooks": [canter.hooks.MovingAverage()]}
    small, large = (canter.Batches((x.repeat(n, 1, 1, 1), y.repeat(n)), 64) for n in (1, 10))
    runs = {"bare": _ours(mlp, small), "extras": _ours(mlp, small, **extras), "rows": _ours(mlp, large)}
    seconds, _ = interleave(runs, 3 * options.rounds)
    row("accuracy, confusion matrix, schedule and moving average", spread(ratios(seconds, "bare", "extras")))
    row("per row, with ten times the rows", spread([each / 10 for each in ratios(seconds, "bare", "rows")]))


def reading(options):
    """The first call, which builds any graph, is not timed."""
    tiers = {tier: {"eager": False, "traced": "traced", "native": True}[tier] for tier in options.tiers}
    columns = [f"{call}, {tier}" for call in ("evaluate", "predict") for tier in tiers]
    heads("Speed as a multiple of a plain no_grad loop at the training batch size", "", *columns)
    medians = []
    for label in options.workloads:
        workload = WORKLOADS[label]
        model, data = workload.start()[0].eval(), workload.data(max(32, 2 * workload.steps))
        batches = DataLoader(torch.utils.data.TensorDataset(*data), workload.batch)
        runs = {"evaluate": partial(_plain_loss, model, batches), "predict": partial(_plain_outputs, model, batches)}
        for tier, compile in tiers.items():
            trainer = canter.Trainer(model, F.cross_entropy, compile=compile, device="cpu")
            runs[f"evaluate, {tier}"] = partial(trainer.evaluate, data, workload.batch)
            runs[f"predict, {tier}"] = partial(trainer.predict, data[0], workload.batch)
        seconds, _ = interleave(runs, options.rounds)
        medians.append([median(ratios(seconds, name, name.partition(",")[0])) for name in columns])
        row(label, *(f"{each:.2f}" for each in medians[-1]))
    row("geometric mean", *(f"{geometric_mean(column):.2f}" for column in zip(*medians)))


@torch.no_grad()
def _plain_loss(model, batches):
    return sum(F.cross_entropy(model(x), y).item() * len(y) for x, y in batches)


@torch.no_grad()
def _plain_outputs(model, batches):
    return torch.cat([model(x) for x, _ in batches])


def _indexed(x, y, size):
    for index in torch.randperm(len(y)).split(size):
        yield x[index] if isinstance(x, torch.Tensor) else torch.from_numpy(x[index.numpy()]), y[index]


def _tuned(workload, batches, accumulate=1, hooks=()):
    fused = workload.optimizer.func in (torch.optim.SGD, torch.optim.Adam, torch.optim.Adagrad)
    model, optimizer = workload.start(**{"fused": True} if fused else {})

    def epoch():
        total = torch.zeros(())
        for at, (x, y) in enumerate(batches(), 1):
            loss = F.cross_entropy(model(x), y)
            (loss / accumulate if accumulate > 1 else loss).backward()
            total += loss.detach()
            if at % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
            for hook in hooks:
                hook.losses.append(loss.item())

    return epoch


def _ours(workload, data, **options):
    model, optimizer = workload.start()
    trainer = canter.Trainer(model, F.cross_entropy, optimizer, progress=False, device="cpu", **options)
    return trainer.iterate(data, epochs=10**6).__next__


class _Log(canter.Hook):
    def __init__(self):
        self.losses = []

    def on_step(self, trainer, event):
        self.losses.append(event.loss)


class _Pictures(Dataset):
    def __init__(self, x, y):
        self.files, self.y = [io.BytesIO() for _ in x], y
        for image, file in zip(x, self.files):
            Image.fromarray((image[0] * 255).byte().numpy()).save(file, "png")

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).rotate(np.random.uniform(-10, 10))
        return torch.from_numpy(np.asarray(image, np.float32) / 255), self.y[index]


class _Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(28, 96), nn.Linear(96, 10)
        self.layer = nn.TransformerEncoderLayer(96, 3, 192, batch_first=True)

    def forward(self, x):
        return self.head(self.layer(self.embed(x)).mean(1))

"""Kills a real run with SIGKILL at random moments, and checks that it ends as an undisturbed one does.

python scripts/soak.py --kills 200 [--compile] [--workers 2] [--stages]
"""

import argparse
import json
import multiprocessing
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # loaded once here, and not again in each restarted run
import torch.nn.functional as F
from torch import nn

import canter
from canter.demo import digits
from canter.runs import files


def jitter(batch):
    x, y = batch
    return x + 0.05 * torch.randn_like(x) + float(np.random.normal(0, 0.01)), y


class Reader(nn.Module):
    """Reads a digit row by row, and starts from its state after the digit before."""

    def __init__(self):
        super().__init__()
        self.places = nn.Embedding(40_000, 8).requires_grad_(False)  # large enough to be stored apart
        self.rnn, self.head = nn.GRU(8, 32, batch_first=True), nn.Sequential(nn.Dropout(0.2), nn.Linear(32, 10))

    def loss(self, batch, carry):
        states, carry = self.rnn(batch[0] + self.places.weight[:8], carry)
        scores = self.head(states[:, -1])
        return canter.Loss(F.cross_entropy(scores, batch[1]), output=scores, target=batch[1], carry=carry)


def train_in_stages(folder, options, started):
    """A head, and then the rest under two optimizers, with splits and a carry."""
    x, y = digits()
    data = x[:1760].view(55, 32, 8, 8), y[:1760].view(55, 32)
    train, near, far = (
        canter.Precut(tuple(t[part] for t in data)) for part in (slice(45), slice(45, 50), slice(50, 55))
    )
    torch.manual_seed(0)
    model, epochs = Reader(), 2 + options.kills // 16
    trainer = canter.Trainer(
        model,
        canter.Objective(Reader.loss, carry=None),
        torch.optim.AdamW(model.head.parameters(), 3e-3),
        schedule=canter.schedules.OneCycle(),
        metrics={"auc": canter.metrics.ROCAUC()},
        hooks=[Started(started)],
        clip=1.0,
        run_dir=canter.Run(folder, every=3),
        compile=options.compile,
        device="cpu",
        progress=False,
    )
    splits = canter.Splits(near=near, far=far)
    trainer.fit(train, splits, epochs=epochs // 2, validate_first=True)
    optimizers = [torch.optim.SGD(model.rnn.parameters(), 0.1, 0.9), torch.optim.AdamW(model.head.parameters(), 1e-3)]
    trainer.fit(train, splits, epochs=4 * epochs, optimizer=optimizers, schedule=canter.schedules.OneCycle())


def train(folder, options, started):
    x, y = digits()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))
    rows = torch.utils.data.Subset(torch.utils.data.TensorDataset(x, y), range(1500))
    canter.Trainer(
        model,
        F.cross_entropy,
        torch.optim.AdamW(model.parameters(), 3e-3),
        schedule=canter.schedules.OneCycle(),
        metrics={"confusion": canter.metrics.ConfusionMatrix()},
        hooks=[canter.hooks.MovingAverage(0.9), Started(started)],
        run_dir=canter.Run(folder, every=3),
        compile=options.compile,
        device="cpu",
        progress=False,
    ).fit(
        canter.Batches(rows, 64, transform=jitter, workers=options.workers),
        (x[1500:], y[1500:]),
        epochs=8 + options.kills // 2,
    )


class Started(canter.Hook):
    def __init__(self, event):
        self.event = event

    def follow(self):
        self.event.value = 1


def launch(folder, options):
    context = multiprocessing.get_context("fork")
    started = context.RawValue("b")
    process = context.Process(target=train_in_stages if options.stages else train, args=(folder, options, started))
    process.start()
    return process, started


def outcome(folder):
    lines = map(json.loads, (folder / files.HISTORY).read_text().splitlines())
    history = [{name: value for name, value in line.items() if not name.startswith("time/")} for line in lines]
    weights = {name: tensor.numpy().tobytes() for name, tensor in canter.read_weights(folder).items()}
    best = {name: tensor.numpy().tobytes() for name, tensor in canter.read_weights(folder / files.BEST).items()}
    return history, weights, best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--stages", action="store_true")
    parser.add_argument("--compile", action="store_true")
    options, chance = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as root:
        calm, killed, in_saves = Path(root, "calm"), Path(root, "killed"), 0
        for kill in range(options.kills):
            process, started = launch(killed, options)
            # Most kills come while it trains and saves, and some while it starts and resumes.
            while kill % 10 and not started.value and process.is_alive():
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.06))
            process.kill()
            process.join()
            assert process.exitcode == -signal.SIGKILL, (
                f"restart {kill} ended by itself, with status {process.exitcode}"
            )
            in_saves += any(killed.glob("saves/.*.tmp"))
        for folder in (killed, calm):
            process, _ = launch(folder, options)
            process.join()
            assert process.exitcode == 0
        assert outcome(killed) == outcome(calm), "the killed run ended differently"
        print(f"{options.kills} kills, {in_saves} with a save half done: the same weights, best weights and history")


if __name__ == "__main__":
    main()

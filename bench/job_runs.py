"""One contender on one job, in this process: python -m bench.job_runs JOB CONTENDER

Each trains, validates with accuracy after every epoch, shows its progress, and returns the last validation's figures.
"""

import contextlib
import importlib
import json
import logging
import os
import sys
import time
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from bench.fresh import forget_peak, peak_megabytes
from bench.job_list import JOBS
from bench.loops import Terminal


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x.numpy(), y.tolist()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] - 0.5, self.y[index]


def sequences(x, y):
    return [(row[row > 0], label) for row, label in zip(x, y)]


def pad(rows):
    tokens, labels = zip(*rows)
    return nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.stack(labels)


def loader(job, data, shuffle):
    if job.form == "padded":
        return DataLoader(sequences(*data), job.batch, shuffle, collate_fn=pad)
    return DataLoader((Rows if job.form == "dataset" else TensorDataset)(*data), job.batch, shuffle)


class Indexed:
    """Batches picked from the arrays by index."""

    def __init__(self, job, data, shuffle):
        self.job, self.data, self.order = job, data, torch.randperm if shuffle else torch.arange

    def __iter__(self):
        for index in self.order(len(self.data[0])).split(self.job.batch):
            *x, y = (column[index] for column in self.data)
            yield (x[0][:, : int((x[0] > 0).sum(1).max())], y) if self.job.form == "padded" else (*x, y)


def scores_and_labels(model, batch):
    output = model(*batch[:-1])
    return getattr(output, "logits", output).flatten(0, -2), batch[-1].flatten()


def by_hand(job, model, train, val, tuned):
    """Tuned, it has indexed batches, a fused optimizer and channels-last, and does not wait for the loss."""
    model = model.to(memory_format=torch.channels_last) if tuned else model
    fused = {"foreach": True} if job.optimizer.func is torch.optim.RMSprop else {"fused": True}
    optimizer, log = job.optimizer(model.parameters(), **fused if tuned else {}), []
    batches = Indexed if tuned and job.form != "dataset" else loader
    train, val = batches(job, train, shuffle=True), batches(job, val, shuffle=False)
    for epoch in range(job.epochs):
        model.train()
        total, steps = 0.0, 0
        for batch in train:
            optimizer.zero_grad()
            loss = F.cross_entropy(*scores_and_labels(model, batch))
            loss.backward()
            optimizer.step()
            total, steps = total + (loss.detach() if tuned else loss.item()), steps + 1
            if job.logs:
                log.append(loss.item())
        model.eval()
        val_loss = right = count = 0
        with torch.no_grad():
            for batch in val:
                scores, labels = scores_and_labels(model, batch)
                val_loss += F.cross_entropy(scores, labels, reduction="sum").item()
                right, count = right + (scores.argmax(1) == labels).sum().item(), count + len(labels)
        print(epoch, float(total / steps), val_loss / count, right / count)
    return {"loss": val_loss / count, "accuracy": right / count}


def lightning(job, model, train, val):
    import lightning

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.losses = model, []

        def training_step(self, batch):
            loss = F.cross_entropy(*scores_and_labels(self.model, batch))
            if job.logs:
                self.losses.append(loss.item())
            return loss

        def validation_step(self, batch):
            scores, labels = scores_and_labels(self.model, batch)
            figures = {"loss": F.cross_entropy(scores, labels), "accuracy": (scores.argmax(1) == labels).float().mean()}
            self.log_dict(figures, batch_size=len(labels))

        def on_train_epoch_end(self):
            print(self.current_epoch, self.trainer.callback_metrics)

        def configure_optimizers(self):
            return job.optimizer(self.parameters())

    trainer = lightning.Trainer(
        max_epochs=job.epochs, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False, num_sanity_val_steps=0,
    )  # fmt: skip
    trainer.fit(Module(), loader(job, train, shuffle=True), loader(job, val, shuffle=False))
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def keras(job, model, train, val):
    """Padded rows all have the greatest length, since each new length would be compiled anew."""
    import keras

    from bench.keras_models import build, channels_last

    def arrays(data):
        *x, y = map(channels_last, data)
        return x[0] if len(x) == 1 else x, y

    log = []
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: log.append(logs["loss"]))]
    steps = 1 if job.logs or len(train[0]) < 100 * job.batch else 25  # it divides the jobs' epochs
    twin = build(model, job.optimizer, arrays(train)[0], steps, metrics=["accuracy"])
    options = {"epochs": job.epochs, "verbose": 2, "callbacks": callbacks if job.logs else []}
    if job.form == "dataset":
        history = twin.fit(loader(job, train, True), validation_data=loader(job, val, False), shuffle=False, **options)
    else:
        history = twin.fit(*arrays(train), batch_size=job.batch, validation_data=arrays(val), **options)
    return {name: history.history[f"val_{name}"][-1] for name in ("loss", "accuracy")}


def by_word(output, target):
    return F.cross_entropy(output.flatten(0, 1), target.flatten())


def canter(job, model, train, val, compile="auto"):
    import canter

    class Log(canter.Hook):
        losses = []

        def on_step(self, trainer, event):
            self.losses.append(event.loss)

    loss, metrics = by_word if train[-1].dim() > 1 else F.cross_entropy, {"accuracy": canter.metrics.Accuracy()}
    options = {"metrics": metrics, "hooks": [Log()] * job.logs, "compile": compile, "device": "cpu"}
    trainer = canter.Trainer(model, loss, job.optimizer(model.parameters()), **options)
    if job.form == "dataset":
        history = trainer.fit(loader(job, train, True), loader(job, val, False), epochs=job.epochs)
    elif job.form == "padded":
        history = trainer.fit(
            *(canter.Batches(sequences(*data), job.batch, pad=0) for data in (train, val)), epochs=job.epochs
        )
    else:
        history = trainer.fit(train, val, epochs=job.epochs, batch_size=job.batch)
    spent = {part: sum(record.get(f"time/{part}", 0) for record in history.records) for part in PARTS}
    figures = {name: history[f"val/{name}"][-1] for name in ("loss", "accuracy")}
    return figures | {"tier": trainer.plan.tier, "reason": trainer.plan.reason, "spent": spent}


PARTS = ("train", "compile", "check", "data", "val")
CANTER = ("canter.trainer", "canter.metrics", "canter.display.terminal")
# Each with what it imports. Any of torch's optimizers imports Dynamo.
CONTENDERS = {
    "plain": (partial(by_hand, tuned=False), ()),
    "tuned": (partial(by_hand, tuned=True), ()),
    "keras": (keras, ("bench.keras_models",)),
    "lightning": (lightning, ("lightning",)),
    "canter": (canter, CANTER),
    "eager": (partial(canter, compile=False), CANTER),
    "traced": (partial(canter, compile="traced"), CANTER),
    "native": (partial(canter, compile=True), CANTER),
}

if __name__ == "__main__":
    job, (run, imports) = JOBS[sys.argv[1]], CONTENDERS[sys.argv[2]]
    os.environ["KERAS_BACKEND"] = "jax"
    for name in ("torch._dynamo", *job.imports, *imports):
        importlib.import_module(name)
    train, val = job.splits()
    forget_peak()
    began = time.perf_counter()
    with contextlib.redirect_stdout(Terminal()):
        results = [run(job, job.start(seed), train, val) for seed in range(job.repeats)]
    print(json.dumps(results[0] | {"seconds": time.perf_counter() - began, "peak": peak_megabytes()}))

"""What each feature adds to the step that it joins."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import canter
from bench.timing import heads, interleave, ratios, row, spread
from bench.workloads import WORKLOADS
from canter import metrics

COMPILE = {"eager": False, "traced": "traced", "native": True}


class OwnLoss(nn.Module):
    def __init__(self, body, as_dict):
        super().__init__()
        self.body, self.as_dict = body, as_dict

    def forward(self, x, y):
        scores = self.body(x)
        losses = {"class": F.cross_entropy(scores, y), "size": 1e-3 * scores.square().mean()}
        return losses if self.as_dict else losses["class"] + losses["size"]


class Strands(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(28, 64, batch_first=True), nn.Linear(64, 10)

    def loss(self, batch, *carry):
        states, last = self.rnn(batch[0][:, 0], *carry)
        return canter.Loss(F.cross_entropy(self.head(states[:, -1]), batch[1]), carry=last if carry else None)


def _epochs(compile, model=None, loss=F.cross_entropy, optimizer=None, weights=None, val=None, fit=(), **options):
    """A function that trains one more epoch."""
    mlp = WORKLOADS["mlp"]
    model = model or mlp.start()[0]
    optimizer = optimizer(model) if optimizer else mlp.optimizer(p for p in model.parameters() if p.requires_grad)
    trainer = canter.Trainer(model, loss, optimizer, compile=compile, progress=False, device="cpu", **options)
    return trainer.iterate(canter.Batches(mlp.data(), 64, weights=weights), val, epochs=10**6, **dict(fit)).__next__


def _two_optimizers(model):
    return [WORKLOADS["mlp"].optimizer(p for p in model.parameters() if p.dim() == dim) for dim in (1, 2)]


def _predicting(compile, stream):
    mlp = WORKLOADS["mlp"]
    trainer, data = canter.Trainer(mlp.start()[0], compile=compile, device="cpu"), mlp.data()
    return lambda: [None for _ in trainer.predict(data, 64, stream=True)] if stream else trainer.predict(data, 64)


def features(options):
    heads("Time with the feature, as a multiple of the time without", "", "beside", *options.tiers)
    mlp = WORKLOADS["mlp"]
    (x, y), cycle = mlp.data(), canter.schedules.OneCycle()
    val, accuracy = (x[:4096], y[:4096]), {"metrics": {"accuracy": metrics.Accuracy()}}
    splits = canter.Splits(near=(x[:2048], y[:2048]), far=(x[2048:4096], y[2048:4096]))
    cases = {
        "a stage": ("the trainer's schedule", {"schedule": cycle}, {"fit": {"schedule": cycle}}),
        "a schedule function": ("the trainer's schedule", {"schedule": cycle}, {"schedule": lambda n: 1e-3 / (1 + n)}),
        "two optimizers": ("one", {}, {"optimizer": _two_optimizers}),
        "`Splits`": ("the same rows as one set", {"val": val}, {"val": splits}),
        "row weights": ("none", accuracy, accuracy | {"weights": torch.rand(len(y))}),
        "`Whole`": ("`Accuracy`", accuracy, {"metrics": {"n": metrics.Whole(lambda o, t: (o.argmax(1) == t).sum())}}),
        "`ROCAUC` of ten classes": ("`Accuracy`", accuracy, {"metrics": {"auc": metrics.ROCAUC()}}),
        "a carry, on an LSTM": (
            "a fresh state",
            {"model": Strands(), "loss": canter.Objective(Strands.loss)},
            {"model": Strands(), "loss": canter.Objective(Strands.loss, carry=None)},
        ),
        "a dict of losses": ("their sum", *({"model": OwnLoss(mlp.start()[0], each), "loss": None} for each in (0, 1))),
    }
    makers = {
        label: (beside, partial(_epochs, **without), partial(_epochs, **given))
        for label, (beside, without, given) in cases.items()
    }
    makers["`predict(stream=True)`"] = (
        "all at once",
        partial(_predicting, stream=False),
        partial(_predicting, stream=True),
    )
    for label, (beside, *pair) in makers.items():
        if options.only and not any(name in label for name in options.only):
            continue
        cells = []
        for tier in options.tiers:
            seconds, _ = interleave(
                dict(zip(("without", "with"), (make(COMPILE[tier]) for make in pair))), options.rounds
            )
            cells.append(spread(ratios(seconds, "without", "with")))
        row(label, beside, *cells)

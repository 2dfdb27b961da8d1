"""The Galaxy Zoo and Crepe trainer's job: a 1-D conv net, counted in steps, from an endless source.

Each image is read as a sequence of 28 rows.
"""

import torch
import torch.nn.functional as F
from common import length
from fashion import fashion_mnist
from torch import nn

import canter

x, y = fashion_mnist("train")


def endless():
    while True:
        index = torch.randint(len(x), (128,))
        yield x[index], y[index]


class Watch(canter.Hook):
    every = 1000
    needs = ("input_grads",)

    def on_grads(self, trainer, event):
        first = event.grads["1.weight"].norm()
        print(f"step {event.step}: rate {event.lr}, gradient {first:.3f}, at the input {event.input_grads.norm():.3f}")


torch.manual_seed(0)
model = nn.Sequential(
    nn.Flatten(1, 2), nn.Conv1d(28, 96, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(96, 96, 3, padding=1),
    nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(96 * 7, 256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10),
)  # fmt: skip
trainer = canter.Trainer(
    model,
    F.cross_entropy,
    canter.optim.ClassicSGD(model.parameters(), lr=0.04, momentum=0.9, weight_decay=1e-5, rule="crepe"),
    schedule=canter.schedules.Table({1 + 1000 * halvings: 0.04 / 2**halvings for halvings in range(4)}),
    metrics={"accuracy": canter.metrics.Accuracy()},
    hooks=[Watch()],
    preprocess=canter.standardize,
)
history = trainer.fit(endless, validate_every=1000, profile=True, **length(steps=4000))
print(*(f"{part} {sum(history[f'time/{part}']):.1f} s" for part in ("data", "forward", "backward", "update")), sep=", ")
print(f"Test accuracy: {trainer.evaluate(fashion_mnist('test'))['accuracy']:.2%}")

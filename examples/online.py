"""The online trainer's job: a small tanh conv net on the UCI digits, one sample at a time."""

import torch
import torch.nn.functional as F
from common import length
from torch import nn

import canter
from canter.demo import digits

train, test = zip(*(column.split(1437) for column in digits()))
torch.manual_seed(0)
model = nn.Sequential(
    nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2),
    nn.Flatten(), nn.Linear(256, 64), nn.Tanh(), nn.Linear(64, 10),
)  # fmt: skip
trainer = canter.Trainer(
    model,
    F.cross_entropy,
    canter.optim.ClassicSGD(model.parameters(), lr=0.01, momentum=0.5, weight_decay=1e-4, rule="nnx"),
    schedule=canter.schedules.InverseTime(5e-7, by="sample"),
    metrics={"accuracy": canter.metrics.Accuracy()},
    preprocess=canter.standardize,
)
trainer.fit(train, batch_size=1, **length(epochs=10))
figures = trainer.evaluate(test)
print(f"Test accuracy: {figures['accuracy']:.2%}, at {figures.seconds_per_sample * 1e6:.0f} µs a sample")

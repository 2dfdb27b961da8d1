"""The traffic-sign trainer's job: two 5×5 conv blocks on 48×48 images, an epoch at a time."""

import torch
import torch.nn.functional as F
from common import length
from fashion import fashion_mnist
from torch import nn

import canter

(x, y), test = fashion_mnist("train"), fashion_mnist("test")
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2),
    nn.Flatten(), nn.Linear(32 * 9 * 9, 100), nn.ReLU(), nn.Linear(100, 10),
)  # fmt: skip
both = {"preprocess": lambda images: F.interpolate(images, 48), "metrics": {"accuracy": canter.metrics.Accuracy()}}
optimizer = canter.optim.ClassicSGD(canter.optim.spare_biases(model), lr=0.1, momentum=0.9, weight_decay=1e-4)
trainer = canter.Trainer(model, F.cross_entropy, optimizer, schedule=canter.schedules.InverseTime(1e-3), **both)
tester = canter.Trainer(model, F.cross_entropy, **both)  # testing needs no optimizer

for _ in trainer.iterate(canter.Batches((x, y[:, None]), 50, drop_last=True), **length(epochs=4)):
    print(f"Test accuracy: {tester.evaluate(test)['accuracy']:.2%}")

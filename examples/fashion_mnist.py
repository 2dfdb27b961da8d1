"""A small conv net on all of Fashion-MNIST. The plan says which tier it trains in, and why."""

import torch
import torch.nn.functional as F
from common import length
from fashion import fashion_mnist
from torch import nn

import canter

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2),
    nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2),
    nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10),
)  # fmt: skip
trainer = canter.Trainer(
    model,
    F.cross_entropy,
    torch.optim.AdamW(model.parameters(), 3e-3),
    schedule=canter.schedules.OneCycle(),
    metrics={"accuracy": canter.metrics.Accuracy()},
)
trainer.fit(fashion_mnist("train"), batch_size=100, **length(epochs=6))
print(trainer.plan.reason)
print(f"Test accuracy: {trainer.evaluate(fashion_mnist('test'))['accuracy']:.2%}")

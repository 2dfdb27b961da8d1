"""The detection trainer's job: a wide dropout MLP on pre-cut batches, with a confusion matrix."""

import torch
from common import length
from fashion import CLASSES, fashion_mnist
from torch import nn

import canter

x, y = fashion_mnist("train")
train = canter.Precut((x[: 430 * 128].view(430, 128, 784), y[: 430 * 128].view(430, 128)))
val = x[430 * 128 :].flatten(1), y[430 * 128 :]

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(784, 1024), nn.ReLU(), nn.Dropout(), nn.Linear(1024, 1024), nn.ReLU(), nn.Dropout(), nn.Linear(1024, 10)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
trainer = canter.Trainer(
    model,
    canter.per_row(nn.CrossEntropyLoss(reduction="sum")),
    optimizer,
    schedule=torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0),
    metrics={"confusion": canter.metrics.ConfusionMatrix(CLASSES)},
)
history = trainer.fit(train, val, **length(epochs=12))
print(history.tables["train/confusion"])
images, labels = fashion_mnist("test")
print(f"Test accuracy: {trainer.evaluate((images.flatten(1), labels))['confusion']:.2%}")

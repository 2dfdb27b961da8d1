"""`canter demo`: a small conv net on the UCI handwritten digits (see CREDIT.md)."""

from importlib.resources import as_file, files
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import canter

__all__ = ["digits"]


def digits() -> tuple[Tensor, Tensor]:
    """1,797 images as rows of 64 values from 0 to 1, and their labels, in a fixed shuffled order."""
    with as_file(files(__package__) / "digits.csv.gz") as path:
        table = torch.from_numpy(np.loadtxt(path, np.int64, delimiter=","))
    table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))]
    return table[:, :64] / 16, table[:, 64]


def run(run_dir: Path | None) -> None:
    train, val, test = zip(*(column.split([1237, 200, 360]) for column in digits()))
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.3), nn.Linear(512, 10),
    )  # fmt: skip
    trainer = canter.Trainer(
        model,
        F.cross_entropy,
        torch.optim.AdamW(model.parameters(), lr=0.01),
        schedule=canter.schedules.OneCycle(),
        metrics={"accuracy": canter.metrics.ConfusionMatrix()},
        run_dir=run_dir,
    )
    trainer.fit(train, val, epochs=12, batch_size=32)
    trainer.load_best()
    print(f"Held-out accuracy: {trainer.evaluate(test)['accuracy']:.2%} on {len(test[1])} digits")

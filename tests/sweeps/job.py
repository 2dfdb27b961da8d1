"""A sweep on two workers, from a script: job.py FOLDER EPOCHS. It prints its table."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import canter


def build(lr):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 3))
    return canter.Trainer(
        model, F.cross_entropy, torch.optim.Adam(model.parameters(), lr), compile=False, progress=False
    )


def table(folder, epochs, workers=2):
    generator = torch.Generator().manual_seed(0)
    data = torch.randn(400, 4, generator=generator), torch.randint(3, (400,), generator=generator)
    options = {"run_dir": folder, "epochs": epochs, "batch_size": 4, "workers": workers}
    return canter.sweep(build, data, grid={"lr": [0.01, 0.1]}, folds=2, **options).to_pandas().to_csv()


if __name__ == "__main__":
    print(table(sys.argv[1], int(sys.argv[2])), end="")

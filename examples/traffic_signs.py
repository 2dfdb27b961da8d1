"""The traffic-sign trainer's job: two 5×5 conv blocks on 48×48 images, an epoch at a time.

Give it a folder with a subfolder for each class, such as GTSRB's Final_Training/Images. Without one it writes
Fashion-MNIST out as files. The last fifth of each class is held out, since GTSRB's neighbouring files show one sign.
"""

import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from common import length, parser
from fashion import write_as_files
from torch import nn

import canter
from canter import images

parser.add_argument("folder", nargs="?")
parser.add_argument("--pictures", help="a folder for pictures of a batch and of the worst mistakes")
options = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    rows = images.from_folder(options.folder or write_as_files(scratch, 500 if options.steps else 15_000), 48)
    labels = np.array(rows.targets)
    is_held_out = np.arange(len(rows)) - np.searchsorted(labels, labels) >= 0.8 * np.bincount(labels)[labels]
    augment = [images.Turn(10, scale=0.1), images.Light()]
    train = canter.Batches(rows, 50, drop_last=True, subset=~is_held_out, cache=True, augment=augment)
    test = canter.Batches(rows, 50, subset=is_held_out, cache=True)

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(32 * 9 * 9, 100), nn.ReLU(), nn.Linear(100, len(rows.classes)),
    )  # fmt: skip
    both = {"preprocess": lambda pixels: pixels / 255 - 0.5, "metrics": {"accuracy": canter.metrics.Accuracy()}}
    optimizer = canter.optim.ClassicSGD(canter.optim.spare_biases(model), lr=0.1, momentum=0.9, weight_decay=1e-4)
    trainer = canter.Trainer(model, F.cross_entropy, optimizer, schedule=canter.schedules.InverseTime(1e-3), **both)
    tester = canter.Trainer(model, F.cross_entropy, **both)  # testing needs no optimizer

    for _ in trainer.iterate(train, **length(epochs=6)):
        print(f"Test accuracy: {tester.evaluate(test)['accuracy']:.2%}")
    if options.pictures:
        images.save_batch(trainer, train, f"{options.pictures}/batch.png")
        images.save_mistakes(trainer, test, f"{options.pictures}/mistakes.png")

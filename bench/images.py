"""A small conv net on JPEG files, each contender in a fresh process with an empty cache.

The files are Fashion-MNIST, tinted and enlarged to between 64 and 128 pixels a side, and are read at 32 × 32.
"""

import contextlib
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset

from bench.fresh import child, peak_megabytes
from bench.loops import Terminal
from bench.timing import heads, row
from examples.fashion import fashion_mnist

FILES, EPOCHS, SIZE, BATCH = 5000, 15, 32, 64


def write_files(folder, count):
    chance = random.Random(0)
    for at, (image, label) in enumerate(zip(*(column[:count] for column in fashion_mnist("train")))):
        tint = tuple(chance.randint(128, 255) for _ in range(3))
        picture = ImageOps.colorize(Image.fromarray((image[0] * 255).byte().numpy()), "black", tint)
        Path(folder, str(int(label))).mkdir(exist_ok=True)
        picture.resize([chance.randint(64, 128) for _ in range(2)]).save(f"{folder}/{int(label)}/{at}.jpg", quality=90)


def start():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(32 * 6 * 6, 64), nn.ReLU(), nn.Linear(64, 10),
    )  # fmt: skip


class Decoded(Dataset):
    """The image is made small before it is augmented, which is the quicker order."""

    def __init__(self, folder):
        self.files = sorted(Path(folder).glob("*/*.jpg"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB").resize((SIZE, SIZE), Image.BILINEAR)
        image = image.rotate(random.uniform(-15, 15), Image.BILINEAR)
        image = ImageOps.mirror(image) if random.random() < 0.5 else image
        image = ImageEnhance.Brightness(image).enhance(random.uniform(0.8, 1.2))
        image = ImageEnhance.Contrast(image).enhance(random.uniform(0.8, 1.2))
        return torch.from_numpy(np.array(image)), int(self.files[index].parent.name)


def tuned(folder, workers):
    workers, model = int(workers), start().to(memory_format=torch.channels_last)
    torch.set_num_threads(max(1, torch.get_num_threads() - workers))  # threads that share a core spin
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = DataLoader(Decoded(folder), BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    for _ in range(EPOCHS):
        total = 0
        for x, y in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.permute(0, 3, 1, 2) / 255 - 0.5), y)
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(y)
        print(mean := float(total) / len(loader.dataset))
    return {"loss": mean}


def ours(folder, how):
    import canter
    from canter import images

    rows, model = images.from_folder(folder, SIZE), start()
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = canter.Trainer(model, F.cross_entropy, optimizer, preprocess=lambda x: x / 255 - 0.5, device="cpu")
    if how == "arrays":
        data = canter.Batches((torch.stack([image for image, _ in rows]), torch.tensor(rows.targets)), BATCH)
    else:
        data = canter.Batches(rows, BATCH, cache=True, augment=[images.Turn(15), images.Flip(), images.Light()])
    began = time.perf_counter()
    history = trainer.fit(data, epochs=2 if how == "brief" else EPOCHS)
    filling, epoch = time.perf_counter() - began - sum(history["time/seconds"]), median(history["time/seconds"][1:])
    return {"loss": history["train/loss"][-1], "epoch": epoch, "filling": filling, "tier": trainer.plan.tier}


def _run(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        return child(cache, *arguments, module="bench.images")


def jpegs():
    heads(f"{EPOCHS} epochs on {FILES:,} JPEG files", "", "seconds", "a later epoch", "last training loss")
    with tempfile.TemporaryDirectory() as folder:
        write_files(folder, FILES)
        for workers in range(min(os.cpu_count(), 8) + 1):
            run = _run("tuned", folder, workers)
            row(f"the tuned loop, {workers} workers", f"{run['seconds']:.1f}", "", f"{run['loss']:.3f}")
        for label, how in (("canter", "cached"), ("canter on plain arrays, not augmented", "arrays")):
            run = _run("ours", folder, how)
            row(f"{label} ({run['tier']})", f"{run['seconds']:.1f}", f"{run['epoch']:.2f}", f"{run['loss']:.3f}")


def caching(options):
    heads("A cache of images", "files", "filling, µs a row", "an epoch, µs a row", "peak MB beyond the cache")
    for count in (FILES, 10 * FILES):
        with tempfile.TemporaryDirectory() as folder:
            write_files(folder, count)
            run = _run("ours", folder, "brief")
        times = (f"{run[part] / count * 1e6:.0f}" for part in ("filling", "epoch"))
        row(f"{count:,}", *times, run["peak"] - (count * 3 * SIZE**2 >> 20))


if __name__ == "__main__":
    import torch._dynamo  # any of torch's optimizers imports it

    if sys.argv[1] == "ours":
        import canter.images  # noqa: F401
    began = time.perf_counter()
    with contextlib.redirect_stdout(Terminal()):
        result = {"tuned": tuned, "ours": ours}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(result | {"seconds": time.perf_counter() - began, "peak": peak_megabytes()}))

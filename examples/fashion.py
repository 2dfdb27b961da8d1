"""Data for the examples and the benchmark.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research, MIT licence). It is read from the
folder that FASHION_MNIST names, or from Debian's `dataset-fashion-mnist`, or else downloaded.
"""

import gzip
import os
from functools import cache
from pathlib import Path

import numpy as np
import torch

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
CLASSES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Boot"]


def _read(name, header):
    folder = Path(
        os.environ.get("FASHION_MNIST") or (DEBIAN if DEBIAN.exists() else Path.home() / ".cache/fashion-mnist")
    )
    if not (folder / name).exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(URL + name, str(folder / name))
    return torch.from_numpy(
        np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header).copy()
    )


@cache
def fashion_mnist(split):
    """For "train" or "test": images N×1×28×28 from 0 to 1, and labels."""
    prefix = {"train": "train", "test": "t10k"}[split]
    images = _read(f"{prefix}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    return images.float().div_(255), _read(f"{prefix}-labels-idx1-ubyte.gz", 8).long()


def write_as_files(folder, rows):
    """So many training images as PNG files, with a subfolder for each class."""
    from PIL import Image

    for name in CLASSES:
        Path(folder, name).mkdir(parents=True)
    for at, (image, label) in enumerate(zip(*(column[:rows] for column in fashion_mnist("train")))):
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(Path(folder, CLASSES[label], f"{at}.png"))
    return folder

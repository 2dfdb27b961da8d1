"""Every random draw derives from the seed and a place in the run, so no generator's state needs saving."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch

_MASK = 0xFFFFFFFF  # torch's CPU generator and NumPy's global one take 32 bits


class Use(IntEnum):
    STEP = 1
    ORDER = 2
    DATA = 3
    HOOK = 4
    EVAL = 5


def derive(*place: int) -> int:
    """A 32-bit seed. Places that differ only in their last number never share one."""
    value = 0x9E3779B9
    for number in place:
        value = (value + number + (number >> 32) * 0x9E3779B9) & _MASK
        value = ((value ^ (value >> 16)) * 0x85EBCA6B) & _MASK
        value = ((value ^ (value >> 13)) * 0xC2B2AE35) & _MASK
        value ^= value >> 16
    return value


def seed_torch(value: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(value)  # torch.manual_seed visits every backend and costs 200 times more
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)


def seed_all(value: int, device: torch.device | None = None) -> None:
    seed_torch(value, device)
    random.seed(value)
    np.random.seed(value ^ 0x5BD1E995)  # NumPy and torch share an algorithm: one seed would give them the same bits


@contextmanager
def borrowed(device: torch.device) -> Iterator[None]:
    """Put the global random streams back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    on_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng([] if on_cpu else [device], device_type="cpu" if on_cpu else device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

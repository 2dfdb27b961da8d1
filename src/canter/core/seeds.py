"""Every random draw derives from the seed and a place in the run, so no generator's state needs saving."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch

_MASK = 0xFFFFFFFF  # torch's CPU generator and NumPy's global one take 32 bits

# The global streams are one for all threads. Whoever seeds them holds this until its draws are made.
lock = threading.RLock()
_borrowers: list[Any] = []  # what each of them found
_running_on: list[torch.device] = []


def _forget_other_threads() -> None:
    global lock
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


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


class StepSeeds:
    """One process's seeds for its steps, and for the hooks between them."""

    def __init__(self, seed: int, rank: int, first: int | None = None) -> None:
        """`first`, if given, stands in for the next step's seed."""
        self.steps, self.hooks, self.first = derive(seed, Use.STEP, rank), derive(seed, Use.HOOK, rank), first

    def for_step(self, attempts: int) -> int:
        first, self.first = self.first, None
        return derive(self.steps + attempts) if first is None else first

    def for_hooks(self, attempts: int) -> int:
        return derive(self.hooks + attempts)


def seed_torch(value: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(value)  # torch.manual_seed visits every backend and costs 200 times more
    if device is not None and device.type != "cpu" and device not in _running_on:
        seed_device(value, device)


def seed_device(value: int, device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)


@contextmanager
def running_on(value: int, device: torch.device) -> Iterator[None]:
    """The device's stream is seeded now, and then runs on from step to step, as in a plain loop."""
    seed_device(value, device)
    _running_on.append(device)
    try:
        yield
    finally:
        _running_on.remove(device)


def seed_all(value: int, device: torch.device | None = None) -> None:
    with lock:
        seed_torch(value, device)
        random.seed(value)
        np.random.seed(value ^ 0x5BD1E995)  # NumPy and torch share an algorithm: one seed would give both the same bits


def torch_borrowed(device: torch.device) -> Any:
    """A context that puts torch's streams back afterwards."""
    on_cpu = device.type == "cpu"
    return torch.random.fork_rng([] if on_cpu else [device], device_type="cpu" if on_cpu else device.type)


@contextmanager
def borrowed(device: torch.device) -> Iterator[None]:
    """Put the global random streams back afterwards. Of several threads, the last to leave puts back the user's."""
    module = None if device.type == "cpu" else torch.get_device_module(device)
    with lock:
        found: list[Any] = [
            random.getstate(),
            np.random.get_state(),
            torch.get_rng_state(),
            module and module.get_rng_state(device),
        ]
        _borrowers.append(found)
    try:
        yield
    finally:
        with lock:
            at = next(at for at, each in enumerate(_borrowers) if each is found)
            del _borrowers[at]
            if at < len(_borrowers):  # another thread came later, and found the streams as this one had seeded them
                _borrowers[at][:3] = found[:3]
            else:
                random.setstate(found[0])
                np.random.set_state(found[1])
                torch.set_rng_state(found[2])
            if module is not None:
                module.set_rng_state(found[3], device)


def around_seeding(device: torch.device) -> Any:
    """A context that puts back the streams that `seed_all` seeds."""
    return borrowed(torch.device("cpu") if device in _running_on else device)

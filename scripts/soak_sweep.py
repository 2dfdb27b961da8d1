"""Kills a sweep with SIGKILL at random moments, and checks that it ends with an undisturbed one's table.

python scripts/soak_sweep.py --kills 20
"""

import argparse
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # loaded once here, and not again in each restarted sweep
import torch.nn.functional as F
from torch import nn

import canter
from canter.demo import digits


def build(lr):
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))
    return canter.Trainer(model, F.cross_entropy, torch.optim.AdamW(model.parameters(), lr), progress=False)


def table(folder, kills):
    options = {"run_dir": canter.Run(folder, every=50), "epochs": 2 * kills, "batch_size": 32}
    return canter.sweep(build, digits(), grid={"lr": [1e-3, 1e-2]}, folds=3, seeds=2, **options).to_pandas()


def in_a_group_of_its_own(folder, kills):
    os.setpgrp()
    table(folder, kills)


def records(folder):
    return sum(path.stat().st_size for path in folder.glob("*/history.jsonl"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills, chance = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as root:
        calm, killed = Path(root, "calm"), Path(root, "killed")
        for kill in range(kills):
            process = multiprocessing.get_context("fork").Process(target=in_a_group_of_its_own, args=(killed, kills))
            before = records(killed)
            process.start()
            while records(killed) <= before and process.is_alive():
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 0.4))
            (os.killpg if kill % 2 else os.kill)(process.pid, signal.SIGKILL)  # with its workers, or without
            process.join()
            assert process.exitcode == -signal.SIGKILL, f"restart {kill} ended by itself"
        resumed = table(killed, kills)
        assert resumed.equals(table(calm, kills)) and set(resumed["state"]) == {"finished"}, resumed
        print(f"{kills} kills: the same table of {len(resumed)} runs")


if __name__ == "__main__":
    main()

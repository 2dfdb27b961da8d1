"""Two processes of one thread each. Every contender gets the same global batch."""

import os
import subprocess
import sys
from dataclasses import replace
from statistics import geometric_mean, median

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from bench import loops
from bench.timing import heads, interleave, ratios, row, spread
from bench.workloads import WORKLOADS


def processes(options):
    names = "accelerate", "lightning", "canter", "canter ÷ best peer"
    heads(
        "Speed as a multiple of a plain DistributedDataParallel loop",
        "",
        "plain, µs a step",
        *names,
        "reduce, µs",
        "MB reduced",
    )
    sys.stdout.flush()
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [*torchrun, "-m", "bench.processes", str(options.rounds), *options.workloads]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


def plain(workload, data):
    model, optimizer = workload.start()
    model, rows = torch.nn.parallel.DistributedDataParallel(model), TensorDataset(*data)
    batches = DataLoader(rows, workload.batch, sampler=DistributedSampler(rows))

    def epoch():
        batches.sampler.set_epoch(batches.sampler.epoch + 1)
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            loss.item()

    return epoch


def main(rounds, labels):
    dist.init_process_group("gloo")
    medians = []
    for label in labels:
        whole = WORKLOADS[label]
        whole = replace(whole, batch=max(2, whole.batch), steps=min(whole.steps, 128))
        half, data = replace(whole, batch=whole.batch // 2), whole.data()
        flat = torch.zeros(sum(p.numel() for p in whole.build().parameters()))
        runs = {
            "plain": plain(half, data),
            "accelerate": loops.accelerate(half, data, "cpu", None),
            "lightning": loops.lightning(half, data, "cpu", None, devices=2, strategy="ddp"),
            "canter": loops.canter(whole, data, "cpu", None),
            "reduce": lambda flat=flat: [dist.all_reduce(flat) for _ in range(10)],
        }
        seconds, _ = interleave(runs, rounds)
        best = min(("plain", "accelerate", "lightning"), key=lambda name: median(seconds[name]))
        speeds = [
            *(ratios(seconds, name) for name in ("accelerate", "lightning", "canter")),
            ratios(seconds, "canter", best),
        ]
        medians.append([median(each) for each in speeds])
        if dist.get_rank() == 0:
            step, reduce = median(seconds["plain"]) / whole.steps * 1e6, median(seconds["reduce"]) * 1e5
            row(label, f"{step:,.0f}", *map(spread, speeds), f"{reduce:,.0f}", f"{flat.nbytes / 1e6:.1f}")
    if dist.get_rank() == 0:
        row("geometric mean", "", *(f"{geometric_mean(column):.2f}" for column in zip(*medians)), "", "")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

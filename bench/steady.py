"""Steady-state speed, and the loss that it reaches."""

from dataclasses import replace
from statistics import geometric_mean, mean, median

import torch

from bench import loops
from bench.timing import heads, interleave, ratios, row, spread
from bench.workloads import WORKLOADS


def steady(options):
    names = [name for name in loops.CONTENDERS if name in {"plain", "canter", *options.contenders}]
    names = [name for name in names if not (options.dtype and name in ("ignite", "skorch"))]  # no bf16 on a CPU
    heads("Speed as a multiple of the plain loop", "", "plain, µs a step", *names[1:], "canter ÷ best peer")
    medians, losses = [], {}
    for label in options.workloads:
        workload = WORKLOADS[label]
        if options.device == "cuda":
            workload = replace(workload, steps=max(workload.steps, 192))
        epochs = {
            name: loops.CONTENDERS[name](workload, workload.data(), options.device, options.dtype) for name in names
        }
        seconds, losses[label] = interleave(epochs, options.rounds)
        speeds = {name: ratios(seconds, name) for name in names}
        best = max((name for name in names if name in loops.PEERS), key=lambda name: median(speeds[name]))
        lead = ratios(seconds, "canter", best)
        medians.append([*(median(speeds[name]) for name in names[1:]), median(lead)])
        cells = [spread(speeds[name]) for name in names[1:]]
        row(label, f"{median(seconds['plain']) / workload.steps * 1e6:,.0f}", *cells, f"{spread(lead)} ({best})")
        if not epochs["canter"].trainer.plan.compiled:
            print(epochs["canter"].trainer.plan.reason)
    row("geometric mean", "", *(f"{geometric_mean(column):.2f}" for column in zip(*medians)))
    heads("Mean loss in the last round", "", *names)
    for label, reached in losses.items():
        row(label, *(f"{reached[name]:.3f}" for name in names))


def seeds(options):
    heads("The third epoch's loss over five seeds", "", "plain: mean (least to greatest)", "canter, compiled", "within")
    for label in options.workloads:
        found = {"plain": [], "canter": []}
        for seed in range(5):
            workload = replace(WORKLOADS[label], seed=seed)
            given = workload, workload.data(), options.device, options.dtype
            for name, epoch in (
                ("plain", loops.plain(*given)),
                ("canter", loops.canter(*given, seed=seed, compile=True)),
            ):
                torch.manual_seed(seed)
                found[name].append([epoch() for _ in range(3)][-1])
        cells = (f"{mean(each):.3f} ({min(each):.3f} to {max(each):.3f})" for each in found.values())
        row(label, *cells, "yes" if min(found["plain"]) <= mean(found["canter"]) <= max(found["plain"]) else "no")

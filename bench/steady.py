"""Steady-state speed, and the loss that it reaches."""

from dataclasses import replace
from statistics import geometric_mean, mean, median

import canter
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


class _Keep(canter.Hook):
    needs = ("batch",)

    def __init__(self):
        self.batches = []

    def on_step(self, trainer, event):
        self.batches.append(event.batch)


def seeds(options):
    """The plain loop runs twice: on the batches that canter drew, and on its own."""
    names = "canter, compiled", "plain, on the same batches", "plain, on its own shuffle"
    heads("The third epoch's loss over five seeds: mean (least to greatest)", "", *names)
    for label in options.workloads:
        found = []
        for seed in range(5):
            workload, keep = replace(WORKLOADS[label], seed=seed), _Keep()
            given = workload, workload.data(), options.device, options.dtype
            ours = loops.canter(*given, seed=seed, compile=True, hooks=[keep])
            epochs = ours, loops.plain(*given, keep.batches), loops.plain(*given)
            for _ in range(3):
                keep.batches.clear()
                losses = [epoch() for epoch in epochs]
            found.append(losses)
        row(label, *(f"{mean(each):.3f} ({min(each):.3f} to {max(each):.3f})" for each in zip(*found)))

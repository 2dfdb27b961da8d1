"""What the check of graphs costs."""

import math

import torch.nn.functional as F

import canter
from bench.timing import heads, row
from bench.workloads import WORKLOADS
from canter.execution.graphs.dry_runs import FIRST_WAIT, GROWTH


def checks(options):
    """The share is that of the shortest run which "auto" compiles, from the times of its first steps."""
    heads("The check of graphs", "", "auto compiles from (steps)", "checks in such a run", "ms a check", "share of it")
    for label in options.workloads:
        workload = WORKLOADS[label]
        shortest = int(_fit(workload, options, "auto", 2).plan.reason.split()[-1].rstrip(".").replace(",", ""))
        steps = max(70, 4 * workload.steps)
        record = _fit(workload, options, True, steps).history.records[-1]
        check = record["time/check"] / _checks_in(steps)
        step = (record["time/train"] - record["time/check"] - record["time/compile"]) / steps
        checking = check * _checks_in(shortest)
        share = checking / (checking + record["time/compile"] + shortest * step)
        row(label, f"{shortest:,}", _checks_in(shortest), f"{check * 1000:,.0f}", f"{share:.1%}")


def _checks_in(steps):
    return 2 + math.floor(math.log((steps - 1) / FIRST_WAIT, GROWTH))


def _fit(workload, options, compile, steps):
    model, optimizer = workload.start()
    settings = {"precision": "bf16" if options.dtype else "fp32", "device": options.device, "progress": False}
    trainer = canter.Trainer(model, F.cross_entropy, optimizer, compile=compile, **settings)
    trainer.fit(workload.data(steps), steps=steps, batch_size=workload.batch)
    return trainer

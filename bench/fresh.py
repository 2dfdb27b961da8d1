"""Start-up, which only a new process shows."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch.nn.functional as F

from bench.timing import heads, row
from bench.workloads import WORKLOADS


def child(cache, *arguments, module="bench.fresh", **more):
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor", "TMPDIR": cache} | more
    done = subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)], env=env, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def start(options):
    columns = "traced", "native, cold", "native, warm cache", "a second trainer, ms"
    heads("Seconds from calling fit to the end of a graph's first step", "", *columns)
    for label in options.workloads:
        with tempfile.TemporaryDirectory() as cache:
            runs = [child(cache, label, how, options.device) for how in ("traced", "True", "True")]
        row(label, *(f"{run['first']:.1f}" for run in runs), f"{runs[0]['second'] * 1000:.0f}")


def _first_step(label, how, device):
    import canter

    workload = WORKLOADS[label]
    data, (model, optimizer) = workload.data(), workload.start(device)
    trainer = canter.Trainer(model, F.cross_entropy, optimizer, compile=how == "True" or how, device=device)
    began = time.perf_counter()
    trainer.fit(data, steps=1, batch_size=workload.batch)
    return time.perf_counter() - began


def forget_peak():
    """An earlier peak, as from reading the data, could hide that of what is to be measured."""
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def peak_megabytes():
    """Linux carries a parent's peak over to its child in getrusage, so its own figure is read instead."""
    if sys.platform == "linux":
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20


if __name__ == "__main__":
    with ExitStack() as stack:
        for name in sys.argv[4:]:
            from canter.core.switches import turned_off

            stack.enter_context(turned_off(name))
        print(json.dumps({which: _first_step(*sys.argv[1:4]) for which in ("first", "second")}))

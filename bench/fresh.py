"""What only a new process shows: start-up, memory, and short jobs."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from statistics import median

import torch
import torch.nn.functional as F

from bench import loops
from bench.timing import heads, interleave, row
from bench.workloads import WORKLOADS


def child(cache, *arguments):
    # The compiler keeps its precompiled headers under the temporary folder, so that is cold too.
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor", "TMPDIR": cache}
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "bench.fresh", *map(str, arguments)], env=env, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1]) | {"process": time.perf_counter() - began}


def start(options):
    heads(
        "Seconds from calling fit to the first compiled step, and peak memory in MB", "", "cold", "warm",
        "break-even, cold (steps)", "auto compiles from (steps)", "plain MB", "eager MB", "compiled MB",
    )  # fmt: skip
    for label in options.workloads:
        with tempfile.TemporaryDirectory() as cache:
            steps = 2 * WORKLOADS[label].steps
            plain, eager, cold, warm = (
                child(cache, label, how, steps, options.device) for how in ("plain", "False", "True", "True")
            )
            auto = child(cache, label, "auto", 2, options.device)["reason"].split()[-1].rstrip(".")
        even = cold["first"] / (plain["step"] - warm["step"])
        row(
            label,
            f"{cold['first']:.1f}",
            f"{warm['first']:.1f}",
            f"{even:,.0f}",
            auto,
            *(each["peak"] for each in (plain, eager, warm)),
        )


def short(options):
    heads(
        "Whole-process seconds with a cold cache: plain loop / canter",
        "",
        *(f"{each:g} s job" for each in options.seconds),
    )
    for label in options.workloads:
        workload, cells = WORKLOADS[label], []
        seconds, _ = interleave({"plain": loops.plain(workload, workload.data(), options.device, None)}, 3)
        for length in options.seconds:
            steps = max(1, round(length / median(seconds["plain"]) * workload.steps))
            with tempfile.TemporaryDirectory() as cache:
                plain, ours = (child(cache, label, how, steps, options.device) for how in ("plain", "auto"))
            cells.append(f"{plain['process']:.1f} / {ours['process']:.1f}{' (compiled)' * ours['compiled']}")
        row(label, *cells)


def _job(label, how, steps, device):
    workload, marks, report = WORKLOADS[label], [], {}
    data, (model, optimizer) = workload.data(60_000), workload.start(device)
    began = time.perf_counter()
    if how == "plain":
        while len(marks) < steps:
            for x, y in loops.loader(workload, data):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x.to(device)), y.to(device))
                loss.backward()
                optimizer.step()
                loss.item()
                marks.append(time.perf_counter())
                if len(marks) == steps:
                    break
    else:
        import canter

        class Clock(canter.Hook):
            def follow(self):
                marks.append(time.perf_counter())

        compile = {"True": True, "False": False}.get(how, how)
        trainer = canter.Trainer(model, F.cross_entropy, optimizer, hooks=[Clock()], compile=compile, device=device)
        trainer.fit(data, steps=steps, batch_size=workload.batch)
        report = {"compiled": trainer.plan.compiled, "reason": trainer.plan.reason}
    peak = torch.cuda.max_memory_allocated() >> 20 if device == "cuda" else _peak_megabytes()
    step = (marks[-1] - marks[steps // 2]) / max(1, steps - 1 - steps // 2)
    print(json.dumps(report | {"first": marks[0] - began, "step": step, "peak": peak}))


def _peak_megabytes():
    """Linux carries a parent's peak over to its child in getrusage, so its own figure is read instead."""
    if sys.platform == "linux":
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20


if __name__ == "__main__":
    with ExitStack() as stack:
        for name in sys.argv[5:]:
            from canter.core.switches import turned_off

            stack.enter_context(turned_off(name))
        _job(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])

"""The checks and the benchmark on a GPU, within a time limit: python -m gpu [checks] [speed] [--only WORD...]

Each cell is worked out in a process of its own, so that a crash spoils no other. Checks run side by side.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from bench.timing import heads, row
from gpu import checks, speed
from gpu.processes import in_a_process

TIERS = {"default": "auto", "traced": "traced", "native": True}


def _checks(device, is_chosen, deadline):
    in_any_tier = checks.CHECKS | (checks.CUDA_CHECKS if device == "cuda" else {})
    eager = checks.EAGER_CHECKS | (checks.CUDA_EAGER_CHECKS if device == "cuda" else {})
    heads("Checks", "", *TIERS)
    cells = []
    with ThreadPoolExecutor(min(8, os.cpu_count())) as threads:
        started = {
            name: [
                threads.submit(in_a_process, deadline, check, how)
                for how in list(TIERS.values())[: 1 if name in eager else 3]
            ]
            for name, check in (eager | in_any_tier).items()
            if is_chosen(name)
        }
        for name, results in started.items():
            found = [result.result() for result in results]
            row(name, *found, *[""] * (len(TIERS) - len(found)))
            cells += found
    return cells


def _speed(device, is_chosen, deadline):
    names, cells = [name for name in speed.CONTENDERS if device == "cuda" or name != "hand-recorded"], []
    heads("Microseconds a step", "", *names)
    for job in filter(is_chosen, speed.JOBS):
        cells += [in_a_process(deadline, speed.microseconds, job, name, device) for name in names]
        row(job, *cells[-len(names) :])
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["checks", "speed"])
    parser.add_argument("--only", nargs="+", default=[""], help="the rows whose names have one of these words")
    parser.add_argument("--minutes", type=float, default=9.5)
    options, began, cells = parser.parse_args(), time.monotonic(), []
    if (device := torch.accelerator.current_accelerator(check_available=True)) is None:
        parser.exit(1, "There is no GPU.\n")
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else device}, torch {torch.__version__}")
    for at, part in enumerate(options.parts, start=1):  # what one part leaves of its time goes to the next
        deadline = began + 60 * options.minutes * at / len(options.parts)
        run = {"checks": _checks, "speed": _speed}[part]
        cells += run(device.type, lambda name: any(word in name for word in options.only), deadline)
    sys.exit(any(cell.startswith("FAILED") for cell in cells))


if __name__ == "__main__":
    main()

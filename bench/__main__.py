"""canter beside its peers: python -m bench [SUITE...] [--workloads NAME...] [--contenders NAME...]

steady    speed in steady state, and the loss reached
start     cold and warm start-up, break-even and peak memory, in fresh processes
short     whole processes that take a plain loop 1, 10, 60 or 300 s, with a cold cache
seeds     the final loss over five seeds
ways      evaluate, predict, datasets, sequences, hooks and the other ways in
checks    what the check of graphs costs
rewrites  what each rewrite and shortcut gains
saving    what saves cost
models    fine-tuning two Hugging Face models
processes two processes, beside DistributedDataParallel, Accelerate and Lightning
"""

import argparse
import importlib
import os

import torch

from bench import loops, workloads

SUITES = {
    "steady": "steady", "seeds": "steady", "start": "fresh", "short": "fresh", "ways": "ways", "models": "ways",
    "checks": "checks", "rewrites": "rewrites", "saving": "saving", "processes": "processes",
}  # fmt: skip

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("suites", nargs="*", default=["steady", "start"], metavar="SUITE")
parser.add_argument("--workloads", nargs="+", default=list(workloads.MAIN), choices=workloads.WORKLOADS)
parser.add_argument("--contenders", nargs="+", default=list(loops.CONTENDERS), choices=loops.CONTENDERS)
parser.add_argument("--seconds", nargs="+", type=float, default=[1, 10, 60, 300], help="the lengths of short jobs")
parser.add_argument("--only", nargs="+", metavar="NAME", help="the rewrites to time")
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
parser.add_argument("--bf16", action="store_const", const=torch.bfloat16, dest="dtype")
options = parser.parse_args()
if unknown := set(options.suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")
if options.device == "cuda" and not torch.cuda.is_available():
    parser.exit(0, "There is no GPU, so the GPU benchmark is skipped.\n")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
machine = torch.cuda.get_device_name() if options.device == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
print(f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}, {options.dtype or torch.float32}")
for suite in options.suites:
    getattr(importlib.import_module(f"bench.{SUITES[suite]}"), suite)(options)

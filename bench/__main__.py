"""canter beside its peers: python -m bench [SUITE...] [--jobs NAME...] [--workloads NAME...] [--contenders NAME...]

jobs      whole jobs, each in a fresh process with an empty cache
plans     those jobs in each fixed tier, beside the default
steady    speed in steady state, and the loss reached
start     start-up in each tier, in fresh processes
seeds     the final loss over five seeds
reading   evaluate and predict
ways      datasets, sequences, hooks and the other ways in
features  what stages, splits, weights and the like add to a step
sweeps    twenty runs, and a grid search in scikit-learn
memory    a sweep's memory over 500 runs
caching   time and memory as a cache of images grows tenfold
rewrites  what each rewrite and shortcut gains
saving    what saves cost
processes two processes, beside DistributedDataParallel, Accelerate and Lightning
"""

import argparse
import compileall
import importlib
import os

import torch

import canter
from bench import job_list, loops, workloads
from canter.execution.plan import TIERS

SUITES = {
    "jobs": "jobs", "plans": "jobs", "steady": "steady", "seeds": "steady", "start": "fresh", "reading": "ways",
    "ways": "ways", "rewrites": "rewrites", "saving": "saving", "processes": "processes", "features": "features",
    "sweeps": "sweeps", "memory": "sweeps", "caching": "images",
}  # fmt: skip

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("suites", nargs="*", default=["jobs"], metavar="SUITE")
parser.add_argument("--workloads", nargs="+", default=list(workloads.MAIN), choices=workloads.WORKLOADS)
parser.add_argument("--contenders", nargs="+", default=list(loops.CONTENDERS), choices=loops.CONTENDERS)
parser.add_argument("--jobs", nargs="+", default=[*job_list.MAIN, "jpegs"], choices=[*job_list.JOBS, "jpegs"])
parser.add_argument("--tiers", nargs="+", default=list(TIERS), choices=TIERS, help="for plans, reading and features")
parser.add_argument("--only", nargs="+", metavar="NAME", help="the rewrites, features or sweeps to time")
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
parser.add_argument("--bf16", action="store_const", const=torch.bfloat16, dest="dtype")
options = parser.parse_args()
if unknown := set(options.suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")
if options.device == "cuda" and not torch.cuda.is_available():
    parser.exit(0, "There is no GPU, so the GPU benchmark is skipped.\n")
compileall.compile_dir(canter.__path__[0], quiet=1)  # as installing a package does
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
machine = torch.cuda.get_device_name() if options.device == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
print(f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}, {options.dtype or torch.float32}")
for suite in options.suites:
    getattr(importlib.import_module(f"bench.{SUITES[suite]}"), suite)(options)

"""Whole jobs, each in a fresh process with an empty cache."""

import tempfile
from statistics import geometric_mean

from bench import images
from bench.fresh import child
from bench.job_list import JOBS
from bench.timing import heads, row

PEERS = ("plain", "tuned", "keras", "lightning")


def _run(job, contender, **env):
    with tempfile.TemporaryDirectory() as cache:
        return child(cache, job, contender, module="bench.job_runs", **env)


def _without_compiler(job, ours):
    """Where the plan does without it anyway, that is the same run."""
    return (
        _run(job, "canter", CXX="/nonexistent")
        if ours["tier"] == "native" or "compiler works" in ours["reason"]
        else ours
    )


def jobs(options):
    if names := [name for name in options.jobs if name in JOBS]:
        _beside_peers(names, options)
    if "jpegs" in options.jobs:
        images.jpegs()


def _beside_peers(names, options):
    peers = [name for name in PEERS if name in {"plain", "tuned", *options.contenders}]
    speeds = "÷ plain", "÷ tuned", "÷ best peer", "no C++ compiler ÷ tuned"
    heads("Seconds from after the imports to the result, and canter's speed", "", *peers, "canter", "tier", *speeds)
    found, multiples = {}, []
    for job in names:
        runs = found[job] = {
            name: _run(job, name) for name in (*peers, "canter") if name != "keras" or JOBS[job].has_keras
        }
        seconds, ours = {name: run["seconds"] for name, run in runs.items()}, runs["canter"]
        best = min(seconds[name] for name in peers if name in runs)
        multiples.append([each / ours["seconds"] for each in (seconds["plain"], seconds["tuned"], best)])
        multiples[-1].append(seconds["tuned"] / _without_compiler(job, ours)["seconds"])
        cells = [f"{seconds[name]:.1f}" if name in runs else "" for name in (*peers, "canter")]
        row(job, *cells, ours["tier"], *(f"{each:.2f}" for each in multiples[-1]))
    row("geometric mean", *[""] * (len(peers) + 2), *(f"{geometric_mean(column):.2f}" for column in zip(*multiples)))

    title = "The last validation loss, peak memory, and the share of the job that the checks of graphs take"
    heads(title, "", *peers, "canter", "plain MB", "canter MB", "checks")
    for job, runs in found.items():
        losses = [f"{runs[name]['loss']:.3f}" if name in runs else "" for name in (*peers, "canter")]
        checks = runs["canter"]["spent"]["check"] * JOBS[job].repeats / runs["canter"]["seconds"]
        row(job, *losses, runs["plain"]["peak"], runs["canter"]["peak"], f"{checks:.1%}")


def plans(options):
    tiers = options.tiers
    heads("Seconds in each fixed tier, and at the default", "", *tiers, "auto", "its tier", "÷ best fixed")
    for job in (name for name in options.jobs if name in JOBS):
        fixed, ours = [_run(job, tier)["seconds"] for tier in tiers], _run(job, "canter")
        cells = [f"{each:.1f}" for each in (*fixed, ours["seconds"])]
        row(job, *cells, ours["tier"], f"{ours['seconds'] / min(fixed):.2f}")

"""What each rewrite and each shortcut gains, on the workloads that it is for."""

import tempfile
from contextlib import ExitStack
from statistics import median

import torch.nn.functional as F

import canter
from bench.fresh import child
from bench.timing import heads, interleave, ratios, row, spread
from bench.workloads import WORKLOADS
from canter.core.switches import turned_off
from canter.kernels import processor, registry

IN_GRAPHS = {
    "plain products": ["online"],
    "tiled products": ["mlp", "silu-mlp", "transformer"],
    "oneDNN products": ["wide"],
    "stored products": ["wide"],
    "checksums from factors": ["online", "wide"],
    "dropout masks": ["transformer"],
    "channels last": ["lenet", "conv1d"],
    "patch convolution": ["lenet", "lenet-1"],
    "batch norm": ["vgg"],
    "tiled pooling": ["lenet"],
    "torch's pooling": ["unet"],
    "torch's unfolding": ["unfold"],
    "GRU scan": ["gru"],
    "bare kernels": ["online"],
    "scratch memory": ["online", "mlp"],
    "one thread for small graphs": ["small"],
}
IN_EAGER_STEPS = {"eager oneDNN products": ["wide"], "fused optimizer": ["mlp"]}
IN_COMPILING = {"early builds": ["vgg"]}
ONLY_WITH_AVX512 = ("tiled products", "oneDNN products", "eager oneDNN products")
# This serves the processors on which oneDNN's products are not used, so those are off on both sides.
ALSO_OFF = {"stored products": ("oneDNN products",)}


def rewrites(options):
    listed = {each.name for each in registry.rewrites(registry.TraceState()) if each.for_speed}
    assert listed <= IN_GRAPHS.keys() | IN_EAGER_STEPS.keys(), "name the workloads that each rewrite is for"
    heads("A step's time without it, as a multiple of the time with it", "", "workload", "")
    for table, compile in ((IN_GRAPHS, True), (IN_EAGER_STEPS, "auto")):
        with_all = {}
        for name, label in _cases(table, options):
            if name in ONLY_WITH_AVX512 and not processor.ONEDNN_PAYS:
                row(name, label, "not used on this processor")
                continue
            others = ALSO_OFF.get(name, ())
            if (label, others) not in with_all:
                with_all[label, others] = _epoch(label, compile, others)
            runs = {"on": with_all[label, others], "off": _epoch(label, compile, (name, *others))}
            seconds, _ = interleave(runs, 3 * options.rounds)
            row(name, label, spread(ratios(seconds, "on", "off")))

    heads("A cold start's time without it, as a multiple of the time with it", "", "workload", "")
    with_all = {}
    for name, label in _cases(IN_COMPILING, options):
        with_all[label] = with_all.get(label) or _cold_start(label)
        row(name, label, f"{_cold_start(label, name) / with_all[label]:.2f}")


def _cases(table, options):
    return [(name, label) for name in table if name in (options.only or table) for label in table[name]]


def _epoch(label, compile, off):
    workload = WORKLOADS[label]
    model, optimizer = workload.start()
    trainer = canter.Trainer(model, F.cross_entropy, optimizer, compile=compile, progress=False, device="cpu")
    # Under "auto", this few epochs are too few to repay compiling.
    records = trainer.iterate(workload.data(), epochs=10**6 if compile is True else 100, batch_size=workload.batch)

    def epoch():
        with ExitStack() as stack:
            for name in off:
                stack.enter_context(turned_off(name))
            next(records)
        assert trainer.plan.compiled == (compile is True)

    return epoch


def _cold_start(label, *off):
    seconds = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            seconds.append(child(cache, label, "True", 2, "cpu", *off)["first"])
    return median(seconds)

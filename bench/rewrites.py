"""What each rewrite and each shortcut gains, on the workloads that it is for."""

import tempfile
from contextlib import ExitStack

import torch.nn.functional as F

import canter
from bench.fresh import child
from bench.timing import heads, interleave, ratios, row, spread
from bench.workloads import WORKLOADS
from canter.core.switches import turned_off
from canter.kernels import processor, registry

IN_NATIVE_CODE = {
    "plain products": ["online"],
    "tiled products": ["mlp", "silu-mlp", "transformer"],
    "oneDNN products": ["wide"],
    "stored products": ["wide"],
    "checksums from factors": ["online", "wide"],
    "dropout masks": ["transformer"],
    "channels last": ["lenet", "conv1d"],
    "small convolutions": ["lenet5-1"],
    "depthwise convolution": ["depthwise"],
    "embedding lookups": ["embeddings"],
    "patch convolution": ["lenet", "lenet-1"],
    "batch norm": ["vgg"],
    "tiled pooling": ["lenet"],
    "torch's pooling": ["unet"],
    "torch's unfolding": ["unfold"],
    "bare kernels": ["online"],
    "scratch memory": ["online", "mlp"],
    "one thread for small graphs": ["small"],
}
IN_LISTINGS = {
    "drawn masks": ["transformer"],
    "channels last": ["lenet"],
    "small convolutions": ["lenet5-1"],
    "GRU scan": ["gru"],
    "fused optimizer": ["mlp"],
}
IN_EAGER_STEPS = {"eager oneDNN products": ["wide"], "fused optimizer": ["mlp"]}
TABLES = {"native": IN_NATIVE_CODE, "traced": IN_LISTINGS, "eager": IN_EAGER_STEPS}
IN_COMPILING = {"joint builds": ["vgg"]}
ONLY_WITH_AVX512 = ("tiled products", "oneDNN products", "eager oneDNN products")
# This serves the processors on which oneDNN's products are not used, so those are off on both sides.
ALSO_OFF = {"stored products": ("oneDNN products",)}


def rewrites(options):
    listed = {each.name for each in registry.rewrites(registry.TraceState()) if each.for_speed}
    assert listed <= set().union(*TABLES.values()), "name the workloads that each rewrite is for"
    heads("A step's time without it, as a multiple of the time with it", "", "tier", "workload", "")
    for tier, table in TABLES.items():
        with_all = {}
        for name, label in _cases(table, options):
            if name in ONLY_WITH_AVX512 and not processor.ONEDNN_PAYS:
                row(name, tier, label, "not used on this processor")
                continue
            others = ALSO_OFF.get(name, ())
            if (label, others) not in with_all:
                with_all[label, others] = _epoch(label, tier, others)
            runs = {"on": with_all[label, others], "off": _epoch(label, tier, (name, *others))}
            seconds, _ = interleave(runs, 3 * options.rounds)
            row(name, tier, label, spread(ratios(seconds, "on", "off")))

    heads("A cold start's time without it, as a multiple of the time with it", "", "workload", "")
    with_all = {}
    for name, label in _cases(IN_COMPILING, options):
        with_all[label] = with_all.get(label) or _cold_start(label)
        row(name, label, f"{_cold_start(label, name) / with_all[label]:.2f}")


def _cases(table, options):
    return [(name, label) for name in table if name in (options.only or table) for label in table[name]]


def _epoch(label, tier, off):
    workload = WORKLOADS[label]
    model, optimizer = workload.start()
    compile = {"native": True, "traced": "traced", "eager": "auto"}[tier]
    trainer = canter.Trainer(model, F.cross_entropy, optimizer, compile=compile, progress=False, device="cpu")
    trainer.plan.mode, trainer.plan.highest = compile if tier == "eager" else None, tier  # as if graphs had failed
    records = trainer.iterate(workload.data(), batch_size=workload.batch)

    def epoch():
        with ExitStack() as stack:
            for name in off:
                stack.enter_context(turned_off(name))
            next(records)
        assert trainer.plan.tier == tier

    return epoch


def _cold_start(label, *off):
    with tempfile.TemporaryDirectory() as cache:
        return child(cache, label, "True", "cpu", *off)["first"]

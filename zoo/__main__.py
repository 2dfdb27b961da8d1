"""Trains each case by a plain loop, and in each tier, and compares: python -m zoo [CASE...] [--bf16] [--traced]

In fp32 dropout is off, and the weights must end as the plain loop's. With --bf16 it is on, so only losses are compared.
Every step of a graph is checked, not only a few. A graph that is dropped, or a result that differs, fails the run.
"""

import argparse
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from torch import nn

import canter
from canter.core.errors import Disagreement
from canter.execution.graphs import check
from zoo.cases import BATCHES, CASES

EPOCHS = 3
DROPOUT_RATES = ("p", "dropout", "attention_dropout", "dropout_prob", "attention_probs_dropout_prob")


def build(name, with_dropout):
    torch.manual_seed(0)
    case = CASES[name]()
    modules = nn.ModuleList([case.model, *([case.criterion] if isinstance(case.criterion, nn.Module) else [])])
    for module in () if with_dropout else modules.modules():
        vars(module).update({key: 0.0 for key in DROPOUT_RATES if isinstance(vars(module).get(key), float)})
    optimizer = case.optimizer([p for p in modules.parameters() if p.requires_grad])
    return case, modules, optimizer, [case.batch() for _ in range(BATCHES)]


def state(modules):
    return torch.cat([t.detach().double().flatten() for t in modules.state_dict().values() if t.is_floating_point()])


def plain(name, bf16):
    case, modules, optimizer, batches = build(name, bf16)
    start, losses = state(modules), []
    modules.train()
    getattr(optimizer, "train", lambda: None)()
    for batch in batches * EPOCHS:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=bf16):
            if case.criterion is not None:
                loss = case.criterion(case.model(*batch[:-1]), batch[-1])
            else:
                loss = case.objective(case.model, batch) if case.objective else case.model(**batch).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    getattr(optimizer, "eval", lambda: None)()
    return start, state(modules), torch.tensor(losses), case.draws or bf16


class Losses(canter.Hook):
    def __init__(self):
        self.seen = []

    def on_step(self, trainer, event):
        self.seen.append(event.loss)


def with_canter(name, bf16, compile):
    case, modules, optimizer, batches = build(name, bf16)
    loss, losses = canter.Objective(case.objective) if case.objective else case.criterion, Losses()
    options = {"precision": "bf16" if bf16 else "fp32", "compile": compile, "device": "cpu", "progress": False}
    trainer = canter.Trainer(case.model, loss, optimizer, hooks=[losses], **options)
    trainer.fit(batches, epochs=EPOCHS)
    return state(modules), torch.tensor(losses.seen), bool(trainer.plan.refusal)


def run(bf16, tiers, name):
    """A row of the table, and whether all is well."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    check.FIRST_WAIT = check.GROWTH = 1
    start, expected, losses, random = plain(name, bf16)
    cells, sound, began = [], True, time.perf_counter()
    for compile in tiers.values():
        limit = 0.02 if compile else 0.0
        try:
            weights, seen, in_pieces = with_canter(name, bf16, compile)
        except canter.CompileError as error:
            dropped = isinstance(error.__cause__, Disagreement)
            cells.append(("DROPPED: " if dropped else "no graph: ") + str(error).partition(": ")[2][:110])
            sound &= not dropped
            continue
        if random:
            error, limit = abs(float(seen.mean() / losses.mean()) - 1), 0.1
        else:
            error = float((weights - expected).norm() / (expected - start).norm())
        cells.append(
            f"{'loss' if random else 'weights'} {error:.0e}"
            + ", in pieces" * in_pieces
            + " DIFFERS" * (not error <= limit)
        )
        sound &= error <= limit
    return f"| {name} | {' | '.join(cells)} | {time.perf_counter() - began:.0f} |", sound


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--traced", action="store_true", help="leave out native code, which takes most of the time")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    tiers = {"eager": False, "traced": "traced"} | ({} if options.traced else {"native": True})
    print("How far each ends from the plain loop, as a share of how far that moved\n")
    print(f"| | {' | '.join(tiers)} | seconds |")
    print("|---" * (len(tiers) + 2) + "|")
    failed = 0
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("fork")) as pool:
        for name, future in [(name, pool.submit(partial(run, options.bf16, tiers), name)) for name in options.cases]:
            line, sound = (
                (f"| {name} | FAILS: {future.exception()!r:.300} |", False) if future.exception() else future.result()
            )
            print(line, flush=True)
            failed += not sound
    sys.exit(f"{failed} of {len(options.cases)} cases failed." if failed else 0)

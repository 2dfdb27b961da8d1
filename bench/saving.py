"""What saves cost."""

import os
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from torch import nn

import canter
from bench.fresh import forget_peak, peak_megabytes
from bench.timing import heads, interleave, row
from bench.workloads import WORKLOADS
from canter.runs.writer import RunWriter


def saving(options):
    heads("Default saving in a 10 s run of short, validated epochs", "", "epochs", "saves", "share of the run")
    spent, save = [], RunWriter.save

    def timed(self, *arguments):
        began = time.perf_counter()
        save(self, *arguments)
        spent.append(time.perf_counter() - began)

    RunWriter.save = timed
    for label in options.workloads:
        workload = WORKLOADS[label]
        model, optimizer = workload.start()
        with tempfile.TemporaryDirectory(dir=".") as folder:
            trainer = canter.Trainer(model, F.cross_entropy, optimizer, run_dir=folder, progress=False)
            for record in trainer.iterate(workload.data(), workload.data(1), epochs=100_000, batch_size=workload.batch):
                if record["epoch"] == 1:  # it has compiled
                    spent.clear()
                    began = time.perf_counter()
                if time.perf_counter() - began > 10:
                    break
            row(label, trainer.epoch, len(spent), f"{sum(spent) / (time.perf_counter() - began):.1%}")
    RunWriter.save = save
    _large(options)
    _frozen(options)


def _large(options):
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(21)))
    optimizer = torch.optim.Adam(model.parameters())
    trainer = canter.Trainer(model, F.mse_loss, optimizer, progress=False, device="cpu")
    trainer.fit((torch.ones(2, 2048),) * 2, epochs=1, batch_size=2)
    with tempfile.TemporaryDirectory(dir=".") as folder:

        def with_torch():
            with Path(folder, "new.pt").open("wb") as file:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
                file.flush()
                os.fsync(file.fileno())
            Path(folder, "new.pt").replace(Path(folder, "state.pt"))

        forget_peak()
        before = peak_megabytes()
        trainer.save(Path(folder, "save"))
        extra = peak_megabytes() - before
        seconds, _ = interleave(
            {"torch": with_torch, "canter": lambda: trainer.save(Path(folder, "save"))}, options.rounds
        )
        size = Path(folder, "state.pt").stat().st_size >> 20
    heads(f"Saving {size:,} MB, sync included", "torch.save, s", "canter, s", "canter's extra memory, MB")
    row(*(f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in seconds.values()), extra)


def _frozen(options):
    model = nn.Sequential(*(nn.Linear(2048, 2048).requires_grad_(False) for _ in range(6)), nn.Linear(2048, 40))
    data = torch.randn(2, 2048), torch.arange(2)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        optimizer, run = torch.optim.Adam(model[-1].parameters()), canter.Run(folder, every=1)
        trainer = canter.Trainer(model, F.cross_entropy, optimizer, run_dir=run, progress=False, compile=False)
        seconds, _ = interleave({"epoch": trainer.iterate(data, data, batch_size=2).__next__}, options.rounds)
        sizes = [
            sum(file.stat().st_size for file in place.rglob("*"))
            for place in (Path(folder), max(Path(folder).glob("saves/*")))
        ]
    heads("A run with a frozen base", "model, MB", "run folder, MB", "a save, MB", "a new best with its save, s")
    megabytes = [f"{size / 1e6:.1f}" for size in (sum(p.nbytes for p in model.parameters()), *sizes)]
    row(*megabytes, f"{median(seconds['epoch']):.2f}")

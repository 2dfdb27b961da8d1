"""Each contender. `make(workload, data, device, dtype)` sets up, and returns a function that trains one epoch and
returns its mean loss. Peers run as their own tutorials show, with logging, checkpoints and bars off."""

import contextlib
import io
import logging
import os
import warnings
import weakref

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset


def loader(workload, data):
    return DataLoader(TensorDataset(*data), workload.batch, shuffle=True)


def plain(workload, data, device, dtype, batches=None):
    model, optimizer = workload.start(device)
    batches = loader(workload, data) if batches is None else batches

    def epoch():
        total = 0.0
        for x, y in batches:
            optimizer.zero_grad()
            with torch.autocast(device, dtype) if dtype else contextlib.nullcontext():
                loss = F.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            total += loss.item()
        return total / len(batches)

    return epoch


def tuned(workload, data, device, dtype, mode=None):
    """Indexed batches on the device, a fused optimizer, channels-last, and no wait for the loss."""
    torch.manual_seed(workload.seed)
    model, (x, y) = workload.build().to(device, memory_format=torch.channels_last), (each.to(device) for each in data)
    fused = {} if workload.optimizer.func is torch.optim.RMSprop else {"fused": True}
    optimizer = workload.optimizer(model.parameters(), **fused)

    def forward(x, y):
        with torch.autocast(device, dtype) if dtype else contextlib.nullcontext():
            return F.cross_entropy(model(x), y)

    if mode:
        forward = torch.compile(forward, mode=mode, dynamic=False)

    def epoch():
        total, batches = torch.zeros((), device=device), torch.randperm(len(x), device=device).split(workload.batch)
        for index in batches:
            optimizer.zero_grad()
            loss = forward(x[index], y[index])
            loss.backward()
            optimizer.step()
            total += loss.detach()
        return total.item() / len(batches)

    return epoch


def compiled(workload, data, device, dtype):
    """The tuned loop with `torch.compile` of model and loss; on a GPU, with its CUDA graphs."""
    torch._dynamo.config.recompile_limit = 64  # one function serves every workload
    return tuned(workload, data, device, dtype, "reduce-overhead" if device == "cuda" else "default")


def lightning(workload, data, device, dtype, **options):
    import lightning

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer = workload.start()

        def training_step(self, batch):
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.total += loss.detach()
            return loss

        def configure_optimizers(self):
            return self.optimizer

    module, batches = Module(), loader(workload, data)
    trainer = lightning.Trainer(
        max_epochs=0, accelerator=device, logger=False, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False, precision="bf16-mixed" if dtype else "32-true", **{"devices": 1} | options,
    )  # fmt: skip

    def epoch():
        module.total, trainer.fit_loop.max_epochs = 0, trainer.current_epoch + 1
        trainer.fit(module, batches)
        return module.total.item() / trainer.num_training_batches

    return epoch


def ignite(workload, data, device, dtype):
    from ignite.engine import create_supervised_trainer
    from ignite.metrics import Average

    engine = create_supervised_trainer(*workload.start(device), F.cross_entropy, device=device)
    Average().attach(engine, "loss")
    batches = loader(workload, data)
    return lambda: float(engine.run(batches, max_epochs=1).metrics["loss"])


def skorch(workload, data, device, dtype):
    from skorch import NeuralNet

    net = NeuralNet(
        workload.start()[0], torch.nn.CrossEntropyLoss, optimizer=workload.optimizer.func, batch_size=workload.batch,
        max_epochs=1, train_split=None, iterator_train__shuffle=True, device=device, verbose=0,
        **{f"optimizer__{key}": value for key, value in workload.optimizer.keywords.items()},
    )  # fmt: skip
    return lambda: net.partial_fit(TensorDataset(*data)).history[-1, "train_loss"]


def accelerate(workload, data, device, dtype):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device == "cpu", mixed_precision="bf16" if dtype else "no")
    model, optimizer, batches = accelerator.prepare(*workload.start(), loader(workload, data))

    def epoch():
        total = 0.0
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            accelerator.backward(loss)
            optimizer.step()
            total += loss.detach()
        return total.item() / len(batches)

    return epoch


def keras(workload, data, device, dtype):
    os.environ["KERAS_BACKEND"] = "jax"
    from bench.keras_models import build, channels_last

    x, y = channels_last(data[0]), data[1].int().numpy()
    model = build(workload.start()[0], workload.optimizer, x, min(32, workload.steps), dtype)
    return lambda: model.fit(x, y, batch_size=workload.batch, verbose=0).history["loss"][-1]


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def canter(workload, data, device, dtype, **options):
    """At its defaults, in a long run, drawing its progress bar. `iterate` is `fit`, pausing after each epoch."""
    from canter import Trainer

    model, optimizer = workload.start()
    options = ({"compile": True} if device == "cuda" else {}) | options  # "auto" stays eager there
    trainer = Trainer(
        model, F.cross_entropy, optimizer, device=device, precision="bf16" if dtype else "fp32", **options
    )
    records = trainer.iterate(data, batch_size=workload.batch)

    def epoch():
        with contextlib.redirect_stdout(Terminal()):
            return next(records)["train/loss"]

    def leave():
        with contextlib.redirect_stdout(Terminal()):
            records.close()

    epoch.trainer = trainer
    weakref.finalize(epoch, leave)
    return epoch


def eager(*given):
    return canter(*given, compile=False)


def traced(*given):
    return canter(*given, compile="traced")


PEERS = {each.__name__: each for each in (plain, tuned, compiled, lightning, ignite, skorch, accelerate, keras)}
CONTENDERS = PEERS | {"eager": eager, "traced": traced, "canter": canter}

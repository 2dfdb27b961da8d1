"""What must hold on a GPU. These are plain functions, so that they need no test runner."""

import copy
import math
import tempfile
import warnings
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

import canter
from canter.distributed.world import World
from tests import support
from tests.support import Scale, assert_same, classes, hook, mean_of_model, mlp, plain_loop, sgd

DATA = classes(70)
CLOSE = {"rtol": 2e-3, "atol": 2e-4}  # cuDNN uses TF32 by default


def trainer(*arguments, **options):
    return support.trainer(*arguments, device=torch.accelerator.current_accelerator(), **options)


def against_plain(*arguments, **options):
    return support.against_plain(*arguments, device=torch.accelerator.current_accelerator(), **options)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


class Recurrent(nn.Module):
    def __init__(self, kind, dropout=0.0):
        super().__init__()
        self.rnn, self.head = kind(2, 16, 2, batch_first=True, dropout=dropout), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.rnn(x.view(-1, 2, 2))[0][:, -1])


def conv():
    layers = nn.Conv2d(1, 32, 3, bias=False), nn.BatchNorm2d(32), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(nn.Linear(4, 256), nn.Unflatten(1, (1, 16, 16)), *layers, nn.Linear(32 * 49, 3))


class Attention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 16 * 32), nn.Linear(32, 3)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout, batch_first=True)

    def forward(self, x):
        return self.head(self.layer(self.embed(x).view(-1, 16, 32)).mean(1))


MODELS = {
    "Adam, clipped": lambda: (mlp(), adam, {"clip": 0.3}),
    "accumulation": lambda: (mlp(), adam, {"accumulate": 2}),
    "RMSprop": lambda: (mlp(), lambda m: torch.optim.RMSprop(m.parameters()), {}),
    "a conv net": lambda: (conv(), lambda m: sgd(m, 0.002, momentum=0.9), {}),
    "a GRU": lambda: (Recurrent(nn.GRU), sgd, {}),
    "an LSTM": lambda: (Recurrent(nn.LSTM), sgd, {}),
    "attention": lambda: (Attention(), lambda m: sgd(m, 0.01), {}),
}


def equals_the_plain_loop(name, compile):
    model, make, options = MODELS[name]()
    fitted = against_plain(model, DATA, 8, make, close=CLOSE, compile=compile, **options)
    assert fitted.device.type != "cpu" and fitted.predict(DATA[0]).is_cpu and not fitted.plan.refusal


def low_precision(precision, compile):
    against_plain(mlp(), DATA, 10, precision=precision, compile=compile, close={"rtol": 0.05, "atol": 0.02})


def resumes_to_the_same_bits(make_model, precision, compile):
    def run(folder, stop=None):
        torch.manual_seed(0)
        model, noisy = make_model(), canter.Batches(DATA, 8, augment=lambda x: x + torch.randn_like(x))
        hooks = [canter.hooks.MovingAverage(0.9), hook(stop or 10**6, on_step=lambda t, e: t.stop())]
        options = {"schedule": canter.schedules.WarmupCosine(3), "hooks": hooks, "precision": precision}
        fitted = trainer(model, optimizer=adam(model), run_dir=folder, compile=compile, **options)
        fitted.fit(noisy, DATA, epochs=2)
        return fitted

    with tempfile.TemporaryDirectory() as folder:
        run(f"{folder}/stopped", 5), run(f"{folder}/stopped", 9)
        assert_same(run(f"{folder}/stopped"), run(f"{folder}/whole"))


def draws_anew_in_each_step(compile):
    """On the device, and on the host, whose draws a recording must not freeze."""
    for draw in (partial(F.dropout, training=True), lambda x: x * (torch.rand(x.shape) < 0.5).to(x.device)):
        outputs, model = [], nn.Linear(4, 64)
        model.register_forward_hook(lambda module, inputs, output, draw=draw: draw(output))
        watch = hook(needs=["output"], on_step=lambda t, e, outputs=outputs: outputs.append(e.output))
        trainer(model, hooks=[watch], compile=compile).fit(classes(48), epochs=1, batch_size=8)
        assert len({str((output == 0).tolist()) for output in outputs}) == 6


def takes_up_changes(compile):
    class Warm(nn.Sequential):
        temperature = 1.0

        def forward(self, x):
            return super().forward(x) / self.temperature

    def double(model):
        model.temperature *= 2

    against_plain(Warm(*mlp()), DATA, 7, epochs=3, after_epoch=double, close=CLOSE, compile=compile)


def names_a_step_that_is_not_finite(compile):
    rows, fitted = torch.ones(50), trainer(Scale(), mean_of_model(), compile=compile)
    rows[20] = math.nan
    try:
        fitted.fit(rows, epochs=1, batch_size=1, shuffle=False)
    except canter.NonFiniteError as error:
        assert "step 21" in str(error) and math.isclose(fitted.model.w.item(), -1, rel_tol=1e-5)
    else:
        raise AssertionError("it trained on")


def takes_many_lengths(compile):
    model = nn.Sequential(nn.Conv1d(4, 3, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    fitted, batches = (
        trainer(model, compile=compile),
        [(torch.randn(4, 4, n), torch.randint(3, (4,))) for n in (5, 9, 3, 7)],
    )
    twin = copy.deepcopy(model)
    fitted.fit(batches, epochs=1)
    for batch in batches:
        plain_loop(twin, sgd(twin), [column.to(fitted.device) for column in batch], 4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **CLOSE)


def takes_any_ready_batch(compile):
    """An expanded tensor, a packed sequence, lengths to pack by, and offsets in int32."""

    def loss(model, batch):
        expanded, packed, padded, lengths, offsets, _ = batch
        assert offsets.dtype == torch.int32 and offsets.device == expanded.device
        states = [model(each)[1] for each in (expanded, packed, pack_padded_sequence(padded, lengths, True))]
        return canter.Loss(sum(state.square().mean() for state in states), weight=2)

    x, model = torch.randn(2, 3, 4), nn.GRU(4, 5, batch_first=True)
    batch = x[:1].expand(2, 3, 4), pack_sequence(list(x)), x, torch.tensor([3, 2]), torch.tensor([0, 3]).int(), x
    first, second = trainer(model, canter.Objective(loss)).fit([batch], epochs=2)["train/loss"]
    assert second < first


def splits_the_time_and_changes_nothing(compile):
    one, other = trainer(compile=compile), trainer(compile=compile)
    one.fit(DATA, epochs=2, batch_size=10), other.fit(DATA, epochs=2, batch_size=10, profile=True)
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict())
    assert min(other.history[f"time/{part}"][-1] for part in ("forward", "backward", "update")) > 0


def waits_in_an_epoch(compile, data):
    """Of 200 steps, once all is built. CUDA alone can count them."""
    model, metrics = mlp(nn.Dropout(), nn.BatchNorm1d(8)), {"c": canter.metrics.ConfusionMatrix()}
    fitted = trainer(
        model, optimizer=adam(model), schedule=canter.schedules.OneCycle(), metrics=metrics, compile=compile
    )
    records = fitted.iterate(data, epochs=3)
    next(records), next(records)
    with warnings.catch_warnings(record=True, action="always") as waits:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            next(records)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return len(waits)


def waits_once_or_replays(compile):
    x, y = classes(1600)
    for data in (canter.Batches((x, y), 8), list(zip(x.split(8), y.split(8)))):
        with mock.patch.object(
            torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
        ) as spy:
            waits = waits_in_an_epoch(compile, data)
        assert waits < (230 if compile == "auto" else 30), f"{waits} waits in 200 steps"
        assert compile == "auto" or spy.call_count > 500, f"{spy.call_count} replays in 600 steps"


def trains_over_nccl(compile):
    """On one process, with the collectives that several would use."""
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        try:
            fitted = against_plain(mlp(), DATA, 8, close=CLOSE, run_dir=f"{folder}/run")
            assert World(fitted.device).add_up(torch.ones(3, device=fitted.device)).tolist() == [1] * 3
            assert World(fitted.device).add_up(torch.ones(3)).tolist() == [1] * 3
        finally:
            torch.distributed.destroy_process_group()


def dropout_and_norm():
    return mlp(nn.Dropout(0.3), nn.BatchNorm1d(8))


# Each takes the `compile` argument.
CHECKS = {f"equals the plain loop: {name}": partial(equals_the_plain_loop, name) for name in MODELS}
CHECKS |= {f"equals the plain loop: {each}": partial(low_precision, each) for each in ("bf16", "fp16")}
CHECKS |= {
    "resumes: dropout and BatchNorm": partial(resumes_to_the_same_bits, dropout_and_norm, "fp32"),
    "resumes: attention in bf16": partial(resumes_to_the_same_bits, partial(Attention, 0.1), "bf16"),
    "resumes: an LSTM with dropout": partial(resumes_to_the_same_bits, partial(Recurrent, nn.LSTM, 0.2), "fp32"),
}
_BY_NAME = draws_anew_in_each_step, takes_up_changes, names_a_step_that_is_not_finite, takes_many_lengths
CHECKS |= {each.__name__.replace("_", " "): each for each in (*_BY_NAME, splits_the_time_and_changes_nothing)}
EAGER_CHECKS = {"takes any ready batch": takes_any_ready_batch}
CUDA_CHECKS = {"waits once a step, or replays a graph": waits_once_or_replays}
CUDA_EAGER_CHECKS = {"trains over NCCL": trains_over_nccl}

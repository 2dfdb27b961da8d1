"""Small models and data, and the plain loop that canter is compared with."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import canter

ROOT = Path(__file__).parent.parent
TIER = {False: "eager", "traced": "traced", True: "native"}  # by the `compile` argument


def classes(rows=24, width=4, dtype=torch.float32, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, width, generator=generator, dtype=dtype), torch.randint(3, (rows,), generator=generator)


def mlp(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


class Scale(nn.Module):
    """w·x, with one weight."""

    def __init__(self, w=1.0):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(w))

    def forward(self, x):
        return self.w * x


class Recurrent(nn.Module):
    """A language model of five words."""

    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(5, 3), nn.LSTM(3, 6, batch_first=True), nn.Linear(6, 5)

    def loss(self, words, carry):
        states, carry = self.rnn(self.embed(words[:, :-1]), carry)
        return canter.Loss(F.cross_entropy(self.head(states).flatten(0, 1), words[:, 1:].flatten()), carry=carry)


class Killed(Exception):
    pass


def dies_at(step):
    def die(trainer, event):
        if event.step == step:
            raise Killed

    return hook(on_step=die)


def sgd(model, lr=0.1, **settings):
    return torch.optim.SGD(model.parameters(), lr, **settings)


def trainer(model=None, loss=F.cross_entropy, optimizer=None, **options):
    model = mlp() if model is None else model
    return canter.Trainer(model, loss, optimizer or sgd(model), **{"progress": False} | options)


def mean_of_model():
    return canter.Objective(lambda model, x: model(x).mean())


def hook(every=1, needs=(), **calls):
    """A hook from functions of (trainer, event)."""
    methods = {name: staticmethod(call) for name, call in calls.items()}
    return type("Made", (canter.Hook,), {"every": every, "needs": needs, **methods})()


def plain_loop(
    model, optimizer, data, size, epochs=1, loss=F.cross_entropy, clip=None, after_step=None, after_epoch=None
):
    """Unshuffled. Returns each epoch's mean loss."""
    means = []
    for _ in range(epochs):
        total = 0.0
        for *x, y in zip(*(column.split(size) for column in data)):
            optimizer.zero_grad()
            value = loss(model(*x), y)
            value.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            total += value.item() * len(y)
            if after_step:
                after_step(model)
        means.append(total / len(data[0]))
        if after_epoch:
            after_epoch(model)
    return means


def against_plain(model, data, size, make=sgd, epochs=2, loss=F.cross_entropy, after_epoch=None, close=None, **options):
    """Train with canter and with the plain loop, assert that they agree, and return the trainer."""
    twin = copy.deepcopy(model)
    hooks = [hook(on_epoch=lambda t, e: after_epoch(t.model))] if after_epoch else []
    fitted = trainer(model, loss, make(model), hooks=hooks, **options)
    history = fitted.fit(data, epochs=epochs, batch_size=size, shuffle=False)
    whole = size * options.get("accumulate", 1)
    data = [column.to(fitted.device) for column in data]
    expected = plain_loop(
        twin.to(fitted.device), make(twin), data, whole, epochs, loss, options.get("clip"), None, after_epoch
    )
    close = close or {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **close)
    torch.testing.assert_close(history["train/loss"], expected, **close)
    return fitted


def figures(history):
    return [
        {name: value for name, value in record.items() if not name.startswith("time/")} for record in history.records
    ]


def assert_same(one, other):
    """The same bits in the weights and the history."""
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)
    assert figures(one.history) == figures(other.history)
    assert (one.step, one.epoch) == (other.step, other.epoch)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != "lock"}


def environment(**more):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT), *sys.path[1:]])} | more


def python(*arguments, check=True, cwd=None, timeout=300, **env):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**env), cwd=cwd, timeout=timeout)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done

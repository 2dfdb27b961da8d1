"""The models that are timed. All train on Fashion-MNIST."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from examples.fashion import fashion_mnist


def dense(*widths, activation=nn.ReLU, dropout=0.0):
    layers = []
    for before, after in pairwise((784, *widths)):
        layers += [nn.Linear(before, after), activation(), *([nn.Dropout(dropout)] if dropout else [])]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], 10))


def lenet():
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(32 * 49, 128), nn.ReLU(), nn.Linear(128, 10),
    )  # fmt: skip


def vgg():
    def block(before, after):
        return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()

    return nn.Sequential(
        *block(1, 32), *block(32, 32), nn.MaxPool2d(2), *block(32, 64), *block(64, 64), nn.MaxPool2d(2),
        *block(64, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10),
    )  # fmt: skip


def conv1d():
    return nn.Sequential(
        nn.Flatten(1, 2), nn.Conv1d(28, 96, 5, padding=2), nn.GELU(), nn.MaxPool1d(2),
        nn.Conv1d(96, 96, 3, padding=1), nn.GELU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(96 * 7, 10),
    )  # fmt: skip


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = (
            nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(4, after), nn.SiLU())
            for before, after in ((1, 16), (16, 32), (48, 16))
        )
        self.pool, self.grow = nn.MaxPool2d(3, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear")
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.down(x)
        return self.head(self.up(torch.cat([x, self.grow(self.middle(self.pool(x)))], 1)).mean((2, 3)))


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.unfold = nn.Conv2d(1, 8, 3, padding=1), nn.Unfold(4, stride=2)
        self.mix, self.head = nn.Linear(8 * 16, 32), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.mix(self.unfold(self.stem(x).relu()).mT).relu().mean(1))


class Recurrent(nn.Module):
    def __init__(self, kind=nn.GRU, width=128):
        super().__init__()
        self.rnn, self.head = kind(28, width, batch_first=True), nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.rnn(x[:, 0])[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Linear(28, 64), nn.Parameter(torch.randn(28, 64) * 0.02)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 256, 0.1, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.layers(self.embed(x[:, 0]) + self.position).mean(1))


class InvertedResidual(nn.Module):
    def __init__(self, width, wide):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(width, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU6(),
            nn.Conv2d(wide, wide, 3, padding=1, groups=wide, bias=False), nn.BatchNorm2d(wide), nn.ReLU6(),
            nn.Conv2d(wide, width, 1, bias=False), nn.BatchNorm2d(width),
        )  # fmt: skip

    def forward(self, x):
        return x + self.layers(x)


def depthwise():
    return nn.Sequential(
        nn.Conv2d(1, 24, 3, padding=1), nn.MaxPool2d(2), InvertedResidual(24, 96), InvertedResidual(24, 96),
        nn.MaxPool2d(2), InvertedResidual(24, 144), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10),
    )  # fmt: skip


def lenet5():
    return nn.Sequential(
        nn.Conv2d(1, 6, 5, padding=2), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2),
        nn.Conv2d(16, 120, 5), nn.Tanh(), nn.Flatten(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10),
    )  # fmt: skip


def as_tokens(images, words):
    """Each row of an image becomes a word."""
    return ((images[:, 0, :, 2::4] * 3).round().long() * 4 ** torch.arange(7)).sum(2).mul_(7919).remainder_(words)


class TokenLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(1000, 32), nn.LSTM(32, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0][:, -1])


def embeddings():
    return nn.Sequential(nn.Embedding(100_000, 32), nn.Flatten(), nn.Linear(28 * 32, 64), nn.ReLU(), nn.Linear(64, 10))


class CausalBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Causal(nn.Module):
    """With `classes` it scores the whole sequence, and otherwise each next word."""

    def __init__(self, words, length, width=64, classes=None):
        super().__init__()
        self.embed, self.position = nn.Embedding(words, width), nn.Parameter(torch.randn(length, width) * 0.02)
        self.layers = nn.Sequential(CausalBlock(width, 4), CausalBlock(width, 4), nn.LayerNorm(width))
        self.head, self.pools = nn.Linear(width, classes or words), classes is not None

    def forward(self, x):
        x = self.layers(self.embed(x) + self.position)
        return self.head(x.mean(1) if self.pools else x)


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    optimizer: partial
    batch: int
    steps: int  # in one timed round
    words: int | None = None  # if it takes tokens
    seed: int = 0

    def start(self, device="cpu", **options):
        torch.manual_seed(self.seed)
        model = self.build().to(device)
        return model, self.optimizer(model.parameters(), **options)

    def data(self, steps=None):
        x, y = fashion_mnist("train")
        rows = self.batch * (steps or self.steps)
        return as_tokens(x[:rows], self.words) if self.words else x[:rows], y[:rows]


SGD = partial(torch.optim.SGD, lr=0.01)
MOMENTUM = partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=5e-4)
ADAM = partial(torch.optim.Adam, lr=1e-3)
ADAMW = partial(torch.optim.AdamW, lr=1e-3)

MAIN = {
    "online": Workload(partial(dense, 128, activation=nn.Tanh), SGD, 1, 1536),
    "mlp": Workload(partial(dense, 256, 128), ADAM, 64, 192),
    "deep": Workload(partial(dense, 500, 500, 20, 500, 500), ADAM, 100, 64),
    "wide": Workload(partial(dense, 2048, 2048, dropout=0.5), MOMENTUM, 128, 8),
    "lenet": Workload(lenet, MOMENTUM, 50, 32),
    "vgg": Workload(vgg, MOMENTUM, 64, 8),
    "gru": Workload(Recurrent, ADAM, 64, 32),
    "transformer": Workload(Transformer, ADAM, 64, 16),
    "depthwise": Workload(depthwise, ADAMW, 32, 8),
    "lenet5-1": Workload(lenet5, SGD, 1, 512),
    "token-lstm": Workload(TokenLSTM, ADAM, 32, 64, words=1000),
    "embeddings": Workload(embeddings, ADAMW, 128, 32, words=100_000),
    "causal": Workload(partial(Causal, 1000, 28, classes=10), ADAMW, 64, 16, words=1000),
}
OTHERS = {
    "silu-mlp": Workload(partial(dense, 300, 300, 100, activation=nn.SiLU), ADAMW, 24, 192),
    "rmsprop": Workload(partial(dense, 256, 128), partial(torch.optim.RMSprop, lr=1e-3), 64, 192),
    "conv1d": Workload(conv1d, ADAM, 48, 64),
    "lstm": Workload(partial(Recurrent, nn.LSTM, 96), ADAM, 40, 64),
    "large-lstm": Workload(partial(Recurrent, nn.LSTM, 384), ADAM, 96, 4),
    "unet": Workload(UNet, ADAM, 16, 32),
    "small": Workload(partial(dense, 32), MOMENTUM, 4, 1536),
    "unfold": Workload(Patches, ADAM, 32, 32),
    "lenet-1": Workload(lenet, SGD, 1, 512),
}
WORKLOADS = MAIN | OTHERS

"""Steady-state speed on a GPU, beside the loops that one would write by hand. The data is random."""

from dataclasses import replace
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from torch import nn

from bench import loops
from bench.timing import interleave
from bench.workloads import ADAMW, MAIN, MOMENTUM, Workload, as_tokens


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()

        def layer(before, after, size, stride=1):
            return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)

        first, second = layer(inputs, width, 1), layer(width, width, 3, stride)
        self.body = nn.Sequential(*first, nn.ReLU(), *second, nn.ReLU(), *layer(width, 4 * width, 1))
        self.skip = nn.Identity() if inputs == 4 * width else nn.Sequential(*layer(inputs, 4 * width, 1, stride))

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


def resnet50():
    layers, inputs = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 10))


class GPT2(nn.Module):
    """GPT-2's sizes. Its scores are rows × words × positions, as `cross_entropy` takes them."""

    def __init__(self, words=50_304, width=768):
        super().__init__()
        self.embed, self.places = nn.Embedding(words, width), nn.Parameter(torch.zeros(512, width))
        layer = nn.TransformerEncoderLayer(width, 12, 4 * width, 0.1, F.gelu, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 12, nn.LayerNorm(width), enable_nested_tensor=False)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(512))
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, x):
        return F.linear(self.layers(self.embed(x) + self.places, self.mask, is_causal=True), self.embed.weight).mT


def _small(name):
    workload = replace(MAIN[name], steps=200)
    rows = workload.batch * workload.steps
    x = torch.rand(rows, 1, 28, 28)
    return workload, (as_tokens(x, workload.words) if workload.words else x, torch.randint(10, (rows,))), None


JOBS = {name: partial(_small, name) for name in ("mlp", "lenet", "gru", "transformer")}
JOBS["ResNet-50, bf16"] = lambda: (
    Workload(resnet50, MOMENTUM, 64, 10), (torch.rand(640, 3, 224, 224), torch.randint(10, (640,))), torch.bfloat16
)  # fmt: skip
JOBS["GPT-2, bf16"] = lambda: (Workload(GPT2, ADAMW, 8, 10), tuple(torch.randint(50_000, (2, 80, 512))), torch.bfloat16)


def recorded(workload, data, device, dtype):
    """The whole step as one CUDA graph, as torch's manual shows it."""
    torch.manual_seed(workload.seed)
    model, (x, y) = workload.build().to(device, memory_format=torch.channels_last), (each.to(device) for each in data)
    capturable = {} if workload.optimizer.func is torch.optim.SGD else {"capturable": True}
    optimizer = workload.optimizer(model.parameters(), fused=True, **capturable)
    index, total = torch.arange(workload.batch, device=device), torch.zeros((), device=device)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False):
            loss = F.cross_entropy(model(x[index]), y[index])
        loss.backward()
        optimizer.step()
        total.add_(loss.detach())

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()

    def epoch():
        total.zero_()
        for rows in torch.randperm(len(x), device=device).split(workload.batch):
            index.copy_(rows)
            graph.replay()
        return total.item() / workload.steps

    return epoch


CONTENDERS = {
    "plain": loops.plain,
    "tuned": loops.tuned,
    "hand-recorded": recorded,
    "canter": partial(loops.canter, compile="auto"),
    "canter, traced": partial(loops.canter, compile="traced"),
    "torch.compile": loops.compiled,
    "canter, native": partial(loops.canter, compile=True),
}


def microseconds(job, contender, device):
    """Of a step."""
    workload, data, dtype = JOBS[job]()
    seconds, _ = interleave({"epoch": CONTENDERS[contender](workload, data, device, dtype)}, rounds=3)
    return f"{median(seconds['epoch']) / workload.steps * 1e6:,.0f}"

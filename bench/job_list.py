"""Whole jobs: a model, its data and its length. The texts are Python's own manual, which every Python ships."""

import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

from bench import workloads
from bench.workloads import ADAM, ADAMW, MOMENTUM, SGD
from examples.fashion import fashion_mnist

BERT = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Job:
    build: Callable[[], nn.Module]
    optimizer: partial
    data: Callable[[], tuple]  # the inputs and the labels, of which the last sixth are for validation
    batch: int
    epochs: int
    form: str = "arrays"  # or "dataset", which makes each row in Python, or "padded", whose rows end at their zeros
    repeats: int = 1  # with other seeds
    logs: bool = False  # the loss of every step
    has_keras: bool = True
    imports: tuple[str, ...] = ()

    def start(self, seed):
        torch.manual_seed(seed)
        return self.build().train()

    def splits(self):
        columns = self.data()
        cut = len(columns[0]) * 5 // 6
        return tuple(column[:cut] for column in columns), tuple(column[cut:] for column in columns)


def images(rows):
    return tuple(column[:rows] for column in fashion_mnist("train"))


def table(rows):
    x, y = images(rows)
    return F.avg_pool2d(x, 4).flatten(1), y


def table_net():
    return nn.Sequential(
        nn.Linear(49, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2),
        nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10),
    )  # fmt: skip


def tiny_net():
    return nn.Sequential(nn.Linear(49, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 10))


@cache
def _sentences():
    """Of the ten longest topics, shuffled, each with the number of its topic."""
    longest = sorted(set(topics.values()), key=len)[-10:]
    found = [(" ".join(each.split()), at) for at, text in enumerate(longest) for each in re.split(r"[.:]\s", text)]
    found = [(text, at) for text, at in found if len(text.split()) > 3]
    return [found[at] for at in torch.randperm(len(found), generator=torch.Generator().manual_seed(0))]


def words():
    rows = [re.findall(r"\w+", text.lower())[:48] or [""] for text, _ in _sentences()]
    known = {
        word: at for at, (word, _) in enumerate(Counter(word for row in rows for word in row).most_common(1998), 2)
    }
    ids = [torch.tensor([known.get(word, 1) for word in row]) for row in rows]
    return nn.utils.rnn.pad_sequence(ids, batch_first=True), torch.tensor([at for _, at in _sentences()])


class TextCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.head = nn.Embedding(2000, 48), nn.Conv1d(48, 96, 3, padding=1), nn.Linear(96, 10)

    def forward(self, x):
        mask = (x > 0)[:, None]
        return self.head((self.conv(self.embed(x).mT * mask).relu() * mask).amax(2))


def letters(length=64):
    text = torch.tensor(list(" ".join(" ".join(sorted(set(topics.values()))).split()).encode("ascii", "ignore")))
    rows = text.unfold(0, length + 1, length)[:3840]
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def word_pieces(rows):
    import transformers

    texts, labels = zip(*_sentences()[:rows])
    options = {"padding": "max_length", "truncation": True, "max_length": 32, "return_tensors": "pt"}
    encoded = transformers.AutoTokenizer.from_pretrained(BERT)(list(texts), **options)
    return encoded.input_ids, encoded.attention_mask, torch.tensor(labels)


def bert():
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.BertForSequenceClassification.from_pretrained(BERT, num_labels=10)


JOBS = {
    "tiny": Job(tiny_net, ADAMW, partial(table, 9600), 32, 12),
    "table": Job(table_net, ADAMW, partial(table, 38_400), 64, 20),
    "twenty": Job(table_net, ADAMW, partial(table, 9600), 64, 12, repeats=20),
    "online": Job(partial(workloads.dense, 128, activation=nn.Tanh), SGD, partial(images, 12_000), 1, 2),
    "dataset": Job(table_net, ADAM, partial(table, 19_200), 32, 8, form="dataset"),
    "logged": Job(tiny_net, ADAM, partial(table, 19_200), 32, 16, logs=True),
    "mlp": Job(partial(workloads.dense, 256, 128), ADAM, partial(images, 57_600), 64, 5),
    "conv": Job(workloads.lenet, MOMENTUM, partial(images, 18_000), 50, 4),
    "text": Job(TextCNN, ADAM, words, 32, 60, form="padded"),
    "language": Job(partial(workloads.Causal, 128, 64), ADAMW, letters, 32, 6),
    "fine-tune": Job(
        bert, partial(torch.optim.AdamW, lr=5e-5), partial(word_pieces, 960), 16, 3,
        imports=("transformers.models.bert.modeling_bert",),
    ),
    "long": Job(table_net, ADAMW, partial(table, 57_600), 32, 50),
}  # fmt: skip


# More jobs, to check that the gains carry over.


class TextGRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(2000, 32), nn.GRU(32, 48, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(96, 10))

    def forward(self, x):
        mask = (x > 0)[..., None]
        return self.head((self.rnn(self.embed(x))[0] * mask).sum(1) / mask.sum(1))


class Factors(nn.Module):
    """A factorisation machine beside a small net."""

    def __init__(self):
        super().__init__()
        self.embed, self.pairs = nn.Embedding(20_000, 16), nn.Linear(16, 10)
        self.deep = nn.Sequential(nn.Flatten(), nn.Linear(28 * 16, 64), nn.SiLU(), nn.Dropout(0.1), nn.Linear(64, 10))

    def forward(self, x):
        x = self.embed(x) * 0.1
        return self.pairs(x.sum(1).square() - x.square().sum(1)) + self.deep(x)


def categories(rows):
    x, y = images(rows)
    return workloads.as_tokens(x, 20_000), y


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width),
        )  # fmt: skip

    def forward(self, x):
        return F.relu(x + self.layers(x))


def resnet():
    return nn.Sequential(
        nn.Conv2d(1, 12, 3, 2, 1), Residual(12), nn.Conv2d(12, 24, 3, 2, 1), Residual(24),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10),
    )  # fmt: skip


class LayerDrop(nn.Module):
    """Its one line of Python's `random` cannot be captured."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(28, 48), nn.Linear(48, 10)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(48, 4, 96, batch_first=True) for _ in range(3))

    def forward(self, x):
        x = self.embed(x[:, 0])
        for layer in self.layers:
            x = x if self.training and random.random() < 0.1 else layer(x)
        return self.head(x.mean(1))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.RMSNorm(40), nn.Linear(40, 160), nn.GLU(), nn.Linear(80, 40))

    def forward(self, x):
        return x + self.layers(x)


def gated():
    return nn.Sequential(nn.Linear(49, 40), *(Gated() for _ in range(4)), nn.Linear(40, 10))


NEW = {
    "text-gru": Job(TextGRU, ADAM, words, 16, 10, form="padded", has_keras=False),
    "factors": Job(
        Factors, partial(torch.optim.Adagrad, lr=0.05), partial(categories, 60_000), 100, 10, has_keras=False
    ),
    "resnet": Job(resnet, MOMENTUM, partial(images, 12_000), 40, 5, has_keras=False),
    "layer-drop": Job(LayerDrop, ADAMW, partial(images, 9600), 32, 2, has_keras=False),
    "gated": Job(gated, partial(torch.optim.RMSprop, lr=1e-3), partial(table, 24_000), 50, 10, has_keras=False),
}
MAIN, JOBS = list(JOBS), JOBS | NEW

"""A word-level LSTM language model, trained by truncated backpropagation through time."""

from collections import Counter

import torch
import torch.nn.functional as F
from common import length
from manual import words
from torch import nn

import canter

text = words()
known = {word: at for at, (word, _) in enumerate(Counter(text).most_common(1999), 1)}  # 0 is for the rest
ids = torch.tensor([known.get(word, 0) for word in text])


def windows(ids, rows, steps=32):
    """The text as `rows` long strands. Each batch takes up every strand where the batch before left off."""
    strands = ids[: len(ids) // rows * rows].view(rows, -1)
    cut = strands.unfold(1, steps + 1, steps).transpose(0, 1)
    return canter.Precut((cut[..., :-1], cut[..., 1:]))


class WordModel(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.embed, self.drop = nn.Embedding(2000, width), nn.Dropout(0.3)
        self.lstm, self.head = nn.LSTM(width, width, batch_first=True), nn.Linear(width, 2000)

    def forward(self, words, state=None):
        outputs, state = self.lstm(self.drop(self.embed(words)), state)
        return self.head(self.drop(outputs)), state


def next_word(model, batch, state):
    logits, state = model(batch[0], state)
    logits, labels = logits.flatten(0, 1), batch[1].flatten()
    return canter.Loss(F.cross_entropy(logits, labels), output=logits, target=labels, carry=state)


train, val, test = ids.tensor_split([len(ids) * 8 // 10, len(ids) * 9 // 10])
torch.manual_seed(0)
model = WordModel()
trainer = canter.Trainer(
    model,
    canter.Objective(next_word, carry=None),
    torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=0.1),
    schedule=canter.schedules.WarmupCosine(0.05),
    metrics={"perplexity": canter.metrics.Perplexity()},
    clip=0.25,
)
trainer.fit(windows(train, 20), windows(val, 10), **length(epochs=8))
trainer.load_best()
print(f"Test perplexity: {trainer.evaluate(windows(test, 10))['perplexity']:.1f}")

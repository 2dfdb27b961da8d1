"""Fine-tunes distilgpt2 on the paragraphs of Python's own help topics, which come with every Python.

Paragraphs differ in length, so each of a step's four batches is weighted by its count of tokens.
"""

from pydoc_data.topics import topics

import torch
from common import length
from transformers import AutoModelForCausalLM, AutoTokenizer

import canter

NAME = "distilbert/distilgpt2"
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
tokens = tokenizer([text for text in paragraphs if len(text) > 200], truncation=True, max_length=96).input_ids
rows = [{"input_ids": ids, "labels": ids} for ids in tokens]


def batches(rows):
    pad = {"input_ids": tokenizer.eos_token_id, "labels": -100}  # on the right, where causal attention never looks
    return canter.Batches(rows, 4, pad=pad, lengths=lambda row: len(row["input_ids"]))


trainer = canter.Trainer(
    model,
    optimizer=torch.optim.AdamW(model.parameters(), 1e-4),
    schedule=canter.schedules.WarmupLinear(0.1),
    metrics={"perplexity": canter.metrics.Perplexity()},
    accumulate=4,
    clip=1.0,
)
totals = length(epochs=1)
held_out = rows[-40:] if "epochs" in totals else rows[-4:]  # a brief trial has a brief validation
history = trainer.fit(batches(rows[:-40]), batches(held_out), validate_first=True, **totals)
print(f"Held-out perplexity: {history['val/perplexity'][0]:.1f} before, {history['val/perplexity'][-1]:.1f} after")

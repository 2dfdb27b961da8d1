"""Fine-tunes a pretrained encoder to tell the topic of a sentence: first a new head, then LoRA adapters with it.

It ends with an export, which a process that has neither canter nor transformers then runs.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from common import length
from manual import sentences
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import canter

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WITHOUT_CANTER = """
import sys, torch
sys.modules.update(canter=None, transformers=None, peft=None)  # importing one would now fail
ids, mask, labels = torch.load("held-out.pt")
logits = torch.export.load("topics.pt2").module()(ids, mask)["logits"]
print(f"Without canter: {(logits.argmax(1) == labels).float().mean():.1%} of {len(labels)} sentences are right")
"""

texts, labels = zip(*sentences(5))
encoded = AutoTokenizer.from_pretrained(NAME)(texts, padding=True, truncation=True, max_length=32, return_tensors="pt")
columns = encoded.input_ids, encoded.attention_mask, torch.tensor(labels)
train, val = tuple(column[128:] for column in columns), tuple(column[:128] for column in columns)

torch.manual_seed(0)
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=5)
inject_adapter_in_model(LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"]), model)
model.requires_grad_(False).classifier.requires_grad_(True)

with tempfile.TemporaryDirectory() as folder:
    metrics, run = {"accuracy": canter.metrics.Accuracy()}, Path(folder, "run")
    trainer = canter.Trainer(model, F.cross_entropy, metrics=metrics, clip=1.0, run_dir=run)
    steps, cycle = length(steps=300)["steps"], canter.schedules.OneCycle()

    head = torch.optim.AdamW(model.classifier.parameters(), 3e-2)
    trainer.fit(train, val, steps=max(1, steps // 4), batch_size=32, optimizer=head, schedule=cycle)

    adapters = [p.requires_grad_(True) for name, p in model.named_parameters() if "lora_" in name]
    both = torch.optim.AdamW([*adapters, *model.classifier.parameters()], 3e-3)
    trainer.fit(train, val, steps=steps, batch_size=32, optimizer=both, schedule=cycle)

    megabytes = sum(file.stat().st_size for file in run.rglob("*")) / 1e6
    print(f"The run takes {megabytes:.0f} MB, and the model {sum(p.nbytes for p in model.parameters()) / 1e6:.0f} MB")
    trainer.load_best()
    trainer.export(Path(folder, "topics.pt2"), val)
    torch.save(val, Path(folder, "held-out.pt"))
    subprocess.run([sys.executable, "-c", WITHOUT_CANTER], cwd=folder, check=True)

"""The fixed-epochs trainer's job: a variational autoencoder, with named losses and a weight changed each epoch."""

import torch
import torch.nn.functional as F
from common import length
from fashion import fashion_mnist
from torch import nn

import canter


def stack(before, after):
    return nn.Sequential(nn.Linear(before, 500), nn.ReLU(), nn.Linear(500, 500), nn.ReLU(), nn.Linear(500, after))


def losses(model, x):
    mean, log_variance = model["encoder"](x).chunk(2, 1)
    logits = model["decoder"](mean + torch.randn_like(mean) * (log_variance / 2).exp())
    error = F.binary_cross_entropy_with_logits(logits, x, reduction="sum") / len(x)
    divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / (2 * len(x))
    return {"loss": error + model.beta * divergence, "error": error, "divergence": divergence}


def bound(model, x):
    """Validation always counts the divergence in full."""
    parts = losses(model, x)
    return parts["error"] + parts["divergence"]


class Anneal(canter.Hook):
    def on_epoch(self, trainer, event):
        trainer.model.beta = min(1.0, trainer.model.beta + 0.25)


torch.manual_seed(0)
model = nn.ModuleDict({"encoder": stack(784, 2 * 20), "decoder": stack(20, 784)})
model.beta = 0.25
trainer = canter.Trainer(
    model, canter.Objective(losses, eval=bound), torch.optim.Adam(model.parameters()), hooks=[Anneal()]
)
train, val = fashion_mnist("train")[0].flatten(1).split(55_000)
trainer.fit(train, val, batch_size=100, **length(epochs=10))
trainer.load_best()
print(f"Test bound: {trainer.evaluate(fashion_mnist('test')[0].flatten(1))['loss']:.1f} nats an image")

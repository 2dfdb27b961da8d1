"""A GAN on Fashion-MNIST, as two phases. A classifier trained on its own then judges the samples' variety."""

import torch
import torch.nn.functional as F
from common import length
from fashion import fashion_mnist
from torch import nn

import canter


def stack(*widths):
    layers = [part for pair in zip(widths, widths[1:]) for part in (nn.Linear(*pair), nn.LeakyReLU(0.2))]  # noqa: RUF007
    return nn.Sequential(*layers[:-1])


def fakes(model, count):
    return model["generator"](torch.randn(count, 64, device=model["generator"][0].weight.device)).tanh()


def critic_loss(model, x):
    return F.softplus(-model["critic"](x)).mean() + F.softplus(model["critic"](fakes(model, len(x)).detach())).mean()


def generator_loss(model, x):
    return F.softplus(-model["critic"](fakes(model, len(x)))).mean()


images, labels = fashion_mnist("train")
images = images.flatten(1) * 2 - 1
torch.manual_seed(0)
model = nn.ModuleDict({"critic": stack(784, 512, 256, 1), "generator": stack(64, 256, 512, 784)})
phases = {
    name: canter.Phase(canter.Objective(loss), torch.optim.Adam(model[name].parameters(), 4e-4, (0.5, 0.999)))
    for name, loss in (("critic", critic_loss), ("generator", generator_loss))
}
canter.Trainer(model, phases).fit(images, batch_size=100, **length(epochs=12))

judge = canter.Trainer(net := stack(784, 256, 10), F.cross_entropy, torch.optim.Adam(net.parameters()), progress=False)
judge.fit((images, labels), batch_size=100, **length(epochs=3))
for name, samples in (("real", images[:5000]), ("generated", fakes(model, 5000))):
    p = judge.predict(samples).softmax(1)
    print(f"Classifier score, {name}: {torch.xlogy(p, p / p.mean(0)).sum(1).mean().exp():.2f} of 10")

"""canter inside the process group that Ray Train sets up. It needs `pip install "ray[train]"`."""

import tempfile

import ray
import torch
import torch.nn.functional as F
from common import length
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from torch import nn

import canter
from canter.demo import digits


def work(totals):
    train, test = zip(*(column.split(1437) for column in digits()))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    trainer = canter.Trainer(
        model, F.cross_entropy, optimizer, metrics={"accuracy": canter.metrics.Accuracy()}, device="cpu"
    )
    trainer.fit(train, batch_size=64, **totals)
    accuracy = trainer.evaluate(test)["accuracy"]  # every process takes part
    if trainer.rank == 0:
        print(f"Test accuracy: {accuracy:.2%} on {torch.distributed.get_world_size()} processes")


ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
with tempfile.TemporaryDirectory() as storage:
    scaling, run = ScalingConfig(num_workers=2), RunConfig(storage_path=storage)
    TorchTrainer(work, train_loop_config=length(epochs=10), scaling_config=scaling, run_config=run).fit()

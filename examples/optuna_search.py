"""Optuna picks the settings, and prunes a trial that falls behind. `iterate` hands it each epoch's figures."""

import optuna
import torch
import torch.nn.functional as F
from common import length
from torch import nn

import canter
from canter.demo import digits

x, y = digits()
train, val = (x[:1400], y[:1400]), (x[1400:], y[1400:])


def objective(trial):
    torch.manual_seed(0)
    width = trial.suggest_categorical("width", [32, 128])
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    optimizer = torch.optim.AdamW(model.parameters(), trial.suggest_float("lr", 1e-4, 1e-1, log=True))
    trainer = canter.Trainer(model, F.cross_entropy, optimizer, progress=False)
    for record in trainer.iterate(train, val, batch_size=32, **length(epochs=15)):
        trial.report(record["val/loss"], record["epoch"])
        if trial.should_prune():
            raise optuna.TrialPruned
    return trainer.history.best["val/loss"]


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=optuna.pruners.MedianPruner())
study.optimize(objective, n_trials=20)
pruned = sum(trial.state is optuna.trial.TrialState.PRUNED for trial in study.trials)
print(f"Best loss {study.best_value:.3f} with {study.best_params}; {pruned} of 20 trials were pruned")

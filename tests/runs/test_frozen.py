"""Frozen weights are stored once in a run folder."""

import shutil

import pytest
import torch
from safetensors.torch import load_model
from support import Killed, assert_same, classes, dies_at, hook, trainer
from torch import nn

import canter

DATA, BASE_BYTES = classes(), 1024 * 1024 * 4


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 3))
    model[:2].requires_grad_(False)
    return model


def run(folder, *hooks, epochs=3, **options):
    model = network()
    run_dir = folder and canter.Run(folder, every=2, **options)
    hooks = [canter.hooks.MovingAverage(), *hooks]
    fitted = trainer(model, optimizer=torch.optim.Adam(model.parameters()), hooks=hooks, run_dir=run_dir)
    fitted.fit(DATA, DATA, epochs=epochs, batch_size=8)
    return fitted


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_the_base_is_stored_once_and_everything_reads_it(tmp_path):
    fitted = run(tmp_path, keep=None)
    assert len(list(tmp_path.glob("saves/*"))) > 4 and size(tmp_path) < 1.2 * BASE_BYTES
    torch.testing.assert_close(canter.read_weights(tmp_path), dict(fitted.model.state_dict()), rtol=0, atol=0)
    fitted.load_best()
    best = canter.read_weights(tmp_path / "best.safetensors")
    torch.testing.assert_close(best, dict(fitted.model.state_dict()), rtol=0, atol=0)


def test_a_killed_run_can_be_moved_and_resumed(tmp_path):
    with pytest.raises(Killed):
        run(tmp_path / "a", dies_at(5))
    shutil.move(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/best.safetensors").unlink()
    assert_same(run(tmp_path / "b"), run(None))
    assert size(tmp_path) < 1.2 * BASE_BYTES


def test_a_change_to_a_frozen_weight_is_never_missed(tmp_path):
    fitted = run(tmp_path, hook(on_step=lambda t, e: t.model[1].weight.data[5, 7].add_(1)), epochs=6)
    assert canter.read_weights(tmp_path)["1.weight"].equal(fitted.model[1].weight)
    assert len(list(tmp_path.glob("frozen/*"))) <= 3


def test_the_best_file_can_be_whole(tmp_path):
    run(tmp_path)
    fitted = run(tmp_path, whole_best=True)
    load_model(loaded := network(), tmp_path / "best.safetensors")
    fitted.load_best()
    torch.testing.assert_close(loaded.state_dict(), fitted.model.state_dict(), rtol=0, atol=0)


def test_a_save_by_hand_is_whole_and_one_taken_out_of_its_run_says_so(tmp_path):
    run(tmp_path / "run").save(tmp_path / "save")
    shutil.copytree(max(tmp_path.glob("run/saves/*")), tmp_path / "deep/down/lone")
    shutil.rmtree(tmp_path / "run")
    network().load_state_dict(canter.read_weights(tmp_path / "save"))
    with pytest.raises(canter.RunError, match="copy the run folder whole"):
        canter.read_weights(tmp_path / "deep/down/lone")


def damage(folder):
    with next(folder.glob("frozen/*")).open("r+b") as file:
        file.seek(BASE_BYTES // 2)
        file.write(b"damage")


def test_damage_is_mended_by_a_live_run_and_else_reported(tmp_path):
    run(tmp_path / "live", hook(on_step=lambda t, e: e.step == 3 and damage(tmp_path / "live")), epochs=2)
    assert_same(run(tmp_path / "live"), run(None))
    run(tmp_path / "ended")
    damage(tmp_path / "ended")
    with pytest.raises(canter.RunError, match="checksum"):
        run(tmp_path / "ended")

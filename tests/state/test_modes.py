"""Which modules train."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import classes, hook, mlp, trainer
from torch import nn

import canter

DATA = classes()


def modes_in_training(model, data=DATA, **options):
    modes = []
    watch = hook(on_step=lambda t, e: modes.append({name: each.training for name, each in model.named_modules()}))
    trainer(model, hooks=[watch], **options).fit(data, data, epochs=2, batch_size=12)
    assert modes[0] == modes[-1]
    return modes[0]


@pytest.mark.parametrize("root", [True, False])
def test_a_frozen_backbone_in_eval_mode_stays_put(root, compile):
    backbone = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()).eval().requires_grad_(False)
    assert not modes_in_training(mlp(backbone).eval() if root else mlp(backbone), compile=compile)["1.1"]
    assert not backbone[0].running_mean.any()


@pytest.mark.parametrize("root", [True, False])
def test_a_trainable_model_in_eval_mode_is_woken(root):
    child = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).eval()
    model = mlp(child)
    assert all(modes_in_training(model.eval() if root else model).values())
    assert not child.training


def test_batch_norm_layers_put_in_eval_mode_stay_so(compile):
    modes = modes_in_training(mlp(nn.BatchNorm1d(8).eval(), nn.Dropout()), compile=compile)
    assert not modes["1"] and modes["2"]


@pytest.mark.parametrize("root", [True, False])
def test_a_teacher_that_no_optimizer_holds_is_untouched_and_named(root, capsys, compile):
    teacher, student = mlp(nn.BatchNorm1d(8), nn.Dropout()).eval(), mlp(nn.Dropout())
    nets, before = nn.ModuleDict({"teacher": teacher, "student": student}).train(False), copy.deepcopy(teacher)
    nets.training, _ = not root, student.train(not root)
    loss = canter.Objective(lambda m, b: F.mse_loss(m["student"](b[0]), m["teacher"](b[0]).detach()))
    optimizer = torch.optim.Adam(student.parameters())
    modes = modes_in_training(nets, loss=loss, optimizer=optimizer, progress=True, compile=compile)
    torch.testing.assert_close(teacher.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(training != name.startswith("teacher") for name, training in modes.items())
    assert capsys.readouterr().out.count("eval mode while the rest trains: teacher.") == 1


def test_old_layers_under_a_new_head_train():
    old = mlp(nn.BatchNorm1d(8), nn.Dropout()).eval()
    assert all(modes_in_training(nn.Sequential(*old[:-1], nn.Linear(8, 3))).values())


def test_all_dropout_is_on_under_lora():
    import peft
    import transformers

    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=2, num_attention_heads=2)
    base = transformers.BertForSequenceClassification(config).eval()
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", lora_dropout=0.1))
    data = {"input_ids": torch.randint(9, (12, 5)), "labels": torch.randint(2, (12,))}
    assert all(modes_in_training(model, data, loss=None).values())


@pytest.mark.parametrize("how", ["hook", "fits", "iterate", "resumed"])
def test_unfreezing_wakes_a_part_however_it_is_done(how, compile, tmp_path):
    def build():
        model = mlp(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))).eval()
        model[1].requires_grad_(False)
        hooks = [hook(on_epoch=lambda t, e: model.requires_grad_())] if how in ("hook", "resumed") else []
        return trainer(model, hooks=hooks, compile=compile, run_dir=tmp_path)

    if how == "resumed":
        build().fit(DATA, epochs=1, batch_size=8)
    fitted = build()
    if how == "fits":
        fitted.fit(DATA, epochs=1, batch_size=8)
        fitted.model.requires_grad_()
    for _ in fitted.iterate(DATA, epochs=3, batch_size=8):
        if how == "iterate":
            fitted.model.requires_grad_()
    assert fitted.model[1][1].num_batches_tracked == 6


def test_modes_change_through_a_modules_own_train():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[2].eval()
            return self

    model, seen = Frozen(*mlp(Merging(8, 8), nn.BatchNorm1d(8))).eval(), []
    trainer(model, hooks=[hook(on_step=lambda t, e: seen.append(model[1].merged))]).fit(
        DATA, DATA, epochs=2, batch_size=12
    )
    assert seen == [False] * 4 and model[1].merged and not model[2].num_batches_tracked


@pytest.mark.parametrize("arrives_training", [False, True])
def test_a_part_can_be_put_in_eval_mode_between_fits(arrives_training):
    model = mlp(nn.BatchNorm1d(8)).train(arrives_training)
    fitted = trainer(model)
    fitted.fit(classes(), epochs=1, batch_size=8)
    if arrives_training:
        model[:2].requires_grad_(False)
        model.eval()[3].train()
    else:
        model.train()[1].eval()
    fitted.fit(classes(), epochs=2, batch_size=8)
    assert model[1].num_batches_tracked == 3

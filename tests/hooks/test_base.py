"""What hooks see and may change."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import classes, hook, mlp, trainer
from torch import nn

import canter

DATA = classes()


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"precision": "fp16"}])
def test_a_hook_sees_the_true_step(options, compile):
    model, seen = mlp(), {}
    twin, (x, y) = copy.deepcopy(model), DATA

    def look(t, e):
        seen.update(grads=copy.deepcopy(e.grads), loss=e.loss, output=e.output, x=e.batch[0], y=e.target)
        seen.update(input_grads=e.input_grads, output_grads=e.output_grads)

    watch = hook(needs=("batch", "output", "target", "input_grads", "output_grads"), on_grads=look)
    size = 24 // options.get("accumulate", 1)
    trainer(model, hooks=[watch], clip=1e-3, compile=compile, **options).fit(
        DATA, steps=1, batch_size=size, shuffle=False
    )
    output = twin(given := x.clone().requires_grad_())
    output.retain_grad()
    (loss := F.cross_entropy(output, y)).backward()
    expected = {"grads": {name: p.grad for name, p in twin.named_parameters()}, "loss": loss.item(), "output": output}
    expected |= {"x": x, "y": y, "input_grads": given.grad, "output_grads": output.grad}
    torch.testing.assert_close(
        seen, expected, check_dtype=False, atol=2e-3 if "precision" in options else 1e-6, rtol=1e-4
    )


def test_a_hook_may_change_the_gradients(compile):
    fitted = trainer(hooks=[hook(on_grads=lambda t, e: [grad.zero_() for grad in e.grads.values()])], compile=compile)
    fitted.fit(DATA, epochs=1, batch_size=6)
    torch.testing.assert_close(fitted.model.state_dict(), mlp().state_dict())


def test_hooks_run_in_order_as_often_as_they_ask(compile):
    calls = []
    names = ["on_start", "on_grads", "on_step", "on_eval_batch", "on_eval", "on_record", "on_epoch", "on_end"]
    watch = hook(2, **{name: lambda t, e, name=name: calls.append(f"{name[3:]} {e.step}") for name in names})
    trainer(hooks=[watch], compile=compile).fit(DATA, [DATA], epochs=1, batch_size=8)
    assert calls == ["start 0", "grads 2", "step 2", "eval_batch 3", "eval 3", "record 3", "epoch 3", "end 3"]


def test_what_was_not_asked_for_is_not_kept():
    with pytest.raises(AttributeError, match=r'needs = \("output",\)'):
        trainer(hooks=[hook(on_step=lambda t, e: e.output)]).fit(DATA, epochs=1, batch_size=8)


def test_a_test_pass_shows_hooks_its_batches_and_leaves_training_mode():
    seen, model = [], mlp(nn.Dropout())
    watch = hook(on_eval_batch=lambda t, e: seen.append((e.batch[0], e.target, model.training)))
    canter.Trainer(model, F.cross_entropy, hooks=[watch]).evaluate(DATA, 10)
    x, y, modes = zip(*seen)
    assert torch.cat(x).equal(DATA[0]) and torch.cat(y).equal(DATA[1]) and not any(modes) and model.training

"""Optimizers as users write and hold them."""

import copy
import math

import pytest
import schedulefree
import torch
import torch.nn.functional as F
from support import (
    Scale,
    against_plain,
    assert_same,
    classes,
    mlp,
    plain_loop,
    sgd,
    trainer,
)
from torch import nn

from canter.optim import stepping


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
def test_a_void_update_leaves_the_weights_under_any_optimizer(kind):
    weight = torch.ones(3, requires_grad=True)
    optimizer = kind([weight])
    for void in (True, False, True):
        before, weight.grad = weight.detach().clone(), torch.full((3,), math.nan if void else 1.0)
        stepping.step_optimizer(optimizer, True, unless=torch.tensor(void))
        assert weight.equal(before) == void


DATA, IMAGES = classes(), (torch.randn(48, 3, 32, 32), torch.randint(32, (48,)))


def test_an_optimizers_own_zero_grad_is_called(compile):
    class Counting(torch.optim.SGD):
        cleared = 0

        def zero_grad(self):
            self.cleared += 1
            super().zero_grad(set_to_none=False)

    assert (
        against_plain(mlp(), DATA, 8, lambda m: Counting(m.parameters(), 0.1), compile=compile).optimizer.cleared == 6
    )


def test_a_head_replaced_after_the_optimizer_was_built_is_an_error(compile):
    optimizer = sgd(model := mlp())
    model[2] = nn.Linear(8, 3)
    with pytest.raises(ValueError, match=r"2\.weight.*add_param_group"):
        trainer(model, optimizer=optimizer, compile=compile).fit(DATA, epochs=1, batch_size=8)
    assert model[0].weight.equal(mlp()[0].weight)


def test_an_optimizer_may_hold_a_weight_outside_the_model_and_only_part_of_the_model(compile):
    model, heat = mlp(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model[2].parameters(), heat], 0.1)
    trainer(model, lambda o, t: F.cross_entropy(o / heat, t), optimizer, compile=compile).fit(
        DATA, epochs=1, batch_size=8
    )
    assert heat != 1


def test_a_schedule_free_optimizer_is_in_eval_mode_for_validation_and_afterwards(compile, tmp_path):
    def build(folder=None):
        optimizer = schedulefree.AdamWScheduleFree((model := mlp()).parameters(), 0.05)
        return trainer(model, optimizer=optimizer, run_dir=folder, compile=compile)

    fitted, unwatched, twin = build(), build(), build()
    history = fitted.fit(DATA, DATA, epochs=3, batch_size=8, shuffle=False)
    unwatched.fit(DATA, epochs=3, batch_size=8, shuffle=False)
    twin.optimizer.train(), plain_loop(twin.model, twin.optimizer, DATA, 8, 3), twin.optimizer.eval()
    assert history["val/loss"][-1] == pytest.approx(F.cross_entropy(twin.model(DATA[0]), DATA[1]).item())
    torch.testing.assert_close(fitted.model.state_dict(), unwatched.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(fitted.model.state_dict(), twin.model.state_dict())

    build(tmp_path).fit(DATA, DATA, steps=4, batch_size=8, shuffle=False)
    (resumed := build(tmp_path)).fit(DATA, DATA, epochs=3, batch_size=8, shuffle=False)
    assert_same(resumed, fitted)
    resumed.load_best()
    assert resumed.evaluate(DATA)["loss"] == history.best["val/loss"]


def test_the_optimizer_works_on_without_canter(compile):
    fitted = against_plain(mlp(), DATA, 6, lambda m: torch.optim.Adam(m.parameters()), compile=compile)
    fresh = torch.optim.Adam(fitted.model.parameters())
    assert fitted.optimizer.state_dict()["param_groups"] == fresh.state_dict()["param_groups"]
    F.cross_entropy(fitted.model(DATA[0]), DATA[1]).backward()
    fitted.optimizer.step()
    assert all(state["step"] == 9 for state in fitted.optimizer.state.values())


def test_lbfgs_equals_the_plain_closure():
    model, (x, y) = mlp().double(), classes(dtype=torch.float64)
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.LBFGS(m.parameters(), max_iter=4, line_search_fn="strong_wolfe") for m in (model, twin))
    trainer(model, optimizer=ours, accumulate=2).fit((x, y), epochs=2, batch_size=12)

    def closure():
        theirs.zero_grad()
        (loss := F.cross_entropy(twin(x), y)).backward()
        return loss

    theirs.step(closure), theirs.step(closure)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_an_optimizer_that_wants_a_closure_without_saying_so(compile):
    class Sharp(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

        @torch.no_grad()
        def step(self, closure=None):
            (w,) = self.param_groups[0]["params"]
            away = w.grad.sign()
            w += away
            closure()
            w -= away + 0.1 * w.grad

    model = Scale(2.0)
    trainer(model, F.mse_loss, Sharp(model.parameters()), compile=compile).fit(
        [(torch.ones(1), torch.zeros(1))], epochs=1
    )
    assert model.w.item() == pytest.approx(2 - 0.1 * 6)

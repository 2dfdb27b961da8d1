"""Truncated backpropagation through time."""

import pytest
import torch
from support import TIER, Killed, Recurrent, assert_same, dies_at, sgd, trainer

import canter

TEXT = torch.randint(5, (40, 4, 4), generator=torch.Generator().manual_seed(0))
ZEROS = torch.zeros(1, 4, 6), torch.zeros(1, 4, 6)
STARTS = {"none": None, "zeros": ZEROS, "a function": lambda batch: (torch.zeros(1, len(batch), 6),) * 2}


def recurrent(start=None, fn=Recurrent.loss, **options):
    torch.manual_seed(0)
    return trainer(Recurrent(), canter.Objective(fn, carry=start), **options)


def plain_pass(model, batches, optimizer=None, accumulate=1):
    carry, total = None, 0.0
    for at, batch in enumerate(batches, 1):
        result = model.loss(batch, carry)
        carry, total = tuple(state.detach() for state in result.carry), total + result.mean.item()
        if optimizer is not None:
            (result.mean / accumulate).backward()
            if at % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
    return total / len(batches)


@pytest.mark.parametrize(("start", "accumulate"), [("none", 1), ("zeros", 1), ("a function", 2)])
def test_it_equals_a_plain_loop(start, accumulate, compile):
    fitted, twin = recurrent(STARTS[start], accumulate=accumulate, compile=compile), recurrent().model
    history = fitted.fit(canter.Precut(TEXT[:20]), list(TEXT[20:]), epochs=2, validate_every=10 // accumulate)
    for _ in range(2):
        plain_pass(twin, TEXT[:20], sgd(twin), accumulate)
    torch.testing.assert_close(fitted.model.state_dict(), twin.state_dict())
    assert history["val/loss"][-1] == pytest.approx(plain_pass(twin, TEXT[20:]))
    assert fitted.evaluate(canter.Precut(TEXT))["loss"] == pytest.approx(plain_pass(twin, TEXT))
    assert fitted.plan.tier == TIER[compile] and not fitted.plan.refusal


def test_it_resumes_in_mid_epoch(tmp_path, compile):
    def run(folder, *hooks):
        fitted = recurrent(run_dir=folder and canter.Run(folder, every=3), hooks=hooks, compile=compile)
        fitted.fit(canter.Precut(TEXT[:10]), canter.Precut(TEXT[10:13]), epochs=2)
        return fitted

    with pytest.raises(Killed):
        run(tmp_path, dies_at(17))
    assert_same(run(tmp_path), run(None))


def test_a_skipped_step_hands_nothing_on():
    def counting(model, batch, carry):
        seen.append(carry.item())
        return canter.Loss(model.head.bias.sum() * batch.sum(), carry=carry + batch.sum())

    seen = []
    recurrent(torch.zeros(()), counting).fit(
        [torch.ones(1), torch.tensor([torch.nan]), torch.ones(1)], epochs=2, nonfinite="skip"
    )
    assert seen == [0, 1, 1] * 2


@pytest.mark.parametrize(
    ("start", "train", "val"),
    [
        ((torch.zeros(1, 3, 6),) * 2, canter.Precut(TEXT), None),
        (None, canter.Batches(TEXT.flatten(0, 1)[:18], 4), None),
        (None, [*TEXT[:3], TEXT[3, :2]], None),
        (ZEROS, canter.Precut(TEXT), canter.Precut(TEXT[:, :2])),
    ],
    ids=["the start", "a short batch", "a short ready batch", "validation"],
)
def test_a_shape_that_does_not_fit_is_refused_before_the_first_step(start, train, val, compile):
    fitted = recurrent(start, compile=compile)
    with pytest.raises(ValueError, match="carry's shape must fit"):
        fitted.fit(train, val, epochs=1)
    assert fitted.step == 0


def test_both_ends_must_have_a_carry():
    with pytest.raises(ValueError, match="the Loss has no carry"):
        recurrent(fn=lambda model, batch, carry: model.loss(batch, carry).mean).fit(list(TEXT), epochs=1)
    with pytest.raises(ValueError, match="the Objective has no carry"):
        recurrent(..., lambda model, batch: model.loss(batch, None)).fit(list(TEXT), epochs=1)
    with pytest.raises(ValueError, match="never be trained"):
        recurrent(torch.zeros(3, requires_grad=True))

"""A model that returns a dict of losses."""

import pytest
import torch
import torch.nn.functional as F
from support import TIER, classes, mlp, plain_loop, sgd, trainer
from torch import nn

X, Y = DATA = classes(72)


def losses(scores, labels):
    return {"classification": F.cross_entropy(scores, labels), "size": 0.1 * scores.square().mean()}


class Detector(nn.Module):
    def __init__(self, detects=False):
        super().__init__()
        self.body, self.detects = mlp(nn.BatchNorm1d(8)), detects

    def forward(self, x, y=None):
        if self.detects and not self.training:
            return [{"label": row.argmax()} for row in self.body(x)]
        return losses(self.body(x), y)


@pytest.mark.parametrize("detects", [False, True], ids=["losses in eval mode", "detections in eval mode"])
def test_the_sum_is_trained_and_each_is_logged(detects, compile):
    fitted, twin = trainer(Detector(detects), None, compile=compile), Detector().body
    history = fitted.fit(DATA, DATA, epochs=1, batch_size=8, val_batch_size=2, shuffle=False)
    expected = plain_loop(twin, sgd(twin), DATA, 8, loss=lambda o, t: sum(losses(o, t).values()))
    torch.testing.assert_close(fitted.model.body.state_dict(), twin.state_dict())
    assert history["train/loss"] == pytest.approx(expected) and fitted.plan.tier == TIER[compile]
    assert history["train/classification"][0] + history["train/size"][0] == pytest.approx(expected[0])
    for name, value in losses(twin.eval()(X), Y).items():
        assert history[f"val/{name}"] == pytest.approx([value.item()])


def test_a_figure_among_the_losses_is_not_added_to_them():
    class WithAccuracy(Detector):
        def forward(self, x, y):
            scores = self.body(x)
            return {self.name: F.cross_entropy(scores, y), "accuracy": (scores.argmax(1) == y).float().mean()}

    WithAccuracy.name = "classes"
    with pytest.raises(ValueError, match="'accuracy' has no gradient"):
        trainer(WithAccuracy(), None).fit(DATA, epochs=1, batch_size=8)
    WithAccuracy.name = "loss"
    history = trainer(WithAccuracy(), None).fit(DATA, epochs=1, batch_size=8)
    assert history["train/accuracy"][0] < 1 < history["train/loss"][0]

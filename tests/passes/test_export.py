import pytest
import torch
from support import classes, mlp, trainer
from torch import nn

import canter

X, Y = classes()


def test_it_is_what_predict_runs_at_any_batch_size(tmp_path, compile):
    fitted = trainer(mlp(nn.BatchNorm1d(8), nn.Dropout()), preprocess=canter.standardize, compile=compile)
    fitted.fit((X, Y), epochs=1, batch_size=8)
    fitted.export(tmp_path / "model.pt2", (X[:1].double().numpy(), Y[:1]))
    program = torch.export.load(tmp_path / "model.pt2")
    for rows in (1, 2, 24):
        torch.testing.assert_close(program.module()(X[:rows]), fitted.predict(X[:rows]))
    assert fitted.model.training and not program.example_inputs[0][0].any()


def test_keywords_and_lengths_that_vary(tmp_path):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 3)

        def forward(self, ids, mask):
            return {"mean": (self.embed(ids) * mask[..., None]).mean(1)}

    def batch(*shape):
        return {"ids": torch.randint(9, shape), "mask": torch.rand(shape)}

    model, other = Pooled(), batch(7, 11)
    canter.Trainer(model).export(tmp_path / "new/model.pt2", batch(4, 6))
    torch.testing.assert_close(torch.export.load(tmp_path / "new/model.pt2").module()(**other), model(**other))


class Branches(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Loops(nn.Linear):
    def forward(self, x):
        return torch.stack([nn.Linear.forward(self, row) for row in x])


@pytest.mark.parametrize("kind", [Branches, Loops])
def test_a_model_that_cannot_be_exported_leaves_the_file_alone(kind, tmp_path):
    (tmp_path / "model.pt2").write_text("earlier")
    with pytest.raises(canter.ExportError, match="cannot be exported"):
        canter.Trainer(kind(4, 2)).export(tmp_path / "model.pt2", X)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]

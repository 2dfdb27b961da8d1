"""Models that would notice that their convolutions run channels-last."""

import pytest
import torch
import torch.nn.functional as F
from support import against_plain, sgd
from torch import nn

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def images(*shape):
    return torch.randn(48, *shape), torch.randint(32, (48,))


class WritesEarly(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Conv2d(1, 16, 1), nn.Conv2d(16, 32, 3)

    def forward(self, x):
        x = self.small(x)
        x.view(len(x), -1)[:, ::3] = 0
        return self.large(x).mean((2, 3))


def test_a_write_through_a_view_before_the_first_large_convolution(compile):
    against_plain(WritesEarly(), images(1, 14, 14), 16, compile=compile)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("conv", "shape"), [(nn.Conv1d, (24, 300)), (nn.Conv2d, (16, 14, 14))])
def test_group_norm_far_from_zero(conv, shape, frozen, compile):
    first = conv(shape[0], 32, 3).requires_grad_(not frozen)
    first.bias.data.fill_(300)
    model = nn.Sequential(
        first, nn.GroupNorm(16, 32), nn.ReLU(inplace=True), nn.Flatten(2), nn.AdaptiveMaxPool1d(1), nn.Flatten()
    )
    against_plain(model, images(*shape), 16, lambda m: sgd(m, 0.01), compile=compile, close=CLOSE)


class ViewsRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(24, 32, 3, padding="same", bias=False), nn.BatchNorm1d(32))

    def forward(self, x):
        return torch.stack([row.view(-1) for row in self.layers(x)])[:, :32]


def test_a_view_of_one_row(compile):
    against_plain(ViewsRows(), images(24, 300), 16, compile=compile, close=CLOSE)


class Maps(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.weight = nn.Conv2d(16, 32, 3), nn.Parameter(torch.randn(32, 32, 1, 1) / 6)

    def forward(self, x):
        return torch.vmap(lambda row: F.conv2d(row[None], self.weight)[0])(self.large(x)).mean((2, 3))


def test_a_convolution_under_vmap():
    against_plain(Maps(), images(16, 14, 14), 16, compile=False)

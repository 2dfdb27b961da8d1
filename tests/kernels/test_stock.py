"""Operations that keep torch's own kernel in a graph."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import against_plain, sgd, trainer
from torch import nn

from canter.backends.program import Program
from canter.kernels.modes import Rewrites
from canter.private.fx import Trace

CASES = {
    "max_pool2d_with_indices": partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    "im2col": partial(F.unfold, kernel_size=(2, 3), padding=1),
    "col2im": lambda x: F.fold(x.flatten(2), (14, 16), 2),
    "unfold_backward": lambda x: x.unfold(2, 3, 2) * 2,
    "upsample_nearest1d": lambda x: F.interpolate(x.flatten(2), scale_factor=2),
    "upsample_linear1d": lambda x: F.interpolate(x.flatten(2), 77, mode="linear"),
    "upsample_nearest2d": partial(F.interpolate, scale_factor=1.7),
    "upsample_bilinear2d": partial(F.interpolate, size=(20, 31), mode="bilinear", align_corners=True),
    "upsample_bicubic2d": partial(F.interpolate, scale_factor=(0.8, 2), mode="bicubic"),
    "upsample_nearest3d": lambda x: F.interpolate(x.unflatten(1, (3, 4)), scale_factor=2),
    "upsample_trilinear3d": lambda x: F.interpolate(x.unflatten(1, (3, 4)), (5, 9, 9), mode="trilinear"),
}


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, layout, builds):
    x = torch.randn(8, 12, 13, 15).contiguous(memory_format=layout)
    weights = torch.randn(CASES[name](x).shape)

    @torch.enable_grad()
    def both(x, weights):
        output = CASES[name](x := x.detach().requires_grad_())
        return [output.detach(), *torch.autograd.grad(output, x, weights)]

    def rewritten(*tensors):
        with (rewrites := Rewrites(x.device)), rewrites.functions:
            return both(*tensors)

    got = Program(Trace(rewritten, [x, weights], (), native=True), kept=2).bind(x, weights)()
    torch.testing.assert_close(list(got), both(x, weights), rtol=1e-4, atol=1e-4)
    if layout == torch.channels_last:
        assert f"canter.{name}" in builds[0].code


def decoder():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.GroupNorm(4, 16), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1),
        nn.Upsample(scale_factor=2, mode="bilinear"), nn.ReLU(inplace=True), nn.Conv2d(16, 8, 3),
        nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
    )  # fmt: skip


@pytest.mark.inductor
def test_as_native_code(builds):
    data = torch.randn(32, 3, 18, 18), torch.randint(8, (32,))
    against_plain(decoder(), data, 16, lambda m: sgd(m, 0.01), compile=True, close={"rtol": 1e-3, "atol": 1e-4})
    assert "canter.upsample_bilinear2d_backward" in builds[0].code


def test_a_fractional_scale():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=2.1), nn.AdaptiveMaxPool2d(3), nn.Flatten())
    against_plain(model, (torch.randn(8, 3, 4, 4), torch.randint(36, (8,))), 4, compile=True)
    batches = [(torch.randn(4, 3, size, size), torch.randint(36, (4,))) for size in (4, 5, 6, 7)]
    fitted = trainer(model, compile=True)
    fitted.fit(batches, epochs=3)
    assert "fractional" in fitted.plan.reason


def test_images_of_many_sizes():
    batches = [(torch.randn(16, 3, size, size + 2), torch.randint(8, (16,))) for size in (18, 20, 23, 19, 26)]
    models = []
    for compile in (False, True):
        torch.manual_seed(0)
        models.append(decoder())
        trainer(models[-1], compile=compile).fit(batches, epochs=2)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-3, atol=1e-4)


def test_in_bf16():
    data, losses = (torch.randn(32, 3, 18, 18), torch.randint(8, (32,))), []
    for compile in (False, True):
        torch.manual_seed(0)
        history = trainer(decoder(), compile=compile, precision="bf16").fit(data, epochs=3, batch_size=16)
        losses.append(history["train/loss"])
    torch.testing.assert_close(*losses, rtol=0.01, atol=0)

"""Each augmentation beside Pillow or plain indexing, for fixed draws."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps
from support import TIER, trainer
from torch import nn

import canter
from canter.images import Crop, Erase, Flip, Light, Shift, Turn

ALL = [Shift(2), Crop((10, 14)), Flip(), Turn(20, 0.2), Light(), Erase()]


def smooth_images(rows=3, channels=3):
    coarse = torch.rand(rows, channels, 3, 4, generator=torch.Generator().manual_seed(0))
    return (F.interpolate(coarse, (12, 18), mode="bilinear") * 255).byte()


def through_pillow(image, change):
    changed = change(Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()))
    return torch.from_numpy(np.atleast_3d(changed).copy()).permute(2, 0, 1)


def cases(augmentation, seed, images=None):
    images = smooth_images() if images is None else images
    drawn = torch.rand(len(images), augmentation.draws, generator=torch.Generator().manual_seed(seed))
    return zip(images, drawn.tolist(), augmentation.apply(images, drawn))


@given(seed=st.integers(0, 999))
def test_those_that_move_whole_pixels(seed):
    for image, (down, across), got in cases(Shift(3), seed):
        top, left = int(7 * down) - 3, int(7 * across) - 3
        assert got.equal(through_pillow(image, lambda i: i.crop((left, top, left + 18, top + 12))))
    for image, (down, across), got in cases(Crop((8, 9)), seed):
        assert got.equal(image[:, int(5 * down) :, int(10 * across) :][:, :8, :9])
    for vertical, mirror in ((False, ImageOps.mirror), (True, ImageOps.flip)):
        for image, (coin,), got in cases(Flip(vertical), seed):
            assert got.equal(through_pillow(image, mirror) if coin < 0.5 else image)
    for image, (coin, tall, down, wide, across), got in cases(Erase(0.7, 0.5), seed):
        height, width, expected = 1 + int(6 * tall), 1 + int(9 * wide), image.clone()
        if coin < 0.7:
            expected[:, int((13 - height) * down) :, int((19 - width) * across) :][:, :height, :width] = 0
        assert got.equal(expected)


@given(seed=st.integers(0, 999))
def test_turning_and_scaling(seed):
    def inside_is_close(got, expected):
        """Pillow cuts the edge off, where torch blends it."""
        inside = F.max_pool2d((expected == 0).all(0, keepdim=True).float(), 5, 1, 2)[0] == 0
        inside[[0, -1]], inside[:, [0, -1]] = False, False
        return inside.sum() > 9 and (got.int() - expected)[:, inside].abs().max() <= 1

    for image, (angle, _), got in cases(Turn(30), seed):
        assert inside_is_close(got, through_pillow(image, lambda i: i.rotate(60 * angle - 30, Image.BILINEAR)))
    for image, (_, size), got in cases(Turn(0, 0.3), seed):
        step = 1 / (0.7 + 0.6 * size)
        matrix = step, 0, 9 - 9 * step, 0, step, 6 - 6 * step
        assert inside_is_close(
            got, through_pillow(image, lambda i: i.transform(i.size, Image.AFFINE, matrix, Image.BILINEAR))
        )


@given(seed=st.integers(0, 999))
def test_light(seed):
    for image, (first, second), got in cases(Light(0.5, 0.5), seed, smooth_images(channels=1)):
        brighter = through_pillow(image, lambda i: ImageEnhance.Brightness(i).enhance(0.5 + first))
        expected = through_pillow(brighter, lambda i: ImageEnhance.Contrast(i).enhance(0.5 + second))
        assert (got.int() - expected).abs().max() <= 3  # Pillow rounds down after each


@pytest.mark.parametrize("augmentation", ALL, ids=lambda each: type(each).__name__)
def test_each_row_draws_for_itself_and_keeps_its_type(augmentation):
    for images in (smooth_images(1), smooth_images(1).double() / 255):
        got, other_input = augmentation(images.expand(16, -1, -1, -1), "as it is")
        assert got.dtype == images.dtype and len(got.unique(dim=0)) > 1 and other_input == "as it is"
    with pytest.raises(ValueError, match="rows × channels"):
        augmentation(images[0])


@pytest.mark.parametrize("compile", ["traced", pytest.param(True, marks=[pytest.mark.inductor, pytest.mark.slow])])
def test_they_all_run_inside_one_checked_graph(compile):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 10 * 14, 2))
    fitted = trainer(model, preprocess=lambda x: x / 255, compile=compile)
    fitted.fit(canter.Batches((smooth_images(8), torch.arange(8) % 2), 4, augment=ALL), steps=20)
    assert fitted.plan.tier == TIER[compile] and not fitted.plan.refusal

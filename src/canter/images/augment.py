"""Augmentations for `Batches(augment=)`. Each draws for every row, and is plain enough to run inside a graph.

Images are rows × channels × height × width: bytes, or floats from 0 to 1. They keep their type, so that `preprocess`
gets the same in training and in validation.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.core.errors import check_counts


class Augmentation:
    """Override `apply`, and say how many numbers it `draws` for each row."""

    draws: ClassVar[int] = 1

    def __call__(self, images: Tensor, *other_inputs: Any) -> Any:
        if not isinstance(images, Tensor) or images.dim() != 4:
            found = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
            raise ValueError(f"{type(self).__name__} needs images of rows × channels × height × width, not {found}.")
        images = self.apply(images, torch.rand(images.shape[0], self.draws, dtype=torch.float32, device=images.device))
        return (images, *other_inputs) if other_inputs else images

    def apply(self, images: Tensor, drawn: Tensor) -> Tensor:
        """`drawn` has a row of numbers for each image, which lie evenly from 0 up to 1."""
        raise NotImplementedError


def _between(low: float, high: float, drawn: Tensor) -> Tensor:
    return low + (high - low) * drawn


def _one_of(count: Any, drawn: Tensor) -> Tensor:
    """A whole number below `count`."""
    return (drawn * count).long()


def _as_floats(images: Tensor) -> Tensor:
    return images.to(torch.promote_types(images.dtype, torch.float32))


def _as_before(values: Tensor, images: Tensor) -> Tensor:
    return (values if images.is_floating_point() else values.round()).to(images.dtype)


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise ValueError(f"{name} must lie from {low:g} to {high:g}, but it is {value!r}.")


def _windows(images: Tensor, height: int, width: int, drawn: Tensor) -> Tensor:
    rows, channels, full_height, full_width = images.shape
    top, left = _one_of(full_height - height + 1, drawn[:, 0]), _one_of(full_width - width + 1, drawn[:, 1])
    ys, xs = torch.arange(height, device=images.device), torch.arange(width, device=images.device)
    places = (top * full_width + left)[:, None, None] + (ys[:, None] * full_width + xs).flatten()
    return images.flatten(2).gather(2, places.expand(-1, channels, -1)).view(rows, channels, height, width)


@dataclass(frozen=True)
class Shift(Augmentation):
    """Move by up to so many pixels each way. What comes in is black."""

    pixels: int = 4
    draws = 2

    def __post_init__(self) -> None:
        check_counts(0, pixels=self.pixels)

    def apply(self, images: Tensor, drawn: Tensor) -> Tensor:
        return _windows(F.pad(images, [self.pixels] * 4), images.shape[2], images.shape[3], drawn)


@dataclass(frozen=True)
class Crop(Augmentation):
    """Cut out a window of this size: one number, or (height, width)."""

    size: int | tuple[int, int]
    draws = 2

    def apply(self, images: Tensor, drawn: Tensor) -> Tensor:
        height, width = self.size if isinstance(self.size, (tuple, list)) else (self.size, self.size)
        if not (0 < height <= images.shape[2] and 0 < width <= images.shape[3]):
            raise ValueError(f"Crop({self.size}) does not fit images of {images.shape[2]} × {images.shape[3]}.")
        return _windows(images, height, width, drawn)


@dataclass(frozen=True)
class Flip(Augmentation):
    """Mirror half of the images left to right or, if `vertical`, top to bottom."""

    vertical: bool = False

    def apply(self, images: Tensor, drawn: Tensor) -> Tensor:
        return torch.where(drawn[..., None, None] < 0.5, images.flip(2 if self.vertical else 3), images)


@dataclass(frozen=True)
class Turn(Augmentation):
    """Turn about the centre by up to `degrees` each way, and scale by 1 ± `scale`. What comes in is black."""

    degrees: float = 15.0
    scale: float = 0.0
    draws = 2

    def __post_init__(self) -> None:
        _check_range("degrees", self.degrees, 0, 180)
        _check_range("scale", self.scale, 0, 0.99)

    def apply(self, images: Tensor, drawn: Tensor) -> Tensor:
        values, (height, width) = _as_floats(images), images.shape[2:]
        drawn = drawn.to(values.dtype)[..., None, None]
        angle = _between(-self.degrees, self.degrees, drawn[:, 0]) * (math.pi / 180)
        size = _between(1 - self.scale, 1 + self.scale, drawn[:, 1])
        cos, sin = angle.cos() / size, angle.sin() / size
        # Each pixel's place from the centre, and the place that it is read from, as a share of half the image.
        y, x = (torch.arange(n, dtype=values.dtype, device=images.device) - (n - 1) / 2 for n in (height, width))
        across = cos * (2 / width) * x - sin * (2 / width) * y[:, None]
        down = sin * (2 / height) * x + cos * (2 / height) * y[:, None]
        with torch.autocast(images.device.type, enabled=False):
            return _as_before(F.grid_sample(values, torch.stack([across, down], 3), align_corners=False), images)


@dataclass(frozen=True)
class Light(Augmentation):
    """Multiply the brightness by 1 ± `brightness`, and then each pixel's distance from the mean by 1 ± `contrast`."""

    brightness: float = 0.2
    contrast: float = 0.2
    draws = 2

    def __post_init__(self) -> None:
        _check_range("brightness", self.brightness, 0, 1)
        _check_range("contrast", self.contrast, 0, 1)

    def apply(self, images: Tensor, drawn: Tensor) -> Tensor:
        drawn = drawn[..., None, None, None]
        values = self._within_range(
            _as_floats(images) * _between(1 - self.brightness, 1 + self.brightness, drawn[:, 0]), images
        )
        mean = values.mean((1, 2, 3), keepdim=True)
        contrast = _between(1 - self.contrast, 1 + self.contrast, drawn[:, 1])
        return _as_before(self._within_range(values * contrast + mean * (1 - contrast), images), images)

    @staticmethod
    def _within_range(values: Tensor, images: Tensor) -> Tensor:
        """Floats may have any range, so only bytes are clipped."""
        return values.clamp(0, 255) if images.dtype == torch.uint8 else values


@dataclass(frozen=True)
class Erase(Augmentation):
    """In a `share` of the images, black out a rectangle whose sides are each up to `side` of the image's."""

    share: float = 0.5
    side: float = 0.5
    draws = 5

    def __post_init__(self) -> None:
        _check_range("share", self.share, 0, 1)
        _check_range("side", self.side, 0, 1)

    def apply(self, images: Tensor, drawn: Tensor) -> Tensor:
        def covered(full: int, for_length: Tensor, for_start: Tensor) -> Tensor:
            length = 1 + _one_of(full, for_length * self.side)
            places = torch.arange(full, device=images.device) - _one_of(full - length + 1, for_start)
            return (places >= 0) & (places < length)

        chosen, *of_sides = drawn[..., None].unbind(1)
        down, across = covered(images.shape[2], *of_sides[:2]), covered(images.shape[3], *of_sides[2:])
        return images.masked_fill((down & (chosen < self.share))[:, None, :, None] & across[:, None, None, :], 0)

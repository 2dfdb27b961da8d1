"""One image file as bytes of a fixed size and mode, whatever it was saved as."""

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

# Pillow can open more, some of it by running other programs. A plug-in may add HEIF.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "JPEG2000", "AVIF", "HEIF")
ENDINGS = frozenset(
    ".jpg .jpeg .jpe .jfif .png .ppm .pgm .pbm .pnm .bmp .gif .tif .tiff .webp .jp2 .avif .heic .heif".split()  # noqa: SIM905
)


def decode(path: str, size: tuple[int, int], mode: str, crop: bool) -> Tensor:
    """Channels × height × width."""
    Image.init()
    with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as file:
        if Image.MAX_IMAGE_PIXELS and file.width * file.height > Image.MAX_IMAGE_PIXELS:  # Pillow may only warn
            raise ValueError(f"it has over {Image.MAX_IMAGE_PIXELS:,} pixels, which is Pillow's limit")
        file.draft(None, (2 * max(size),) * 2)  # a large JPEG can be decoded at a fraction of its size
        ImageOps.exif_transpose(file, in_place=True)
        image = _opaque(_eight_bits(file)).convert(mode)
    image = (ImageOps.fit if crop else Image.Image.resize)(image, size[::-1], Image.Resampling.BILINEAR)
    return torch.from_numpy(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy())


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16 bits at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels are floats or have over 16 bits, so their range is unknown")
    return Image.fromarray((values / 257).round().astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """What is transparent becomes white, as a viewer shows it."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))

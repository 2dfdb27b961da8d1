"""Image files as rows, augmentations that run inside the step, and pictures of what the model sees. Needs Pillow."""

from canter.images.augment import Augmentation, Crop, Erase, Flip, Light, Shift, Turn
from canter.images.files import Images, from_folder, from_table
from canter.images.pictures import save_batch, save_mistakes

__all__ = [
    "Augmentation", "Crop", "Erase", "Flip", "Images", "Light", "Shift", "Turn", "from_folder", "from_table",
    "save_batch", "save_mistakes",
]  # fmt: skip

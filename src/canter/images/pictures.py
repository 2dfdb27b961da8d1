"""Pictures of images as the model gets them: after `augment` and `preprocess`."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from canter.core import batches, nested, seeds
from canter.core.batches import MicroBatch
from canter.core.errors import check_counts
from canter.data import classes
from canter.data.options import Batches
from canter.data.rows import Rows
from canter.data.source import Source
from canter.losses.results import LossOutput
from canter.metrics import labels
from canter.trainer import Trainer

_MOST, _COLUMNS, _LONGEST_NAME = 256, 8, 18


def save_batch(trainer: Trainer, data: Any, path: str | PathLike[str], count: int = 32) -> None:
    """Draw `count` rows of shuffled training data, with their labels."""
    images, captions, augment = [], [], data.augmentation() if isinstance(data, Batches) else None
    with _reading(trainer, data, count, shuffle=True) as (source, names):
        for micro_batch in _micro_batches(source):
            shown, target = _images(trainer, micro_batch, augment), batches.target_of(micro_batch.batch)
            images += shown
            captions += [
                _caption(target[row], names) if isinstance(target, Tensor) else "" for row in range(len(shown))
            ]
            if len(images) >= count:
                break
    _draw(images[:count], captions, path)


def save_mistakes(trainer: Trainer, data: Any, path: str | PathLike[str], count: int = 32) -> list[int]:
    """Draw the `count` rows that the model gets most wrong, as "label → prediction". Returns their numbers."""
    worst: list[tuple[float, int, str, Tensor]] = []
    executor, first = trainer._parts.eager_executors(trainer._parts.config)[0], 0
    with _reading(trainer, data, count, shuffle=False) as (source, names):
        for micro_batch in _micro_batches(source):
            images = _images(trainer, micro_batch, None)
            errors, targets, guesses = _errors(executor.forward(micro_batch, with_loss=True), len(images))
            for row in errors.nan_to_num(math.inf).topk(min(count, len(errors))).indices.tolist():
                if errors[row] != 0:
                    caption = f"{_caption(targets[row], names)}\n→ {_caption(guesses[row], names)}"
                    worst.append((float(errors[row]), first + row, caption, images[row].clone()))
            worst, first = sorted(worst, key=lambda each: -each[0])[:count], first + len(images)
        numbers = _row_numbers(source, first)
    _draw([image for *_, image in worst], [caption for _, _, caption, _ in worst], path)
    return [numbers[place] for _, place, _, _ in worst]


def _row_numbers(source: Source, count: int) -> Sequence[int]:
    """In the whole data, of the rows that were read. A subset or a sampler may have picked them."""
    if isinstance(source, Rows) and source.cuts.keys is None and len(source.cuts.index) == count:
        return source.cuts.index.tolist()
    return range(count)


@contextmanager
def _reading(trainer: Trainer, data: Any, count: int, shuffle: bool) -> Iterator[tuple[Source, list[str]]]:
    check_counts(count=count)
    parts = trainer._parts
    if count > _MOST or parts.world.size > 1:
        raise ValueError(f"A picture has up to {_MOST} images, and is drawn by a trainer on one process.")
    with closing(parts.open_for_reading(data, None, shuffle=shuffle)) as source, seeds.borrowed(trainer.device):
        if not shuffle:
            parts.check_weights_for(source)
        with parts.evaluating(), torch.no_grad():
            source.start(0)
            yield source, parts.state.classes or classes.of(data)


def _micro_batches(source: Source) -> Iterator[MicroBatch]:
    while not source.over:
        yield from filter(None, source.take(1))


def _images(trainer: Trainer, micro_batch: MicroBatch, augment: Any) -> list[Tensor]:
    batch = micro_batch.batch
    inputs = tuple(batches.inputs_of(batch)) if isinstance(batch, (tuple, list)) else (batch,)
    seen = trainer._parts.phases[0].loss_fn.prepared_inputs(inputs, augment)
    images = next((t for t in nested.tensors(seen) if t.dim() == 3 or (t.dim() == 4 and t.shape[1] in (1, 3))), None)
    if images is None:
        raise ValueError(f"The model gets {nested.sketch(seen)}, and no images of one or three channels.")
    return list((images[:, None] if images.dim() == 3 else images).float().cpu())


def _errors(result: LossOutput, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: how wrong it is, which is 0 for the right class, and its target and prediction."""
    labels.check_pair(result.output, result.target, "save_mistakes")
    output, target = result.output.float(), result.target
    if target.is_floating_point() and output.numel() == target.numel() and result.facts.output in (None, "estimates"):
        output, target = output.reshape(rows, -1), target.reshape(rows, -1)
        return (output - target).square().mean(1), target, output
    found = labels.read(output, target, labels.Options(), result.facts, "save_mistakes")
    guesses = found.scores.argmax(1)
    errors = F.cross_entropy(found.scores, found.labels, reduction="none") * (guesses != found.labels)
    return errors.view(rows, -1).mean(1), found.labels.view(rows, -1), guesses.view(rows, -1)


def _caption(value: Tensor, names: list[str]) -> str:
    if value.numel() != 1:
        return ""
    if value.is_floating_point() or not 0 <= int(value) < len(names):
        return f"{value.item():.4g}"
    return names[int(value)][:_LONGEST_NAME]


def _draw(images: list[Tensor], captions: list[str], path: str | PathLike[str]) -> None:
    """Values are stretched so that the lowest of all is black and the highest white."""
    from matplotlib.figure import Figure

    columns = min(_COLUMNS, max(1, len(images)))
    rows = max(1, math.ceil(len(images) / columns))
    figure = Figure(figsize=(1.4 * columns, 1.75 * rows), layout="constrained")
    low = min((float(image.min()) for image in images), default=0)
    high = max((float(image.max()) for image in images), default=0)
    for at, (image, caption) in enumerate(zip(images, captions), start=1):
        axes = figure.add_subplot(rows, columns, at)
        axes.imshow(((image - low) / (high - low or 1)).clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0).numpy())
        axes.set_title(caption, fontsize=9, parse_math=False)
        axes.set_axis_off()
    Path(path).expanduser().parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
        figure.savefig(Path(path).expanduser())

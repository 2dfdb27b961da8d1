"""`best.safetensors`: the best weights in a file that other tools read. The newest save can always rebuild it."""

import json
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from canter.core.errors import RunError
from canter.core.tensors import identity
from canter.runs import codec, files, frozen


def _checksum(tensors: dict[str, Tensor]) -> int:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc


def write(folder: Path, weights: dict[str, Any], record: dict[str, float], name: str, whole: bool) -> None:
    """A tied weight is stored under its first name alone, as `safetensors.torch.load_model` expects.

    Unless it is to be `whole`, it leaves out a base model: most of the weights, if they were frozen from the start.
    """
    names: dict[Any, str] = {}
    for key, value in weights.items():
        if isinstance(value, Tensor):
            names.setdefault(identity(value), key)
    # safetensors has no sparse or complex128 tensors. Those are stored in parts, as in a save.
    odd = [k for k in names.values() if weights[k].layout != torch.strided or weights[k].dtype == torch.complex128]
    encoder = codec.Encoder()
    parts = {key: encoder.encode(weights[key], key) for key in odd}
    tensors = codec.storable({key: weights[key] for key in names.values() if key not in odd} | encoder.tensors)
    base = {} if whole else _base_model(folder, tensors)
    tensors = {key: tensor for key, tensor in tensors.items() if key not in base}
    own = {"checksum": _checksum(tensors), "parts": parts} | ({"frozen": base} if base else {})
    note = {"step": record["step"], name: record[name], "canter": own}

    def save(path: Path) -> None:
        save_file(tensors, path, {"best": json.dumps(note)})
        shutil.copymode(folder / files.STATUS, path)

    files.replace(folder / files.BEST, save)


def _base_model(folder: Path, tensors: dict[str, Tensor]) -> frozen.Places:
    places = {key: place for key, place in frozen.Store(folder).find(tensors).items() if frozen.is_of_first_save(place)}
    return places if 2 * sum(tensors[key].nbytes for key in places) > sum(t.nbytes for t in tensors.values()) else {}


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """The weights, the note of their record, and whether the file itself holds them all."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            text = (file.metadata() or {}).get("best", "")
        note = json.loads(text) if '"canter"' in text else {}
        own = note.pop("canter", None)
        if own is None:
            return tensors, note, True
        if _checksum(tensors) != own["checksum"]:
            raise ValueError("its checksum is not what was written")
        tensors |= frozen.read(path.resolve().parent, own.get("frozen", {}))
        whole = codec.decode(own["parts"], tensors)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise RunError(f"{path} is not a whole safetensors file ({error}). canter reads no pickles.") from error
    return (
        {key: t for key, t in tensors.items() if key.partition("/")[0] not in whole} | whole,
        note,
        "frozen" not in own,
    )


def read(path: Path) -> dict[str, Any]:
    """Any safetensors file. One that canter wrote is checked."""
    return _read(path)[0]


def is_of(folder: Path, record: dict[str, float], name: str, whole: bool) -> bool:
    """Whether the file is sound, and gives the weights of this record."""
    try:
        _, note, holds_all = _read(folder / files.BEST)
        return note == {"step": record["step"], name: record[name]} and (holds_all or not whole)
    except (OSError, RunError):
        return False


def mend(folder: Path, best: dict[str, Any], whole: bool) -> None:
    """For a reader of the run: rebuild the file from a save's `best`, unless a writer is at work or none may write."""
    from filelock import FileLock

    if not is_of(folder, best["record"], best["name"], whole):
        with suppress(OSError), FileLock(folder / files.LOCK, blocking=False):
            write(folder, best["weights"], best["record"], best["name"], whole)

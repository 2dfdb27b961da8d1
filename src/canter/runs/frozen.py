"""Frozen tensors, which a run folder stores once for all its saves.

They lie in files under `frozen/`, which are never changed. A save names the tensors that it takes from there. Whether a
tensor is already stored is settled by comparing its bytes, so no change to one can be missed.
"""

import itertools
import re
import shutil
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from canter.runs import codec, files
from canter.runs.files import Damaged

Places = dict[str, list[str]]  # by the name of a tensor: its file, and its key there

LEAST_FILE = 1 << 20  # bytes
_LEAST_TENSOR = 1 << 10
_OWN_FILE = re.compile(r"\.?\d{6,}-\d+\.safetensors(\.tmp)?")  # with one that a kill has left half written


def is_worth_sharing(tensor: Tensor) -> bool:
    return tensor.nbytes >= _LEAST_TENSOR


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8)


def _checksum(tensor: Tensor) -> str:
    return f"{zlib.crc32(_bytes(tensor).numpy().data):08x}"


def _mark(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for equal tensors, and seldom for others."""
    flat = tensor.reshape(-1)
    return tensor.dtype, tensor.shape, _bytes(flat[:: max(1, len(flat) // 16)]).numpy().tobytes()


def _are_equal(one: Tensor, other: Tensor) -> bool:
    one, other = _bytes(one), _bytes(other)
    in_words = not any(each.numel() % 8 or each.storage_offset() % 8 for each in (one, other))
    return torch.equal(one.view(torch.int64), other.view(torch.int64)) if in_words else torch.equal(one, other)


class Store:
    """For one save. The files are mapped, not read."""

    def __init__(self, run: Path) -> None:
        self.folder = run / files.FROZEN
        self.stored: dict[Any, list[tuple[list[str], Tensor]]] = defaultdict(list)  # by mark
        for path in sorted(self.folder.glob("[0-9]*-[0-9]*.safetensors")):
            with suppress(SafetensorError):  # what a damaged file held is stored anew
                self._enter(path)

    def _enter(self, path: Path) -> None:
        for key, tensor in load_file(path).items():
            self.stored[_mark(tensor)].append(([path.name, key], tensor))

    def find(self, tensors: Mapping[str, Tensor]) -> Places:
        """Those that are stored."""
        places = {}
        for name, tensor in tensors.items() if self.stored else ():
            candidates = self.stored.get(_mark(tensor), ()) if is_worth_sharing(tensor) else ()
            if place := next((place for place, stored in candidates if _are_equal(tensor, stored)), None):
                places[name] = place
        return places

    def place(self, tensors: Mapping[str, Tensor], frozen: Collection[str], serial: int) -> Places:
        """Store the `frozen` ones that are new, unless they are too few to be worth a file. Then `find`."""
        places = self.find(tensors)
        new = [tensors[name] for name in frozen if name not in places and is_worth_sharing(tensors[name])]
        if sum(tensor.nbytes for tensor in new) < LEAST_FILE:
            return places
        self.folder.mkdir(exist_ok=True)
        path = next(p for n in itertools.count() if not (p := self.folder / f"{serial:06d}-{n}.safetensors").exists())

        def write(beside: Path) -> None:
            save_file(codec.storable({f"{_checksum(tensor)}-{at}": tensor for at, tensor in enumerate(new)}), beside)
            shutil.copymode(self.folder.parent / files.STATUS, beside)

        files.replace(path, write)
        for folder in (self.folder, self.folder.parent):
            files.sync(folder)
        self._enter(path)
        return places | self.find({name: tensor for name, tensor in tensors.items() if name not in places})


def is_of_first_save(place: list[str]) -> bool:
    return place[0].startswith("000001-")


def read(run: Path, places: Places) -> dict[str, Tensor]:
    """Each tensor's key begins with its checksum. They are mapped, so a caller that keeps one copies it."""
    by_file = defaultdict(list)
    tensors: dict[str, Tensor] = {}
    for name, (file, key) in places.items():
        by_file[run / files.FROZEN / Path(file).name].append((name, key))
    for path, wanted in by_file.items():
        if not path.is_file():
            raise Damaged(
                f"{path} is missing. It holds the run's frozen weights, so move or copy the run folder whole."
            )
        try:
            with safe_open(path, "pt") as stored:
                found = {key: stored.get_tensor(key) for _, key in wanted}
        except SafetensorError as error:
            raise Damaged(f"{path} is damaged: {error}.") from error
        if not all(key.startswith(_checksum(tensor)) for key, tensor in found.items()):
            raise Damaged(f"{path} is damaged: a tensor's checksum is not what was written.")
        tensors |= {name: found[key] for name, key in wanted}
    return tensors


def remove_all_but(run: Path, used: Collection[str]) -> None:
    for path in (run / files.FROZEN).iterdir():
        if _OWN_FILE.fullmatch(path.name) and path.name not in used:
            path.unlink()

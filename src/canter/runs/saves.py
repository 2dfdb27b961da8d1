"""One save: a folder that is written beside its place, synced, and renamed into it."""

import json
import shutil
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from canter.core.errors import RunError
from canter.core.tensors import identity, is_set, is_sharded
from canter.distributed.world import World
from canter.runs import codec, files, frozen, migration
from canter.runs.files import Damaged

MANIFEST, _STATE, _TENSORS, _SHARDS = "manifest.json", "state.json", "tensors.safetensors", "shards"


def _checksum(path: Path) -> list[int]:
    crc, block = 0, memoryview(bytearray(min(1 << 20, path.stat().st_size + 1)))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            crc = zlib.crc32(block[:size], crc)
        return [file.tell(), crc]


Encoded = tuple[dict[str, Any], codec.Encoder]


def encode(tree: dict[str, Any], unchanging: Iterable[Tensor] = (), copy: bool = False) -> Encoded:
    """With `copy`, it stays as it is whatever happens to the tree's tensors."""
    encoder = codec.Encoder()
    state = {name: encoder.encode(branch, name) for name, branch in tree.items()}
    known = (identity(tensor) for tensor in unchanging if is_set(tensor) and not is_sharded(tensor))
    encoder.frozen = list(dict.fromkeys(encoder.names[key] for key in known if key in encoder.names))
    if copy:
        encoder.tensors = {name: tensor.to("cpu", copy=True) for name, tensor in encoder.tensors.items()}
        encoder.shards = {name: tensor.clone() for name, tensor in encoder.shards.items()}
    return state, encoder


def write(path: Path, encoded: Encoded, world: World, serial: int | None = None) -> None:
    """Every process calls this. The first writes, except that each writes its own pieces of sharded tensors.

    A save that has a `serial` is one of a run's, and leaves frozen tensors to the run's folder.
    """
    state, encoder = encoded
    beside = path.with_name(f".{path.name}.tmp")

    def begin() -> None:
        if path.exists() and (stranger := _stranger(path)):
            raise RunError(f"{stranger} is no part of a canter save, so {path} is not replaced. Choose another path.")
        shutil.rmtree(beside, ignore_errors=True)
        beside.mkdir(parents=True)

    def finish() -> None:
        shards = {name: [list(tensor.shape), str(tensor.dtype)] for name, tensor in encoder.shards.items()}
        text = json.dumps({"state": state, "shards": shards}, allow_nan=False)
        if len(text) > files.MOST_JSON_BYTES:
            raise RunError(
                f"The state holds over {files.MOST_JSON_BYTES >> 20} MB of JSON. Keep large things as tensors."
            )
        (beside / _STATE).write_text(text, "ascii")
        places = {} if serial is None else frozen.Store(_run_of(path)).place(encoder.tensors, encoder.frozen, serial)
        save_file(codec.storable({k: t for k, t in encoder.tensors.items() if k not in places}), beside / _TENSORS)
        shutil.copymode(beside / _STATE, beside / _TENSORS)
        written = sorted(file for file in beside.rglob("*") if file.is_file())
        with ThreadPoolExecutor(len(written) + 1) as pool:  # the checksums are taken while the disk is busy
            syncs = [pool.submit(files.sync, file) for file in written]
            sums = {file.relative_to(beside).as_posix(): _checksum(file) for file in written}
            (beside / MANIFEST).write_text(json.dumps({"canter_format": files.FORMAT, "files": sums, "frozen": places}))
            syncs += [pool.submit(files.sync, item) for item in {beside / MANIFEST, *(file.parent for file in written)}]
            for done in syncs:
                done.result()
        _move_in(beside, path)

    try:
        world.lead(begin)
        if encoder.shards:
            from canter.distributed import sharding

            sharding.write(beside / _SHARDS, encoder.shards)
        world.lead(finish)
    except (OSError, SafetensorError) as error:
        raise OSError(f"Could not save to {path}: {error}. Earlier saves are intact.") from error
    finally:
        if world.leads:
            shutil.rmtree(beside, ignore_errors=True)


def _run_of(save: Path) -> Path:
    return save.resolve().parent.parent


def frozen_places(path: Path) -> frozen.Places:
    places = files.read_marked(path / MANIFEST).get("frozen", {})
    pairs = places.values() if isinstance(places, dict) else [None]
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
        raise Damaged(f"{path / MANIFEST} is damaged.")
    return places


def _stranger(path: Path) -> Path | None:
    """A file at or under `path` that canter did not write."""
    try:
        own = {MANIFEST, *files.read_marked(path / MANIFEST).get("files", ())}
    except RunError:
        own = set()
    present = (file for file in path.rglob("*") if not file.is_dir())
    return next((f for f in present if f.relative_to(path).as_posix() not in own), None) if path.is_dir() else path


def _former(path: Path) -> Path:
    """Where a save waits while a new one takes its name: no system renames a folder over another."""
    return path.with_name(f".{path.name}.canter-old")


def _move_in(beside: Path, path: Path) -> None:
    if path.exists():
        remove(_former(path))
        path.rename(_former(path))
    beside.rename(path)
    files.sync(path.parent)
    remove(_former(path))


def remove(path: Path) -> None:
    """Take a save's name away first, so that a half-removed one is never mistaken for a damaged one."""
    if path.exists():
        doomed = path.with_name(f".{path.name}.tmp")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))


def verify(path: Path) -> None:
    listed = files.read_marked(path / MANIFEST).get("files")
    present = {file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()}
    if not isinstance(listed, dict) or not {_STATE, _TENSORS} <= listed.keys():
        raise Damaged(f"{path / MANIFEST} is damaged.")
    for name, recorded in listed.items():
        sized = name in present and isinstance(recorded, list) and recorded[:1] == [(path / name).stat().st_size]
        if not sized or _checksum(path / name) != recorded:
            raise Damaged(f"{path / name} is damaged: its size or checksum is not what was written.")
    frozen.read(_run_of(path), frozen_places(path))


def locate(path: Path) -> Path:
    path = _former(path) if not path.exists() and _former(path).exists() else path
    if not (path / MANIFEST).exists():
        found = "is not a canter save: a save is a folder with a manifest.json" if path.exists() else "does not exist"
        raise RunError(f"{path} {found}.")
    return path


def read(path: Path, world: World | None = None, split: bool = False) -> dict[str, Any]:
    """The tree in a verified save. Sharded tensors come back whole, or with `split` as each process's pieces."""
    world = world or World(torch.device("cpu"))

    def load() -> Any:
        content = files.parse(files.read_bytes(path / _STATE), path / _STATE)
        mapped = load_file(path / _TENSORS) | frozen.read(_run_of(path), frozen_places(path))
        tensors = {name: tensor.clone() for name, tensor in mapped.items()}  # the run outlives those files
        return files.read_marked(path / MANIFEST)["canter_format"], content["state"], content["shards"], tensors

    try:
        version, state, shards, tensors = world.lead(load)
        if shards:
            from canter.distributed import sharding

            specs = {name: (shape, codec.dtype_named(dtype)) for name, (shape, dtype) in shards.items()}
            tensors |= sharding.read(path / _SHARDS, specs, world if split else None)
        tree = {name: codec.decode(part, tensors, partial(_place, name, world.device)) for name, part in state.items()}
        if not {"job", "model", "progress", "processes"} <= tree.keys():
            raise RunError(f"{path} is not a canter trainer's state.")
        return migration.to_present_format(tree, version)
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError, IndexError, RecursionError) as error:
        raise Damaged(f"{path} is damaged: {type(error).__name__}: {error}.") from error


def _place(part: str, device: torch.device, tensor: Tensor) -> Tensor:
    """For one that was on a GPU. Of a hook's, and of scalars, only the save knows that. Others are placed later."""
    is_known_here = part.startswith("hook:") or (part.startswith(("optimizer:", "schedule:")) and not tensor.dim())
    return tensor.to(device) if is_known_here else tensor

"""The files of a run folder, and how to read them without torch. docs/runs.md gives the format."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from canter.core.errors import RunError

FORMAT = 4
STATUS, HISTORY, TABLES, BEST = "run.json", "history.jsonl", "tables.json", "best.safetensors"
SAVES, FROZEN, LOCK = "saves", "frozen", "lock"
MOST_JSON_BYTES = 1 << 29
_SAVE_NAME = re.compile(r"(\d{6,})-step(\d+)-(\d{8}T\d{6})Z")


class Damaged(RunError):
    """An older save may still be whole."""


@dataclass(frozen=True, order=True)
class Save:
    serial: int
    step: int
    time: str
    path: Path


def save_name(serial: int, step: int) -> str:
    return f"{serial:06d}-step{step}-{datetime.now(UTC):%Y%m%dT%H%M%S}Z"


def saves(folder: Path) -> list[Save]:
    """Oldest first."""
    matches = ((_SAVE_NAME.fullmatch(path.name), path) for path in (folder / SAVES).glob("*"))
    return sorted(
        Save(int(m[1]), int(m[2]), re.sub(r"(....)(..)(..)T(..)(..)", r"\1-\2-\3 \4:\5:", m[3]), path)
        for m, path in matches
        if m
    )


def read_bytes(path: Path, most: int = MOST_JSON_BYTES) -> bytes:
    try:
        if not path.is_file():
            raise Damaged(f"{path} is missing.")
        if path.stat().st_size > most:
            raise Damaged(f"{path} is over the limit of {most >> 20} MB.")
        return path.read_bytes()
    except OSError as error:
        raise RunError(f"{path} cannot be read: {error.strerror}.") from error


def parse(text: bytes, path: Path) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{path} is damaged: it is not valid JSON.") from error


def read_marked(path: Path) -> dict[str, Any]:
    """A small JSON file that carries the format version."""
    content = parse(read_bytes(path, 1 << 24), path)
    version = content.get("canter_format") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise Damaged(f"{path} is damaged, or canter did not write it.")
    if version > FORMAT:
        raise RunError(f"{path} has format {version}, and this canter reads up to {FORMAT}. Upgrade canter.")
    return content


def history_line(record: dict[str, float]) -> bytes:
    """JSON has no NaN or infinity, so a figure that is not finite is written as null."""
    return (
        json.dumps({name: value if math.isfinite(value) else None for name, value in record.items()}).encode() + b"\n"
    )


def sync(path: Path) -> None:
    """Put a file's bytes, or a folder's names, on the disk. Windows cannot open a folder, and journals its names."""
    if os.name == "posix" or path.is_file():
        handle = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error from a file that is already open, as on a full disk, does not say which file it is."""
    try:
        yield
    except OSError as error:
        if error.filename is not None:
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def replace(path: Path, write: Callable[[Path], Any]) -> None:
    """Write beside `path`, sync, and rename."""
    beside = path.with_name(f".{path.name}.tmp")
    try:
        with naming(path):
            write(beside)
            sync(beside)
            beside.replace(path)
    finally:
        beside.unlink(missing_ok=True)

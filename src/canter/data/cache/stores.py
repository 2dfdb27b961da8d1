"""Where a cache's columns grow: in memory, or in a folder."""

import json
import os
import re
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from canter.data.cache.rows import Chunk, Column, Runs, extended

ABOUT, INDEX, LOCK = "canter-cache.json", "index.jsonl", "lock"
_OWN_FILE = re.compile(rf"{re.escape(ABOUT)}|{re.escape(INDEX)}|{LOCK}|column-\d+\.bin")
_SHARE_OF_MEMORY = 0.6


class Store:
    def __init__(self, columns: int) -> None:
        self.rows, self.sizes = 0, [0] * columns  # so far; sizes are in bytes
        self.forms: list[Runs] = [[] for _ in range(columns)]

    def _count(self, rows: int, forms: list[Runs], sizes: list[int]) -> None:
        self.rows, self.sizes = self.rows + rows, [before + more for before, more in zip(self.sizes, sizes)]
        self.forms = list(map(extended, self.forms, forms))

    def add(self, chunk: Chunk) -> None:
        raise NotImplementedError

    def finish(self) -> list[Column]:
        raise NotImplementedError


def memory_size() -> float:
    """The machine's, or its container's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else np.inf]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


class InMemory(Store):
    def __init__(self, expected: list[int], processes: int) -> None:
        """`expected` are the columns' bytes. Each of the `processes` has a cache of its own."""
        super().__init__(len(expected))
        self.room = _SHARE_OF_MEMORY * memory_size() / processes
        self._check(sum(expected))
        self.data = [np.empty(size, np.uint8) for size in expected]

    def _check(self, size: int) -> None:
        if size > self.room:
            raise ValueError(
                f"The cache would take about {size / 1e9:,.1f} GB, and may have {self.room / 1e9:,.1f} GB of memory. "
                'Keep it on disk, with cache="some/folder".'
            )

    def add(self, chunk: Chunk) -> None:
        self._check(sum(self.sizes) + sum(map(len, chunk.data)))
        for column, start, raw in zip(self.data, self.sizes, chunk.data):
            if (stop := start + len(raw)) > len(column):
                column.resize(stop + stop // 8, refcheck=False)
            column[start:stop] = np.frombuffer(raw, np.uint8)
        self._count(chunk.rows, chunk.forms, list(map(len, chunk.data)))

    def finish(self) -> list[Column]:
        return [Column(data[:size], runs) for data, size, runs in zip(self.data, self.sizes, self.forms)]


def check_is_ours(folder: Path) -> None:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    is_claimed = ABOUT in names or set(names) <= {LOCK}
    if folder.is_file() or not (is_claimed and all(_OWN_FILE.fullmatch(name) or name[0] == "." for name in names)):
        raise ValueError(f"cache={str(folder)!r} holds other files. Give the cache a folder of its own.")


def read_about(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / ABOUT).read_text()))
    return {}


class OnDisk(Store):
    """Chunks are appended to a file for each column, and then named in the index. Its lock must be held."""

    def __init__(self, folder: Path, columns: int) -> None:
        super().__init__(columns)
        self.folder, self.paths = folder, [folder / f"column-{at}.bin" for at in range(columns)]
        self.is_finished = False

    def begin(self, about: dict[str, Any], expected: int) -> "OnDisk":
        """Old files are unlinked and not overwritten, since another process may have them mapped."""
        (self.folder / INDEX).unlink(missing_ok=True)
        for path in self.folder.glob("column-*.bin"):
            path.unlink()
        (self.folder / ABOUT).write_text(json.dumps(about))
        if expected > (free := shutil.disk_usage(self.folder).free):
            raise ValueError(
                f"The cache needs about {expected / 1e9:,.1f} GB, and {self.folder} has {free / 1e9:,.1f} free."
            )
        return self

    def take_up(self) -> bool:
        """Find the chunks that an earlier process wrote whole. False if the folder is of no use."""
        try:
            lines = (self.folder / INDEX).read_bytes().split(b"\n")[:-1]  # a kill may have cut the last one short
            entries = list(map(json.loads, lines))
            self.is_finished = entries[-1:] == ["finished"]
            for entry in entries[: -1 if self.is_finished else None]:
                if not self.is_finished and entry["checksums"] != self._checksums(entry["sizes"]):
                    return False
                forms = [
                    [((kind, dtype, tuple(shape)), n) for (kind, dtype, shape), n in runs] for runs in entry["forms"]
                ]
                self._count(entry["rows"], forms, entry["sizes"])
            if self.is_finished:
                return [path.stat().st_size for path in self.paths] == self.sizes
            for path, size in zip(self.paths, self.sizes):
                os.truncate(path, size)
            os.truncate(self.folder / INDEX, sum(len(line) + 1 for line in lines))
        except (OSError, ValueError, KeyError, TypeError):
            return False
        return True

    def _checksums(self, sizes: list[int]) -> list[int]:
        each = zip(self.paths, self.sizes, sizes, strict=True)
        return [zlib.crc32(np.fromfile(path, np.uint8, size, offset=start).data) for path, start, size in each]

    def add(self, chunk: Chunk) -> None:
        sizes = list(map(len, chunk.data))
        entry = {
            "rows": chunk.rows,
            "forms": chunk.forms,
            "sizes": sizes,
            "checksums": list(map(zlib.crc32, chunk.data)),
        }
        for path, raw in zip([*self.paths, self.folder / INDEX], [*chunk.data, json.dumps(entry).encode() + b"\n"]):
            self._append(path, raw)
        self._count(chunk.rows, chunk.forms, sizes)

    def _append(self, path: Path, raw: bytes, sync: bool = False) -> None:
        try:
            with path.open("ab") as file:
                file.write(raw)
                if sync:
                    os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error

    def finish(self) -> list[Column]:
        if not self.is_finished:
            for path in self.paths:
                self._append(path, b"", sync=True)
            self._append(self.folder / INDEX, b'"finished"\n')
        maps = [
            np.memmap(path, mode="r") if size else np.empty(0, np.uint8) for path, size in zip(self.paths, self.sizes)
        ]
        return list(map(Column, maps, self.forms))

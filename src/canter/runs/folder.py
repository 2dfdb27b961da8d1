"""A run folder, held by its one writer."""

import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from canter.core.errors import RunError, check_counts
from canter.history.confusion import Confusion
from canter.runs import best_file, files, frozen, saves
from canter.runs.files import Damaged


@dataclass(frozen=True)
class Run:
    """A `run_dir` with options.

    every           Also save every so many steps.
    minutes         Also save when this long has passed since the last save.
    keep            How many saves to keep; None keeps all.
    accept_changes  Go on with the run in the folder even if it began with other settings or data.
    whole_best      Put frozen weights into `best.safetensors` too, although the folder already holds them.
    deterministic   On a GPU, ask for the slower kernels with which a run resumes to the same bits.
    """

    path: str | PathLike[str]
    _: KW_ONLY
    every: int | None = None
    minutes: float = 5.0
    keep: int | None = 2
    accept_changes: bool = False
    whole_best: bool = False
    deterministic: bool = True

    def __post_init__(self) -> None:
        check_counts(every=self.every, keep=self.keep)
        if not isinstance(self.path, (str, PathLike)) or self.path == "":
            raise TypeError(f"run_dir must be a path or a canter.Run, but it is {self.path!r}.")
        if not self.minutes > 0:
            raise ValueError(f"minutes must be above 0, but it is {self.minutes!r}.")


class Folder:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.status: dict[str, Any] = {}
        self.damaged: list[Path] = []
        self.frozen_files: dict[Path, set[str]] = {}  # by save
        self.written: list[dict[str, float]] | None = None  # the records in the history file
        self.tables: dict[str, Confusion] | None = None

    def _inspect(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise RunError(f"run_dir {self.path} is a file, not a folder.")
        self.status = {}
        try:
            self.status = files.read_marked(self.path / files.STATUS)
        except Damaged:
            # The status can be rebuilt from a save. With no save, these files are someone else's, or a run's remains.
            ours = (files.STATUS, files.HISTORY, files.TABLES, files.BEST, files.SAVES)
            taken = [name for name in ours if (self.path / name).exists()]
            if taken and not files.saves(self.path):
                raise RunError(f"{self.path} holds {taken[0]} but no canter run. Choose another run_dir.") from None

    @contextmanager
    def held(self) -> Iterator[None]:
        """The system drops the lock with the process, so a killed writer leaves none behind."""
        from filelock import FileLock, Timeout

        self._inspect()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / files.LOCK, thread_local=False)
        try:
            lock.acquire(timeout=0.5)  # `canter show` takes it for an instant
        except Timeout:
            raise RunError(
                f"{self.path} is in use by another trainer. Wait for it, or choose another run_dir."
            ) from None
        try:
            self._inspect()
            self.written = self.tables = None
            yield
        finally:
            lock.release()

    def newest(self) -> str | None:
        found = files.saves(self.path)
        return found[-1].path.name if found else None

    def newest_whole(self) -> Path | None:
        """The save to resume from, or None for a run that has not saved yet."""
        faults, self.damaged = [], []
        for save in reversed(files.saves(self.path)):
            try:
                saves.verify(save.path)
            except Damaged as fault:
                faults.append(str(fault))
                self.damaged.append(save.path)
                continue
            if faults:
                warnings.warn(f"{faults[0]} Going back to the save at step {save.step}.", stacklevel=2)
            return save.path
        if faults or self.status.get("saved"):
            why = faults[0] if faults else "Its saves are gone."
            raise RunError(f"No whole save is left in {self.path}. {why} To start afresh, choose another run_dir.")
        return None

    def next_save(self, step: int) -> tuple[int, Path]:
        """Its serial number, and its place."""
        serial = max((save.serial for save in files.saves(self.path)), default=0) + 1
        return serial, self.path / files.SAVES / files.save_name(serial, step)

    def prune(self, keep: int | None, spared: set[str]) -> None:
        """Call this only once a new save is safe."""
        for path in [*self.damaged, *(self.path / files.SAVES).glob(".*.tmp")]:
            shutil.rmtree(path, ignore_errors=True)
        self.damaged = []
        for save in files.saves(self.path)[:-keep] if keep else ():
            if save.path.name not in spared:
                saves.remove(save.path)
        if (self.path / files.FROZEN).is_dir():
            frozen.remove_all_but(
                self.path, {name for save in files.saves(self.path) for name in self._uses(save.path)}
            )

    def _uses(self, save: Path) -> set[str]:
        """The files of frozen tensors that a save needs."""
        if save not in self.frozen_files:
            with suppress(Damaged):
                self.frozen_files[save] = {file for file, _ in saves.frozen_places(save).values()}
        return self.frozen_files.get(save, set())

    def report(self, **fields: Any) -> None:
        status = self.status | {"canter_format": files.FORMAT} | fields
        if status != self.status:
            files.replace(self.path / files.STATUS, lambda path: path.write_text(json.dumps(status, indent=1)))
            self.status = status

    def follow(self, records: list[dict[str, float]]) -> None:
        """Make the history file hold these records. It is changed in place, so that `tail -f` keeps up."""
        path = self.path / files.HISTORY
        if self.written is None:
            whole = b"".join(map(files.history_line, records))
            with files.naming(path), path.open("a+b") as file:
                file.seek(0)
                kept = whole if file.read(len(whole)) == whole else b""
                if file.seek(0, 2) != len(kept):
                    file.truncate(len(kept))
                file.write(whole[len(kept) :])
            self.written = list(records)
        elif new := records[len(self.written) :]:
            with files.naming(path), path.open("ab") as file:
                file.write(b"".join(map(files.history_line, new)))
            self.written += new

    def publish_tables(self, tables: dict[str, Confusion]) -> None:
        if tables and tables != self.tables:
            text = json.dumps({name: {"counts": table.counts, "names": table.names} for name, table in tables.items()})
            files.replace(self.path / files.TABLES, lambda path: path.write_text(text))
            self.tables = dict(tables)


def find_save(path: str | PathLike[str]) -> Path:
    """The verified save at `path`, or the newest whole one if it is a run folder."""
    folder = Folder(path)
    if (folder.path / files.SAVES).is_dir() and (newest := folder.newest_whole()) is not None:
        return newest
    found = saves.locate(folder.path)
    saves.verify(found)
    return found


def read_weights(path: str | PathLike[str]) -> dict[str, Any]:
    """Plain weights for `model.load_state_dict`, from a safetensors file, a save or a run folder, sharded or not."""
    if not Path(path).expanduser().is_file():
        return saves.read(find_save(path))["model"]["weights"]
    return best_file.read(Path(path).expanduser())

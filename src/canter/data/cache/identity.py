"""What a data set is made of: its code, its attributes, and the files and folders that those name."""

import dis
import hashlib
import io
import os
import pickle
import random
import stat
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LONGEST_PATH = 4096


class Identity(pickle.Pickler):
    """Pickling reaches all that an object holds. The bytes go into a hash, and are never loaded."""

    def __init__(self, dataset: Any, reads_arrays: bool = True) -> None:
        self.hash, self.reads_arrays = hashlib.sha256(), reads_arrays
        self.texts: set[str] = set()  # any of which may be a path
        self.generators: list[Any] = []
        self.holds_handles = False  # such as an open file, whose position forked processes would share
        super().__init__(types.SimpleNamespace(write=self.hash.update), protocol=5)
        self.dump(dataset)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, str):
            self.texts.add(value)
        elif isinstance(value, (set, frozenset)):  # their order differs from process to process
            self.texts.update(item for item in value if isinstance(item, str))
            return repr(sorted(map(repr, value)))
        return None

    def reducer_override(self, value: Any) -> Any:
        # Everything is written as a call of `print`, which stands for any function, with the object's facts as state.
        if value is print:
            return NotImplemented
        facts = self._facts(value)
        if facts is None:
            try:
                reduced = value.__reduce_ex__(5)
            except Exception:  # such as a lock or a connection
                reduced, self.holds_handles = type(value).__name__, True
            if not isinstance(reduced, str):
                return (
                    print,
                    (),
                    (reduced[0], *(list(each) if isinstance(each, Iterator) else each for each in reduced[1:])),
                )
            facts = reduced
        return print, (), facts

    def _facts(self, value: Any) -> Any:
        """For what cannot be pickled, or not to the same bytes in every process."""
        if isinstance(value, _GENERATORS):
            self.generators.append(value)
            return "a generator"
        if isinstance(value, (os.PathLike, io.IOBase)) and not isinstance(value, (io.BytesIO, io.StringIO)):
            self.holds_handles |= isinstance(value, io.IOBase)
            return str(os.fspath(value) if isinstance(value, os.PathLike) else getattr(value, "name", ""))
        if not self.reads_arrays and isinstance(value, (np.ndarray, Tensor)):
            return "an array"
        if isinstance(value, np.memmap) and value.filename:
            return [str(value.filename), value.offset, value.shape, value.strides, value[:1].tobytes()]
        if isinstance(value, np.ndarray) and value.dtype.kind in "UT":
            return value.tolist()
        if isinstance(value, Tensor) and value.layout != torch.strided:
            sparse = value.detach().to_sparse_coo().coalesce()
            return [tuple(value.shape), sparse.indices(), sparse.values()]
        if isinstance(value, Tensor):
            dense = value.detach().cpu().contiguous().reshape(-1)
            return [str(value.dtype), tuple(value.shape), hashlib.sha256(dense.view(torch.uint8).numpy().data).digest()]
        if isinstance(value, types.CodeType):
            constants = [repr(each) if each in (".", "..") else each for each in value.co_consts]  # no folders, in code
            return [value.co_code, constants, value.co_names]
        if isinstance(value, types.ModuleType):
            is_own = value.__name__ != "__main__" and not _is_installed(value.__name__)
            return [value.__name__, {k: v for k, v in vars(value).items() if is_own and not k.startswith("__")}]
        self.texts.update(_texts_in_table(value) if self.reads_arrays else ())
        if isinstance(value, (staticmethod, classmethod, property)):
            return [getattr(value, "__func__", None) or getattr(value, "fget", None)]
        return self._of_code(value) if isinstance(value, (type, types.FunctionType)) else None

    def _of_code(self, value: Any) -> list[Any]:
        """A library's is known by its name and version. The user's own is read, with the globals that it uses."""
        home = str(value.__module__)
        is_installed = _is_installed(home)
        name = [value.__qualname__, str(getattr(sys.modules.get(home.partition(".")[0]), "__version__", ""))]
        if isinstance(value, type):
            own = {} if is_installed else vars(value)
            kept = {
                k: v for k, v in own.items() if not k.startswith(("__", "_abc")) or isinstance(v, types.FunctionType)
            }
            return [name, kept, () if is_installed else value.__bases__]
        closed_over = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                closed_over.append(cell.cell_contents)
        if is_installed:
            return [name, closed_over]
        used = {each: value.__globals__[each] for each in _names(value.__code__) if each in value.__globals__}
        return [name, value.__code__, value.__defaults__, value.__kwdefaults__, closed_over, used]

    def generator_states(self) -> bytes:
        return pickle.dumps(
            [each.get_state().numpy() if type(each) is torch.Generator else each for each in self.generators]
        )

    def remember_generators(self) -> Callable[[], None]:
        """Returns a function that puts them back as they are now."""
        cores = [getattr(each, "bit_generator", each) for each in self.generators]
        states = [(each.get_state() if isinstance(each, torch.Generator) else each.__getstate__()) for each in cores]

        def put_back() -> None:
            for each, state in zip(cores, states):
                set_state = each.set_state if isinstance(each, torch.Generator) else each.__setstate__
                set_state(state)

        return put_back

    def stamps(self, leaving_out: Path) -> Iterator[tuple[str, int, int]]:
        """The path, size and time of each file that it names, and of each one inside a folder that it names."""
        seen = {str(leaving_out)}
        for text in sorted(self.texts):
            if text.strip("/\\") and len(text) < _LONGEST_PATH and "\0" not in text:
                yield from _stamps(os.path.expanduser(text), seen)  # noqa: PTH111

    def key(self, cache: Path, written: Collection[str]) -> str:
        """`written` are files that loading rows writes to, such as a log."""
        total = self.hash.copy()
        for stamp in self.stamps(cache):
            total.update(b"" if stamp[0] in written else repr(stamp).encode())
        return total.hexdigest()


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return module != "__main__" and module in sys.modules
    return file.startswith(_INSTALLED) or module.partition(".")[0] == "canter"


def _texts_in_table(value: Any) -> list[str]:
    """Arrow, which pandas builds on, and polars pickle a column of text as one block of bytes."""
    library, kind = type(value).__module__.partition(".")[0], type(value).__name__
    if library == "polars" and kind in ("DataFrame", "Series"):
        columns = value.get_columns() if kind == "DataFrame" else [value]
        return [text for column in columns if str(column.dtype) == "String" for text in column.drop_nulls()]
    is_text = library == "pyarrow" and kind.endswith("Array") and str(value.type).endswith("string")
    return value.drop_null().to_pylist() if is_text else []


def _names(code: types.CodeType) -> list[str]:
    """Of the globals that it reads."""
    inner = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names(each)]
    return [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"] + inner


def _stamps(path: str, seen: set[str]) -> Iterator[tuple[str, int, int]]:
    try:
        status = os.stat(path)  # noqa: PTH116  (a Path for each of a million files would take longer than the call)
        if not stat.S_ISDIR(status.st_mode):
            yield path, status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)
        elif (real := os.path.realpath(path)) not in seen and not Path(path, "run.json").exists():  # nor a run's folder
            seen.add(real)
            for inner in sorted(entry.path for entry in os.scandir(path) if entry.name != "__pycache__"):
                yield from _stamps(inner, seen)
    except (OSError, UnicodeError):  # most texts are no paths
        return

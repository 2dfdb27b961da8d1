"""Builds a graph's C++ kernels in a few large files, and starts on each while Inductor writes the rest.

Inductor gives each kernel a file of its own, and so has the C++ compiler read torch's headers again for each. That
takes several times as long as the kernel, even once they are precompiled.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

_FILE_SIZE = 50_000  # characters of kernels that take about as long as the headers
_patching = threading.Lock()


class _Kernel:
    """Stands for a kernel in Inductor's module until that waits for it. It has Inductor's own Python bindings."""

    def __init__(self, argument_types: list[str], source: str, number: int) -> None:
        from torch._inductor.codecache import CppPythonBindingsCodeCache

        self.name, self.size, written = f"kernel_{number}", len(source), []
        cache: Any = type("Cache", (CppPythonBindingsCodeCache,), {"entry_function": self.name})
        self.cache = cache
        with patch.object(self.cache, "load_async", lambda text, *_, **__: written.append(text)):
            self.cache.load_pybinding_async(argument_types, source)
        self.source = f"#define kernel {self.name}\nnamespace of_{self.name} {{\n{written[0]}\n}}\n#undef kernel\n"
        self.load_file: Any = None  # once its file is begun

    def function(self) -> Any:
        path = self.load_file().__file__
        return getattr(self.cache._load_library_inner(path, Path(path).name.partition(".")[0]), self.name)


class _Files:
    """Takes a module's kernels in order, so the same module always gives the same files."""

    def __init__(self) -> None:
        self.waiting: list[_Kernel] = []

    def cpp_pybinding(self, argument_types: list[str], source: str) -> _Kernel:
        kernel = _Kernel(argument_types, source, len(self.waiting))
        self.waiting.append(kernel)
        if sum(each.size for each in self.waiting) >= _FILE_SIZE:
            self.begin_file()
        return kernel

    def begin_file(self) -> None:
        from torch._inductor.async_compile import AsyncCompile

        kernels, self.waiting = self.waiting, []
        if not kernels:
            return
        text = "".join(kernel.source for kernel in kernels)
        # Headers must be read outside any namespace. Their guards then make the later includes idle.
        headers = "".join(dict.fromkeys(re.findall(r"^#include .*\n", text, re.MULTILINE)))
        with torch._inductor.config.patch(cpp_cache_precompile_headers=False):
            load = kernels[0].cache.load_async(
                f"#define PY_SSIZE_T_CLEAN\n{headers}{text}", submit_fn=AsyncCompile.submit
            )
        for kernel in kernels:
            kernel.load_file = load


@contextmanager
def kernels_built_together() -> Iterator[None]:
    """Around a compilation, in this thread. Whether Inductor writes its module or finds it, it then runs that."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    thread, as_written, as_run = threading.get_ident(), _Files(), _Files()
    write, define, wait = PythonWrapperCodegen.define_kernel, AsyncCompile.cpp_pybinding, AsyncCompile.wait

    def write_and_begin(self: Any, name: str, body: str, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread and body.lstrip().startswith("async_compile.cpp_pybinding"):
            eval(body, {"async_compile": as_written})
        write(self, name, body, *args, **kwargs)

    def define_together(self: Any, *arguments: Any) -> Any:
        return as_run.cpp_pybinding(*arguments) if threading.get_ident() == thread else define(self, *arguments)

    def load_and_wait(self: Any, scope: dict[str, Any]) -> None:
        if threading.get_ident() == thread:
            as_run.begin_file()
            scope.update({name: each.function() for name, each in scope.items() if isinstance(each, _Kernel)})
        wait(self, scope)

    with (
        _patching,
        patch.object(PythonWrapperCodegen, "define_kernel", write_and_begin),
        patch.multiple(AsyncCompile, cpp_pybinding=define_together, wait=load_and_wait),
    ):
        yield

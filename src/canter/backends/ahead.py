"""Has the compiler work in a child process while traced steps run. All that it hands back is a warm cache."""

import os
import select
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress

IS_POSSIBLE = sys.platform == "linux"  # elsewhere a process that has threads cannot safely fork
_PATIENCE = 1800  # seconds. A child that takes longer has met a lock that some thread held as it forked


class Ahead:
    """Calls `build` in a copy of this process. The copy ends when this object or this process does."""

    def __init__(self, build: Callable[[], object]) -> None:
        (child_waits, parent_lives), (self.parent_waits, child_lives) = os.pipe(), os.pipe()
        with warnings.catch_warnings(action="ignore"):  # Python remarks on any fork beside threads
            child = os.fork()
        if not child:
            _work(build, child_waits, child_lives)
        os.close(child_lives)
        self.stop = weakref.finalize(self, _stop, os.getpid(), child, parent_lives, child_waits, self.parent_waits)

    def wait(self) -> None:
        if self.stop.alive:
            poll = select.poll()
            poll.register(self.parent_waits)
            poll.poll(1000 * _PATIENCE)
        self.stop()


def _stop(parent: int, child: int, parent_lives: int, *other_pipes: int) -> None:
    if os.getpid() == parent:  # a loader's workers inherit this object
        os.write(parent_lives, b"!")
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
        for pipe in (parent_lives, *other_pipes):
            os.close(pipe)


def _work(build: Callable[[], object], child_waits: int, child_lives: int) -> None:
    """Never returns. The child holds none of the parent's files, such as the lock of a run folder."""

    def leave() -> None:
        os.killpg(0, signal.SIGKILL)  # with any C++ compiler that is running

    def build_and_leave() -> None:
        try:
            build()
        finally:
            leave()

    try:
        os.setpgrp()
        os.nice(19)
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            if descriptor not in (child_waits, child_lives):
                os.dup2(nothing, descriptor)
        threading.Thread(target=build_and_leave).start()  # OpenMP would hang in the thread that forked
        os.read(child_waits, 1)  # until the parent says stop, or is gone
        leave()
    finally:
        os.kill(os.getpid(), signal.SIGKILL)  # none of the parent's code may run on, not even its exit handlers

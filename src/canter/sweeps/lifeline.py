"""What ties a worker process to its sweep. It imports no torch, so it holds from the worker's first moment."""

import multiprocessing
import os
import signal
import threading
import time
from typing import Any

_LOOK_EVERY = 0.1  # seconds

stopping = threading.Event()  # this worker is to begin no more runs


def is_a_worker() -> bool:
    return signal.getsignal(signal.SIGTERM) is _stop


def _stop(*_: Any) -> None:
    stopping.set()


def start_worker(sweep_process: int, stop_line: Any) -> None:
    """Ctrl-C reaches a worker through the sweep, which writes to `stop_line`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _stop)  # while it trains, `fit` hears this and saves
    multiprocessing.set_start_method(None, force=True)  # a DataLoader's workers cannot start as joblib's do
    threading.Thread(target=_watch, args=(sweep_process, stop_line), daemon=True).start()


def _watch(sweep_process: int, stop_line: Any) -> None:
    while os.getppid() == sweep_process:
        if stop_line.poll():
            stopping.set()
            signal.raise_signal(signal.SIGTERM)
        time.sleep(_LOOK_EVERY)
    os.kill(os.getpid(), signal.SIGKILL)  # the sweep is dead, and its next run must find no folder held

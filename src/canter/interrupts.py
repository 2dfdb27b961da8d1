"""Requests to leave the loop: `trainer.stop()` and signals."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Halt:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.asked = self.stopped = False
        self.signal = 0

    def stop(self) -> None:
        self.asked = self.stopped = True

    def _receive(self, number: int, frame: Any) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.asked, self.signal = True, number

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Turn signals into requests. One that is ignored stays so, and only the main thread can do this."""
        before: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            heard = [number for number in _SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            before = {number: signal.signal(number, self._receive) for number in heard}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def leave(self, number: int) -> NoReturn:
        """Leave as the signal would have made the process leave."""
        self.clear()
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

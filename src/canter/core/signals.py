"""Requests to leave the loop: `trainer.stop()` and signals."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_replaced: list[dict[int, Any]] = []  # the handlers that each listener found, the outermost first
_forking = threading.local()


def _hold_signals() -> None:
    """A signal that reached a new process before it had its handlers back would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _replaced else None


def _release_signals() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _give_child_the_users_handlers() -> None:
    while _replaced:
        for number, handler in _replaced.pop().items():
            signal.signal(number, handler)
    _release_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_signals, after_in_parent=_release_signals, after_in_child=_give_child_the_users_handlers
    )


class StopRequest:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.asked = False  # for either reason
        self.stopped = False  # by trainer.stop()
        self.signal = 0
        self.dead_worker: RuntimeError | None = None

    def stop(self) -> None:
        self.asked = self.stopped = True

    def _receive(self, number: int, frame: Any) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.asked, self.signal = True, number

    def _child_ended(self, handler: Any, number: int, frame: Any) -> None:
        """torch's handler raises at once if a loader's worker has died, which could tear a step in two.

        The loader raises by itself when it is next read.
        """
        try:
            handler(number, frame)
        except RuntimeError as error:
            self.dead_worker = error

    def explains(self, error: Exception) -> bool:
        """Whether data failed to come because a signal to the whole job has ended its workers."""
        if self.dead_worker is not None and not self.signal:
            time.sleep(1)  # the workers may have been told first
            error.add_note(str(self.dead_worker))
        return bool(self.signal)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Turn signals into requests. One that is ignored stays so, and only the main thread can do this."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        heard = [number for number in _SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        handlers: dict[int, Any] = dict.fromkeys(heard, self._receive)
        if hasattr(signal, "SIGCHLD") and callable(theirs := signal.getsignal(signal.SIGCHLD)):
            handlers[signal.SIGCHLD] = partial(self._child_ended, theirs)
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        _replaced.append(before)
        try:
            yield
        finally:
            if _replaced:  # none are left in a child that was forked meanwhile
                _replaced.pop()
            for number, handler in before.items():
                signal.signal(number, handler)

    def leave(self, number: int) -> NoReturn:
        """Leave as the signal would have made the process leave."""
        self.clear()
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

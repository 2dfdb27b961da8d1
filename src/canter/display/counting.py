"""A bar for work that is not training."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from canter import display
from canter.core.progress import Progress
from canter.history.records import History
from canter.history.wording import duration


@contextmanager
def caching(rows: int, shows: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the number of rows that are done."""
    done, began = Progress(), time.monotonic()

    def show(count: int) -> None:
        done.move_to(0, count)
        screen.update()

    kind = display.choose() if shows else display.Display
    screen = kind(done, History(), lambda: None, lambda: [f"{done.step:,}/{rows:,}", "rows cached"])
    screen.total = rows
    with screen.showing():
        yield show
    screen.note(f"Cached {rows:,} rows in {duration(time.monotonic() - began)}.")
    screen.end()

"""The display in a pipe or a log file."""

import time
from typing import Any

from canter.display.base import Display
from canter.history.wording import duration, headline, printable, shown


class Pipe(Display):
    """Plain lines. After the first dozen, quick epochs are thinned to one line in ten seconds, and the last."""

    interval = 60.0

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.lines, self.held, self.compiles = 0, "", 0

    def draw(self) -> None:
        self.note("  ".join(self.facts()))

    def status(self, doing: str) -> None:
        if doing == "compiling" and not self.compiles:
            self.compiles += 1
            self.note("Compiling the step.")
        super().status(doing)

    def note(self, text: str) -> None:
        held, self.held = self.held, ""
        print(*map(printable, filter(None, [held, text])), sep="\n", flush=True)

    def record(self, record: dict[str, float], best: bool) -> None:
        words = [f"{name} {shown(name, record[name])}" for name in ("epoch", "step", *headline(record))]
        self.held = "  ".join([*words, duration(record["time/seconds"]), "*" * best]).rstrip()
        self.lines += 1
        if self.lines <= 12 or time.monotonic() - self.drawn >= 10:
            self.drawn = time.monotonic()
            self.note("")

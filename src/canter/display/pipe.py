"""The display in a pipe or a log file."""

import time
from typing import Any

from canter.display.base import Display
from canter.history.wording import duration, headline, printable, shown


class Pipe(Display):
    """Plain lines. After the first dozen, quick epochs are thinned to a line in ten seconds, the best and the last."""

    interval = 60.0

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.lines = self.compiles = 0
        self.held = self.held_best = ""  # the lines of the last record and of the best, if they have not been printed

    def draw(self) -> None:
        self.note("  ".join(self.facts()))

    def status(self, doing: str) -> None:
        if doing == "compiling" and not self.compiles:
            self.compiles += 1
            self.note("Compiling the step.")
        super().status(doing)

    def note(self, text: str) -> None:
        lines = dict.fromkeys(filter(None, [self.held_best, self.held, text]))
        self.held = self.held_best = ""
        print(*map(printable, lines), sep="\n", flush=True)

    def record(self, record: dict[str, float], best: bool) -> None:
        words = [f"{name} {shown(name, record[name])}" for name in ("epoch", "step", *headline(record, self.deciding))]
        self.held = "  ".join([*words, duration(record["time/seconds"]), "*" * best]).rstrip()
        self.held_best = self.held if best else self.held_best
        self.lines += 1
        if self.lines <= 12 or time.monotonic() - self.drawn >= 10:
            self.drawn = time.monotonic()
            self.note("")

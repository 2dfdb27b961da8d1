"""The display in a terminal: a bar, and a row for each record."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from canter.display.base import Display
from canter.history.wording import duration, headline, is_of_validation, printable, shown


class Terminal(Display):
    interval = 0.15

    def __init__(self, *args: Any) -> None:
        from rich.console import Console

        super().__init__(*args)
        self.console = Console(highlight=False, markup=False, emoji=False)
        self.live: Any = None
        self.columns: list[str] = []

    @contextmanager
    def showing(self) -> Iterator[None]:
        from rich.live import Live

        try:
            with Live(self._bar(), console=self.console, auto_refresh=False, transient=True) as self.live:
                yield
        finally:
            self.live = None

    def _bar(self) -> Any:
        from rich.text import Text

        facts, width = self.facts(), self.console.width - 1
        while len(facts) > 1 and len("  ".join(facts)) > width - (8 if self.total else 0):
            facts.pop()
        words = "  ".join(facts)
        if not self.total:
            return Text(words, no_wrap=True)
        length = max(0, min(width - len(words) - 1, max(7, width - 66)))
        done = min(length, length * self.progress.step // self.total)
        full, empty = "━─" if self.console.encoding.startswith("utf") else "#-"
        return Text.assemble((full * done, "green"), (empty * (length - done), "dim"), " ", words, no_wrap=True)

    def draw(self) -> None:
        if self.live is not None:
            self.live.update(self._bar(), refresh=True)

    def status(self, doing: str) -> None:
        super().status(doing)
        if doing == "compiling":
            self.draw()

    def note(self, text: str) -> None:
        self.console.print(printable(text))

    def record(self, record: dict[str, float], best: bool) -> None:
        cells = {name: shown(name, record[name]) for name in ("epoch", "step", *headline(record, self.deciding))}
        cells["time"] = duration(record["time/seconds"])
        least = {"epoch": 5, "step": len(f"{self.total or 10**6:,}"), "time": 6}
        widths = {name: max(len(printable(name)), least.get(name, 9)) for name in cells}
        # On a narrow screen the time goes first, then training metrics, then the step, then other figures.
        spare = ["time", *(n for n in reversed(cells) if n.startswith("train/") and n != "train/loss")]
        validated = [name for name in reversed(cells) if is_of_validation(name)]
        spare += ["step" if self.progress.epoch else "epoch", *validated[:-2]]
        spare += [name for name in ("train/loss", *validated[-2:-1]) if validated and name in cells]
        spare = [name for name in spare if name != self.deciding]
        while spare and sum(width + 2 for width in widths.values()) > self.console.width:
            del widths[spare.pop(0)]
        if list(widths) != self.columns:
            self.columns = list(widths)
            self.console.print("  ".join(printable(n).rjust(w) for n, w in widths.items()), style="bold", no_wrap=True)
        row = "  ".join(cells[name].rjust(width) for name, width in widths.items())
        self.console.print(row + " *" * best, no_wrap=True)

"""What a person sees while a run trains: in a terminal, in a pipe, or in a notebook."""

import html
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from canter.history import History, duration, headline, shown
from canter.progress import Progress

log = logging.getLogger("canter")


class Display:
    """This base shows nothing."""

    interval = math.inf  # seconds between redraws

    def __init__(self, progress: Progress, history: History, loss: Callable[[], float | None]) -> None:
        self.progress, self.history, self.loss = progress, history, loss
        self.total: int | None = None
        self.doing = ""
        self.began = self.drawn = time.monotonic()
        self.first_step: int | None = None
        self.paced_from = self.began, progress.step, progress.samples

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Show canter's log messages here, whatever level the program's logging is set to."""
        level, threshold = log.level, log.getEffectiveLevel()

        def show(record: logging.LogRecord) -> bool:
            self.note(record.getMessage())
            return record.levelno >= threshold

        log.setLevel(min(threshold, logging.INFO))
        log.addFilter(show)
        try:
            yield
        finally:
            log.removeFilter(show)
            log.setLevel(level)

    @contextmanager
    def showing(self) -> Iterator[None]:
        """While steps run. The caller of `iterate` gets the screen back in between."""
        yield

    def start(self, total: int | None) -> None:
        self.total, self.first_step = total, self.progress.step
        self.paced_from = time.monotonic(), self.progress.step, self.progress.samples

    def update(self) -> None:
        if time.monotonic() - self.drawn >= self.interval:
            self.drawn = time.monotonic()
            self.draw()

    def status(self, doing: str) -> None:
        if self.doing == "compiling" != doing:
            self.paced_from = time.monotonic(), self.progress.step, self.progress.samples
        self.doing = doing
        self.update()

    def draw(self) -> None: ...
    def note(self, text: str) -> None: ...
    def record(self, record: dict[str, float], best: bool) -> None: ...

    def end(self) -> None:
        if self.first_step is not None and (steps := self.progress.step - self.first_step):
            self.note(f"Trained {steps:,} step{'s' * (steps > 1)} in {duration(time.monotonic() - self.began)}.")

    def facts(self) -> list[str]:
        """The bar's words, most needed first."""
        progress, (since, step, samples) = self.progress, self.paced_from
        seconds, steps = time.monotonic() - since, progress.step - step
        facts = [f"{progress.step:,}/{self.total:,}" if self.total else f"step {progress.step:,}"]
        if self.doing:
            facts.append(self.doing)
        elif self.total and steps:
            facts.append(f"{duration(max(0, self.total - progress.step) * seconds / steps)} left")
        if (loss := self.loss()) is not None:
            facts.append(f"loss {shown('loss', loss)}")
        if steps:
            facts.append(f"{(progress.samples - samples) / seconds:,.0f} samples/s")
        return facts + [f"lr {shown('lr', rate)}" for rate in list(progress.rates.values())[:1]]


def printable(text: str) -> str:
    """Names come from users and their files. None may move the cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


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
        cells = {name: shown(name, record[name]) for name in ("epoch", "step", *headline(record))}
        cells["time"] = duration(record["time/seconds"])
        least = {"epoch": 5, "step": len(f"{self.total or 10**6:,}"), "time": 6}
        widths = {name: max(len(printable(name)), least.get(name, 9)) for name in cells}
        # On a narrow screen the time goes first, then training metrics, then the step, then other figures.
        spare = ["time", *(n for n in reversed(cells) if n.startswith("train/") and n != "train/loss")]
        validated = [name for name in reversed(cells) if name.startswith("val/")]
        spare += ["step" if self.progress.epoch else "epoch", *validated[:-2]]
        spare += [name for name in ("train/loss", *validated[-2:-1]) if validated and name in cells]
        while spare and sum(width + 2 for width in widths.values()) > self.console.width:
            del widths[spare.pop(0)]
        if list(widths) != self.columns:
            self.columns = list(widths)
            self.console.print("  ".join(printable(n).rjust(w) for n, w in widths.items()), style="bold", no_wrap=True)
        row = "  ".join(cells[name].rjust(width) for name, width in widths.items())
        self.console.print(row + " *" * best, no_wrap=True)


class Notebook(Display):
    """One output, replaced in place. It needs no widgets."""

    interval = 0.3
    handle: Any = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.notes: list[str] = []

    def draw(self) -> None:
        from IPython.display import display

        bar = f'<progress value="{self.progress.step}" max="{self.total}"></progress> ' if self.total else ""
        lines = [" · ".join(self.facts()), *self.notes]
        table = self.history.html(8) if self.history.records else ""
        bundle = {
            "text/html": f"{table}<div>{bar}{'<br>'.join(map(html.escape, lines))}</div>",
            "text/plain": "\n".join(lines),
        }
        if self.handle is None:
            self.handle = display(bundle, raw=True, display_id=True)
        else:
            self.handle.update(bundle, raw=True)

    def _draw_now(self) -> None:
        if self.handle is not None:
            time.sleep(max(0.0, self.drawn + 0.25 - time.monotonic()))
        self.drawn = time.monotonic()
        self.draw()

    def status(self, doing: str) -> None:
        announce = doing == "compiling" != self.doing
        super().status(doing)
        if announce:
            self._draw_now()

    def note(self, text: str) -> None:
        self.notes.append(text)

    def end(self) -> None:
        super().end()
        self._draw_now()


def choose() -> type[Display]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return Notebook
    return Terminal if sys.stdout is not None and sys.stdout.isatty() else Pipe

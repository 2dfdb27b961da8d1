"""What all displays share: the pace of the run, and canter's messages."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from canter.core.progress import Progress
from canter.history.records import History
from canter.history.wording import duration, shown

log = logging.getLogger("canter")


class Display:
    """This base shows nothing."""

    interval = math.inf  # seconds between redraws

    def __init__(
        self,
        progress: Progress,
        history: History,
        loss: Callable[[], float | None],
        facts: Callable[[], list[str]] | None = None,
    ) -> None:
        """`facts` gives the bar's words, if it counts something other than a run's steps."""
        self.progress, self.history, self.loss, self.facts = progress, history, loss, facts or self._facts_of_run
        self.total: int | None = None
        self.deciding: str | None = None  # the figure that decides the best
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

    def start(self, total: int | None, deciding: str | None) -> None:
        self.total, self.deciding, self.first_step = total, deciding, self.progress.step
        self.paced_from = time.monotonic(), self.progress.step, self.progress.samples

    def update(self) -> None:
        if time.monotonic() - self.drawn >= self.interval:
            self.drawn = time.monotonic()
            self.draw()

    def status(self, doing: str) -> None:
        if self.doing in ("compiling", "tracing") and doing != self.doing:
            self.paced_from = time.monotonic(), self.progress.step, self.progress.samples
        self.doing = doing
        self.update()

    def draw(self) -> None: ...
    def note(self, text: str) -> None: ...
    def record(self, record: dict[str, float], best: bool) -> None: ...

    def end(self) -> None:
        if self.first_step is not None and (steps := self.progress.step - self.first_step):
            self.note(f"Trained {steps:,} step{'s' * (steps > 1)} in {duration(time.monotonic() - self.began)}.")

    def _facts_of_run(self) -> list[str]:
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

"""The display in a notebook."""

import html
import time
from typing import Any

from canter.display.base import Display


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

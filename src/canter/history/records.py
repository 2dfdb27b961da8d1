"""What a run reported: one record for each validation point."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from canter.history.confusion import Confusion
from canter.history.tables import as_html
from canter.history.wording import duration, headline, shown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Record = dict[str, float]
_SHOWN_ROWS = 30


class Figures(dict[str, float]):
    """Named floats. `tables` holds any confusion matrices; `seconds_per_sample` is set by an evaluation."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tables: dict[str, Confusion] = {}
        self.seconds_per_sample = math.nan
        self.gradient_norms: dict[str, float] = {}  # by phase, of training steps that were clipped

    @staticmethod
    def of_splits(by_split: Mapping[str, "Figures"]) -> "Figures":
        """Each under its split's name. A lone validation set has the name "", and its figures stay as they are."""
        if "" in by_split:
            return by_split[""]
        joined = Figures()
        for split, figures in by_split.items():
            joined.update({f"{split}/{name}": value for name, value in figures.items()})
            joined.tables |= {f"{split}/{name}": table for name, table in figures.tables.items()}
        joined.seconds_per_sample = sum(each.seconds_per_sample for each in by_split.values()) / len(by_split)
        return joined


class History(Mapping[str, list[float]]):
    """`history["val/loss"]` lists that figure over the `records` that have it."""

    def __init__(self, records: list[dict[str, float]] | None = None) -> None:
        self.records = records or []
        self.tables: dict[str, Confusion] = {}  # the latest confusion matrices
        self.best: dict[str, float] | None = None  # the record whose weights `load_best` gives

    def __getitem__(self, name: str) -> list[float]:
        values = [record[name] for record in self.records if name in record]
        if not values:
            raise KeyError(f"The history has no {name!r}. It has: {', '.join(self) or 'no records yet'}.")
        return values

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for record in self.records for name in record))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        last = self.records[-1] if self.records else {}
        figures = "".join(f", {name}={shown(name, last[name])}" for name in headline(last))
        return f"History({len(self.records)} records{figures})"

    def to_pandas(self) -> Any:
        """A data frame with a row for each record."""
        import pandas as pd

        return pd.DataFrame(self.records)

    def plot(self, *names: str) -> "Figure":
        """Curves by step: a panel for each named figure, such as "loss", or for all losses and metrics."""
        from canter.history.curves import plot

        panels = names or self.panels() or ["loss"]
        for name in set(panels) - {name.partition("/")[2] for name in self}:
            self[name]  # raises if it is not there
        return plot(self.records, panels)

    def panels(self) -> list[str]:
        """Each loss and metric, without its "train/", "val/" or split."""
        return list(dict.fromkeys(name.partition("/")[2] for name in headline(self)))

    def rows(self, most: int = _SHOWN_ROWS) -> list[list[str]]:
        """A table of text, heads first: the last records, and the best one with a star."""
        names = ["epoch", "step", *headline(self), *(name for name in self if name.startswith("lr"))]
        records = self.records[-most:]
        if self.best is not None and self.best not in records:
            records = [self.best, *records]
        body = [
            [*(shown(name, r.get(name)) for name in names), duration(r["time/seconds"]), "*" if r == self.best else ""]
            for r in records
        ]
        return [[*names, "time", ""], *body]

    def html(self, most: int = _SHOWN_ROWS) -> str:
        return as_html(self.rows(most))

    def _repr_html_(self) -> str:
        return self.html()

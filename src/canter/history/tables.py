"""Rows of text, heads first, for a terminal or a notebook."""

import html
import shutil
import textwrap

from canter.history.wording import printable

_LEAST_CELL = 8


def screen_width() -> int:
    return max(30, shutil.get_terminal_size((200, 0)).columns - 1)


def aligned(rows: list[list[str]], left: int = 0) -> list[str]:
    """The first `left` columns are set to the left, and the others to the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    cells = (
        [(str.ljust if at < left else str.rjust)(*pair) for at, pair in enumerate(zip(row, widths))] for row in rows
    )
    return ["  ".join(row).rstrip() for row in cells]


def fitted(rows: list[list[str]], needed: int, left: int = 0) -> list[str]:
    """Within the screen: columns after the first `needed` go, from the right, and then the widest cells are cut."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    while sum(widths) + 2 * (len(widths) - 1) > screen_width():
        if len(widths) > needed:
            widths.pop()
        elif max(widths[:-1], default=0) > _LEAST_CELL:
            widths[widths.index(max(widths[:-1]))] -= 1
        else:
            break
    return aligned([list(map(_cut, row, widths)) for row in rows], left)


def _cut(cell: str, width: int) -> str:
    """Names tend to differ at their ends, so the middle goes."""
    return cell if len(cell) <= width else cell[: width // 2] + "…" + cell[len(cell) - (width - 1) // 2 :]


def wrapped(text: str, label: str = "") -> str:
    return textwrap.fill(printable(text), screen_width(), initial_indent=label, subsequent_indent=" " * len(label))


def as_html(rows: list[list[str]]) -> str:
    heads, *body = ([html.escape(cell) for cell in row] for row in rows)
    lines = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in body)
    return f"<table><thead><tr><th>{'</th><th>'.join(heads)}</th></tr></thead><tbody>{lines}</tbody></table>"

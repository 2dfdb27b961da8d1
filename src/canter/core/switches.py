"""Each rewrite and shortcut has a name, by which the benchmark turns it off to see what it gains."""

from collections.abc import Iterator
from contextlib import contextmanager

_off: set[str] = set()


def is_on(name: str) -> bool:
    return name not in _off


def those_off() -> frozenset[str]:
    return frozenset(_off)


@contextmanager
def turned_off(name: str) -> Iterator[None]:
    _off.add(name)
    try:
        yield
    finally:
        _off.remove(name)

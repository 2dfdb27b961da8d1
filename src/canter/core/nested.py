"""Batches and outputs are tensors nested in tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor


def apply(fn: Callable[[Any], Any], tree: Any, whole: Any = Tensor) -> Any:
    """The same nesting with `fn` applied to each leaf. `whole` are the types that are not to be looked into."""
    if isinstance(tree, whole):
        return fn(tree)
    if isinstance(tree, (tuple, list)):
        items = [apply(fn, item, whole) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        entries = {key: apply(fn, item, whole) for key, item in tree.items()}
        if isinstance(tree, UserDict):  # such as a tokenizer's result, whose entries are attributes too
            tree = copy.copy(tree)
            tree.data = entries
            return tree
        if hasattr(tree, "__dataclass_fields__"):
            return type(tree)(**entries)
        if isinstance(tree, dict) and type(tree) is not dict:
            tree = copy.copy(tree)
            tree.update(entries)
            return tree
        return entries
    if _is_dataclass(tree):
        names = [field.name for field in dataclasses.fields(tree) if field.init]
        return dataclasses.replace(tree, **{name: apply(fn, getattr(tree, name), whole) for name in names})
    return fn(tree)


def _is_dataclass(value: Any) -> bool:
    """Dynamo cannot ask a number for its attributes, and asking a string ties a graph to that very string."""
    return not isinstance(value, (int, float, str)) and hasattr(value, "__dataclass_fields__")


def on_tensors(fn: Callable[[Tensor], Any], tree: Any) -> Any:
    return apply(lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def handed_out(tree: Any) -> Any:
    """For other people's code: off the graph, and in the usual layout, whichever a graph computed it in."""
    return on_tensors(lambda t: t.detach().contiguous() if t.layout == torch.strided else t.detach(), tree)


def children(tree: Any) -> list[Any] | None:
    """What a container holds, or None for a leaf."""
    if isinstance(tree, (tuple, list)):
        return list(tree)
    if isinstance(tree, Mapping):
        return list(tree.values())
    if _is_dataclass(tree):
        return [getattr(tree, field.name) for field in dataclasses.fields(tree) if field.init]
    return None


def leaves(tree: Any) -> list[Any]:
    items = None if isinstance(tree, Tensor) else children(tree)
    if items is None:
        return [tree]
    return [leaf for item in items for leaf in ((item,) if type(item) is Tensor else leaves(item))]


def tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    found = []
    for item in tree.values() if type(tree) is dict else children(tree) or ():
        found += [item] if isinstance(item, Tensor) else tensors(item)
    return found


def refill(tree: Any, values: Iterable[Any]) -> Any:
    """The same nesting with its leaves replaced, in order."""
    rest = iter(values)
    return apply(lambda _: next(rest), tree)


def with_tensors(tree: Any, values: Iterable[Any]) -> Any:
    """The same nesting with its tensors replaced, in order."""
    rest = iter(values)
    return on_tensors(lambda _: next(rest), tree)


def sketch(tree: Any) -> str:
    """Types and shapes, for a message."""
    if isinstance(tree, Tensor):
        return f"{str(tree.dtype).removeprefix('torch.')}{list(tree.shape)}"
    if isinstance(tree, Mapping):
        return "{" + ", ".join(f"{key!r}: {sketch(item)}" for key, item in list(tree.items())[:8]) + "}"
    if isinstance(tree, (tuple, list)) and tree and not tensors(tree):
        return f"{len(tree)} × {sketch(tree[0])}"
    return f"({', '.join(map(sketch, tree[:8]))})" if isinstance(tree, (tuple, list)) else type(tree).__name__


def _in_order(rows: list[Any], order: Tensor | None) -> list[Any]:
    if order is None:
        return rows
    _check_one_each(len(rows), order)
    return [rows[at] for at in order.tolist()]


def _check_one_each(count: int, order: Tensor) -> None:
    if count != len(order):
        raise ValueError(
            f"The loader takes its {len(order)} rows in an order of its own, and the model gave {count} outputs, so "
            "they cannot be put back in the data's order. Give predict a loader with no sampler."
        )


def _join_tensors(parts: list[Tensor], sizes: list[int] | None, order: Tensor | None) -> Any:
    if sizes is not None:
        dims = max(1, *(part.dim() for part in parts))
        if max(sizes) == 1 and parts[0].shape[:1] != (1,) and parts[0].shape[1:2] != (1,):
            dims = parts[0].dim() + 1
        # A model's squeeze() takes a lone row's dimension too, and a recurrent layer has its rows second.
        parts = [part[None] if size == 1 and part.dim() < dims else part for part, size in zip(parts, sizes)]
        at_0, at_1 = (all(p.shape[d : d + 1] == (n,) for p, n in zip(parts, sizes)) for d in (0, 1))
        if at_1 and not at_0:
            joined = _join_tensors([part.transpose(0, 1) for part in parts], None, order)
            return joined.transpose(0, 1) if isinstance(joined, Tensor) else joined
    if not parts[0].dim():
        return torch.stack(parts)
    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
        return _in_order([row for part in parts for row in part], order)
    if order is None:
        return torch.cat(parts)
    _check_one_each(sum(map(len, parts)), order)
    return torch.cat(parts)[order]


def _lists_rows(parts: list[list[Any]], sizes: list[int] | None) -> bool:
    """Whether these lists have an item for each row, as a detector's outputs do, and not one for each head."""
    lengths = list(map(len, parts))
    batched = all(tensor.shape[:1] == (len(part),) for part in parts for tensor in tensors(part))
    return len(set(lengths)) > 1 or not tensors(parts[0]) or (lengths == sizes and not batched)


def join(parts: list[Any], sizes: list[int] | None = None, order: Tensor | None = None) -> Any:
    """Batches, of `sizes` rows if known, laid end to end. Tensors whose rows differ in shape become a list of rows.

    With `order`, the rows are then taken in that order.
    """
    first = parts[0]
    if isinstance(first, Tensor):
        return _join_tensors(parts, sizes, order)
    if isinstance(first, list) and _lists_rows(parts, sizes):
        return _in_order([row for part in parts for row in part], order)
    if isinstance(first, (tuple, list)):
        items = [join(list(column), sizes, order) for column in zip(*parts, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if isinstance(first, Mapping):
        entries = {key: join([part[key] for part in parts], sizes, order) for key in first}
        return type(first)(**entries) if hasattr(first, "__dataclass_fields__") else entries
    if hasattr(first, "__dataclass_fields__"):
        return refill(first, [join(list(column), sizes, order) for column in zip(*map(leaves, parts), strict=True)])
    if first is not None and order is not None:
        _check_one_each(len(parts), order)
    return None if first is None else _in_order(parts, order)

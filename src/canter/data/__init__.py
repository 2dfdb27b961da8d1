"""From any form of data to a `Source`."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from canter.data import classes, orders, subsets, weights
from canter.data.cache.rows import CachedRows
from canter.data.collate import as_torch_does, collate
from canter.data.columns import Columns, holds_arrays
from canter.data.options import Batches, Precut, Splits
from canter.data.records import Loading, Records
from canter.data.rows import Arrays, Rows
from canter.data.source import Bar, Context, Source
from canter.data.streams import Stream

_WORKER_SETTINGS = ("num_workers", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")


def _is_dataset(data: Any) -> bool:
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return indexable and not isinstance(data, (list, IterableDataset)) and not holds_arrays(data)


def is_rows(data: Any) -> bool:
    """Whether it needs a batch size."""
    return holds_arrays(data) or _is_dataset(data)


def open_source(data: Any, batch_size: int | None, context: Context) -> Source:
    if isinstance(data, Splits):
        raise TypeError("canter.Splits is for validation and evaluate, and its sets cannot be Splits themselves.")
    if isinstance(data, (str, bytes, PathLike)) or not (
        is_rows(data) or isinstance(data, (Iterable, Batches, Precut)) or callable(data)
    ):
        raise TypeError(f"Data must be arrays, a Dataset, or an iterable of batches, but it is {data!r:.80}.")
    if is_rows(data):
        if batch_size is None:
            raise ValueError("The data is rows (arrays or a Dataset), so fit needs batch_size=.")
        return _from_rows(data, Batches(data, batch_size), context)
    if batch_size is not None and context.training:
        raise ValueError(
            f"batch_size={batch_size} was given, but a {type(data).__name__} is taken as ready batches. Leave it out; "
            "or pass arrays as a tuple (x, y), or a list of rows as canter.Batches(rows, size)."
        )
    if isinstance(data, Batches):
        return _from_rows(data, data, context)
    if isinstance(data, Precut):
        columns = Columns(data.arrays, context.placement, precut=True)
        return Arrays(data, context, orders.Order(columns, columns.cut or 1, context, whole=True), columns)
    if isinstance(data, DataLoader) and _is_indexed(data):
        return _from_loader(classes.numbered_as(data, list(context.classes)), context)
    if context.predicting:
        orders.refuse_reordering(data)
    return Stream(data, context)


def _is_indexed(loader: DataLoader[Any]) -> bool:
    """Whether its batches are lists of row numbers that can be written down for an epoch."""
    stateless = type(loader).__module__.startswith("torchdata.") and not hasattr(loader.dataset, "state_dict")
    if type(loader) is not DataLoader and not stateless:  # a subclass may do anything with its batches
        return False
    batcher = loader.batch_sampler
    sized = hasattr(batcher, "__len__") and hasattr(getattr(batcher, "sampler", batcher), "__len__")
    return sized and not isinstance(loader.dataset, IterableDataset)


def _from_rows(data: Any, options: Batches, context: Context) -> Source:
    given = rows = classes.numbered_as(options.rows, list(context.classes))
    if needs_cache(options):
        rows = cached(options, given, context.bar, context.world.size)
        as_arrays = None if options.collate or callable(options.lengths) else rows.arrays()
        rows, options = (rows, options) if as_arrays is None else (as_arrays, replace(options, pad=None))
    in_arrays = holds_arrays(rows) or (type(rows) is TensorDataset and options.collate is None)
    placement = context.placement if options.transform is None else context.placement.on_host()
    columns = Columns(rows, placement) if in_arrays else None
    if columns is not None and (options.collate or options.pad is not None or callable(options.lengths)):
        raise ValueError("collate=, pad= and a lengths function are for a Dataset or a list of rows, not for arrays.")
    if columns is None and not (_is_dataset(rows) or isinstance(rows, list)):
        raise TypeError(f"Batches takes arrays, a Dataset or a list of rows, but got a {type(rows).__name__}.")
    counted = rows if columns is None else columns
    measure = partial(_lengths, counted, options.lengths) if options.lengths is not None and context.shuffle else None
    subset = None if options.subset is None else subsets.read(options.subset, rows, len(counted))
    order = orders.Order(counted, options.size, context, options.drop_last and context.training, measure, subset=subset)
    source: Rows
    if columns is not None:
        source = Arrays(data, context, order, columns, options.transform)
    else:
        loading = Loading(rows, options.collate or partial(collate, pad=options.pad), options.transform)
        source = Records(data, context, order, loading, {"num_workers": options.workers if rows is given else 0})
    source.cached, source.augment = None if rows is given else given, options.augmentation()
    if options.weights is not None and not context.predicting:
        source.use_weights(weights.read(options.weights, rows, len(counted)))
    return source


def needs_cache(options: Batches) -> bool:
    """Arrays and lists are in memory as it is."""
    return bool(options.cache) and _is_dataset(options.rows) and type(options.rows) is not TensorDataset


def cached(options: Batches, rows: Any, bar: Bar, processes: int) -> CachedRows:
    """`rows` are those of `options`, with their classes as they are to be numbered."""
    from canter.data.cache.filling import fill

    key = options.cache, len(rows), *classes.of(rows)
    if key not in options.filled or options.filled[key][0] is not options.rows:
        options.filled[key] = options.rows, fill(rows, options.cache, options.workers, processes, bar)
    return options.filled[key][1]


def _lengths(rows: Any, given: Any) -> torch.Tensor:
    lengths = torch.as_tensor([given(rows[row]) for row in range(len(rows))] if callable(given) else list(given))
    if len(lengths) != len(rows):
        raise ValueError(f"lengths has {len(lengths)} entries, but the data has {len(rows)} rows.")
    return lengths


def _from_loader(loader: DataLoader[Any], context: Context) -> Source:
    order = orders.of_loader(loader, context)
    if type(loader.dataset) is TensorDataset and loader.collate_fn is default_collate:
        return Arrays(loader, context, order, Columns(loader.dataset, context.placement))
    is_stock = loader.collate_fn is default_collate and not loader.num_workers  # a worker stacks into shared memory
    loading = Loading(loader.dataset, as_torch_does if is_stock else loader.collate_fn, init=loader.worker_init_fn)
    return Records(loader, context, order, loading, {name: getattr(loader, name) for name in _WORKER_SETTINGS})

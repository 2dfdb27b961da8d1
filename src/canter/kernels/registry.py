"""Every rewrite. To add one, write it in a file of its own and list it here.

A replacement is called with the arguments of the operation that it stands for. It returns NotImplemented where its rule
does not hold, and then the next one is tried, and last of all the operation itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F

from canter.core import switches
from canter.kernels import batch_norm, eager, patches, pooling, products, recurrent, scan, stock
from canter.kernels.channels_last import ChannelsLast
from canter.kernels.checksums import Checksums
from canter.kernels.draws import Draws

aten = torch.ops.aten
Table = dict[Any, Any]  # by what is replaced, the function that replaces it
# A graph meets a model three times: as Python code, as calls of torch's functions, and as ATen's operations.
Level = Literal["capture", "function", "operation", "result", "eager"]


@dataclass(frozen=True)
class Rewrite:
    name: str
    level: Level  # at "result", the operation runs, and the function gets its result and then its arguments
    replacements: Table
    for_speed: bool = True  # otherwise a graph would be wrong, or could not be built, without it
    on_gpu: bool = False


@dataclass
class TraceState:
    """What some rewrites remember from one operation of a trace to the next."""

    layouts: ChannelsLast = field(default_factory=ChannelsLast)
    checksums: Checksums = field(default_factory=Checksums)
    draws: Draws = field(default_factory=Draws)


def rewrites(state: TraceState) -> list[Rewrite]:
    layouts = state.layouts
    return [
        Rewrite("plain products", "operation", products.as_table(products.plain_mm), on_gpu=True),
        Rewrite("tiled products", "operation", products.as_table(products.tiled_mm)),
        Rewrite("oneDNN products", "operation", products.as_table(products.onednn_mm)),
        Rewrite("stored products", "operation", {aten.mm.default: products.stored_mm}),
        Rewrite("eager oneDNN products", "eager", eager.KERNELS),
        Rewrite("checksums from factors", "result", {aten.mm.default: state.checksums.note_product}, on_gpu=True),
        Rewrite("dropout masks", "operation", state.draws.mask_table(), on_gpu=True),
        Rewrite("channels last", "function", {torch.conv2d: layouts.conv2d, torch.conv1d: layouts.conv1d}, on_gpu=True),
        Rewrite("patch convolution", "operation", patches.TABLE),
        Rewrite("batch norm", "operation", batch_norm.TABLE),
        Rewrite("tiled pooling", "function", pooling.TABLE if layouts.allowed else {}),
        Rewrite("torch's pooling", "operation", stock.MAX_POOLING),
        Rewrite("torch's unfolding", "operation", stock.UNFOLDING),
        Rewrite("GRU scan", "capture", {"gru": scan.gru}),
        Rewrite("recurrent layers", "capture", {"gru": recurrent.gru, "lstm": recurrent.lstm}, False, on_gpu=True),
        Rewrite("group norm", "function", {F.group_norm: layouts.group_norm}, for_speed=False),
        Rewrite("whole interpolation", "function", {F.interpolate: stock.interpolate}, for_speed=False),
        Rewrite("torch's resampling", "operation", stock.RESAMPLING, for_speed=False),
    ]


def table(level: Level, state: TraceState, on_cpu: bool = True) -> dict[Any, list[Callable[..., Any]]]:
    """For each operation, its replacements in the order to try them."""
    found: dict[Any, list[Callable[..., Any]]] = {}
    for rewrite in rewrites(state):
        if rewrite.level == level and (on_cpu or rewrite.on_gpu) and switches.is_on(rewrite.name):
            for operation, replacement in rewrite.replacements.items():
                found.setdefault(operation, []).append(replacement)
    return found


def first_that_holds(replacements: Any, *args: Any, **kwargs: Any) -> Any:
    for replacement in replacements:
        result = replacement(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented


def for_capture() -> Table:
    """Stand-ins for the functions that torch's recurrent layers call, by name."""

    def stand_in(replacements: list[Callable[..., Any]]) -> Callable[..., Any]:
        return lambda *args: first_that_holds(replacements, *args)

    return {name: stand_in(replacements) for name, replacements in table("capture", TraceState()).items()}

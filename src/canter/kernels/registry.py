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
from canter.kernels import (
    batch_norm,
    depthwise,
    eager,
    embeddings,
    patches,
    pooling,
    products,
    recurrent,
    scan,
    small_convolutions,
    stock,
)
from canter.kernels.channels_last import ChannelsLast
from canter.kernels.checksums import Checksums
from canter.kernels.draws import Draws
from canter.private import tracing

aten = torch.ops.aten
Table = dict[Any, Any]  # by what is replaced, the function that replaces it
# A graph meets a model three times: as Python code, as calls of torch's functions, and as ATen's operations.
Level = Literal["capture", "function", "operation", "result", "eager"]
_BOTH, _TRACED = ("traced", "native"), ("traced",)


@dataclass(frozen=True)
class Rewrite:
    name: str
    level: Level  # at "result", the operation runs, and the function gets its result and then its arguments
    replacements: Table
    for_speed: bool = True  # otherwise a graph would be wrong, or could not be built, without it
    on_gpu: bool = False
    tiers: tuple[str, ...] = ("native",)  # most rewrites are fast only once their operations are fused


@dataclass
class TraceState:
    """What some rewrites remember from one operation of a trace to the next."""

    layouts: ChannelsLast = field(default_factory=ChannelsLast)
    checksums: Checksums = field(default_factory=Checksums)
    draws: Draws = field(default_factory=Draws)


def rewrites(state: TraceState) -> list[Rewrite]:
    layouts = state.layouts
    convolutions = {torch.conv2d: layouts.conv2d, torch.conv1d: layouts.conv1d}
    recurrent_layers = {"gru": recurrent.gru, "lstm": recurrent.lstm}
    return [
        Rewrite("plain products", "operation", products.as_table(products.plain_mm), on_gpu=True),
        Rewrite("tiled products", "operation", products.as_table(products.tiled_mm)),
        Rewrite("oneDNN products", "operation", products.as_table(products.onednn_mm), tiers=_BOTH),
        Rewrite("stored products", "operation", {aten.mm.default: products.stored_mm}),
        Rewrite("eager oneDNN products", "eager", eager.KERNELS),
        Rewrite("checksums from factors", "result", state.checksums.table(), on_gpu=True, tiers=_BOTH),
        Rewrite("dropout masks", "operation", state.draws.mask_table(), on_gpu=True),
        Rewrite("drawn masks", "operation", state.draws.mask_table(), tiers=_TRACED),
        Rewrite("channels last", "function", convolutions, on_gpu=True, tiers=_BOTH),
        Rewrite("small convolutions", "operation", small_convolutions.TABLE, tiers=_BOTH),
        Rewrite("depthwise convolution", "operation", depthwise.TABLE),
        Rewrite("embedding lookups", "operation", embeddings.table(state.checksums)),
        Rewrite("patch convolution", "operation", patches.TABLE),
        Rewrite("batch norm", "operation", batch_norm.TABLE, tiers=_BOTH),
        Rewrite("tiled pooling", "function", pooling.TABLE if layouts.allowed else {}),
        Rewrite("torch's pooling", "operation", stock.MAX_POOLING),
        Rewrite("torch's unfolding", "operation", stock.UNFOLDING),
        Rewrite("GRU scan", "capture", {"gru": scan.gru}, tiers=_BOTH),
        Rewrite("recurrent layers", "capture", recurrent_layers, for_speed=False, on_gpu=True, tiers=_BOTH),
        Rewrite("group norm", "function", {F.group_norm: layouts.group_norm}, for_speed=False, tiers=_BOTH),
        Rewrite("whole interpolation", "function", {F.interpolate: stock.interpolate}, for_speed=False, tiers=_BOTH),
        Rewrite("empty joins", "operation", {aten.cat.default: stock.cat}, for_speed=False, on_gpu=True),
        Rewrite("torch's resampling", "operation", stock.RESAMPLING, for_speed=False),
    ]


def table(level: Level, state: TraceState, on_cpu: bool = True) -> dict[Any, list[Callable[..., Any]]]:
    """For each operation, its replacements in the order to try them, in the tier that is being traced for."""
    found: dict[Any, list[Callable[..., Any]]] = {}
    tier = "native" if tracing.is_native() else "traced"
    for rewrite in rewrites(state):
        applies = rewrite.level == level and tier in rewrite.tiers and (on_cpu or rewrite.on_gpu)
        if applies and switches.is_on(rewrite.name):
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

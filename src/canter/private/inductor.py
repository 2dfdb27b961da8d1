"""Has Inductor build a traced graph."""

import ast
import gc
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from canter.core import switches
from canter.private import cpp, tracing
from canter.private.scratch import hoisted
from canter.private.tracing import size_hint

# One thread is faster than several while the largest tensor, of this many floats, fits half of its core's cache.
_SMALL = torch.cpu.get_capabilities().get("l2_cache_size", 1 << 20) // 8
_SETTINGS = {
    "cpp.min_chunk_size": 8192,  # smaller loops finish before a second thread has started
    "alignment_asserts": False,
    "graph_partition": False,
    "fallback_random": True,  # draw from torch's generator, which is seeded for each step
    "layout_optimization": False,  # the trace has chosen the layouts
    "deterministic": True,  # no kernel is chosen by a stopwatch
    "shape_padding": False,
    "comprehensive_padding": False,
    "triton.autotune_pointwise": False,
    "cpp.vec_isa_ok": True,  # trust the processor's flags: testing them takes seconds in every process
    "cpp.enable_floating_point_contract_flag": "off",  # the same bits however operations are fused
}


_LAYERS = ("conv", "attention", "linalg", "fft", "pool", "sampl")
_SHORT = 700  # operations


def has_compiler() -> bool:
    """Whether the C++ compiler that Inductor would call is there."""
    return any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]))


def computed_once(tensor: Tensor) -> Tensor:
    """Make Inductor store this value, not work it out anew for each element that uses it."""
    if not tracing.is_native():
        return tensor
    from torch._inductor import inductor_prims, test_operators

    if not tensor.dim():
        return test_operators.realize(tensor)
    return inductor_prims.force_stride_order(tensor, tensor.stride())


def build(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """`inputs` are its stand-ins."""
    try:
        return compile_graph(graph, inputs)
    except Exception:
        with spare_cache():
            return compile_graph(graph, inputs)


def compile_graph(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    made = [node.meta.get("val") for node in calls if not getattr(node.target, "is_view", False)]
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    on_cpu, settings = all(tensor.is_cpu for tensor in tensors), dict(_SETTINGS)
    largest = max((size_hint(tensor.numel()) for tensor in made if isinstance(tensor, Tensor)), default=0)
    if largest <= _SMALL and switches.is_on("one thread for small graphs"):
        settings["cpp.threads"] = 1
    # In a short graph, AOTAutograd's wrappers and the checks of layouts take up to a fifth of the time. Inputs are
    # keyed by layout, and only a library's layer could choose its own; the wrappers are skipped where they are idle.
    bare = len(calls) <= _SHORT and not any(word in str(node.target) for node in calls for word in _LAYERS)
    bare = bare and switches.is_on("bare kernels")
    together = cpp.kernels_built_together() if on_cpu and switches.is_on("joint builds") else nullcontext()
    with torch._inductor.config.patch(settings | {"size_asserts": not bare}), together:
        wrapped: Any = compile_fx(graph, list(inputs))
    kernel, outputs = _wrapped_kernel(wrapped), graph.graph.output_node().args[0]
    if kernel is None or not on_cpu:
        return wrapped
    if switches.is_on("scratch memory"):
        source, call = ast.parse(kernel.source_code).body, kernel.current_callable
        (function,) = (node for node in source if isinstance(node, ast.FunctionDef) and node.name == call.__name__)
        makers = {"empty_strided_cpu", "reinterpret_tensor"}
        kernel.current_callable, graph.meta["scratch"] = hoisted(function, call.__globals__, makers)
    call = kernel.current_callable
    apart = len(set(map(tracing.memory, tensors))) == len(inputs)
    constants = graph.graph.find_nodes(op="get_attr")  # which the wrappers pass as further inputs
    if not bare or not apart or constants or len(kernel.output_strides) != len(outputs):  # type: ignore[arg-type]
        return wrapped
    return lambda *tensors: call(list(tensors))


def _wrapped_kernel(wrapper: Any) -> Any:
    """Inductor's own callable, which each wrapper holds in a closure or an attribute."""
    level = [wrapper]
    for _ in range(10):
        for thing in level:
            if type(thing).__name__ == "CompiledFxGraph":
                return thing
        cells = [cell for thing in level for cell in getattr(thing, "__closure__", None) or ()]
        held = gc.get_referents(*cells) + [getattr(thing, "compiled_fn", None) for thing in level]
        level = list({id(thing): thing for thing in held if callable(thing) and not isinstance(thing, type)}.values())
    return None


@contextmanager
def spare_cache() -> Iterator[None]:
    """Compile into a new folder, since the usual cache may be damaged or read-only."""
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir
    from torch._inductor.utils import clear_caches

    if not _spare:
        _spare.append(tempfile.TemporaryDirectory(prefix="canter-", ignore_cleanup_errors=True))
    clear_caches()
    with temporary_cache_dir(_spare[0].name):
        yield


_spare: list[Any] = []

"""Traces a function of tensors, and has Inductor build it."""

import ast
import gc
import hashlib
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx

from canter.core import nested, switches
from canter.core.errors import CompileError
from canter.private import tracing
from canter.private.scratch import hoisted
from canter.private.tracing import size_hint

# One thread is faster than several while the largest tensor, of this many floats, fits half of its core's cache.
_SMALL = torch.cpu.get_capabilities().get("l2_cache_size", 1 << 20) // 8
_SMALL_BODY = 1 << 14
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
_EMPTY_KERNEL = """async_compile.cpp_pybinding([], 'extern "C" void kernel() {}')"""
_compiling = threading.Lock()


def computed_once(tensor: Tensor) -> Tensor:
    """Make Inductor store this value, not work it out anew for each element that uses it."""
    from torch._inductor import inductor_prims, test_operators

    if not tensor.dim():
        return test_operators.realize(tensor)
    return inductor_prims.force_stride_order(tensor, tensor.stride())


def compile_graph(graph: fx.GraphModule, inputs: list[Tensor], body: bool = False) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    made = [node.meta.get("val") for node in calls if not getattr(node.target, "is_view", False)]
    on_cpu, settings = all(tensor.is_cpu for tensor in inputs), dict(_SETTINGS)
    largest = max((size_hint(tensor.numel()) for tensor in made if isinstance(tensor, Tensor)), default=0)
    if largest <= (_SMALL_BODY if body else _SMALL) and switches.is_on("one thread for small graphs"):
        settings["cpp.threads"] = 1
    if body:  # it runs between other parallel loops, so the threads are awake
        settings["cpp.min_chunk_size"] = 1024
    # In a short graph, AOTAutograd's wrappers and the checks of layouts take up to a fifth of the time. Inputs are
    # keyed by layout, and only a library's layer could choose its own; the wrappers are skipped where they are idle.
    bare = len(calls) <= _SHORT and not any(word in str(node.target) for node in calls for word in _LAYERS)
    bare = bare and switches.is_on("bare kernels")
    early = _building_early() if on_cpu and switches.is_on("early builds") else nullcontext()
    with torch._inductor.config.patch(settings | {"size_asserts": not bare}), early:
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
    apart = len(set(map(tracing.memory, inputs))) == len(inputs)
    constants = graph.graph.find_nodes(op="get_attr")  # which the wrappers pass as further inputs
    if not bare or not apart or constants or len(kernel.output_strides) != len(outputs):  # type: ignore[arg-type]
        return wrapped
    return lambda *tensors: call(list(tensors))


@contextmanager
def _building_early() -> Iterator[None]:
    """Inductor writes all its kernels before it builds the first. Here a thread builds each as soon as it exists."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    define = PythonWrapperCodegen.define_kernel

    def build(body: str) -> None:
        pool.submit(copy_context().run, eval, body, {"async_compile": AsyncCompile()})

    def define_and_build(self: Any, name: str, body: str, *args: Any, **kwargs: Any) -> None:
        build(body)
        define(self, name, body, *args, **kwargs)

    with (
        _compiling,
        ThreadPoolExecutor(1) as pool,
        patch.object(PythonWrapperCodegen, "define_kernel", define_and_build),
    ):
        build(_EMPTY_KERNEL)  # which has the headers precompiled
        yield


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
    with temporary_cache_dir(_spare[0].name), torch._inductor.config.patch(cpp_cache_precompile_headers=False):
        yield


_spare: list[Any] = []
HAVE_BODIES: set[Any] = set()  # our operations that compile on their first call, which is made as a graph is built


def _zeros(node: fx.Node) -> Tensor:
    return torch.zeros([size_hint(size) for size in node.meta["val"].shape], dtype=node.meta["val"].dtype, device="cpu")


class Program:
    """`fn` traced on stand-ins for `examples` and compiled. `run` takes tensors laid out like them.

    `varying` names, for each example, the dimensions whose size may change from call to call.
    """

    def __init__(
        self, fn: Callable[..., Any], examples: list[Tensor], varying: Sequence[Sequence[int]] = (), body: bool = False
    ) -> None:
        from torch._dispatch.python import enable_python_dispatcher
        from torch._dynamo.source import ConstantSource
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental import symbolic_shapes as shapes
        from torch.fx.experimental.proxy_tensor import make_fx

        self.shapes = shapes.ShapeEnv(duck_shape=False)
        mode = FakeTensorMode(shape_env=self.shapes)
        self.varying = [(at, dim) for at, dims in enumerate(varying) for dim in dims]
        fakes: list[Tensor] = []
        for at, tensor in enumerate(examples):
            kinds = [shapes.DimDynamic["DYNAMIC" if (at, d) in self.varying else "STATIC"] for d in range(tensor.dim())]
            context: Any = shapes.StatelessSymbolicContext(dynamic_sizes=kinds)
            storage, offset = tensor.untyped_storage(), tensor.storage_offset()
            alias = tensor.detach().new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())  # with no base
            source = ConstantSource(f"input{at}") if tensor.dim() else None  # with one, a scalar's value is a symbol
            fakes.append(mode.from_tensor(alias, source=source, symbolic_context=context))

        def flat(*tensors: Tensor) -> list[Tensor]:
            try:
                self.returned = fn(*tensors)
            except shapes.GuardOnDataDependentSymNode as error:
                raise CompileError("a size in the model or loss depends on the values in the batch") from error
            return nested.tensors(self.returned)

        # Inductor caches a graph only inside a tracing context that has a ShapeEnv.
        with torch._guards.tracing(torch._guards.TracingContext(mode)), torch.no_grad():
            with mode, enable_python_dispatcher():
                graph = make_fx(flat, tracing_mode="real", _error_on_data_dependent_ops=True)(*fakes)
            self.random = any(
                torch.Tag.nondeterministic_seeded in getattr(n.target, "tags", ()) for n in graph.graph.nodes
            )
            values = [t for node in graph.graph.nodes for t in nested.tensors(node.meta.get("val"))]
            self.rounding = max((torch.finfo(t.dtype).eps for t in values if t.is_floating_point()), default=0.0)
            # Equal in two processes if they run the same code on the same sizes.
            about = graph.code, [t.shape for t in examples], torch.__version__, torch.get_num_threads()
            self.digest = hashlib.sha256(repr(about).encode()).hexdigest()[:16]
            try:
                self.run = compile_graph(graph, fakes, body)
            except Exception:
                with spare_cache():
                    self.run = compile_graph(graph, fakes, body)
        self.scratch: list[Tensor] = graph.meta.get("scratch", [])
        for node in graph.graph.nodes:
            if node.target in HAVE_BODIES:
                node.target(*fx.map_arg(node.args, _zeros))
        sizes: Any = [fakes[at].shape[dim] for at, dim in self.varying]
        self.guard = self.shapes.produce_guards_expression(sizes) if sizes else None
        self.fitting: dict[tuple[int, ...], bool] = {}

    def fits(self, tensors: list[Tensor]) -> bool:
        """Whether these sizes meet what tracing and compiling assumed of the varying ones."""
        sizes = tuple(tensors[at].shape[dim] for at, dim in self.varying)
        if sizes not in self.fitting:
            self.fitting[sizes] = self.guard is None or self.shapes.evaluate_guards_expression(self.guard, sizes)
        return self.fitting[sizes]

    def spoil_scratch(self) -> None:
        """Nothing in it may matter from one call to the next. All bits set is NaN, or -1."""
        for tensor in self.scratch:
            tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(255)

    def unflatten(self, outputs: Sequence[Tensor]) -> Any:
        """What `fn` returned, with this call's tensors in it."""
        return nested.with_tensors(self.returned, outputs)

"""All that canter uses of PyTorch's private interface. The compiler is imported only when it is called for."""

import ast
import gc
import hashlib
import logging
import math
import sys
import tempfile
import threading
import types
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from canter import nested
from canter.compiled.scratch import hoisted
from canter.errors import CompileError

_optimizers = sys.modules[Optimizer.__module__]

SMALL = 1 << 17  # elements that one thread is through with before a second has started
TRACED_BATCH_NORM = torch.ops.aten._native_batch_norm_legit.default

# Eager kernels


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler


class Kernels:
    """Stand-ins for ATen's CPU kernels. One that returns NotImplemented leaves the call to torch's."""

    def __init__(self, kernels: dict[str, Callable[..., Any]]) -> None:
        self.kernels, self.users, self.lock = kernels, 0, threading.Lock()

    @contextmanager
    def installed(self) -> Iterator[None]:
        def serve(ours: Any, theirs: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
            result = ours(*args, **kwargs)
            return theirs.call_boxed(keys, *args, **kwargs) if result is NotImplemented else result

        with self.lock, warnings.catch_warnings(action="ignore"):  # torch remarks on any replaced kernel
            if not self.users:
                self.library = torch.library.Library("aten", "IMPL")
                for name, ours in self.kernels.items():
                    theirs = torch.library.get_kernel(f"aten::{name}", "CPU")
                    self.library.impl(name, partial(serve, ours, theirs), "CPU", with_keyset=True)
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.library._destroy()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _onednn_linear()(x, weight, bias, "none", (), None)


@cache
def _onednn_linear() -> Any:
    return torch.ops.mkldnn._linear_pointwise.default._op


def multiply_all(tensors: list[Tensor], factor: Any) -> None:
    torch._foreach_mul_(tensors, factor)


def move_all_towards(tensors: list[Tensor], targets: list[Tensor], share: float) -> None:
    torch._foreach_lerp_(tensors, targets, share)


def _fused_adam(group: dict[str, Any], params: list[Tensor], states: list[Any], unless: Tensor | None) -> None:
    for state in states if not params[0].is_cpu else ():
        state["step"] = state["step"].to(params[0].device)
    keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
    lists = [[state[key] for state in states if key in state] for key in keys]
    torch._foreach_add_(lists[3], 1)
    kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    beta1, beta2 = map(float, group["betas"])
    with torch.no_grad():
        kernel(params, [p.grad for p in params], *lists, beta1=beta1, beta2=beta2, found_inf=unless, **settings)
    if unless is not None:
        torch._foreach_sub_(lists[3], [unless] * len(params))


def _fused_adagrad(group: dict[str, Any], params: list[Tensor], states: list[Any]) -> None:
    sums, steps = ([state[key] for state in states] for key in ("sum", "step"))
    settings = {key: group[key] for key in ("lr", "lr_decay", "weight_decay", "eps", "maximize")}
    torch._foreach_add_(steps, 1)
    grads: list[Any] = [p.grad for p in params]
    with torch.no_grad():
        torch._fused_adagrad_(params, grads, sums, steps, **settings)


def fused_step(optimizer: Optimizer, unless: Tensor | None) -> None:
    """The kernel that SGD, Adagrad, Adam or AdamW calls with `fused=True`, without the Python around it."""
    for group in optimizer.param_groups:
        params = [p for p in group["params"] if p.grad is not None]
        if params and isinstance(optimizer, torch.optim.Adam):
            _fused_adam(group, params, [optimizer.state[p] for p in params], unless)
        elif params and isinstance(optimizer, torch.optim.Adagrad):
            _fused_adagrad(group, params, [optimizer.state[p] for p in params])
        elif params:
            buffers = [optimizer.state[p]["momentum_buffer"] for p in params] if group["momentum"] else []
            with torch.set_grad_enabled(False):
                torch._fused_sgd_(
                    params, [p.grad for p in params], buffers, lr=group["lr"], weight_decay=group["weight_decay"],
                    momentum=group["momentum"], dampening=group["dampening"], nesterov=group["nesterov"],
                    maximize=group["maximize"], is_first_step=False, found_inf=unless,
                )  # fmt: skip
    optimizer._opt_called = True  # type: ignore[attr-defined]


# What a graph would miss


def is_observed(optimizer: Optimizer) -> bool:
    """Whether someone has hooked or replaced `step`, so that it must really be called."""
    try:
        hooks = (
            optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks,
            _optimizers._global_optimizer_pre_hooks, _optimizers._global_optimizer_post_hooks,
        )  # fmt: skip
    except AttributeError:
        return True
    own = vars(optimizer).get("step")
    return any(hooks) or not (
        own is None or getattr(own, "__wrapped__", None) is type(optimizer).step
    )  # a scheduler's wrapper


def hidden_hook(modules: list[nn.Module], params: list[Tensor]) -> str | None:
    """A kind of hook that Dynamo's guards do not cover, if there is one."""
    if nn.modules.module._has_any_global_hook():
        return "a global module hook"
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in params):
        return "a hook on a parameter"
    return "a backward hook" if any(m._backward_hooks or m._backward_pre_hooks for m in modules) else None


def written(op: Any, args: Any, result: Any) -> list[Tensor]:
    """The tensors that a call of an operation made or wrote to."""
    changed = [value for value, kind in zip(args, op._schema.arguments) if kind.is_write]
    return list({id(tensor): tensor for tensor in nested.tensors([result, changed])}.values())


def output_bytes(node: Any) -> int:
    """The size of the results of the operation that an autograd node is the backward of."""
    return sum(
        math.prod(each.shape) * each.dtype.itemsize for each in node._input_metadata if not each.is_nested_tensor
    )


def unwatched() -> Any:
    """A context in which no torch function mode sees a call."""
    return torch._C.DisableTorchFunction()


def watch_workers() -> None:
    """Have torch put in its handler of SIGCHLD now, and not when the first loader starts its workers."""
    with suppress(AttributeError):
        torch.utils.data._utils.signal_handling._set_SIGCHLD_handler()


def memory(tensor: Tensor) -> int:
    """Equal for the views of one tensor, real or traced."""
    return tensor.untyped_storage()._cdata


@contextmanager
def autograd_on() -> Iterator[None]:
    """Inside an operation of ours, where torch has switched autograd off."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.AutogradFunctionality, False), guard(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


def is_mapped() -> bool:
    """Whether this runs under `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def is_channels_last(tensor: Tensor) -> bool:
    """As torch judges it when it picks the layout of a result."""
    return torch._prims_common.suggest_memory_format(tensor) == torch.channels_last


def signature(op: Any) -> str:
    """An operation's schema, without its name."""
    return "(" + str(op._schema).partition("(")[2]


def undecomposed() -> Any:
    """While tracing: dispatch as eager code does, past the decompositions that are written in Python."""
    return torch._C._DisablePythonDispatcher()


def version(tensor: Tensor) -> int:
    """Grows with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


# Dynamo


def size_hint(size: Any) -> int:
    """A size that may be symbolic, as a number to choose a rewrite by. It adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def mark_sizes(tensor: Tensor, varying: Sequence[int]) -> None:
    tensor._dynamo_static_indices = set(range(tensor.dim())) - set(varying)  # type: ignore[attr-defined]


_ADVICE = ("warning_once", "info_once")  # Hugging Face adds these to Logger; a graph need not repeat them


class Guarded:
    """Calls `fn` through Dynamo, which hands each new graph to `backend` and from then on checks its guards.

    Floats are inputs of the graph from the first call, so that no graph depends on what was captured before it.
    """

    def __init__(self, fn: Any, backend: Callable[..., Any], recurrent: dict[str, Any]) -> None:
        import torch._dynamo
        from torch.fx.experimental import _config as shapes

        # Dynamo keeps its graphs on the code object: a copy keeps them apart from other trainers'.
        own = types.FunctionType(fn.__code__.replace(), fn.__globals__, fn.__name__, None, fn.__closure__)
        self.call = torch.compile(own, backend=backend, fullgraph=True, dynamic=True)
        self.known = torch._dynamo.run(own)
        self.recurrent = recurrent
        weakref.finalize(self, torch._dynamo.reset_code, own.__code__).atexit = False
        self.settings: list[tuple[Any, dict[str, Any]]] = [
            (shapes, {"use_duck_shape": False}),
            (torch._dynamo.config, {
                "allow_rnn": True, "skip_nnmodule_hook_guards": False, "use_numpy_random_stream": True,
                "specialize_float": False, "recompile_limit": 64, "suppress_errors": False,
                "ignore_logging_functions": {getattr(logging.Logger, name, None) for name in _ADVICE} - {None},
            }),
        ]  # fmt: skip

    def __call__(self, *args: Any) -> Any:
        """`fn` must return None when it is not being traced: that is how a failed guard shows."""
        vars(torch._VF).update(self.recurrent)
        try:
            if (result := self.known(*args)) is not None:
                return result
            with ExitStack() as stack, quietly():
                for config, values in self.settings:
                    stack.enter_context(config.patch(values))
                return self.call(*args)
        finally:
            for name in self.recurrent:
                del vars(torch._VF)[name]


def refuse_effects(module: fx.GraphModule) -> None:
    """In a backend: raise if the traced code does anything that running its graph alone would not."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects = InstructionTranslator.current_tx().output.side_effects
    for changed in effects._get_modified_vars():
        is_ours = type(changed).__name__ == "TorchFunctionModeStackVariable"
        if "Existing" in type(changed.mutation_type).__name__ and not is_ours and not _put_back(changed, effects):
            raise CompileError(f"the model or loss keeps Python state (it changes a {_kind(changed)} as it runs)")
    for node in module.graph.nodes:
        if node.op == "placeholder" and "RandomValueSource" in repr(node.meta["grapharg"].source):
            raise CompileError("the model or loss draws from Python's random module")
        if "checkpoint" in str(node.target) and node.op == "call_function":
            raise CompileError("the model recomputes activations to save memory, which one graph would undo")


def traced_names() -> list[str]:
    """In a backend: the path to everything that the traced code read."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return [guard.name for guard in InstructionTranslator.current_tx().output.guards]


def _put_back(variable: Any, effects: Any) -> bool:
    """Whether an object's attributes end as they began, as a context variable's do."""
    stores, owner = effects.store_attr_mutations.get(variable, {}), getattr(variable, "value", None)
    if not stores or isinstance(owner, (dict, list, set, deque)):
        return False
    return all(
        new.is_python_constant() and new.as_python_constant() is getattr(owner, name, ...)
        for name, new in stores.items()
    )


def _kind(variable: Any) -> str:
    return type(variable.value).__name__ if hasattr(variable, "value") else "variable"


def is_float(placeholder: fx.Node) -> bool:
    """Whether this input is a Python float that Dynamo wrapped in a tensor."""
    return placeholder.meta["grapharg"].pass_arg_as_tensor


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def symbol(size: Any) -> str | None:
    return str(size.node._expr) if isinstance(size, torch.SymInt) else None


def own_error(error: BaseException) -> bool:
    """Whether Dynamo stopped because the user's code itself raised."""
    return type(error).__name__ == "TorchRuntimeError" or "Observed" in str(error) or isinstance(error, IndexError)


@contextmanager
def quietly() -> Iterator[None]:
    """The compiler logs its failures at length, where canter has the plan. And it makes many objects that all live."""
    before, collecting = logging.root.manager.disable, gc.isenabled()
    logging.disable(logging.ERROR)
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
        if collecting:
            gc.enable()


# Inductor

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


def inductor(graph: fx.GraphModule, inputs: list[Tensor], body: bool = False) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    made = [node.meta.get("val") for node in calls if not getattr(node.target, "is_view", False)]
    on_cpu, settings = all(tensor.is_cpu for tensor in inputs), dict(_SETTINGS)
    if all(size_hint(t.numel()) <= (SMALL // 8 if body else SMALL) for t in made if isinstance(t, Tensor)):
        settings["cpp.threads"] = 1
    if body:  # it runs between other parallel loops, so the threads are awake
        settings["cpp.min_chunk_size"] = 1024
    # In a short graph, AOTAutograd's wrappers and the checks of layouts take up to a fifth of the time. Inputs are
    # keyed by layout, and only a library's layer could choose its own; the wrappers are skipped where they are idle.
    bare = len(calls) <= _SHORT and not any(word in str(node.target) for node in calls for word in _LAYERS)
    with torch._inductor.config.patch(settings | {"size_asserts": not bare}), _hurried() if on_cpu else nullcontext():
        wrapped: Any = compile_fx(graph, list(inputs))
    kernel, outputs = _wrapped_kernel(wrapped), graph.graph.output_node().args[0]
    if kernel is None or not on_cpu:
        return wrapped
    source, call = ast.parse(kernel.source_code).body, kernel.current_callable
    (function,) = (node for node in source if isinstance(node, ast.FunctionDef) and node.name == call.__name__)
    call, graph.meta["scratch"] = hoisted(function, call.__globals__, {"empty_strided_cpu", "reinterpret_tensor"})
    kernel.current_callable = call
    apart = len(set(map(memory, inputs))) == len(inputs)
    constants = graph.graph.find_nodes(op="get_attr")  # which the wrappers pass as further inputs
    if not bare or not apart or constants or len(kernel.output_strides) != len(outputs):  # type: ignore[arg-type]
        return wrapped
    return lambda *tensors: call(list(tensors))


@contextmanager
def _hurried() -> Iterator[None]:
    """Inductor writes all its kernels before it builds the first. Here a thread builds each as soon as it exists."""
    import sympy
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.dtype_propagation import DtypePropagationOpsHandler as Types

    define, set_up, simplify = PythonWrapperCodegen.define_kernel, Types.__init__, sympy.simplify

    def build(body: str) -> None:
        pool.submit(copy_context().run, eval, body, {"async_compile": AsyncCompile()})

    def define_and_build(self: Any, name: str, body: str, *args: Any, **kwargs: Any) -> None:
        build(body)
        define(self, name, body, *args, **kwargs)

    def set_up_once(self: Any) -> None:  # a singleton, which would make its tables anew for each operation
        if not ready:
            ready.append(set_up(self))

    def simplify_if_need_be(index: Any, *args: Any, **kwargs: Any) -> Any:  # most indices are sums of multiples
        linear = isinstance(index, sympy.Expr) and all(key.is_Atom for key in index.as_coefficients_dict())
        return index if linear else simplify(index, *args, **kwargs)

    ready: list[None] = []
    with (
        _compiling,
        ThreadPoolExecutor(1) as pool,
        patch.object(PythonWrapperCodegen, "define_kernel", define_and_build),
        patch.object(Types, "__init__", set_up_once),
        patch.object(sympy, "simplify", simplify_if_need_be),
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
            self.returned = fn(*tensors)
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
                self.run = inductor(graph, fakes, body)
            except Exception:
                with spare_cache():
                    self.run = inductor(graph, fakes, body)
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

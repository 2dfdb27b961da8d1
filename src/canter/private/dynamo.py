"""Captures Python code as a graph under guards, and finds what such a graph would miss."""

import logging
import traceback
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn

from canter.core.errors import CompileError
from canter.private import tracing


def mark_sizes(tensor: Tensor, varying: Sequence[int]) -> None:
    tensor._dynamo_static_indices = set(range(tensor.dim())) - set(varying)  # type: ignore[attr-defined]


_ADVICE = ("warning_once", "info_once")  # Hugging Face adds these to Logger; a graph need not repeat them

_LAYER_SETTINGS = ("eps", "momentum", "p", "dropout", "label_smoothing")
# Parts of torch that do nothing while Dynamo captures for canter. All but the first are merely slow: with what they
# import, they would take half of a small model's start.
_LEFT_OUT = (
    # A check for AOTAutograd, which cannot differentiate in a tensor that the code itself has marked.
    "_dynamo.output_graph.OutputGraph._check_requires_grad_intermediate_outputs",
    # Whether the backend is one of torch's own.
    "_dynamo.lookup_backend",
    "_dynamo.convert_frame._is_registered_backend",
    # For merging like parts of a graph, and for `torch.export`.
    "_dynamo.graph_region_tracker.InputPickler",
    "_dynamo.output_graph.OutputGraph.get_replayed_side_effect_source_refs",
    # For the log: the full names of functions, and which files to leave out of a stack.
    "_dynamo.symbolic_convert.get_funcname",
    "_dynamo.output_graph.uninteresting_files",
    "fx.experimental.symbolic_shapes.uninteresting_files",
)


def _idle(*args: Any, **kwargs: Any) -> tuple[()]:
    return ()


def _with_fixed_layer_settings(wrap_float: Callable[..., Any]) -> Callable[..., Any]:
    """No graph can take these floats of torch's own layers as inputs. As constants, their guards are far quicker."""

    def wrap(builder: Any, value: float) -> Any:
        source = builder.source
        is_a_setting = getattr(source, "member", None) in _LAYER_SETTINGS
        is_fixed = is_a_setting and source.guard_source.is_unspecialized_builtin_nn_module()
        with torch._dynamo.config.patch(specialize_float=is_fixed):
            return wrap_float(builder, value)

    return wrap


class _CrossEntropyLoss(nn.CrossEntropyLoss):
    """Dynamo has a stand-in for torch's class, which passes by the torch function modes that count labels."""


def _new_cross_entropy_loss(*settings: Any, **named: Any) -> nn.Module:
    return _CrossEntropyLoss(*settings, **named)


def _make_cross_entropy_loss(kind: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """In place of Dynamo's way to make an `nn.CrossEntropyLoss` in traced code."""
    make = torch._dynamo.variables.UserFunctionVariable(_new_cross_entropy_loss)  # type: ignore[arg-type]
    return make.call_function(translator, args, kwargs)


class Guarded:
    """Calls `fn` through Dynamo, which hands each new graph to `backend` and from then on checks its guards.

    Floats are inputs of the graph from the first call, so that no graph depends on what was captured before it.
    """

    def __init__(self, fn: Any, backend: Callable[..., Any], recurrent: dict[str, Any]) -> None:
        import torch._dynamo
        from torch.fx.experimental import _config as shapes

        # Dynamo keeps its graphs on the code object: a copy keeps them apart from other models'.
        own = types.FunctionType(fn.__code__.replace(), fn.__globals__, fn.__name__, None, fn.__closure__)
        # Dynamo would wrap the backend in a debugging aid, whose imports take a quarter of a small model's start.
        with patch.object(torch._dynamo.eval_frame, "get_compiler_fn", lambda backend: backend):
            self.call = torch.compile(own, backend=backend, fullgraph=True, dynamic=True)
        self.known = torch._dynamo.run(own)
        self.recurrent = recurrent
        weakref.finalize(self, torch._dynamo.reset_code, own.__code__).atexit = False
        self.settings: list[tuple[Any, dict[str, Any]]] = [
            (shapes, {"use_duck_shape": False}),
            (torch._dynamo.config, {
                "allow_rnn": True, "skip_nnmodule_hook_guards": False, "use_numpy_random_stream": True,
                "specialize_float": False, "recompile_limit": 64, "suppress_errors": False,
                "record_runtime_overhead": False, "use_lamba_guard_for_object_aliasing": False,
                "trace_autograd_ops": True, "use_graph_deduplication": False, "track_nodes_for_deduplication": False,
                "ignore_logging_functions": {getattr(logging.Logger, name, None) for name in _ADVICE} - {None},
            }),
        ]  # fmt: skip

    def __call__(self, *args: Any) -> Any:
        """`fn` must return None when it is not being traced: that is how a failed guard shows."""
        vars(torch._VF).update(self.recurrent)
        try:
            if (result := self.known(*args)) is not None:
                return result
            with ExitStack() as stack, tracing.quietly():
                for config, values in self.settings:
                    stack.enter_context(config.patch(values))
                for name in _LEFT_OUT:
                    stack.enter_context(patch(f"torch.{name}", _idle, create=True))
                builder = torch._dynamo.variables.builder.VariableBuilder
                wrap_float = _with_fixed_layer_settings(builder.wrap_symfloat)
                stack.enter_context(patch.object(builder, "wrap_symfloat", wrap_float))
                classes = torch._dynamo.variables.UserDefinedClassVariable
                stack.enter_context(patch.object(classes, "_call_cross_entropy_loss", _make_cross_entropy_loss))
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
            stack = next(iter(getattr(effects, "mutation_user_stacks", {}).get(changed, ())), ())
            raise CompileError(
                f"the model or loss keeps Python state (it changes a {changed.python_type_name()} as it runs)", stack
            )
    for read in objects_read():
        if isinstance(read, nn.TransformerEncoder) and read.use_nested_tensor and not read.layers[0].training:
            raise CompileError(
                "in eval mode, nn.TransformerEncoder may give padded places zeros, and a graph would not"
            )
    for node in module.graph.nodes:
        if node.op == "placeholder" and "RandomValueSource" in repr(node.meta["grapharg"].source):
            raise CompileError("the model or loss draws from Python's random module")
        if "checkpoint" in str(node.target) and node.op == "call_function":
            raise CompileError("the model recomputes activations to save memory, which one graph would undo")


def objects_read() -> list[Any]:
    """In a backend: the objects, lists and dicts that the traced code looked into."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return list(InstructionTranslator.current_tx().output.side_effects.keepalive)


def _put_back(variable: Any, effects: Any) -> bool:
    """Whether an object's attributes end as they began, as a context variable's do."""
    stores, owner = effects.store_attr_mutations.get(variable, {}), vars(variable).get("value")
    if not stores or isinstance(owner, (dict, list, set, deque)):
        return False
    return all(
        new.is_python_constant() and new.as_python_constant() is getattr(owner, name, ...)
        for name, new in stores.items()
    )


def is_float(placeholder: fx.Node) -> bool:
    """Whether this input is a Python float that Dynamo wrapped in a tensor."""
    return placeholder.meta["grapharg"].pass_arg_as_tensor


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def symbol(size: Any) -> str | None:
    return str(size.node._expr) if isinstance(size, torch.SymInt) else None


def is_recompile_limit(error: BaseException) -> bool:
    return "RecompileLimit" in type(error).__name__


def frames_being_read(error: BaseException) -> list[traceback.FrameSummary]:
    """If Dynamo raised this while it read Python code: where in that code it was."""
    return list(getattr(error, "real_stack", None) or ())


def refuse_hidden_hooks(modules: list[nn.Module], params: list[Tensor], accumulates: bool = True) -> None:
    """Raise on a kind of hook that Dynamo's guards do not cover. `accumulates`: the graph fills `.grad`."""
    if nn.modules.module._has_any_global_hook():
        raise CompileError("there is a global module hook")
    if any(p._backward_hooks or (accumulates and p._post_accumulate_grad_hooks) for p in params):
        raise CompileError("there is a hook on a parameter")
    if any(m._backward_hooks or m._backward_pre_hooks for m in modules):
        raise CompileError("there is a backward hook")


def plain_call(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """`module(*args, **kwargs)` with its hooks, but past whatever `intercepted` has put in."""
    return module._call_impl(*args, **kwargs)


@contextmanager
def intercepted(calls: list[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Send each module's calls to a function, the way that `Module.compile` does. One that has been compiled stays."""
    modules = [module for module, call in calls if vars(module).setdefault("_compiled_call_impl", call) is call]
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["_compiled_call_impl"]

"""Traces a function of tensors into a graph of ATen's operations, by running it on stand-ins."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from canter.core import nested
from canter.core.errors import CompileError
from canter.private import tracing


class Trace:
    """`fn` on tensors laid out like `examples`. `varying` names, for each, the dimensions whose size may change."""

    def __init__(
        self, fn: Callable[..., Any], examples: list[Tensor], varying: Sequence[Sequence[int]], native: bool
    ) -> None:
        """`native`: Inductor is to build it."""
        from torch._dispatch.python import enable_python_dispatcher
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental import symbolic_shapes as shapes
        from torch.fx.experimental.proxy_tensor import make_fx

        self.native, self.shapes = native, shapes.ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.shapes)
        self.varying = [(at, dim) for at, dims in enumerate(varying) for dim in dims]
        self.stand_ins = [self._stand_in(at, tensor) for at, tensor in enumerate(examples)]

        def flat(*tensors: Tensor) -> list[Tensor]:
            try:
                self.returned = fn(*tensors)
            except shapes.GuardOnDataDependentSymNode as error:
                raise CompileError("a size in the model or loss depends on the values in the batch") from error
            return nested.tensors(self.returned)

        # Only torch's Python kernels take sizes that vary. Without them, operations come apart as in eager code.
        dispatcher = enable_python_dispatcher() if native or self.varying else nullcontext()
        with self.compiling(), tracing.building_for(native), self.mode, dispatcher:
            self.graph = make_fx(flat, tracing_mode="real", _error_on_data_dependent_ops=True)(*self.stand_ins)
        nodes = self.graph.graph.nodes
        self.random = any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in nodes)
        values = [tensor for node in nodes for tensor in nested.tensors(node.meta.get("val"))]
        self.uses_host = any(tensor.is_cpu for tensor in values)  # a recording on a GPU would freeze such a value
        self.rounding = max((torch.finfo(t.dtype).eps for t in values if t.is_floating_point()), default=0.0)
        # Equal in two processes if they run the same code on the same sizes.
        about = self.graph.code, native, [t.shape for t in examples], torch.__version__, torch.get_num_threads()
        self.digest = hashlib.sha256(repr(about).encode()).hexdigest()[:16]
        self.guard: str | None = None
        self.fitting: dict[tuple[int, ...], bool] = {}

    def _stand_in(self, at: int, tensor: Tensor) -> Tensor:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental import symbolic_shapes as shapes

        kinds = [shapes.DimDynamic["DYNAMIC" if (at, d) in self.varying else "STATIC"] for d in range(tensor.dim())]
        context: Any = shapes.StatelessSymbolicContext(dynamic_sizes=kinds)
        storage, offset = tensor.untyped_storage(), tensor.storage_offset()
        alias = tensor.detach().new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())  # with no base
        source = ConstantSource(f"input{at}") if tensor.dim() else None  # with one, a scalar's value is a symbol
        return self.mode.from_tensor(alias, source=source, symbolic_context=context)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Inductor caches a graph only inside a tracing context that has a ShapeEnv."""
        with torch._guards.tracing(torch._guards.TracingContext(self.mode)), torch.no_grad():
            yield

    def settle(self) -> None:
        """Once it is built, nothing more is assumed of the sizes that vary."""
        sizes: Any = [self.stand_ins[at].shape[dim] for at, dim in self.varying]
        self.guard = self.shapes.produce_guards_expression(sizes) if sizes else None

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these sizes meet what tracing and building assumed of the varying ones."""
        if self.guard is None:
            return True
        sizes = tuple([tensors[at].shape[dim] for at, dim in self.varying])
        if sizes not in self.fitting:
            self.fitting[sizes] = self.shapes.evaluate_guards_expression(self.guard, sizes)
        return self.fitting[sizes]

    def unflatten(self, outputs: Sequence[Tensor]) -> Any:
        """What `fn` returned, with one call's tensors in it."""
        return nested.with_tensors(self.returned, outputs)

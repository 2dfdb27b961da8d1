"""Meets each call of the model's modules in an eager step, and runs it as a graph if it can be one.

A module that cannot is "left": it runs plainly from then on, and so the modules inside it are met in their turn. Which
modules are left and which sizes vary is saved with the plan. Both change only between steps, since activation
checkpointing calls a module twice in a step and must see it do the same.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from canter import step
from canter.backends.memory import order_in_memory
from canter.core import nested
from canter.core.batches import MicroBatch
from canter.core.errors import CompileError
from canter.core.tensors import copy_buffers, has_lazy_layers
from canter.execution import shapes
from canter.execution.eager import EagerModel
from canter.execution.fallback import Fallback, diagnose, is_known_limit, raise_the_plain_error
from canter.execution.graphs.capture import refuse_computed, refuse_hidden_tensors
from canter.execution.graphs.programs import Job
from canter.execution.graphs.step_graphs import StepGraphs, tier_of
from canter.execution.graphs.update import Numbers
from canter.execution.pieces import dry_run, halves
from canter.execution.pieces.autograd import IndexStrayed, PieceCall
from canter.execution.pieces.coverage import Coverage
from canter.private import dynamo, tracing
from canter.private.eager import plain_name
from canter.step import MicroBatchOutput, StepConfig, StepRequest

_BEYOND_PIECES = "its gradient is differentiated again, or taken for a batch of gradients"


def _call_module(arguments: tuple[Any, dict[str, Any]], module: nn.Module) -> Any:
    return dynamo.plain_call(module, *arguments)


def _is_worth_a_graph(module: nn.Module) -> bool:
    """One of torch's own layers is mostly one kernel already."""
    has_weights = next(module.parameters(), None) is not None
    is_a_layer = next(module.children(), None) is None and type(module).__module__.startswith("torch.")
    is_a_container = type(module).forward is nn.Module.forward
    return has_weights and not (is_a_layer or is_a_container) and not isinstance(module, torch.jit.ScriptModule)


class _Interceptor:
    def __init__(self, module: nn.Module, meet: Callable[..., Any]) -> None:
        self.module, self.meet = module, meet

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a module around this one is being captured
            return dynamo.plain_call(self.module, args, kwargs)
        return self.meet(self.module, args, kwargs)


class Pieces:
    def __init__(self, graphs: StepGraphs, fallback: Fallback) -> None:
        self.graphs, self.fallback, self.plan, self.config = graphs, fallback, graphs.plan, graphs.config
        self.model = graphs.phase.loss_fn.model
        self.interceptors: list[tuple[nn.Module, Callable[..., Any]]] = []
        self.floats: dict[str, Numbers] = defaultdict(partial(Numbers, self.config.device))
        self.is_inside = False  # of a module that runs plainly as a whole
        self.afterwards: list[Callable[[], Any]] = []  # changes to the plan, for when the step is over
        self.coverage = Coverage(self.model, fallback, lambda: self.memory)

    @property
    def memory(self) -> dict[str, Any]:
        return self.plan.memory_of(self.graphs.phase.name).setdefault(
            "pieces", {"left": [], "modules": {}, "met": [], "steps": 0}
        )

    def forward_and_backward(
        self, model: EagerModel, config: StepConfig, request: StepRequest, micro_batch: MicroBatch, is_last: bool
    ) -> MicroBatchOutput:
        """As `step.forward_and_backward`."""
        arguments = model, config, request, micro_batch, is_last
        if not self.interceptors and has_lazy_layers(self.model):
            return step.forward_and_backward(*arguments)
        if not self.interceptors:
            named = self.model.named_modules() if not (self.config.sharded or torch.is_anomaly_enabled()) else ()
            candidates = {plain_name(name): module for name, module in named if _is_worth_a_graph(module)}
            self.interceptors = [(each, _Interceptor(each, partial(self._meet, n))) for n, each in candidates.items()]
            self.coverage.start(candidates)
        put_back = copy_buffers(self.model.buffers() if self.coverage.is_open else ())
        self.afterwards = []
        try:
            self.coverage.raise_if_hopeless()
            with dynamo.intercepted(self.interceptors):
                output = step.forward_and_backward(*arguments)
            for change in self.afterwards:
                change()
            self.coverage.after_step()
        except CompileError as error:
            put_back()
            if not is_known_limit(error.__cause__):
                raise_the_plain_error(partial(model.rehearse, micro_batch))
            raise
        return output

    def _meet(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_inside or name in self.memory["left"] or tracing.is_mapped() or tracing.has_dual_numbers():
            return dynamo.plain_call(module, args, kwargs)
        if module.training and not torch.is_grad_enabled():
            # Such a call is often made again with gradients, from the same random state, and must then draw the same.
            self._leave_whole(name, module, "it is called without gradients, in training mode")
            return dynamo.plain_call(module, args, kwargs)
        try:
            with self.graphs.timed():
                piece = self._checked(name, module, (args, kwargs))
        except Exception as error:
            cause, blame = diagnose(error)
            if blame == "model":
                self.afterwards.append(partial(self._leave, name))
                self.coverage.note_refusal(name, cause)
                self.coverage.raise_if_hopeless()
                return dynamo.plain_call(module, args, kwargs)
            self.afterwards.append(partial(self._go_lower, self.plan.tier, error))
            piece = None
        self.coverage.note_piece(name)
        try:
            return self._plainly(module, args, kwargs) if piece is None else piece.run()
        except IndexStrayed:
            return self._plainly(module, args, kwargs)

    def _leave(self, *names: str) -> None:
        self.memory["left"] += [name for name in names if name not in self.memory["left"]]

    def _leave_whole(self, name: str, module: nn.Module, cause: str) -> None:
        self._leave(*(plain_name(each) for each, _ in module.named_modules(prefix=name)))
        self.coverage.note_refusal(name, cause)

    def _go_lower(self, tier: str, error: Exception) -> None:
        if self.plan.tier == tier:  # no other piece has failed before this one
            self.fallback.go_lower(error)

    def _plainly(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self.is_inside = True
        try:
            return dynamo.plain_call(module, args, kwargs)
        finally:
            self.is_inside = False

    def _checked(self, name: str, module: nn.Module, arguments: Any) -> PieceCall | None:
        """None if just this call should run plainly."""
        dynamo.refuse_hidden_hooks(list(module.modules()), list(module.parameters()), accumulates=False)
        given = nested.tensors(arguments)
        refuse_hidden_tensors(given, "an argument")
        memory = self.memory["modules"].setdefault(name, {})
        varying = self._varying(memory, given)
        if varying is None:
            return None
        inputs = {id(tensor): _as_input(tensor, dims) for tensor, dims in zip(given, varying)}
        fresh = [inputs[id(tensor)] for tensor in given]  # a module may ask whether two arguments are one
        match = self.graphs.shared.capture(_call_module, type(module).__qualname__, varying)(
            nested.with_tensors(arguments, fresh), module
        )
        refuse_hidden_tensors(match.returned, "its result")

        device, held = self.config.device.type, match.held
        refuse_computed(held)
        casts = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        autocast = partial(torch.autocast, device, *casts, cache_enabled=False)
        needs_grad = [tensor.requires_grad and torch.is_grad_enabled() for tensor in (*fresh, *held)]
        floats = self.floats[name].set(match.floats)
        about = f"{match.graph.digest} {match.constants} {needs_grad} {[list(tensor.shape) for tensor in held]}"
        job = Job(
            key=("piece", match.key, casts, *needs_grad),
            fn=partial(halves.trace, match, needs_grad, autocast),
            fresh=[tensor.detach() for tensor in fresh],
            kept={"held": held, "floats": floats},
            varying=varying,
            sizes=partial(shapes.first_met, memory, about, varying),
            build=halves.Halves,
            user=name,
        )
        with tracing.aside_from_autograd([]):
            call = self.graphs.programs.call(job, tier_of(self.plan))
        if call is None:
            return None
        leave = partial(self.afterwards.append, partial(self._leave_whole, name, module, _BEYOND_PIECES))
        piece = PieceCall(call, match, [*given, *held], autocast, leave)
        schedule = self.graphs.checks()
        if schedule.steps_until_due(call) <= 0:
            with self.graphs.progress.spending("check"):
                agrees = dry_run.agrees(piece, self.model, partial(self._plainly, module))
            if not agrees:
                return None
            schedule.note(call)
        return piece

    def _varying(self, memory: dict[str, Any], tensors: list[Tensor]) -> list[list[int]] | None:
        """The sizes first met have a graph of their own. None for others, until it is known that they vary."""
        sizes = [list(tensor.shape) for tensor in tensors]
        usual, dims = memory.setdefault("shapes", sizes), memory.get("varying", [[] for _ in sizes])
        if sizes == usual or list(map(len, sizes)) != list(map(len, usual)):
            return [[] for _ in sizes]
        differing = [{dim for dim, n in enumerate(size) if n != first[dim]} for size, first in zip(sizes, usual)]
        is_frequent = memory.get("odd", 0) >= max(2, self.graphs.progress.step * self.config.accumulate / 16)
        if is_frequent and all(new <= set(known) for new, known in zip(differing, dims)):
            return dims if shapes.can_be_symbolic(tensors, dims) else None
        self.afterwards.append(partial(_note_odd, memory, [tensor.to("meta") for tensor in tensors]))
        return None


def _as_input(tensor: Tensor, varying: list[int]) -> Tensor:
    """Off autograd's graph, and laid out so that few programs serve all calls."""
    detached = tensor.detach()
    detached = detached.contiguous() if varying or order_in_memory(tensor) is None else detached
    dynamo.mark_sizes(detached, varying)
    return detached.requires_grad_(tensor.requires_grad)


def _note_odd(memory: dict[str, Any], tensors: list[Tensor]) -> None:
    memory["odd"] = memory.get("odd", 0) + 1
    shapes.note(memory, tensors, first_dim=0)

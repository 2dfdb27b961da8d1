"""Builds any function of tensors once for each kind of input. It knows nothing of models or optimizers."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.backends.ahead import Ahead
from canter.backends.program import Program
from canter.core import nested, seeds
from canter.execution import shapes
from canter.execution.graphs.replay import Replay
from canter.private import tracing
from canter.private.fx import Trace


class LayoutMatters(Exception):
    """The model depends on its tensors' layout, so it must be traced without changing that."""


@dataclass(frozen=True)
class Tier:
    """How programs are to run."""

    native: bool
    spares_a_core: bool = False  # for the compiler
    native_is_next: bool = False  # so the compiler is to work on each program meanwhile


@dataclass
class Job:
    """What to build. `fresh` and `kept` are tensors in any nesting."""

    key: tuple[Any, ...]  # says what `fn` does
    fn: Callable[[Any, Any, bool], Any]  # of `fresh`, `kept`, and whether it may change layouts
    fresh: Any  # new at each call, as a batch is
    kept: Any  # staying where they are, as weights do
    varying: list[list[int]] | None = None  # for each fresh tensor, the dimensions whose size may change
    sizes: Callable[[list[Tensor]], list[list[int]]] | None = None  # given the fresh tensors, the sizes to build for
    replay: bool = False  # a GPU may run it as one CUDA graph
    build: Callable[[Trace, int], Program] = Program
    user: str = ""  # tells apart those that run one program, each on tensors of its own


@dataclass
class Binding:
    """A program, tied to the tensors that stay where they are."""

    program: Program
    run: Callable[..., Any]  # of the fresh tensors
    addresses: list[int]
    replay: Replay | None

    def on(self, fresh: list[Tensor]) -> "Call":
        return Call(self, fresh, partial(self.run, *fresh) if self.replay is None else self.replay.bind(fresh))


@dataclass
class Call:
    """A program, tied to all the tensors that it is to run on."""

    binding: Binding
    fresh: list[Tensor]
    run: Callable[[], Any]

    @property
    def program(self) -> Program:
        return self.binding.program

    @property
    def trace(self) -> Trace:
        return self.program.trace

    def dry_run(self) -> Any:
        """Scratch memory is spoilt around it, so a graph that reads that too early or keeps it too long is found."""
        self.program.spoil_scratch()
        with torch.no_grad():
            outputs = self.binding.run(*self.fresh)
        self.program.spoil_scratch()
        return outputs


class Programs:
    def __init__(self, built: dict[Hashable, Program], device: torch.device, announce: Callable[[], None]) -> None:
        """`built` may be shared with other trainers, and holds none of their tensors."""
        self.built, self.device, self.announce = built, device, announce
        self.bindings: dict[Hashable, Binding] = {}
        self.ahead: dict[Hashable, Ahead] = {}  # by the program that each is building

    def call(self, job: Job, tier: Tier) -> Call | None:
        """None if the program does not hold for sizes such as these."""
        fresh, kept = nested.tensors(job.fresh), nested.tensors(job.kept)
        varying = job.varying or [[] for _ in fresh]
        kinds = [(t.dtype, shapes.fixed(t, dims), None if dims else t.stride()) for t, dims in zip(fresh, varying)]
        key, addresses = (*job.key, *kinds), [tensor.data_ptr() for tensor in kept]
        binding = self.bindings.get((tier, job.user, key))
        if binding is None or binding.addresses != addresses:
            program = self._program(key, job, tier, fresh, kept, varying)
            run = program.bind(*kept)
            if tier.spares_a_core and torch.get_num_threads() > 1:
                run = partial(_with_a_thread_less, run)
            replay = Replay(run) if job.replay and self.device.type == "cuda" and not program.trace.uses_host else None
            binding = self.bindings[tier, job.user, key] = Binding(program, run, addresses, replay)
        if not binding.program.trace.fits([*kept, *fresh]):
            return None
        return binding.on(fresh)

    def close(self) -> None:
        for child in self.ahead.values():
            child.stop()

    def _program(
        self, key: Any, job: Job, tier: Tier, fresh: list[Tensor], kept: list[Tensor], varying: list[list[int]]
    ) -> Program:
        sizes = [list(tensor.shape) for tensor in fresh] if job.sizes is None else job.sizes(fresh)
        examples = [*kept, *(t.new_empty(size) if dims else t for t, size, dims in zip(fresh, sizes, varying))]
        first_with_memory: dict[int, int] = {}
        sharing = [first_with_memory.setdefault(tracing.memory(t), at) for at, t in enumerate(examples)]
        key = key, *sharing, *((t.dtype, t.device, t.shape, t.stride()) for t in examples)
        build = partial(self._build, job, examples, [[] for _ in kept] + varying, len(kept))
        if (tier.native, key) not in self.built:
            self.announce()
            for child in self.ahead.values() if tier.native else ():
                child.wait()
            self.built[tier.native, key] = build(tier.native)
        if tier.native_is_next and (True, key) not in self.built and key not in self.ahead:
            self.ahead[key] = Ahead(partial(build, True))
        return self.built[tier.native, key]

    def _build(self, job: Job, examples: list[Tensor], varying: list[list[int]], kept: int, native: bool) -> Program:
        def of_flat_tensors(changes_layouts: bool, *tensors: Tensor) -> Any:
            kept, fresh = nested.with_tensors((job.kept, job.fresh), tensors)
            return job.fn(fresh, kept, changes_layouts)

        with tracing.quietly(), seeds.borrowed(self.device), torch.autocast(self.device.type, enabled=False):
            try:
                trace = Trace(partial(of_flat_tensors, True), examples, varying, native)
            except LayoutMatters:
                trace = None
            return job.build(trace or Trace(partial(of_flat_tensors, False), examples, varying, native), kept)


def _with_a_thread_less(run: Callable[..., Any], *fresh: Tensor) -> Any:
    """Threads that wait for each other are many times slower if one of them must share its core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads - 1)
    try:
        return run(*fresh)
    finally:
        torch.set_num_threads(threads)

"""Builds any function of tensors once for each kind of input. It knows nothing of models or optimizers."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from canter.core import nested, seeds
from canter.execution.graphs import shapes
from canter.execution.graphs.replay import Replay
from canter.private import tracing
from canter.private.inductor import Program


@dataclass
class Call:
    """A program, tied to the tensors that it is to run on."""

    program: Program
    run: Callable[[], Any]
    inputs: list[Tensor]


@dataclass(frozen=True)
class Inputs:
    """Each is tensors in any nesting."""

    fresh: Any  # new at each call, as a batch is
    kept: Any  # staying where they are, as weights do
    varying: list[list[int]] | None = None  # for each fresh tensor, the dimensions whose size may change


class ProgramCache:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.built: dict[Hashable, tuple[Program, Replay]] = {}

    def bind(
        self,
        key: tuple[Any, ...],
        fn: Callable[[Any, Any], Any],
        inputs: Inputs,
        before_building: Callable[[list[Tensor]], list[Tensor]],
        replay: bool = False,
    ) -> Call | None:
        """`fn(inputs.fresh, inputs.kept)` as a call. None if the program does not hold for sizes such as these.

        `key` says what `fn` does. `before_building` is given the fresh tensors, and returns those to build for.
        With `replay`, a GPU runs the call as one CUDA graph.
        """
        fresh, kept = nested.tensors(inputs.fresh), nested.tensors(inputs.kept)
        varying = inputs.varying or [[] for _ in fresh]
        key += tuple((t.dtype, shapes.fixed(t, dims), None if dims else t.stride()) for t, dims in zip(fresh, varying))
        key += tuple([(t.dtype, t.shape, t.stride()) for t in kept])
        if key not in self.built:
            program = self._build(fn, inputs, [*before_building(fresh), *kept], varying)
            self.built[key] = program, Replay(program.run)
        program, replayer = self.built[key]
        if not program.fits(fresh):
            return None
        if replay and self.device.type == "cuda":
            return Call(program, replayer.bind(fresh, kept), [*fresh, *kept])
        return Call(program, partial(program.run, *fresh, *kept), [*fresh, *kept])

    def _build(self, fn: Any, inputs: Inputs, examples: list[Tensor], varying: list[list[int]]) -> Program:
        def of_flat_tensors(*tensors: Tensor) -> Any:
            return fn(*nested.with_tensors((inputs.fresh, inputs.kept), tensors))

        with tracing.quietly(), seeds.borrowed(self.device):
            return Program(of_flat_tensors, examples, varying)

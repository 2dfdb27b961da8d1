"""Small programs of their own, for the body of a loop that a graph could only unroll."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from canter.backends.program import Program
from canter.private import inductor
from canter.private.fx import Trace


def built(body: Callable[..., None], settings: tuple[Any, ...], native: bool, *like: Tensor) -> Callable[..., Any]:
    """`body(*settings, *tensors)` as a function of tensors laid out like these, into which it writes its results."""
    kinds = tuple([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in like])
    return _built(body, settings, native, kinds, threading.get_ident(), torch.get_num_threads(), inductor.compile_graph)


@lru_cache(maxsize=64)
def _built(body: Any, settings: tuple[Any, ...], native: bool, kinds: Any, *key: Any) -> Callable[..., Any]:
    """A program keeps its temporaries, so threads do not share one."""
    examples = [torch.empty_strided(shape, strides, dtype=dtype, device="cpu") for shape, strides, dtype in kinds]

    def build() -> Program:
        return Program(Trace(partial(body, *settings), examples, (), native), kept=0, body=True)

    with ThreadPoolExecutor(1) as pool:  # a new thread is free of the modes that the running operation is under
        return pool.submit(build).result().bind()

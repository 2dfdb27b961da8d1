"""Which of a graph's tensors share memory, how long each piece lives, and where the small ones are put."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from canter.core import nested
from canter.private import operators, tracing

_ROOM = 1 << 24  # bytes that a listing may hold between calls. No tensor takes over a quarter of them


@dataclass(eq=False)
class Block:
    """The memory that a tensor shares with its views."""

    maker: fx.Node
    last_use: fx.Node
    written: bool = False  # in place, after it was made
    escapes: bool = False  # the caller gets it
    buffer: Tensor | None = None  # its place in the scratch memory, as bytes


def value_of(node: Any) -> Any:
    """The stand-in for a node's result."""
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def has_fixed_size(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and all(type(n) is int for n in (*tensor.shape, *tensor.stride()))


def order_in_memory(tensor: Tensor) -> list[int] | None:
    """Its dimensions from the outermost in. None if its elements overlap or leave gaps."""
    if tensor.layout != torch.strided or any(map(tracing.depends_on_data, (*tensor.shape, *tensor.stride()))):
        return None
    sizes, strides = ([tracing.size_hint(n) for n in each] for each in (tensor.shape, tensor.stride()))
    order, expected = sorted(range(tensor.dim()), key=lambda dim: -strides[dim]), 1
    for dim in reversed(order):
        if sizes[dim] != 1 and strides[dim] != expected:
            return None
        expected *= sizes[dim]
    longer = [dim for dim in order if sizes[dim] != 1]  # where the others lie makes no difference
    return sorted(order) if longer == sorted(longer) else order


def lie_alike(one: Tensor, other: Tensor) -> bool:
    """Sizes that vary are compared as formulas, which assumes nothing of them."""
    return (one.dtype, one.device, str(one.shape), str(one.stride())) == (
        other.dtype, other.device, str(other.shape), str(other.stride())
    )  # fmt: skip


class Memory:
    def __init__(self, graph: fx.Graph) -> None:
        self.blocks: dict[fx.Node, list[Block]] = {}  # one for each tensor of a node's result
        self.scratch: list[Tensor] = []
        self.free: dict[int, list[Tensor]] = defaultdict(list)  # by size, the buffer that was used last at the end
        self.room = _ROOM
        by_storage: dict[int, Block] = {}
        for node in graph.nodes:
            for block in self.read_by(node):
                block.last_use, block.escapes = node, block.escapes or node.op == "output"
            for argument in operators.written_by(node):
                for block in self.blocks[argument]:
                    block.written = True
            tensors = [] if node.op == "output" else nested.tensors(value_of(node))
            self.blocks[node] = [by_storage.setdefault(_storage(t), Block(node, node)) for t in tensors]

    def read_by(self, node: fx.Node) -> list[Block]:
        return [block for argument in node.all_input_nodes for block in self.blocks[argument]]

    def is_view(self, node: fx.Node) -> bool:
        """Whether its result is only another way to look at earlier tensors."""
        blocks = self.blocks[node]
        return bool(blocks) and all(block.maker is not node for block in blocks) and not operators.written_by(node)

    def reserve(self, size: int) -> bool:
        """Whether a tensor of this many bytes can be held between calls. If so, it is counted."""
        fits = size <= min(self.room, _ROOM // 4)
        self.room -= size * fits
        return fits

    def place(self, node: fx.Node) -> Tensor | None:
        """A tensor in the scratch memory for this node's result, if it may have one."""
        like, (block,) = value_of(node), self.blocks[node]
        if block.escapes or not (like.is_cpu and has_fixed_size(like) and like.numel()):
            return None
        size = -(-like.numel() * like.element_size() // 64) * 64
        if not self.free[size] and self.reserve(size):
            self.scratch.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
            self.free[size].append(self.scratch[-1])
        if not self.free[size]:
            return None
        block.buffer = self.free[size].pop()
        return block.buffer.view(like.dtype).as_strided(like.shape, like.stride())

    def spent_operand(self, node: fx.Node) -> fx.Node | None:
        """An operand that nothing needs after this pointwise call, and whose memory can take the result."""
        like, (result,), read = value_of(node), self.blocks[node], self.read_by(node)
        for operand in node.all_input_nodes:
            if not isinstance(value := value_of(operand), Tensor):
                continue
            (block,) = self.blocks[operand]
            is_own = block.maker.op == "call_function" and block.last_use is node and read.count(block) == 1
            may_leave = not result.escapes or block.maker is operand  # a view would keep more memory alive
            if is_own and may_leave and lie_alike(value, like):
                return operand
        return None

    def hand_over(self, operand: fx.Node, node: fx.Node) -> None:
        """The node's result has been written over the operand."""
        (old,), (new,) = self.blocks[operand], self.blocks[node]
        new.buffer, old.buffer = old.buffer, None

    def release_after(self, node: fx.Node) -> None:
        for block in [*self.read_by(node), *self.blocks[node]]:
            if block.last_use is node and block.buffer is not None:
                self.free[len(block.buffer)].append(block.buffer)
                block.buffer = None


def _storage(tensor: Tensor) -> int:
    return tracing.memory(tensor) if tensor.layout == torch.strided else id(tensor)

"""Tidies a graph before it is written out as a listing."""

import operator

import torch
from torch import fx

from canter.core import nested
from canter.private import operators

aten = torch.ops.aten
_IDLE = (aten.detach.default, aten.alias.default, aten.detach_.default)  # without autograd
_VIEWS_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_")
# Each is the other's own kernel, but only the other can write into a given tensor.
_SAME_KERNEL = {
    "aten::relu": (aten.clamp_min.default, 0),
    "aten::mul.Scalar": (aten.mul.Tensor,),
    "aten::div.Scalar": (aten.div.Tensor,),
    "aten::div_.Scalar": (aten.div_.Tensor,),
    "aten::_unsafe_view": (aten.view.default,),
}


def can_be_listed(graph: fx.Graph) -> bool:
    """A listing must know every tensor's memory. Other graphs run as they are."""
    for node in graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem or node.target in _IDLE:
            continue
        if not operators.is_operation(node.target) and nested.tensors(node.meta.get("val")):
            return False  # such as `torch.cond`
        moves_a_tensor = torch.Tag.inplace_view in getattr(node.target, "tags", ())
        if moves_a_tensor and (operators.name(node.target) not in _VIEWS_IN_PLACE or node.args[0].op == "placeholder"):
            return False  # as `weight.data = ...` does
    return True


def simplify(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _IDLE or _is_a_scalar_as_it_was(node):
            node.replace_all_uses_with(node.args[0])
        elif operators.is_operation(node.target) and node.target.name() in _SAME_KERNEL:
            node.target, *more = _SAME_KERNEL[node.target.name()]
            node.args = (*node.args, *more)
        elif (name := operators.name(node.target)) in _VIEWS_IN_PLACE:  # later calls all name this node
            node.target = getattr(
                getattr(aten, name.removesuffix("_")), node.target.name().partition(".")[2] or "default"
            )
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not _has_an_effect(node):
            graph.erase_node(node)


def _is_a_scalar_as_it_was(node: fx.Node) -> bool:
    return node.target is aten.view.default and node.args[1] == [] and not node.all_input_nodes[0].meta["val"].dim()


def _has_an_effect(node: fx.Node) -> bool:
    """An operation that returns nothing is there for what it checks or writes."""
    if node.target in _IDLE or not operators.is_operation(node.target):
        return False
    draws = torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]
    return draws or bool(operators.written_by(node)) or node.meta.get("val") is None

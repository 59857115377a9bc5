"""Leaves out of a backward pass the work for results that the loss does not use.

AOTAutograd gives such a result a gradient of zeros. Eager does not visit its ops at all. So zeros
cost time, make NaN of an infinite slope, and give a gradient to weights that in eager get none.
"""

import copy
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.fx.metadata import traced_value
from torch_mlc.frontend.fx.origins import op_name
from torch_mlc.frontend.fx.traced_ops import inherit
from torch_mlc.runtime.library import flatten
from torch_mlc.torch_private.dynamo import compiled_autograd
from torch_mlc.torch_private.tracing import (
    current_autograd_node,
    is_compiled_backward,
    next_sequence_number,
    sequence_number,
)

aten = torch.ops.aten

_SUMS = ("add", "sub", "rsub")
_MOVE_ZERO = ("exp", "cos", "cosh", "sigmoid", "log", "reciprocal", "rsqrt")


def passing_none(run: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """`run`, whose backward graph gets None for a result that has no gradient."""

    def hooked(*arguments: Any) -> Sequence[Any]:
        first = next_sequence_number()
        results = run(*arguments)
        last = next_sequence_number()
        if (node := _own_node([*arguments, *results], first, last)) is not None:
            node.register_prehook(_leave_none)
        return results

    return hooked


def _leave_none(gradients: Sequence[Any]) -> None:
    """Compiled autograd runs the whole backward graph by itself, and needs the zeros."""
    if not (torch.compiler.is_dynamo_compiling() or compiled_autograd.in_compiled_autograd_region):
        node: Any = current_autograd_node()
        node.set_materialize_grads(False)


def likely_absent(backward: fx.Graph) -> frozenset[int]:
    """If some results are scalars, those are taken to be the loss."""
    nodes, positions = backward.find_nodes(op="placeholder"), gradient_positions(backward)
    others = frozenset(n for n in positions if getattr(traced_value(nodes[n]), "ndim", 0))
    return others if len(others) < len(positions) else frozenset()


def gradient_positions(backward: fx.Graph) -> list[int]:
    arguments = enumerate(backward.find_nodes(op="placeholder"))
    return [n for n, node in arguments if _is_tangent(node) and traced_value(node) is not None]


def _is_tangent(node: fx.Node) -> bool:
    return node.name.startswith("tangents")


def _own_node(values: Sequence[Any], first: int, last: int) -> Any:
    """It has a sequence number in the range. Views and copies may lie between it and a result."""
    pending = list(values)
    while pending:
        item = pending.pop()
        node: Any = item.grad_fn if isinstance(item, torch.Tensor) else item
        if hasattr(node, "next_functions") and first <= sequence_number(node) < last:
            if is_compiled_backward(node):
                return node
            pending += [following for following, _ in node.next_functions]
    return None


def without_gradients(backward: fx.GraphModule, absent: Collection[int]) -> fx.GraphModule:
    """A gradient is linear in those before it, so what follows from absent ones alone is absent."""
    module = fx.GraphModule(backward, copy.deepcopy(backward.graph))
    graph, arguments = module.graph, module.graph.find_nodes(op="placeholder")
    gradients = {node for node in arguments if _is_tangent(node)}
    missing = {arguments[position] for position in absent}
    zeros: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        incoming = gradients.intersection(node.all_input_nodes)
        lacking = [operand for operand in node.all_input_nodes if operand in missing]
        if node.op == "output":
            node.args = fx.node.map_arg(node.args, lambda n: None if n in missing else n)
        elif lacking and node.target is aten.zeros_like.default:  # Such as `floor`'s gradient.
            missing.add(node)
            gradients.add(node)
        elif lacking and incoming <= missing and _keeps_zeros(node, missing):
            missing.add(node)
        else:
            for operand in lacking:
                if operand not in zeros:
                    zeros[operand] = _zeros(operand, node)
                node.replace_input_with(operand, zeros[operand])
        if incoming and not _reads_only_sizes(node):
            gradients.add(node)
    graph.eliminate_dead_code()
    for position in absent:
        arguments[position].meta["val"] = None
    module.recompile()
    return module


def _reads_only_sizes(node: fx.Node) -> bool:
    name = op_name(node).removeprefix("aten.")
    return name.startswith(("new_", "sym_")) or name.endswith("_like")


def _keeps_zeros(node: Any, missing: Collection[fx.Node]) -> bool:
    """An `autograd.Function` whose other results are used gets zeros, and may do anything."""
    if node.target is operator.getitem:
        return True
    values = [value for value in flatten(traced_value(node)) if value is not None]
    is_float = all(
        isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
        for value in values
    )
    if node.is_impure() or _reads_only_sizes(node) or not is_float:
        return False
    name = op_name(node).removeprefix("aten.")
    if name in _SUMS:
        return all(_is_zero(term, missing) for term in node.args[:2])
    return name not in _MOVE_ZERO


def _is_zero(term: Any, missing: Collection[fx.Node]) -> bool:
    return isinstance(term, fx.Node) and (term in missing or "zeros" in op_name(term))


def _zeros(node: fx.Node, user: fx.Node) -> fx.Node:
    """It keeps the strides that were traced, on which later views rely."""
    value = traced_value(node)
    with node.graph.inserting_before(user):
        sizes = [_size(node.graph, size) for size in value.shape]
        place = {"dtype": value.dtype, "device": value.device}
        made = node.graph.call_function(aten.zeros.default, (sizes,), place)
    inherit(made, user)
    made.meta["val"] = value
    return made


def _size(graph: fx.Graph, size: Any) -> int | fx.Node:
    """A backward graph takes each symbol of its tensors' sizes as an argument."""
    if isinstance(size, int):
        return size
    arguments, expr = graph.find_nodes(op="placeholder"), size.node.expr
    given = {v.node.expr: n for n in arguments if isinstance(v := traced_value(n), torch.SymInt)}
    symbols = [symbol for symbol in given if expr.has(symbol)]

    def evaluate(*values: int) -> int:
        return int(expr.subs(dict(zip(symbols, values, strict=True))))

    made = graph.call_function(evaluate, tuple(given[symbol] for symbol in symbols))
    made.meta["val"] = size
    return made

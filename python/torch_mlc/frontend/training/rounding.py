"""Keeps what the backward pass computes again in step with what the forward pass saved.

Computed again in another kernel, a value may be rounded in other places. Then none of its elements
equals the maximum that the forward pass saved, and the gradient is lost or NaN.
Logits no longer fit their saved statistics, and the power magnifies the difference.
"""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from torch_mlc.frontend.decompositions import is_pointwise
from torch_mlc.frontend.fx.dtypes import FLOATS_16
from torch_mlc.frontend.fx.library_ops import viewed_node
from torch_mlc.frontend.fx.traced_ops import ALWAYS_ROUNDED, calls
from torch_mlc.frontend.training.min_cut import is_cheap
from torch_mlc.frontend.training.ops import SOFTMAX_STATISTICS
from torch_mlc.runtime.library import flatten
from torch_mlc.torch_private.tracing import must_recompute

aten = torch.ops.aten

_COMPARISONS = [op.Tensor for op in (aten.eq, aten.ne, aten.ge, aten.gt, aten.le, aten.lt)]


def save_compared_values(graph: fx.Graph, forward: set[fx.Node]) -> None:
    """Of a comparison in the forward pass, the mask. Of one in the backward pass, the operand in
    which it looks for an op's result."""
    for comparison in calls(graph, *_COMPARISONS):
        compared = set(filter(_is_computed_float, _forward_sources(comparison, forward)))
        # A checkpointed result is computed again too, from the same operand.
        for result in (n for n in compared if not is_pointwise(n.target) and not must_recompute(n)):
            operands = compared & set(map(viewed_node, result.all_input_nodes))
            for node in [comparison] if comparison in forward else operands:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def round_logits_alike(graph: fx.Graph) -> None:
    """The half-precision ops from which they may be computed again round as eager's do."""
    pending = [node.all_input_nodes[0] for node in calls(graph, SOFTMAX_STATISTICS)]
    seen = set(pending)
    for node in (node for node in pending if is_cheap(node)):
        if is_pointwise(node.target) and getattr(node.meta["val"], "dtype", None) in FLOATS_16:
            node.meta[ALWAYS_ROUNDED] = True
        pending += [operand for operand in node.all_input_nodes if operand not in seen]
        seen.update(node.all_input_nodes)


def _forward_sources(node: fx.Node, forward: set[fx.Node]) -> set[fx.Node]:
    """The nearest values of the forward pass from which it is computed."""
    pending, seen = [node], set[fx.Node]()
    for each in pending:
        operands = set(map(viewed_node, each.all_input_nodes)) - seen
        pending += operands - forward
        seen |= operands
    return seen & forward


def _is_computed_float(node: fx.Node) -> bool:
    values = flatten([node.meta.get("val")])
    return node.op == "call_function" and any(
        isinstance(value, torch.Tensor) and value.is_floating_point() for value in values
    )

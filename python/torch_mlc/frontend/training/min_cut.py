"""Chooses which values of the forward pass are saved, and which the backward pass computes again.

Pointwise work is taken to be free where it joins a kernel that runs anyway. What is left to pay is
the memory traffic of the saved values, and a minimum cut between the passes makes that least.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import networkx  # type: ignore[import-untyped]
import torch
from torch import fx

from torch_mlc.frontend.decompositions import has_decomposition, is_pointwise
from torch_mlc.frontend.fx.library_ops import is_repeatable, is_view, viewed_node
from torch_mlc.frontend.fx.matmul_ops import is_matmul
from torch_mlc.frontend.fx.metadata import SYMBOLIC, hinted_elements, is_plain_tensor
from torch_mlc.frontend.fx.origins import op_name
from torch_mlc.frontend.fx.random_ops import DRAWS
from torch_mlc.frontend.fx.traced_ops import calls
from torch_mlc.frontend.training.statistics import is_normalized_factor
from torch_mlc.runtime.library import flatten
from torch_mlc.torch_private.ops import REBINDINGS
from torch_mlc.torch_private.tracing import must_recompute

aten = torch.ops.aten

# Besides views and pointwise ops, these cost next to nothing inside a kernel.
_CHEAP = {
    f"aten.{name}"
    for name in (
        *("_to_copy", "clone", "cat", "stack", "constant_pad_nd", "flip", "repeat", "roll", "glu"),
        *("where", "masked_fill", "tril", "triu", "arange", "eye", "scalar_tensor", "fill"),
        *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"),
        *("full", "full_like", "new_full", "lift_fresh_copy"),
    )
}
_NEVER = 1 << 60
_SOURCE, _SINK = "forward", "backward"


def recomputed_nodes(graph: fx.Graph, forward: set[fx.Node]) -> set[fx.Node]:
    """The nodes that are best computed in the backward pass, out of those that could be in either.
    `forward` has what the forward pass needs for itself."""
    nodes = [node for node in graph.nodes if node.op != "output" and not _is_number(node)]
    backward = _descendants(nodes, [n for n in nodes if n.op == "placeholder" and n not in forward])
    backward.update(node for node in nodes if _is_checkpointed(node))
    backward.update(node for node in nodes if node not in forward and not is_cheap(node))
    crossing = _reach_across_kernels(nodes)
    movable = {
        node
        for node in nodes
        if node not in backward
        and is_cheap(node)
        and (
            _views(node)
            or node not in forward
            or is_normalized_factor(node)
            or not (node in crossing or _is_needed_in_memory(node, forward))
        )
    }
    mutated = mutated_arguments(graph) | _state_unread_by_eager(graph, forward)

    # A node is an edge, which the cut crosses if the node is saved. The others have no limit.
    flows = networkx.DiGraph()
    flows.add_nodes_from((_SOURCE, _SINK))
    needed = [n for node in nodes if node in backward for n in node.all_input_nodes]
    needed += (node for node in graph.output_node().all_input_nodes if node not in forward)
    pending = list(dict.fromkeys(n for n in needed if n not in backward and not _is_number(n)))
    flows.add_edges_from(((node, "out"), _SINK) for node in pending)
    seen = set(pending)
    for node in pending:
        cost = _NEVER if node in mutated else _cost_of_saving(node, node in forward)
        flows.add_edge((node, "in"), (node, "out"), **({"capacity": cost} if cost else {}))
        if node not in movable:
            flows.add_edge(_SOURCE, (node, "in"))
            continue
        for operand in _tensor_inputs(node):
            flows.add_edge((operand, "out"), (node, "in"))
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)
    flows.remove_nodes_from([(node, "in") for node in backward])
    # Of equal cuts this gives the latest, which leaves the least to compute again.
    _, (_, later) = networkx.minimum_cut(
        flows, _SOURCE, _SINK, flow_func=networkx.algorithms.flow.boykov_kolmogorov
    )
    return {node for node in movable if (node, "in") in later}


def mutated_arguments(graph: fx.Graph) -> set[fx.Node]:
    """Written by the graph, or after it by AOTAutograd. An argument that is cloned counts too,
    since that is how a caller keeps a value which it is going to change."""
    copies = calls(graph, aten.copy_.default, *REBINDINGS)
    copies += (node for node in calls(graph, aten.clone.default) if not node.kwargs)
    found = {viewed_node(node.all_input_nodes[0]) for node in copies}
    outputs = graph.output_node().meta.get("desc", ())
    written = [output.mutated_input for output in outputs if hasattr(output, "mutated_input")]
    arguments = graph.find_nodes(op="placeholder")
    return {node for node in arguments if node in found or node.meta.get("desc") in written}


def _state_unread_by_eager(graph: fx.Graph, forward: set[fx.Node]) -> set[fx.Node]:
    """The arguments without a gradient that eager's backward pass does not read. A buffer is often
    updated between the passes through `.data`, of which autograd learns nothing."""
    output = graph.output_node()
    if "desc" not in output.meta:  # That of a nested region, whose arguments are intermediates.
        return set()
    outputs = zip(output.meta["desc"], flatten(output.args[0]), strict=True)
    trained = [desc.grad_of for desc, node in outputs if node and hasattr(desc, "grad_of")]
    return {
        node
        for node in graph.find_nodes(op="placeholder")
        if node in forward
        and node.meta.get("desc") not in trained
        and not _is_number(node)
        and all(reader in forward and not _is_checkpointed(reader) for reader in _readers(node))
    }


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [operand for operand in node.all_input_nodes if not _is_number(operand)]


def _descendants(nodes: Iterable[fx.Node], roots: Sequence[fx.Node]) -> set[fx.Node]:
    found = set(roots)
    found.update(node for node in nodes if not found.isdisjoint(node.all_input_nodes))
    return found


def _whole(node: fx.Node) -> Any:
    """The op that computes the node, which for one of several results is its operand."""
    return node.args[0] if node.target is operator.getitem else node


def _is_checkpointed(node: fx.Node) -> bool:
    return must_recompute(node) or must_recompute(_whole(node))


def _views(node: fx.Node) -> bool:
    return is_view(_whole(node))


def _is_fused(node: fx.Node) -> bool:
    """Whether its operands can be computed inside its kernel."""
    is_product = is_matmul(node) or node.target is aten._grouped_mm.default
    return has_decomposition(_whole(node).target) and not is_product


def is_cheap(node: fx.Node) -> bool:
    op = _whole(node)
    if "recompute" in op.meta or not _is_fused(op):
        return False
    if op.target in DRAWS or not is_repeatable(op):
        return op.target in DRAWS
    values = flatten([each.meta.get("val") for each in (op, *_tensor_inputs(op))])
    return all(map(is_plain_tensor, values)) and (
        is_view(op)
        or is_pointwise(op.target)
        or torch.Tag.pointwise in op.target.tags
        or op_name(op) in _CHEAP
    )


def _readers(node: fx.Node) -> list[fx.Node]:
    """Its users, and those of its views."""
    users = [user for user in node.users if not _is_number(user)]
    return [reader for user in users for reader in (_readers(user) if _views(user) else [user])]


def _is_needed_in_memory(node: fx.Node, forward: set[fx.Node]) -> bool:
    """In the backward pass. Computing it again would then take a pass over memory."""
    return any(
        not _is_fused(reader) and reader.op != "output"
        for reader in _readers(node)
        if reader not in forward or _is_checkpointed(reader)
    )


def _reach_across_kernels(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """The nodes that join a large value with one from before a matmul or a library call, as a
    residual connection does. Computing each again would mean going back through all the layers."""
    depths: dict[fx.Node, int] = {}
    found = set()
    for node in nodes:
        operands = _tensor_inputs(node)
        depth = max((depths[operand] for operand in operands), default=0)
        depths[node] = depth + (node.op == "call_function" and not _is_fused(node))
        earlier = (viewed_node(operand) for operand in operands if depths[operand] < depth)
        if any(hinted_elements(operand) >= hinted_elements(node) for operand in earlier):
            found.add(node)
    return found


def _cost_of_saving(node: fx.Node, is_forward: bool) -> int | None:
    """The bytes to read, and to write unless it is in memory anyway. None if it cannot be saved."""
    value = node.meta.get("val")
    if _views(node) and is_cheap(node):
        return None
    if not isinstance(value, torch.Tensor):
        return _NEVER
    is_stored = node.op != "call_function" or any(
        not _is_fused(reader) and reader.op != "output" for reader in _readers(node)
    )
    cost = hinted_elements(node) * value.itemsize * (1 if is_stored else 2) + 1
    # Neither a mere copy nor the backward pass's own work is saved for a slight gain.
    return cost + cost // 8 + 1 if node.target is aten.clone.default or not is_forward else cost

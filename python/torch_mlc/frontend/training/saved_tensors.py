"""The saved tensors that only the two passes ever see, and whose memory is thus ours to arrange."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_mlc.frontend.decompositions.registry import has_decomposition
from torch_mlc.frontend.fx.library_ops import is_view, viewed_node
from torch_mlc.frontend.fx.metadata import graph_device, is_plain_tensor, traced_value
from torch_mlc.torch_private.tensors import is_non_overlapping_and_dense_or_false

Views = Mapping[fx.Node, fx.Node]
"""A tensor's saved views, each with its placeholder in the backward pass."""


def private_tensors(
    forward: fx.GraphModule, backward: fx.GraphModule, results: int
) -> dict[fx.Node, Views]:
    """The outputs of `forward` that follow its first `results` are the saved ones."""
    outputs: Any = forward.graph.output_node().args[0]
    taken = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    returned = {_base(node) for node in outputs[:results] if isinstance(node, fx.Node)}
    views = defaultdict[fx.Node, dict[fx.Node, fx.Node]](dict)
    for node in (node for node in outputs[results:] if node.name in taken):
        views[_base(node)][node] = taken[node.name]
    device = graph_device(forward.graph)
    return {
        base: views[base]
        for base in sorted(views.keys() - returned)
        if _is_private(base, views[base], device)
    }


def _base(node: Any) -> fx.Node:
    """Unlike `viewed_node`, this stops at one of an op's several results."""
    return _base(node.args[0]) if is_view(node) else node


def _is_private(base: fx.Node, saved: Views, device: torch.device) -> bool:
    """An argument stays itself, so that autograd sees a later write to it. So does what PyTorch or
    the user's own op makes or reads."""
    return (
        has_decomposition(viewed_node(base).target)
        and not (base.target is operator.getitem and is_view(base.all_input_nodes[0]))
        and all(_is_whole(traced_value(n), traced_value(base), device) for n in (base, *saved))
        and not any(node.meta.get("saved_tensor_with_no_vc_check") for node in saved)
        and all(user.op == "output" or has_decomposition(user.target) for user in _readers(base))
        and all(has_decomposition(user.target) for n in saved.values() for user in _readers(n))
    )


def _is_whole(value: Any, base: Any, device: torch.device) -> bool:
    return (
        is_plain_tensor(value)
        and (value.device, value.dtype) == (device, base.dtype)
        and statically_known_true(value.storage_offset() == 0)
        and statically_known_true(value.numel() == base.numel())
        and is_non_overlapping_and_dense_or_false(value)
    )


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        is_plain_view = is_view(user) and has_decomposition(user.target)
        yield from _readers(user) if is_plain_view or user.target is operator.getitem else [user]

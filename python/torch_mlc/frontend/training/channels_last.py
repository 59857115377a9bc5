"""Keeps the activations between convolutions channels-last in training too, on a GPU.

The forward pass already runs in that order. Left as traced, it would store each saved activation
again in eager's order, for cuDNN to convert back in the backward pass. The two graphs must agree
on what passes between them, so no pass over one of them could decide this. The copies that are
added here cost nothing, since a value has no layout until something needs it in memory.
"""

from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.fx.dtypes import FLOATS_16
from torch_mlc.frontend.fx.library_ops import is_view, viewed_node
from torch_mlc.frontend.fx.matmul_ops import convolutions_allow_tf32
from torch_mlc.frontend.fx.metadata import is_plain_tensor, traced_value
from torch_mlc.frontend.fx.traced_ops import Edit, calls, lie_alike
from torch_mlc.runtime.library import flatten

aten = torch.ops.aten

_ORDERS = {4: torch.channels_last, 5: torch.channels_last_3d}


def keep_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """The outputs of `forward` that follow its first `results` are the saved ones."""
    gradients: list[Any] = calls(backward.graph, aten.convolution_backward.default)
    if not any(_suits_channels_last(traced_value(n.args[1]), n.args[9]) for n in gradients):
        return
    output, near = forward.graph.output_node(), _near_convolutions(forward.graph)
    outputs: list[Any] = flatten(output.args[0])
    taken = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    returned = {viewed_node(node) for node in outputs[:results] if isinstance(node, fx.Node)}
    for position, node in enumerate(outputs):
        if node not in returned and node in near and node.name in taken:
            outputs[position] = copy = _reordered(Edit(output), node)
            if copy is not node:
                _take_reordered(taken[node.name], traced_value(copy))
                copy.name, node.name = node.name, copy.name  # The two graphs agree on names.
    output.args = (tuple(outputs),)
    forward.recompile()
    backward.recompile()


def _reordered(edit: Edit, node: Any) -> fx.Node:
    copy = edit(aten.clone.default, node, memory_format=_ORDERS[traced_value(node).ndim])
    if lie_alike(traced_value(copy), traced_value(node)):
        copy.graph.erase_node(copy)
        return node
    return copy


def _near_convolutions(graph: fx.Graph) -> set[fx.Node]:
    """The contiguous images that are computed from a convolution's with no view in between."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.target is aten.convolution.default:
            if _suits_channels_last(traced_value(node), node.args[8]):
                found.add(node)
        elif node.op == "call_function" and not found.isdisjoint(node.all_input_nodes):
            is_kept = not is_view(node) or node.target is aten.detach.default
            if is_kept and (
                isinstance(traced_value(node), tuple | list) or _is_image(traced_value(node))
            ):
                found.add(node)
    return {node for node in found if _is_image(traced_value(node)) and not is_view(node)}


def _is_image(value: Any) -> bool:
    return (
        is_plain_tensor(value)
        and value.ndim in _ORDERS
        and lie_alike(value, value.new_empty(value.shape))
    )


def _take_reordered(placeholder: fx.Node, value: torch.Tensor) -> None:
    """Its users get a copy in eager's order."""
    first = next(node for node in placeholder.graph.nodes if node.op != "placeholder")
    placeholder.meta = {**placeholder.meta, "val": value}
    copy = Edit(first)(aten.clone.default, placeholder, memory_format=torch.contiguous_format)
    placeholder.replace_all_uses_with(copy, lambda user: user is not copy)


def _suits_channels_last(image: torch.Tensor, groups: int) -> bool:
    """As for the forward pass's call. The flag only says which order is the faster."""
    is_f32 = image.dtype == torch.float32
    has_tensor_cores = image.dtype in FLOATS_16 or (is_f32 and convolutions_allow_tf32())
    is_plain_f32 = is_f32 and image.ndim == 4 and groups == 1
    return image.ndim in _ORDERS and (has_tensor_cores or is_plain_f32)

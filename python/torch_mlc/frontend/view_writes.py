"""Two kinds of view through which AOTAutograd gets a write wrong.

It undoes `expand` by adding a difference to the old values, which loses precision and makes NaNs
of infinities. It undoes `unfold` by summing the windows, which zeroes whatever lies outside them.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_mlc.errors import CompileError
from torch_mlc.frontend.origins import op_name

_EXPANSIONS = ("expand", "expand_as", "broadcast_to")


def replace_idle_expansions(module: fx.GraphModule) -> None:
    """Only an `expand` that repeats nothing can be written to, and that one just adds axes."""
    changed = False
    for node in module.graph.nodes:
        is_call = node.op in ("call_method", "call_function") and node.args
        if not is_call or op_name(node).removeprefix("aten.") not in _EXPANSIONS:
            continue
        source, result = _example(node.args[0]), _example(node)
        if source is None or result is None or not _is_torchs(node):
            continue
        if statically_known_true(source.numel() == result.numel()) and _has_elements(result):
            node.op, node.target, node.kwargs = "call_function", operator.getitem, {}
            node.args = node.args[0], (*[None] * (result.ndim - source.ndim), ...)
            changed = True
    if changed:
        module.recompile()


def _is_torchs(node: fx.Node) -> bool:
    is_aten = op_name(node).startswith("aten.")
    return is_aten or node.op == "call_method" or node.target is torch.broadcast_to


def _has_elements(tensor: torch.Tensor) -> bool:
    return statically_known_true(tensor.numel() > 0)


def _example(node: Any) -> torch.Tensor | None:
    meta = node.meta if isinstance(node, fx.Node) else {}
    value = meta.get("example_value", meta.get("val"))
    return value if isinstance(value, torch.Tensor) and not value.is_nested else None


def refuse_writes_through_unfold(captured: fx.GraphModule, forward: fx.Graph) -> None:
    """A forward graph has `unfold_backward` for such a write, or if the user takes a gradient."""
    undoing = torch.ops.aten.unfold_backward.default
    for node in forward.find_nodes(op="call_function", target=undoing):
        _, shape, dim, size, step = node.args
        is_tiling = size == step and isinstance(shape[dim], int) and shape[dim] % size == 0
        if not is_tiling and not _takes_gradients(captured):
            raise CompileError(
                "the function writes to a view made by `unfold`, which PyTorch traces wrongly; "
                "write to a slice or a reshaped view instead"
            )


def _takes_gradients(module: fx.GraphModule) -> bool:
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    names = (op_name(node) for graph in graphs for node in graph.nodes if node.op != "placeholder")
    return any(name in ("grad", "_autograd_grad") or name.endswith("backward") for name in names)

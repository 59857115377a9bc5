"""Adding nodes to a traced graph, with the metadata that the importer reads."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_mlc.frontend.fx.library_ops import PythonCall
from torch_mlc.frontend.fx.metadata import traced_value


def add_node(
    origin: fx.Node, target: Any, traced: Any, *arguments: Any, **keywords: Any
) -> fx.Node:
    """At the graph's insertion point, and from the same source line as `origin`."""
    node = origin.graph.call_function(target, arguments, keywords)
    node.meta.update(val=traced, stack_trace=origin.meta.get("stack_trace"))
    return node


def redirect(node: fx.Node, call: PythonCall, arguments: Sequence[Any]) -> None:
    """Makes the node call the first of `arguments` on the rest."""
    node.target, node.args = call, tuple(arguments)


def graph_modules(module: fx.GraphModule) -> list[fx.GraphModule]:
    """Itself, and the bodies of its higher-order ops."""
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def retarget(module: fx.GraphModule, matches: Callable[[Any], bool], target: Any) -> None:
    """In all of its graphs, calls `target` in place of each function that `matches`."""
    for each in graph_modules(module):
        nodes = [node for node in each.graph.nodes if matches(node.target)]
        for node in nodes:
            node.target = target
        if nodes:
            each.recompile()


def traced_copy(node: fx.Node, layout: torch.memory_format) -> torch.Tensor:
    traced = traced_value(node)
    with traced.fake_mode:
        return torch.empty_like(traced, memory_format=layout)


def keeps_strides(node: fx.Node, layout: torch.memory_format) -> bool:
    """Whether a copy in that layout certainly has the value's own strides."""
    traced = traced_value(node)
    axes = zip(traced.shape, traced.stride(), traced_copy(node, layout).stride(), strict=True)
    return all(
        statically_known_true(size == 1) or statically_known_true(sym_eq(old, new))
        for size, old, new in axes
    )


def copy_for(user: fx.Node, node: fx.Node, layout: torch.memory_format) -> fx.Node:
    """A copy that is generated, and so is free if the value is computed by a kernel."""
    with user.graph.inserting_before(user):
        clone = torch.ops.aten.clone.default
        return add_node(user, clone, traced_copy(node, layout), node, memory_format=layout)


def picks(node: fx.Node, key: int | str) -> list[fx.Node]:
    """The nodes that take one result of several."""
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == key]

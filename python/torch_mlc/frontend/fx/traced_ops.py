"""Adds ATen ops to a traced graph, each with the fake value that tracing would have recorded."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_mlc.torch_private.modes import without_autocast
from torch_mlc.torch_private.ops import schema_of
from torch_mlc.torch_private.tensors import suggest_memory_format
from torch_mlc.torch_private.tracing import detect_fake_mode, enable_python_dispatcher

aten = torch.ops.aten

# The user's line, the pass that an op belongs to, and the checkpointed region around it.
_INHERITED = ("stack_trace", "partitioner_tag", "recompute", "ac_graph_id", "custom")
STAYS_INSIDE = "mlc_stays_inside"
"""In the `meta` of an `as_strided` that sees only its operand's own elements."""
ALWAYS_ROUNDED = "mlc_always_rounded"
"""In the `meta` of a half-precision op whose users must not see its result in f32."""


class Edit:
    """Calling it adds an op before `anchor`, as a part of the same piece of the user's program,
    or of the one that has `like`."""

    def __init__(self, anchor: fx.Node, like: fx.Node | None = None) -> None:
        self._anchor, self._like = anchor, like or anchor

    def __call__(self, op: Any, *arguments: Any, **keywords: Any) -> fx.Node:
        graph, known = self._anchor.graph, self._anchor.meta
        with graph.inserting_before(self._anchor):
            node = graph.call_function(op, arguments, keywords)
        inherit(node, self._like)
        fakes, named = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        with _as_in_tracing([fakes, known.get("val")]):
            node.meta["val"] = op(*fakes, **named)
        return node

    def parts(self, node: fx.Node) -> list[fx.Node]:
        return [self(operator.getitem, node, i) for i in range(len(node.meta["val"]))]

    def in_memory(self, tensor: fx.Node, shape: Sequence[int], strides: Sequence[int]) -> fx.Node:
        """A view of its own elements. Unlike any other view, this has it stored first."""
        node = self(aten.as_strided.default, tensor, [*shape], [*strides])
        node.meta[STAYS_INSIDE] = True
        return node

    def stored(self, tensor: fx.Node) -> fx.Node:
        return self.in_memory(tensor, tensor.meta["val"].shape, tensor.meta["val"].stride())

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Gives `new` the dtype and strides of `old`, which later views rely on. If it cannot,
        `old` stays."""
        wanted = old.meta["val"]
        if new.meta["val"].dtype != wanted.dtype:
            new = self(aten._to_copy.default, new, dtype=wanted.dtype)
        if not lie_alike(new.meta["val"], wanted):
            new = self(aten.clone.default, new, memory_format=suggest_memory_format(wanted))
        if lie_alike(new.meta["val"], wanted):
            old.replace_all_uses_with(new)


def inherit(node: fx.Node, original: fx.Node) -> None:
    node.meta.update((key, original.meta[key]) for key in _INHERITED if key in original.meta)


def calls(graph: fx.Graph, *targets: Any) -> list[fx.Node]:
    found = (graph.find_nodes(op="call_function", target=target) for target in targets)
    return sorted(node for nodes in found for node in nodes)


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Of an ATen op, with the defaults filled in."""
    parameters = schema_of(node.target).arguments
    given = dict(zip((parameter.name for parameter in parameters), node.args, strict=False))
    return {each.name: each.default_value for each in parameters} | given | dict(node.kwargs)


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    position = [*named_arguments(node)].index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def without_aliases(node: Any) -> Any:
    """Autograd reaches a saved result through `detach`."""
    while getattr(node, "target", None) in (aten.detach.default, aten.alias.default):
        node = node.args[0]
    return node


@contextmanager
def _as_in_tracing(fakes: Any) -> Iterator[None]:
    mode = detect_fake_mode(fakes)
    with mode or nullcontext(), enable_python_dispatcher(), without_autocast():
        yield


def lie_alike(left: torch.Tensor, right: torch.Tensor) -> bool:
    axes = zip(left.shape, left.stride(), right.stride(), strict=True)
    return all(
        statically_known_true(size == 1) or statically_known_true(ours == theirs)
        for size, ours, theirs in axes
    )

"""Saves a GPU pass's many small tensors, such as the statistics of its norms, as one.

Each saved tensor costs the host an allocation and autograd's bookkeeping at every step. For a
network of small layers, that is more than its kernels take.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_mlc.frontend.fx.library_ops import viewed_node
from torch_mlc.frontend.fx.metadata import graph_device, is_plain_tensor
from torch_mlc.frontend.fx.traced_ops import Edit
from torch_mlc.plan import FULL_ALIGNMENT
from torch_mlc.torch_private.tensors import is_non_overlapping_and_dense_or_false

aten = torch.ops.aten

# Fewer tensors, or larger ones, would not pay for the kernel that copies them.
_MIN_COUNT, _MAX_BYTES = 16, 16 << 10
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def pack_small_tensors(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """The outputs of `forward` that follow its first `results` are the saved ones."""
    output, device = forward.graph.output_node(), graph_device(forward.graph)
    outputs: list[Any] = [*output.args[0]]  # type: ignore[misc]
    taken = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    groups: dict[torch.dtype, dict[int, fx.Node]] = defaultdict(dict)
    for position, node in enumerate(outputs[results:], results):
        if node.name in taken and _is_small(node, device):
            groups[node.meta["val"].dtype][position] = taken[node.name]
    dropped: set[int] = set()
    for group in (group for group in groups.values() if len(group) >= _MIN_COUNT):
        first, *others = group
        pieces = [_flat(Edit(output), outputs[position]) for position in group]
        outputs[first] = Edit(output)(aten.cat.default, pieces)
        _unpack([*group.values()], pieces, outputs[first].meta["val"])
        dropped.update(others)
    if dropped:
        output.args = (tuple(n for p, n in enumerate(outputs) if p not in dropped),)
        if descriptions := output.meta.get("desc"):
            output.meta["desc"] = [d for p, d in enumerate(descriptions) if p not in dropped]
        forward.recompile()
        backward.recompile()


def _is_small(node: fx.Node, device: torch.device) -> bool:
    """An argument stays itself, so that autograd sees a later write to it."""
    value: Any = node.meta.get("val")
    return (
        is_plain_tensor(value)
        and (value.device, viewed_node(node).op) == (device, "call_function")
        and value.dtype in _DTYPES
        and all(isinstance(n, int) for n in (*value.shape, *value.stride()))
        and statically_known_true(value.storage_offset() == 0)
        and 0 < value.nbytes <= _MAX_BYTES
        and is_non_overlapping_and_dense_or_false(value)
        and not node.meta.get("saved_tensor_with_no_vc_check")
    )


def _flat(edit: Edit, node: fx.Node) -> fx.Node:
    """It is stored first, so that the backward pass gets the very numbers that the forward used."""
    value = node.meta["val"]
    spare = -value.nbytes % FULL_ALIGNMENT // value.itemsize
    flat = edit.in_memory(node, [value.numel()], [1])
    return edit(aten.constant_pad_nd.default, flat, [0, spare]) if spare else flat


def _unpack(placeholders: Sequence[fx.Node], pieces: Sequence[fx.Node], pack: Any) -> None:
    """The first placeholder becomes the pack."""
    graph, kept, start = placeholders[0].graph, placeholders[0], 0
    edit = Edit(next(node for node in graph.nodes if node.op != "placeholder"))
    olds = [(node, node.meta["val"], {*node.users}) for node in placeholders]
    kept.meta = {**kept.meta, "val": pack}
    for (old, value, users), piece in zip(olds, pieces, strict=True):
        end = start + piece.meta["val"].numel()
        own = edit(aten.slice.Tensor, kept, 0, start, end)
        # Its views were traced from the start of its own memory. The copy is made only for those.
        copy = edit(aten.clone.default, edit.in_memory(own, value.shape, value.stride()))
        old.replace_all_uses_with(copy, users.__contains__)
        if old is not kept:
            graph.erase_node(old)
        start = end

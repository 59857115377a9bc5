"""Saves a GPU pass's many tensors as a few packs, in which neighbours lie side by side.

Each saved tensor costs the host an allocation and autograd's bookkeeping at every step, which for
most networks is more than their launches take. The forward pass writes straight into the packs
(`pack_places.py`), and the backward pass reads from them.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_mlc.frontend.decompositions.registry import has_decomposition
from torch_mlc.frontend.fx.library_ops import is_view, viewed_node
from torch_mlc.frontend.fx.metadata import graph_device, is_plain_tensor
from torch_mlc.frontend.fx.traced_ops import Edit
from torch_mlc.frontend.training.ops import PACK, PARTIAL_SUM
from torch_mlc.indexing import round_up
from torch_mlc.plan import ARENA_ALIGNMENT
from torch_mlc.torch_private.tensors import is_non_overlapping_and_dense_or_false

aten = torch.ops.aten

_MIN_COUNT = 16
# A pack is freed only after its last part's last use, so it is a small share of all.
_SHARE, _SMALL_PACK = 1 / 32, 1 << 20
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_DTYPES = (*_FLOATS, torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def pack_saved_tensors(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """The outputs of `forward` that follow its first `results` are the saved ones."""
    output = forward.graph.output_node()
    outputs: list[Any] = [*output.args[0]]  # type: ignore[misc]
    taken = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    saved = {node: taken[node.name] for node in outputs[results:] if node.name in taken}
    returned = {_base(node) for node in outputs[:results] if isinstance(node, fx.Node)}
    views, device = defaultdict[fx.Node, list[fx.Node]](list), graph_device(forward.graph)
    for node in saved:
        views[_base(node)].append(node)
    bases = sorted(
        base
        for base, own in views.items()
        if base not in returned and _can_be_packed(base, {n: saved[n] for n in own}, device)
    )
    if len(bases) < _MIN_COUNT:
        return
    packs: dict[fx.Node, fx.Node | None] = {}
    for group in (group for group in _groups(bases) if len(group) > 1):
        starts, size = dict[fx.Node, int](), 0
        for base in group:
            starts |= dict.fromkeys(views[base], size)
            size += round_up(_value(base).nbytes, ARENA_ALIGNMENT) // _value(base).itemsize
        pack = Edit(output)(PACK, [*starts], [*starts.values()], size)
        _unpack({saved[node]: start for node, start in starts.items()}, _value(pack))
        packs |= dict.fromkeys(starts) | {next(iter(starts)): pack}
    new = [*outputs[:results], *(packs.get(node, node) for node in outputs[results:])]
    kept = [p for p, node in enumerate(new) if p < results or node is not None]
    output.args = (tuple(new[position] for position in kept),)
    if descriptions := output.meta.get("desc"):
        output.meta["desc"] = [descriptions[position] for position in kept]
    forward.recompile()
    backward.recompile()


def _value(node: fx.Node) -> Any:
    return node.meta.get("val")


def _base(node: Any) -> fx.Node:
    return _base(node.args[0]) if is_view(node) else node


def _can_be_packed(base: fx.Node, saved: Mapping[fx.Node, fx.Node], device: torch.device) -> bool:
    """`saved` has its saved views, and their placeholders. An argument stays itself, so that
    autograd sees a later write to it. So does what PyTorch or the user's own op makes or reads."""
    marks = PARTIAL_SUM, "saved_tensor_with_no_vc_check"
    return (
        has_decomposition(viewed_node(base).target)
        and not (base.target is operator.getitem and is_view(base.all_input_nodes[0]))
        and all(_is_whole(_value(node), _value(base), device) for node in (base, *saved))
        and not any(node.meta.get(mark) for node in saved for mark in marks)
        and all(user.op == "output" or has_decomposition(user.target) for user in _readers(base))
        and all(has_decomposition(user.target) for n in saved.values() for user in _readers(n))
    )


def _is_whole(value: Any, base: Any, device: torch.device) -> bool:
    return (
        is_plain_tensor(value)
        and (value.device, value.dtype) == (device, base.dtype)
        and value.dtype in _DTYPES
        and all(isinstance(n, int) for n in (*value.shape, *value.stride()))
        and statically_known_true(value.storage_offset() == 0)
        and 0 < value.nbytes == base.nbytes
        and is_non_overlapping_and_dense_or_false(value)
    )


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        is_plain_view = is_view(user) and has_decomposition(user.target)
        yield from _readers(user) if is_plain_view or user.target is operator.getitem else [user]


def _groups(bases: Sequence[fx.Node]) -> Iterator[list[fx.Node]]:
    limit = max(_SHARE * sum(_value(base).nbytes for base in bases), _SMALL_PACK)
    open_groups, sizes = defaultdict[torch.dtype, list[fx.Node]](list), defaultdict[Any, int](int)
    for base in (base for base in bases if _value(base).nbytes < limit):
        dtype, size = _value(base).dtype, _value(base).nbytes
        if sizes[dtype] + size > limit:
            yield open_groups.pop(dtype)
            sizes[dtype] = 0
        open_groups[dtype].append(base)
        sizes[dtype] += size
    yield from open_groups.values()


def _unpack(starts: Mapping[fx.Node, int], pack: torch.Tensor) -> None:
    """The first of these placeholders becomes the pack."""
    kept = next(iter(starts))
    edit = Edit(next(node for node in kept.graph.nodes if node.op != "placeholder"))
    olds = [(node, _value(node), {*node.users}) for node in starts]
    kept.meta = {**kept.meta, "val": pack}
    for old, value, users in olds:
        own = edit(aten.slice.Tensor, kept, 0, starts[old], starts[old] + value.numel())
        # Its views were traced from the start of its own memory. No kernel makes this copy.
        copy = edit(aten.clone.default, edit.in_memory(own, value.shape, value.stride()))
        old.replace_all_uses_with(copy, users.__contains__)
        if old is not kept:
            kept.graph.erase_node(old)

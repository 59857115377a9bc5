"""Saves a GPU pass's many tensors as a few packs, in which neighbours lie side by side.

Each saved tensor costs the host an allocation and autograd's bookkeeping at every step, which for
most networks is more than their launches take. The forward pass writes straight into the packs
(`pack_places.py`), and the backward pass reads from them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.fx.metadata import traced_value
from torch_mlc.frontend.fx.traced_ops import Edit
from torch_mlc.frontend.training.ops import DONATABLE, PACK, PARTIAL_SUM
from torch_mlc.frontend.training.saved_tensors import Views
from torch_mlc.indexing import round_up
from torch_mlc.plan import ARENA_ALIGNMENT

aten = torch.ops.aten

_MIN_COUNT = 16
# A pack is freed only after its last part's last use, so it is a small share of all.
_SHARE, _SMALL_PACK = 1 / 32, 1 << 20
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_DTYPES = (*_FLOATS, torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def pack_saved_tensors(
    forward: fx.GraphModule,
    backward: fx.GraphModule,
    private: Mapping[fx.Node, Views],
    results: int,
) -> None:
    """The first `results` outputs of `forward` are the user's."""
    bases = [base for base, views in private.items() if _can_be_packed(base, views)]
    if len(bases) < _MIN_COUNT:
        return
    output, packs = forward.graph.output_node(), dict[fx.Node, fx.Node | None]()
    for group in (group for group in _groups(bases) if len(group) > 1):
        starts, size = dict[fx.Node, int](), 0
        for base in group:
            starts |= dict.fromkeys(private[base], size)
            size += (
                round_up(traced_value(base).nbytes, ARENA_ALIGNMENT) // traced_value(base).itemsize
            )
        pack = Edit(output)(PACK, [*starts], [*starts.values()], size)
        taken = (pair for base in group for pair in private[base].items())
        _unpack({placeholder: starts[node] for node, placeholder in taken}, traced_value(pack))
        packs |= dict.fromkeys(starts) | {next(iter(starts)): pack}
    outputs: Any = output.args[0]
    new = [*outputs[:results], *(packs.get(node, node) for node in outputs[results:])]
    kept = [p for p, node in enumerate(new) if p < results or node is not None]
    output.args = (tuple(new[position] for position in kept),)
    if descriptions := output.meta.get("desc"):
        output.meta["desc"] = [descriptions[position] for position in kept]
    forward.recompile()
    backward.recompile()


def _can_be_packed(base: fx.Node, views: Views) -> bool:
    values = [*map(traced_value, (base, *views))]
    is_fixed = all(isinstance(n, int) for value in values for n in (*value.shape, *value.stride()))
    is_finished = not any(node.meta.get(PARTIAL_SUM) for node in views)
    return is_fixed and is_finished and values[0].dtype in _DTYPES and values[0].numel() > 0


def _groups(bases: Sequence[fx.Node]) -> Iterator[list[fx.Node]]:
    limit = max(_SHARE * sum(traced_value(base).nbytes for base in bases), _SMALL_PACK)
    open_groups, sizes = defaultdict[torch.dtype, list[fx.Node]](list), defaultdict[Any, int](int)
    for base in (base for base in bases if traced_value(base).nbytes < limit):
        dtype, size = traced_value(base).dtype, traced_value(base).nbytes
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
    olds = [(node, traced_value(node), {*node.users}) for node in starts]
    kept.meta = {**kept.meta, "val": pack, DONATABLE: False}
    for old, value, users in olds:
        own = edit(aten.slice.Tensor, kept, 0, starts[old], starts[old] + value.numel())
        # Its views were traced from the start of its own memory. No kernel makes this copy.
        copy = edit(aten.clone.default, edit.in_memory(own, value.shape, value.stride()))
        old.replace_all_uses_with(copy, users.__contains__)
        if old is not kept:
            kept.graph.erase_node(old)

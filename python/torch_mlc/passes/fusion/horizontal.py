"""Horizontal fusion: independent kernels that are alike lose nothing by sharing a launch.

Training has hundreds of three kinds: an optimizer's updates in place, one for each parameter,
autocast's casts of the parameters and of their gradients, and the last steps of the sums that give
the gradients of biases and norms.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from torch_mlir import ir

from torch_mlc.analysis.memory import memory_root
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import ceil_div, product
from torch_mlc.passes.fusion.nodes import Node
from torch_mlc.passes.scheduling.drafts import Drafts
from torch_mlc.plan import FULL_ALIGNMENT

_SMALL_OPERAND, _SMALL_REDUCTION = 1 << 13, 1 << 17
# Updates of tensors get blocks of their own, so only the time to compile limits those.
_MAX_MEMBERS = {"scalar": 160, "update": 40, "cast": 40, "reduction": 12}
# The casts of one launch run earlier or later than each would alone, and so hold more memory.
_MAX_CAST_ELEMENTS = 1 << 24
# A kernel's parameters may take 4 KiB.
_MAX_BUFFERS = 400
_CAST_OPS, _VECTOR = ("linalg.generic", "mlc.view", "mlc.materialize"), 8


def horizontal_groups(
    nodes: Iterable[Node], drafts: Drafts, shapes: Shapes
) -> Iterator[list[Node]]:
    alike: dict[tuple[str, Hashable], list[Node]] = defaultdict(list)
    for node in nodes:
        if kind := _kind(node, shapes) or _kind_of_cast(node, drafts):
            alike[kind].append(node)
    for (name, _), members in alike.items():
        if name == "cast":
            yield from _batches_of_casts(members)
            continue
        reductions = max(sum(anchor.reduces for anchor in node.anchors) for node in members)
        buffers = max(len(_reads(node)) + len(node.anchors) - len(node.writes) for node in members)
        most = max(
            min(_MAX_MEMBERS[name] // max(reductions, 1), _MAX_BUFFERS // max(buffers, 1)), 1
        )
        size = ceil_div(len(members), ceil_div(len(members), most))
        yield from (members[start : start + size] for start in range(0, len(members), size))


def _kind(node: Node, shapes: Shapes) -> tuple[str, Hashable] | None:
    placement = node.placement
    if placement is None or placement.run is not None or not node.anchors:
        return None
    size = (placement.rows * placement.columns).constant
    if size is None or any(a.is_matmul or a.scans or a.scatters for a in node.anchors):
        return None
    if any(anchor.reduces for anchor in node.anchors):
        is_last = not node.users and not node.writes and size <= _SMALL_REDUCTION
        return ("reduction", (placement.rows, placement.columns)) if is_last else None
    # Putting off a kernel that reads a large intermediate would keep that in memory.
    if (
        not node.writes
        or (node.users and size > 1)
        or any(
            not isinstance(value, ir.BlockArgument)
            and product(shapes.of(value)).hint > _SMALL_OPERAND
            for value in _reads(node)
        )
    ):
        return None
    return "scalar" if size == 1 else "update", None


def _kind_of_cast(node: Node, drafts: Drafts) -> tuple[str, Hashable] | None:
    """For one that narrows an argument, or widens what becomes a result, as it lies."""
    if not drafts.target.is_gpu or node.writes or not node.anchors or len(_reads(node)) != 1:
        return None
    if any(op.name not in _CAST_OPS for a in node.anchors for op in a.folded):
        return None
    if node.placement is None or not all(a.space == a.shape for a in node.anchors):
        return None
    kernel = drafts.summary_of(node.anchors, node.placement, node.anchors[-1:])
    size = kernel.rows.constant
    if size is None or not _SMALL_OPERAND < size <= _MAX_CAST_ELEMENTS // 2 or size % _VECTOR:
        return None
    if not all(p.offset == kernel.row and p.alignment == FULL_ALIGNMENT for p in kernel.patterns):
        return None
    stored, loaded = kernel.patterns[0].itemsize, kernel.patterns[-1].itemsize
    is_early, is_late = stored < loaded and not node.inputs, stored > loaded and not node.users
    return ("cast", (stored, loaded)) if is_early or is_late else None


def _batches_of_casts(casts: list[Node]) -> list[list[Node]]:
    batches: list[list[Node]] = []
    room = 0
    for node in casts:
        size = product(node.anchors[0].shape).hint
        if size > room or len(batches[-1]) == _MAX_MEMBERS["cast"]:
            batches.append([])
            room = _MAX_CAST_ELEMENTS
        batches[-1].append(node)
        room -= size
    return batches


def _reads(node: Node) -> set[ir.Value]:
    read = {memory_root(value) for anchor in node.anchors for value, _ in anchor.reads}
    return read - {anchor.value for anchor in node.anchors}

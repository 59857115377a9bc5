"""Anchors: the values that fusion arranges into kernels.

An anchor is computed once, and is stored if another kernel needs it. Reductions and values that
must be in memory are anchors, and so is a value that would otherwise be computed at several
places. Every other op is folded into the anchor that uses it, so that an anchor's `reads` reach
straight to other anchors and to memory.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from torch_mlir import ir

from torch_mlc.analysis.accesses import Read, is_reduction, iteration_shape, reads_of
from torch_mlc.analysis.memory import is_in_memory
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import Index, Shape, identity_index, product
from torch_mlc.ir.rewriting import body, operations

# Folding recurses, and a kernel of unbounded length would be slow to compile.
_DEEPEST_FOLD = 96
# A value made of indices and constants is recomputed by each user if it takes this few ops.
_CHEAP_OPS = 24
# These take tens of instructions, so are not repeated along a broadcast.
_SLOW_OPS = {"math.sin", "math.cos", "math.tan", "math.powf", "math.erf", "math.tanh", "math.log"}
_NEGLIGIBLE_ELEMENTS = 1 << 16


@dataclass(eq=False)
class Anchor:
    """`reads` are indexed by `identity_index(space)`. The space is the value's shape, followed
    by the sizes that are reduced to compute it."""

    value: ir.Value
    shape: Shape
    space: Shape
    reads: list[Read] = field(default_factory=list)
    folded: list[ir.Operation] = field(default_factory=list)

    @property
    def op(self) -> ir.Operation:
        return self.value.owner.operation

    @property
    def reduces(self) -> bool:
        return len(self.space) > len(self.shape)


def find_anchors(
    function: ir.Operation, shapes: Shapes, chosen: Callable[[ir.Operation], bool] | None = None
) -> list[Anchor]:
    """The live anchors in program order. `chosen` replaces the choice of the optional ones."""
    ops = operations(body(function))
    free = _free_values(ops)
    anchors: list[Anchor] = []
    # For each value, the anchors that read it, where, and through how many ops.
    wanted: dict[ir.Value, dict[tuple[Anchor, Index], int]] = defaultdict(dict)
    kept: set[ir.Value] = set()
    for op in reversed(ops):
        if op.name in ("func.return", "func.call", "mlc.write", "mlc.alias"):
            kept.update(op.operands)
            continue
        for value in reversed(list(op.results)):
            uses = wanted.pop(value, {})
            if not uses and value not in kept:
                continue
            if op.name == "mlc.materialize" or is_reduction(op) or value in kept:
                is_anchor = True
            elif chosen is not None:
                is_anchor = chosen(op)
            else:
                is_anchor = _worth_keeping(value, uses, value in free, shapes)
            if is_anchor or is_in_memory(value):
                for reader, index in uses:
                    reader.reads.append((value, index))
                if op.name != "mlc.materialize" and is_in_memory(value):
                    continue
                anchor = Anchor(value, shapes.of(value), iteration_shape(value, shapes))
                anchors.append(anchor)
                uses = {(anchor, identity_index(anchor.space)): 0}
            for (reader, point), depth in uses.items():
                reader.folded.append(op)
                for source, index in reads_of(value, point, shapes):
                    known = wanted[source].get((reader, index), 0)
                    wanted[source][reader, index] = max(known, depth + 1)
    for value, uses in wanted.items():
        for reader, index in uses:
            reader.reads.append((value, index))
    return anchors[::-1]


def _worth_keeping(
    value: ir.Value, uses: dict[tuple[Anchor, Index], int], free: bool, shapes: Shapes
) -> bool:
    op = value.owner.operation
    if op.name not in ("linalg.generic", "mlc.view"):
        return False
    if max(uses.values()) >= _DEEPEST_FOLD:
        return True
    if free:
        return False
    if len(uses) > 1:
        return True
    ((reader, _),) = uses
    repeats = product(reader.space).high - product(shapes.of(value)).high
    return repeats > _NEGLIGIBLE_ELEMENTS and not _SLOW_OPS.isdisjoint(_payload_names(op))


def _payload_names(op: ir.Operation) -> list[str]:
    return [inner.name for inner in operations(body(op))[:-1]] if op.regions else []


def _free_values(ops: list[ir.Operation]) -> set[ir.Value]:
    """The values that cost less to compute again than to store and load."""
    free: set[ir.Value] = set()
    generated: dict[ir.Value, int] = {}
    for op in ops:
        if op.name == "tensor.empty" or op.name == "arith.constant":
            if not is_in_memory(op.result):
                generated[op.result] = 0
        elif op.name == "mlc.view" or (op.name == "linalg.generic" and not is_reduction(op)):
            names = _payload_names(op)
            costs = [generated.get(v) for v in op.operands if isinstance(v.type, ir.ShapedType)]
            if None not in costs and "tensor.extract" not in names:
                cost = len(names) + sum(filter(None, costs))
                if cost <= _CHEAP_OPS:
                    generated.update(dict.fromkeys(op.results, cost))
            if names in ([], ["arith.extf"]):
                free.update(op.results)
    return free | generated.keys()

"""Work that must stay apart from its neighbours, because together they would unroll badly."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from torch_mlir import ir

from torch_mlc.analysis.accesses import is_reduction
from torch_mlc.analysis.kernel.epilogues import pointwise_end
from torch_mlc.analysis.kernel.recomputation import code_length
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import (
    Index,
    Shape,
    as_expr,
    dense_strides,
    identity_index,
    linearize,
    product,
    recombine,
)
from torch_mlc.ir.module import APART
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import body, operations

if TYPE_CHECKING:
    from torch_mlc.analysis.kernel.anchors import Anchor

# The time that ptxas takes grows faster than the code: 4 s for one sine, and 28 s for two.
_MAX_EPILOGUE_TAPS, _MAX_EPILOGUE_CODE = 4, 1 << 15
# A thread has the fewest accumulators until there are enough results for so many threads.
_MIN_ACCUMULATORS, _MAX_ACCUMULATORS, _BUSY_THREADS = 16, 128, 1 << 14
_MIN_WINDOW, _LARGE_WINDOW, _MAX_FOLDED_TAPS = 3, 32, 160
# Fewer may be the terms of a filter's gradient, which are made to be reduced.
_MIN_REDUCED_TAPS = 8
_POOLING_OPS = ("arith.addf", "arith.maximumf")
# Fewer results take less time than another launch.
_MIN_SHUFFLED, _MIN_REDUCED = 1 << 16, 1 << 20


def epilogue_refusal(anchors: Sequence[Anchor], shapes: Shapes) -> str | None:
    """Why these cannot follow a matmul in its kernel. An epilogue is unrolled over a thread's
    accumulators, and has no patches in which a stencil's loads could be shared."""
    unrolled = 0
    for anchor in (anchor for anchor in anchors if not anchor.is_matmul):
        points = product(anchor.space).hint
        for value, taps in Counter(value for value, _ in anchor.reads).items():
            if taps > _MAX_EPILOGUE_TAPS and 16 * product(shapes.of(value)).hint >= points:
                return "an epilogue would load each tap of a window again for every result"
        accumulators = min(max(points // _BUSY_THREADS, _MIN_ACCUMULATORS), _MAX_ACCUMULATORS)
        unrolled += accumulators * sum(map(code_length, anchor.folded))
    return "the epilogue would be too long" if unrolled > _MAX_EPILOGUE_CODE else None


def window_ends(ops: Sequence[ir.Operation], shapes: Shapes) -> dict[ir.Value, int]:
    """For each depthwise convolution or pool, the value to store if it needs a kernel, and its
    taps."""
    windows = {op.results[0]: _taps(op) for op in ops if _taps(op) >= _MIN_WINDOW}
    return {pointwise_end(v, shapes): n for v, n in (windows | _pools(ops, shapes)).items()}


def _pools(ops: Sequence[ir.Operation], shapes: Shapes) -> dict[ir.Value, int]:
    """The sums or maxima of overlapping views of one value, each with the number of its views."""
    views: dict[ir.Value, tuple[ir.Value, frozenset[ir.Value]]] = {}
    pools: dict[ir.Value, int] = {}
    for op in ops:
        if op.name not in ("mlc.view", "linalg.generic") or len(op.results) > 1:
            continue
        size = product(shapes.of(op.result))
        # A broadcast, such as the mask of a window's overhang, is no tap.
        if op.name == "mlc.view" and 2 * product(shapes.of(named(op).source)).hint > size.hint:
            views[op.result] = named(op).source, frozenset([op.result])
        parts = {v: views[v] for v in op.operands if v in views and product(shapes.of(v)) == size}
        if len(parts) == 1 and "padded" not in op.attributes and not is_reduction(op):
            (views[op.result],) = parts.values()
        elif len(parts) == 2 and operations(body(op))[0].name in _POOLING_OPS:
            (source, left), (other, right) = parts.values()
            if source == other and left.isdisjoint(right):
                views[op.result] = source, left | right
                for part in parts:
                    pools.pop(part, None)
                if len(left | right) * size.hint >= 2 * product(shapes.of(source)).hint:
                    pools[op.result] = len(left | right)
    return {value: taps for value, taps in pools.items() if taps >= _MIN_WINDOW}


def loses_patches(
    value: ir.Value,
    reads: Collection[tuple[Anchor, Index]],
    ends: Mapping[ir.Value, int],
    shapes: Shapes,
) -> bool:
    """A window needs a short pointwise kernel for its patches. So a large one does not fold into a
    reduction, beside another, or many times into a pool. None folds into a reader whose neighbours
    are not its own, such as a gather or a copy in another layout. The cost model may still merge
    them."""
    taps, readers = ends.get(value, 0), [reader for reader, _ in reads]
    if 0 < taps < _MIN_REDUCED_TAPS and any(reader.reduces for reader in readers):
        return False
    if taps * len(readers) > _MAX_FOLDED_TAPS:
        return True
    if taps and any(APART in reader.op.attributes for reader in readers):
        return True
    if taps and any(_shuffles(*read, shapes.of(value)) for read in reads):
        return True
    is_large = taps > _LARGE_WINDOW or (taps and product(shapes.of(value)).hint >= _MIN_REDUCED)
    if is_large and any(reader.reduces for reader in readers):
        return True
    return _taps(value.owner.operation) > _LARGE_WINDOW and any(
        _taps(op) > _LARGE_WINDOW for reader in readers for op in reader.folded
    )


def _shuffles(reader: Anchor, index: Index, shape: Shape) -> bool:
    """Whether it reads much of a large value, and not by strides."""
    size = product(shape).hint
    if size < _MIN_SHUFFLED or 4 * product(reader.space).hint < size:
        return False
    offset = recombine(linearize(index, dense_strides(shape)))
    atoms = (as_expr(atom) for monomial in offset.terms for atom in monomial)
    own = identity_index(reader.space)
    return not all(atom.is_size or atom in own for atom in atoms)


def _taps(op: ir.Operation) -> int:
    """Of a depthwise convolution, whose generic has two operands for each."""
    return len(op.operands) // 2 if op.name == "linalg.generic" else 0

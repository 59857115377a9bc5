"""Where the work that a matmul's kernel should certainly take on ends."""

from functools import reduce

from torch_mlir import ir

from torch_mlc.analysis.accesses import MATMUL_OPS, can_fail, is_reduction, iteration_shape
from torch_mlc.analysis.kernel.gemv import gemv_vector
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import Expr, Shape, product
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import nested_operations, produced_by, producer, users

# The launch of another kernel takes longer than so many.
_FEW_MACS = 1 << 29
_MAX_SEARCH_DEPTH, _MAX_LINK_OPS = 6, 24


def epilogue_ends(ops: list[ir.Operation], shapes: Shapes) -> dict[ir.Value, ir.Value]:
    """For each matmul, the last of the narrowest values in the chain of pointwise ops after it.
    Otherwise the chain could fold into a reader that cannot join the matmul's kernel, and the
    matmul would be stored in f32. Where two chains meet, the later matmul takes the rest.
    A chain also ends at a vector that multiplies a matrix, or each row would compute it again.

    Each maps to the first such value, where a tiled matmul's chain ends if the rest cannot join."""
    vectors = {op: vector for op in ops if (vector := gemv_vector(op, shapes)) is not None}
    ends = {v: v for v in vectors.values() if produced_by(v, "linalg.generic") is not None}
    taken: set[ir.Operation] = set()
    for matmul in (op for op in reversed(ops) if op.name in MATMUL_OPS or op in vectors):
        value = first = end = matmul.results[0]
        is_large = matmul not in vectors and must_not_check(iteration_shape(value, shapes))
        while (link := _next_link(value, shapes)) and taken.isdisjoint(link):
            own = {value, *(op.result for op in link)}
            others = (operand for op in link for operand in op.operands if operand not in own)
            if is_large and any(map(_is_checked, others)):
                break
            taken.update(link)
            value = link[-1].result
            if link[-1].name == "linalg.generic" and _bits(value) <= _bits(end):
                first, end = value if _bits(value) < _bits(end) else first, value
        ends[end] = end if matmul in vectors else first
    return ends


def pointwise_end(value: ir.Value, shapes: Shapes) -> ir.Value:
    """The last of the narrowest values in the chain of pointwise ops after it, up to any view that
    does more than drop axes of one element."""

    def long_axes(tensor: ir.Value) -> list[Expr]:
        return [size for size in shapes.of(tensor) if size != 1]

    end = value
    while (link := _next_link(value, shapes)) and long_axes(link[-1].result) == long_axes(end):
        value, is_view = link[-1].result, link[-1].name == "mlc.view"
        if is_view and len(shapes.of(value)) >= len(shapes.of(named(link[-1]).source)):
            break
        end = value if not is_view and _bits(value) <= _bits(end) else end
    return end


def _next_link(value: ir.Value, shapes: Shapes) -> list[ir.Operation]:
    """Its one user, or the pointwise ops up to where its users meet again, as a ReLU's do. Empty
    if any of them does not keep the elements."""
    link: list[ir.Operation] = []
    waiting = dict.fromkeys(users(value), value)
    while waiting and len(link) < _MAX_LINK_OPS:
        if not all(_keeps_elements(op, source, shapes) for op, source in waiting.items()):
            break
        first = reduce(lambda a, b: a if a.is_before_in_block(b) else b, waiting)
        link.append(first)
        del waiting[first]
        if not waiting:
            return link if len(link) == 1 or all(op.name != "mlc.view" for op in link) else []
        waiting |= dict.fromkeys(users(first.result), first.result)
    return []


def must_not_check(space: Shape) -> bool:
    """A failed check is a call, and in a kernel that has one, ptxas lets no `wgmma` overlap."""
    return product(space).hint > _FEW_MACS


def draws_numbers(op: ir.Operation) -> bool:
    """A thread's accumulators lie in pairs, so an epilogue would waste half of Philox's words, and
    take about as long as the matmul. A kernel that waits for memory has that time to spare."""
    return any(inner.name == "mlc.philox" for inner in nested_operations(op))


def _is_checked(value: ir.Value, depth: int = _MAX_SEARCH_DEPTH) -> bool:
    """Whether it is computed, for its one user, from something that can fail or is random."""
    op = producer(value)
    if op is None or op.name not in ("linalg.generic", "mlc.view") or len(users(value)) > 1:
        return False
    return (
        can_fail(op)
        or draws_numbers(op)
        or (depth > 0 and any(_is_checked(v, depth - 1) for v in op.operands))
    )


def _keeps_elements(op: ir.Operation, value: ir.Value, shapes: Shapes) -> bool:
    is_pointwise = op.name == "linalg.generic" and not is_reduction(op) and len(op.results) == 1
    is_view = op.name == "mlc.view" and "padded" not in op.attributes
    return (
        (is_pointwise or is_view)
        and value in list(op.operands)
        and product(shapes.of(op.result)) == product(shapes.of(value))
    )


def _bits(value: ir.Value) -> int:
    return getattr(value.type.element_type, "width", 64)

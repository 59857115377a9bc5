"""Whether a pointwise kernel's one long dimension should be folded into rows, and of what width."""

from torch_mlc.analysis.access_patterns import Pattern, patterns_of
from torch_mlc.analysis.kernel import FusedKernel
from torch_mlc.indexing import ZERO, Expr, as_expr, bind, dense_strides, product, variable
from torch_mlc.targets.description import Target

# Accesses that are fewer elements apart than this share cache lines well enough.
_NEAR = 16
# Enough for a block to take a row, and for the rows to fill a GPU.
_LONG_ROW, _MANY_ROWS = 1024, 256
# A shorter row would leave most lanes of a CPU's vector idle.
_SHORTEST_ROW = 4


def folded_width(kernel: FusedKernel, target: Target) -> Expr | None:
    size, anchors = kernel.rows, kernel.anchors.values()
    is_plain = all(
        product(a.space) == size and not (a.reduces or a.scans or a.scatters) for a in anchors
    )
    if size.low < 1 or kernel.columns != 1 or not kernel.stores or not is_plain:
        return None
    anchor = kernel.stores[0].anchor
    strides = dense_strides(anchor.shape, kernel.placement.orders[anchor])
    widths, patterns = sorted(strides, key=lambda stride: stride.typical), patterns_of(kernel)
    if columns := _transposing(kernel, widths, patterns, _NEAR if target.is_gpu else 5):
        return columns
    if target.is_gpu:
        return _odd_rows(kernel, widths, patterns)
    return _even_steps(kernel, widths, patterns, target.vector_bytes)


def _transposing(
    kernel: FusedKernel, widths: list[Expr], patterns: list[Pattern], far: int
) -> Expr | None:
    """The width at which an access with a `far` stride becomes contiguous from row to row."""
    size = kernel.rows
    for pattern in patterns:
        if pattern.streams and pattern.step(kernel.row).typical >= far:
            for columns in widths:
                fits = 8 <= columns.typical <= size.typical // 8 and size % columns == 0
                if fits and pattern.step(kernel.row, columns) == 1:
                    return columns
    return None


def _odd_rows(kernel: FusedKernel, widths: list[Expr], patterns: list[Pattern]) -> Expr | None:
    """The width at which what is the same along a row is loaded once for it."""
    row, width = kernel.row, next((width.constant or 0 for width in widths if width != 1), 0)
    if width >= _LONG_ROW and width % 8 and all(p.step(row) == 1 for p in patterns if p.streams):
        per_row = (p.step(row, width - 1) == 0 and p.step(row, width) != 0 for p in patterns)
        is_large = kernel.rows.typical >= width * _MANY_ROWS
        return as_expr(width) if any(per_row) and is_large else None
    return None


def _even_steps(
    kernel: FusedKernel, widths: list[Expr], patterns: list[Pattern], lanes: int
) -> Expr | None:
    """The greatest width along which the most accesses take even steps, unless vectors of `lanes`
    do better as it is. What is the same along a row is then computed once for a vector."""
    size = kernel.rows

    def even(columns: Expr) -> int:
        column = variable("across", columns)
        folded = bind([kernel.row], [variable("down", size.ceil_div(columns)) * columns + column])
        offsets = (pattern.offset.substitute(folded) for pattern in patterns)
        return sum(_is_linear(offset, column) for offset in offsets)

    fitting = [w for w in widths if w.typical >= _SHORTEST_ROW and w != size and size % w == 0]
    best = max(reversed(fitting), key=even, default=None)
    if best is None or even(best) <= even(size):
        return None
    return best if (even(best), best.typical) >= (even(as_expr(lanes)), lanes) else None


def _is_linear(offset: Expr, axis: Expr) -> bool:
    start, second = (offset.substitute(bind([axis], [ZERO + n])) for n in (0, 1))
    return offset == start + (second - start) * axis

"""The least and the greatest that an `index` of a tile program can be."""

from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.indexing import Expr, as_expr, variable
from torch_mlc.ir.maps import apply_map, results_of
from torch_mlc.ir.module import size_arguments
from torch_mlc.ir.rewriting import producer
from torch_mlc.ir.symbols import size_symbols

EXTREMES = {"affine.max": max, "affine.min": min}
_UNKNOWN = (0, (1 << 31) - 1)


def size_of(value: ir.Value) -> Expr | None:
    """An `index` that is the same for all blocks, in terms of the symbolic sizes."""
    op = producer(value)
    if op is None:
        holder = value.owner.owner.operation
        sizes = size_arguments(holder) if holder.name == "func.func" else []
        return size_symbols(len(sizes))[sizes.index(value)] if value in sizes else None
    if op.name == "arith.constant" and isinstance(value.type, ir.IndexType):
        return as_expr(op.attributes["value"].value)
    operands = [*map(size_of, op.operands)] if op.name == "affine.apply" else [None]
    known = [size for size in operands if size is not None]
    return results_of(op, known)[0] if len(known) == len(operands) else None


def range_of(value: ir.Value) -> tuple[int, int]:
    """A loop's own values are taken to be any that are not negative."""
    op = producer(value)
    if (size := size_of(value)) is not None:
        return size.low, size.high
    if op is None:
        return _UNKNOWN
    if op.name == "mlc.block_id":
        return 0, apply_map(op.attributes["count"].value)[0].high - 1
    if op.name == "mlc.block_count":
        return op.attributes["step"].value, op.attributes["limit"].value
    if op.name in ("mlc.load_index", "mlc.thread_max"):
        return 0, op.attributes["limit"].value
    if op.name != "affine.apply" and op.name not in EXTREMES:
        return _UNKNOWN
    operands = [between(f"operand{n}", *range_of(v)) for n, v in enumerate(op.operands)]
    return extreme_range(op.name, results_of(op, operands))


def extreme_range(name: str, candidates: Sequence[Expr]) -> tuple[int, int]:
    choose = EXTREMES.get(name, max)
    return choose(each.low for each in candidates), choose(each.high for each in candidates)


def between(name: str, low: int, high: int) -> Expr:
    return variable(name, high - low + 1) + as_expr(low)

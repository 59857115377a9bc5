"""The least and the greatest that an `index` of a tile program can be."""

from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.indexing import Expr, as_expr, variable
from torch_mlc.ir.maps import apply_map, results_of
from torch_mlc.ir.rewriting import producer

EXTREMES = {"affine.max": max, "affine.min": min}
_UNKNOWN = (0, (1 << 31) - 1)


def range_of(value: ir.Value) -> tuple[int, int]:
    """A loop's own values are taken to be any that are not negative."""
    op = producer(value)
    if op is None:
        return _UNKNOWN
    if op.name == "arith.constant":
        return (op.attributes["value"].value,) * 2
    if op.name == "mlc.block_id":
        return 0, apply_map(op.attributes["count"].value)[0].high - 1
    if op.name != "affine.apply" and op.name not in EXTREMES:
        return _UNKNOWN
    operands = [between(f"operand{n}", *range_of(v)) for n, v in enumerate(op.operands)]
    return extreme_range(op.name, results_of(op, operands))


def extreme_range(name: str, candidates: Sequence[Expr]) -> tuple[int, int]:
    choose = EXTREMES.get(name, max)
    return choose(each.low for each in candidates), choose(each.high for each in candidates)


def between(name: str, low: int, high: int) -> Expr:
    return variable(name, high - low + 1) + as_expr(low)

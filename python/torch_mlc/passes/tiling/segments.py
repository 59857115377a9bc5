"""The loop of `mlc.reduce_segments`, which each thread leaves when its own segments end."""

from collections.abc import Callable

from torch_mlir import ir

from torch_mlc.analysis.reductions import identity_of
from torch_mlc.indexing import ZERO, Expr, Index, as_expr
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import operations
from torch_mlc.passes.tiling.tile_builder import Guards, TileBuilder

# The terms of one trip, whose loads are in flight together.
_UNROLL = 4

Read = Callable[[ir.Value, Index, Guards], ir.Value]


def reduce_segments(
    op: ir.Operation, index: Index, guards: Guards, tiles: TileBuilder, reader: Callable[[], Read]
) -> ir.Value:
    """`reader` gives a function that computes elements, and whose tiles nothing else will use."""
    given, name = named(op), op.attributes["combiner"].value
    element, length = op.result.type.element_type, tiles.kernel.shapes.of(given.terms)[0]
    neutral, zero = tiles.constant(element, identity_of(name, element)), tiles.index(ZERO)
    shape = tiles.shape_of([*index, *guards])
    totals, read = [tiles.broadcast(neutral, shape)], reader()

    def bound(bounds: ir.Value, number: int) -> ir.Value:
        tile = read(bounds, (index[0], as_expr(number)), guards)
        return tiles.apply(
            "arith.minsi", [tiles.apply("arith.maxsi", [tile, zero]), tiles.index(length)]
        )

    def term(start: ir.Value, stop: ir.Value, step: Expr) -> ir.Value:
        position = tiles.apply("arith.addi", [start, tiles.index(step)])
        is_inside = tiles.compare("slt", position, stop)
        place = tiles.bind_index(tiles.apply("arith.select", [is_inside, position, zero]), length)
        tile = reader()(given.terms, (place, *index[1:]), guards)
        return tiles.apply("arith.select", [is_inside, tile, neutral])

    for number in range(given.starts.type.shape[1]):
        start, stop = bound(given.starts, number), bound(given.stops, number)
        count = tiles.apply("arith.maxsi", [tiles.apply("arith.subi", [stop, start]), zero])
        most = tiles.thread_max(tiles.where(guards + tiles.inside(shape), count, zero), length.high)
        with tiles.loop(totals, most.ceil_div(_UNROLL)) as trip:
            terms = [term(start, stop, trip * _UNROLL + step) for step in range(_UNROLL)]
            for each in terms:
                totals[0] = tiles.apply(name, [totals[0], each])
            _check_last(totals[0].owner.operation)
    return totals[0]


def _check_last(last: ir.Operation) -> None:
    """No load is moved above a check, and a bad index has been replaced meanwhile."""
    for check in [op for op in operations(last.block) if op.name == "mlc.check"]:
        check.move_after(last)

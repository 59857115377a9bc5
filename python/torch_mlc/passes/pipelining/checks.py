"""What a tiled matmul must look like to be pipelined."""

from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.analysis.index_ranges import size_of
from torch_mlc.indexing import ONE, ZERO, Expr
from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import (
    body,
    constant_number,
    operations,
    producer,
    terminator,
    users,
)
from torch_mlc.passes.scheduling.dot_checks import (
    check_attention_schedule,
    check_schedule,
)


def check_program(program: ir.Operation, dots: Sequence[ir.Operation]) -> None:
    left, *right, _ = dots[0].operands
    if len(dots) == 1:
        check_schedule(program, left.type, right[0].type.shape[0], len(right))
    elif len(dots) == 2 and dots[0] in sources_of([named(dots[1]).lhs], dots[1].parent):
        check_attention_schedule(program, left.type, named(dots[1]).rhs[0].type)
    else:
        raise error_at(
            dots[-1], "a program has one 'mlc.dot', or a second that uses the first's sum"
        )
    for box in find_operations(program, ["mlc.load_box"]):
        if any(user not in dots for user in users(box.result)):
            raise error_at(box, "only 'mlc.dot' can use a box: read with 'mlc.load' to compute")
    stored = set()
    for op in find_operations(program, ["mlc.load", "mlc.store"]):
        is_store = op.name == "mlc.store"
        place = (op.attributes["offset"], *list(op.operands)[is_store:])
        if is_store:
            stored.add(place)
        elif place in stored:
            raise error_at(op, "a matmul's loads start early, and cannot read what it has stored")


def trips_of(loop: ir.Operation | None, dot: ir.Operation, program: ir.Operation) -> Expr:
    """Checks that the dot sums from zero, in a loop that counts up from zero, or in none."""
    given: Sequence[ir.Value] = list(dot.operands)[-1:] if loop is None else loop.operands
    is_outermost = (loop or dot).parent == program
    match [constant_number(value) for value in given]:
        case [0] if loop is None and is_outermost:
            return ONE
        case [0, _, 1, 0] if loop is not None and is_outermost:
            trips = size_of(named(loop).stop) or ZERO
            carried, final = body(loop).arguments[1], operations(body(loop))[-1]
            is_summed = carried in list(dot.operands)[-1:] and len(users(carried)) == 1
            if trips.low > 0 and is_summed and list(final.operands) == [dot.result]:
                return trips
    raise error_at(dot, "a dot must sum from zero, in a loop of its own that counts up from zero")


def check_key_loop(program: ir.Operation, first: ir.Operation, second: ir.Operation) -> None:
    """Only then may a step's second dot be put off until after the next step's softmax."""
    holder = first.parent
    is_plain = second.parent == holder and len(first.operands) == len(second.operands) == 3
    is_plain &= constant_number(named(first).accumulator) == 0
    if not is_plain or not (holder == program or _is_key_loop(holder, program, first, second)):
        raise error_at(
            first,
            "two dots need one loop that counts up, in which the first starts from zero with an "
            "operand from outside, and only the second adds to the first value carried",
        )


def _is_key_loop(
    loop: ir.Operation, program: ir.Operation, first: ir.Operation, second: ir.Operation
) -> bool:
    if loop.name != "scf.for" or loop.parent != program or not loop.results:
        return False
    sums, *rows = terminator(body(loop)).operands
    early = sources_of([*rows, *list(second.operands)[:2]], loop)
    queries = producer(named(first).lhs)
    return (
        sums == second.result
        and constant_number(named(loop).step) == 1
        and early.isdisjoint([second, *users(body(loop).arguments[1])])
        and queries is not None
        and queries.parent == program
    )


def sources_of(values: Sequence[ir.Value], holder: ir.Operation) -> set[ir.Operation]:
    """The ops of a loop or a function that the values need."""
    needed, found = set(values), set()
    for op in reversed(operations(body(holder))):
        if not needed.isdisjoint(op.results):
            found.add(op)
            needed.update(op.operands)
    return found

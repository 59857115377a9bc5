"""What a tiled matmul must look like to be pipelined."""

from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.analysis.index_ranges import size_of
from torch_mlc.indexing import ZERO
from torch_mlc.ir import builder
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
    if held := held_dots(dots):
        check_attention_schedule(program, [named(d).lhs for d in dots if d not in held], held)
        _check_key_loop(program, dots)
    elif len(dots) == 1:
        check_schedule(program, left.type, right[0].type.shape[0], len(right))
        _check_sum(dots[0], program)
    else:
        raise error_at(dots[-1], "a program has one 'mlc.dot', or some that use the others' sums")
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


def _check_sum(dot: ir.Operation, program: ir.Operation) -> None:
    """A dot by itself sums from zero, in a loop that counts up from zero, or in none."""
    loop = dot.parent if dot.parent.name == "scf.for" else None
    given: Sequence[ir.Value] = list(dot.operands)[-1:] if loop is None else loop.operands
    is_outermost = (loop or dot).parent == program
    match [constant_number(value) for value in given]:
        case [0] if loop is None and is_outermost:
            return
        case [0, _, 1, 0] if loop is not None and is_outermost:
            trips = size_of(named(loop).stop) or ZERO
            carried, final = body(loop).arguments[1], operations(body(loop))[-1]
            is_summed = carried in list(dot.operands)[-1:] and len(users(carried)) == 1
            if trips.low > 0 and is_summed and list(final.operands) == [dot.result]:
                return
    raise error_at(dot, "a dot must sum from zero, in a loop of its own that counts up from zero")


def held_dots(dots: Sequence[ir.Operation]) -> list[ir.Operation]:
    """Those whose left operand is computed from another's sum, and so is in registers."""
    return [d for d in dots if not sources_of([named(d).lhs], d.parent).isdisjoint(dots)]


def is_deferred(dot: ir.Operation) -> bool:
    return "stage" in dot.attributes and dot.attributes["stage"] == builder.integer_attr(1)


def _check_key_loop(program: ir.Operation, dots: Sequence[ir.Operation]) -> None:
    holder, held = dots[0].parent, held_dots(dots)
    loop = None if holder == program else holder
    is_plain = loop is None or (
        (loop.name, loop.parent) == ("scf.for", program) and constant_number(named(loop).step) == 1
    )
    if not is_plain or any(dot.parent != holder or len(named(dot).rhs) != 1 for dot in dots):
        raise error_at(dots[0], "several dots need one loop that counts up, and one 'rhs' each")
    carried = list(body(loop).arguments)[1:] if loop else []
    computed = {*dots, *(user for value in carried for user in users(value))}
    for dot in dots:
        if (
            not computed.isdisjoint(sources_of(named(dot).rhs, holder))
            or dot.operands[1] in carried
        ):
            raise error_at(dot, "a dot's right operand must come from memory")
        source, is_staged = producer(named(dot).lhs), dot not in held
        starts_empty = constant_number(named(dot).accumulator) == 0
        if is_staged and (source is None or source.parent != program or not starts_empty):
            raise error_at(dot, "a first dot starts from zero, with a left operand from outside")
    if loop is not None:
        _check_deferred([*filter(is_deferred, dots)], dots, held, loop)


def _check_deferred(
    deferred: list[ir.Operation],
    dots: Sequence[ir.Operation],
    held: list[ir.Operation],
    loop: ir.Operation,
) -> None:
    """A dot can be put off only if nothing but its own next sum needs it."""
    yielded = list(terminator(body(loop)).operands)
    for dot in deferred:
        if dot not in held or users(dot.result) != [terminator(body(loop))]:
            raise error_at(
                dot, "a dot of stage 1 must be held, and only give a value that is carried"
            )
        sums = body(loop).arguments[1 + yielded.index(dot.result)]
        others = [value for value in yielded if value not in [each.result for each in deferred]]
        others += [v for each in dots for v in each.operands if v != named(dot).accumulator]
        if sums in others or not sources_of(others, loop).isdisjoint(users(sums)):
            raise error_at(dot, "only a dot of stage 1 can use the sum that it carries")


def sources_of(values: Sequence[ir.Value], holder: ir.Operation) -> set[ir.Operation]:
    """The ops of a loop or a function that the values need."""
    needed, found = set(values), set()
    for op in reversed(operations(body(holder))):
        if not needed.isdisjoint(op.results):
            found.add(op)
            needed.update(op.operands)
    return found

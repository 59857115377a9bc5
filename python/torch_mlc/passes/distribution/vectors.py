"""Rearranging the flat vector in which a thread holds its part of a tile."""

from collections.abc import Callable, Sequence
from functools import reduce

from torch_mlir import ir

from torch_mlc.ir import builder


def vector_type(length: int, element: ir.Type) -> ir.VectorType:
    return ir.VectorType.get([length], element)


def length_of(vector: ir.Value) -> int:
    return int(vector.type.shape[0])


def from_elements(scalars: Sequence[ir.Value]) -> ir.Value:
    return builder.value(
        "vector.from_elements", scalars, vector_type(len(scalars), scalars[0].type)
    )


def constant(element: ir.Type, numbers: Sequence[int]) -> ir.Value:
    type_, each = (
        vector_type(len(numbers), element),
        [ir.IntegerAttr.get(element, n) for n in numbers],
    )
    return builder.value("arith.constant", [], type_, value=ir.DenseElementsAttr.get(each, type_))


def any_of(flags: ir.Value) -> ir.Value:
    kind = ir.Attribute.parse("#vector.kind<or>")
    return builder.value("vector.reduction", [flags], flags.type.element_type, kind=kind)


def any_flag(flags: ir.Value) -> ir.Value:
    """`any_of` for a GPU's predicates, which LLVM would first pack into an integer."""
    each = (element_at(flags, n) for n in range(length_of(flags)))
    return reduce(lambda *pair: builder.value("arith.ori", pair), each)


def element_at(vector: ir.Value, position: int) -> ir.Value:
    static = ir.DenseI64ArrayAttr.get([position])
    return builder.value(
        "vector.extract", [vector], vector.type.element_type, static_position=static
    )


def shuffle(first: ir.Value, second: ir.Value, positions: Sequence[int]) -> ir.Value:
    type_ = vector_type(len(positions), first.type.element_type)
    mask = ir.DenseI64ArrayAttr.get(list(positions))
    return builder.value("vector.shuffle", [first, second], type_, mask=mask)


def pick(vector: ir.Value, positions: Sequence[int]) -> ir.Value:
    if list(positions) == list(range(length_of(vector))):
        return vector
    return shuffle(vector, vector, positions)


def concatenate(vectors: Sequence[ir.Value]) -> ir.Value:
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first, second = concatenate(vectors[:half]), concatenate(vectors[half:])
    return shuffle(first, second, range(length_of(first) + length_of(second)))


def split(vector: ir.Value, length: int) -> list[ir.Value]:
    return [pick(vector, range(n, n + length)) for n in range(0, length_of(vector), length)]


def one_by_one(function: Callable[..., ir.Value], *operands: ir.Value) -> ir.Value:
    """A loop with one copy of the function's code, for a path that is seldom taken. Registers
    cannot be indexed, so the operands rotate, and the results take the first one's place."""
    count = length_of(operands[0])
    start, stop, step = (builder.constant(builder.integer_type(32), n) for n in (0, count, 1))
    loop, block = builder.loop(start, stop, step, operands)
    with ir.InsertionPoint(block):
        _, *turning = block.arguments
        firsts = [pick(vector, [0]) for vector in turning]
        pairs = zip(turning, [function(*firsts), *firsts[1:]], strict=True)
        builder.create("scf.yield", [shuffle(*pair, range(1, count + 1)) for pair in pairs])
    return loop.results[0]


def transpose(vector: ir.Value, rows: int) -> ir.Value:
    """Of a matrix that lies row by row. Each round interleaves its two halves, by shuffles of two
    registers. Given one shuffle of the whole, LLVM would build each register from all others."""
    length = length_of(vector)
    columns = length // rows
    if 1 in (rows, columns) or length & (length - 1):
        return pick(vector, [r * columns + c for c in range(columns) for r in range(rows)])
    width = max(rows, columns)
    mixed = [n // 2 + n % 2 * width for n in range(2 * width)]
    parts = split(vector, width)
    for _ in range(rows.bit_length() - 1):
        pairs = zip(parts, parts[len(parts) // 2 :], strict=False)
        parts = [shuffle(*pair, half) for pair in pairs for half in (mixed[:width], mixed[width:])]
    return concatenate(parts)


def slide(window: ir.Value, distance: ir.Value) -> ir.Value:
    """The half of `window` that ends `distance` elements before its end. That i32 is less than
    half the length, which is a power of two.

    Registers cannot be indexed, so whole words move by one select for each bit of the distance.
    The rest is a shift of each two neighbouring words, which a GPU does in one instruction.
    """
    i32, i64 = builder.integer_type(32), builder.integer_type(64)
    element, length = window.type.element_type, length_of(window) // 2
    count = length * element.width // 32
    words = builder.value("vector.bitcast", [window], vector_type(2 * count, i32))
    bits = builder.value("arith.muli", [distance, builder.constant(i32, element.width)])

    def masked(mask: int) -> ir.Value:
        return builder.value("arith.andi", [bits, builder.constant(i32, mask)])

    for step in (count >> n for n in range(1, count.bit_length())):
        moves = builder.compare("ne", masked(32 * step), builder.constant(i32, 0))
        earlier, later = (pick(words, range(n, n + count + step)) for n in (0, step))
        words = builder.select(moves, earlier, later)
    if element.width < 32:
        neighbours = pick(words, [n + side for n in range(count) for side in (0, 1)])
        pairs = builder.value("vector.bitcast", [neighbours], vector_type(count, i64))
        down = builder.value("arith.subi", [builder.constant(i32, 32), masked(31)])
        down = from_elements([builder.cast("arith.extui", down, i64)] * count)
        words = builder.cast("arith.trunci", builder.value("arith.shrui", [pairs, down]), i32)
    else:
        words = pick(words, range(1, count + 1))
    return builder.value("vector.bitcast", [words], vector_type(length, element))

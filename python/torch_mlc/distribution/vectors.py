"""Rearranging the flat vector in which a thread holds its part of a tile."""

from collections.abc import Sequence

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


def element_at(vector: ir.Value, position: int) -> ir.Value:
    static = ir.DenseI64ArrayAttr.get([position])
    return builder.value(
        "vector.extract", [vector], vector.type.element_type, static_position=static
    )


def _shuffle(first: ir.Value, second: ir.Value, positions: Sequence[int]) -> ir.Value:
    type_ = vector_type(len(positions), first.type.element_type)
    mask = ir.DenseI64ArrayAttr.get(list(positions))
    return builder.value("vector.shuffle", [first, second], type_, mask=mask)


def pick(vector: ir.Value, positions: Sequence[int]) -> ir.Value:
    if list(positions) == list(range(length_of(vector))):
        return vector
    return _shuffle(vector, vector, positions)


def concatenate(vectors: Sequence[ir.Value]) -> ir.Value:
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first, second = concatenate(vectors[:half]), concatenate(vectors[half:])
    return _shuffle(first, second, range(length_of(first) + length_of(second)))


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

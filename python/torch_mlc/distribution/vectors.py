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

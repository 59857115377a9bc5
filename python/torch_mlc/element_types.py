"""The types of a tensor's elements."""

from typing import NamedTuple


class ElementType(NamedTuple):
    """An element takes `bits` in memory, and arithmetic on it is `computed_as` another type."""

    dtype: str
    mlir: str
    bits: int
    computed_as: str


# MLIR's integers have no sign, so uint8 is known only from the buffer attribute.
ELEMENT_TYPES = (
    ElementType("uint8", "i8", 8, "i8"),
    ElementType("bool", "i1", 8, "i1"),
    ElementType("int8", "i8", 8, "i8"),
    ElementType("int16", "i16", 16, "i16"),
    ElementType("int32", "i32", 32, "i32"),
    ElementType("int64", "i64", 64, "i64"),
    ElementType("float8_e4m3fn", "f8E4M3FN", 8, "f32"),
    ElementType("float8_e5m2", "f8E5M2", 8, "f32"),
    ElementType("float16", "f16", 16, "f32"),
    ElementType("bfloat16", "bf16", 16, "f32"),
    ElementType("float32", "f32", 32, "f32"),
    ElementType("float64", "f64", 64, "f64"),
)

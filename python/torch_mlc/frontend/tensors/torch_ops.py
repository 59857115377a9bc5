"""Creating ops and types of torch-mlir's `torch` dialect."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch_mlir import ir

from torch_mlc.ir import builder

# For each dtype, its element type and its number in ATen's `ScalarType`.
_DTYPES = {
    torch.uint8: ("ui8", 0),
    torch.int8: ("si8", 1),
    torch.int16: ("si16", 2),
    torch.int32: ("si32", 3),
    torch.int64: ("si64", 4),
    torch.float16: ("f16", 5),
    torch.float32: ("f32", 6),
    torch.float64: ("f64", 7),
    torch.bool: ("i1", 11),
    torch.bfloat16: ("bf16", 15),
    torch.float8_e5m2: ("f8E5M2", 23),
    torch.float8_e4m3fn: ("f8E4M3FN", 24),
}

Operand: TypeAlias = ir.Value | bool | int | list[int] | torch.dtype | None


def vtensor_type(shape: Sequence[int], dtype: torch.dtype) -> ir.Type:
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in shape)
    return ir.Type.parse(f"!torch.vtensor<[{sizes}],{_DTYPES[dtype][0]}>")


def aten(name: str, operands: Sequence[Operand], *results: ir.Type) -> ir.Value:
    """The first result of `torch.aten.<name>`."""
    return builder.create(f"torch.aten.{name}", [_value(o) for o in operands], results).results[0]


def _value(operand: Operand) -> ir.Value:
    if isinstance(operand, torch.dtype):
        return _value(_DTYPES[operand][1])
    if operand is None:
        return _constant("none")
    if isinstance(operand, bool):
        return _constant("bool", value=ir.BoolAttr.get(operand))
    if isinstance(operand, int):
        return _constant("int", value=builder.integer_attr(operand))
    if isinstance(operand, list):
        items = [_value(item) for item in operand]
        return builder.value("torch.prim.ListConstruct", items, ir.Type.parse("!torch.list<int>"))
    return operand


def _constant(kind: str, **attributes: ir.Attribute) -> ir.Value:
    return builder.value(
        f"torch.constant.{kind}", [], ir.Type.parse(f"!torch.{kind}"), **attributes
    )

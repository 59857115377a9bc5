"""PTX that no NVVM op stands for."""

from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.ir import builder


def inline_ptx(
    text: str,
    constraints: Sequence[str],
    operands: Sequence[ir.Value],
    types: Sequence[ir.Type] = (),
    *,
    has_side_effects: bool = False,
) -> ir.Operation:
    attributes = {
        "asm_string": ir.StringAttr.get(text),
        "constraints": ir.StringAttr.get(",".join(constraints)),
    }
    if has_side_effects:
        attributes["has_side_effects"] = ir.UnitAttr.get()
    return builder.create("llvm.inline_asm", operands, types, attributes)

"""The tensor cores' instructions. NVVM passes their registers one by one, or in a struct."""

from collections.abc import Sequence

from torch_mlir import ir

from mlc_dialects import MatrixAttr
from torch_mlc.analysis.contractions import is_zero
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import element_bytes
from torch_mlc.ir.instructions import MMA, WGMMA, instruction_of
from torch_mlc.ir.operands import named
from torch_mlc.passes.distribution import vectors
from torch_mlc.passes.nvvm.addresses import (
    shared_pointer,
    split_constant,
    start_of,
    to_word,
    word,
)
from torch_mlc.passes.nvvm.inline_ptx import inline_ptx

# PTX's name for each type of sums, and the constraint for its registers.
_SUMS = {"f32": ("f32", "f"), "i32": ("s32", "r")}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
# A descriptor counts in units of 16 bytes. It has no room for the higher bits of an address,
# which tell the blocks of a cluster apart.
_UNIT, _ADDRESS_MASK = 16, 0x3FFFF


def load_matrices(op: ir.Operation) -> ir.Value:
    i32 = builder.integer_type(32)
    attributes = _parse(
        num="4 : i32",
        layout=_layout(by_rows="transposed" not in op.attributes),
        shape="#nvvm.ld_st_matrix_shape<m = 8, n = 8>",
        eltType="#nvvm.ld_st_matrix_elt_type<b16>",
    )
    pointer = shared_pointer(*op.operands)
    words = builder.value("nvvm.ldmatrix", [pointer], _struct_type(i32, 4), **attributes)
    return builder.value("vector.bitcast", [_from_struct(words, i32, 4)], op.result.type)


def warp_mma(op: ir.Operation) -> ir.Value:
    lhs, rhs, accumulator = op.operands
    instruction, f32 = instruction_of(MMA, lhs.type.element_type), accumulator.type.element_type
    kind = f"#nvvm.mma_type<{instruction.precision.name}>"
    attributes = _parse(
        shape=f"#nvvm.shape<m = 16, n = 8, k = {instruction.k}>",
        layoutA=_layout(by_rows=True),
        layoutB=_layout(by_rows=False),
        multiplicandAPtxType=kind,
        multiplicandBPtxType=kind,
    )
    groups = [_registers(lhs), _registers(rhs), _scalars(accumulator)]
    product = builder.segmented("nvvm.mma.sync", groups, [_struct_type(f32, 4)], attributes)
    return _from_struct(product.result, f32, 4)


def warpgroup_mma(op: ir.Operation) -> ir.Value:
    lhs, lhs_index, rhs, rhs_index, accumulator = op.operands
    left, right = op.attributes["lhs_matrix"], op.attributes["rhs_matrix"]
    count, instruction = (
        vectors.length_of(accumulator),
        instruction_of(WGMMA, lhs.type.element_type),
    )
    kinds = [instruction_of(WGMMA, each.type.element_type).precision.name for each in (lhs, rhs)]
    # The instruction can ignore its accumulators, which then need not be cleared.
    is_fresh, element = is_zero(accumulator), accumulator.type.element_type
    attributes = _parse(
        shape=f"#nvvm.shape<m = 64, n = {2 * count}, k = {instruction.k}>",
        typeA=f"#nvvm.wgmma_type<{kinds[0]}>",
        typeB=f"#nvvm.wgmma_type<{kinds[1]}>",
        typeD=f"#nvvm.wgmma_type<{_SUMS[str(element)][0]}>",
        scaleA="#nvvm.wgmma_scale_in<one>",
        scaleB="#nvvm.wgmma_scale_in<one>",
        scaleD=f"#nvvm.wgmma_scale_out<{'zero' if is_fresh else 'one'}>",
        layoutA=_layout(by_rows=not left.transposed.value),
        layoutB=_layout(by_rows=bool(right.transposed.value)),
    )
    descriptors = [_descriptor(lhs, lhs_index, left), _descriptor(rhs, rhs_index, right)]
    start = _to_struct(element, count, [] if is_fresh else _scalars(accumulator))
    sums = builder.value("nvvm.wgmma.mma_async", [start, *descriptors], **attributes)
    return _from_struct(sums, element, count)


def warpgroup_mma_held(op: ir.Operation) -> ir.Value:
    """NVVM has only the form whose left operand is in shared memory."""
    lhs, rhs, rhs_index, accumulator = op.operands
    matrix, kind, scalars = (
        op.attributes["rhs_matrix"],
        lhs.type.element_type,
        _scalars(accumulator),
    )
    words = builder.value("vector.bitcast", [lhs], vectors.vector_type(4, builder.integer_type(32)))
    count = len(scalars)
    sums, left = (
        ", ".join(f"${n}" for n in span) for span in (range(count), range(2 * count, 2 * count + 4))
    )
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} {{{sums}}}, "
        f"{{{left}}}, ${2 * count + 4}, 1, 1, 1, {int(matrix.transposed.value)};"
    )
    others = [*_scalars(words), _descriptor(rhs, rhs_index, matrix)]
    return _in_place(text, scalars, others, [*"rrrrl"])


def warpgroup_wait(op: ir.Operation) -> ir.Value:
    """NVVM's wait has no operands, so LLVM would be free to move a use of the sums above it.
    They pass through an empty piece of assembly, which stays where it is."""
    pending = op.attributes.get("pending", builder.integer_attr(0))
    builder.create("nvvm.wgmma.wait.group.sync.aligned", attributes={"group": pending})
    return _in_place("", _scalars(named(op).accumulator), [], ["~{memory}"])


def _in_place(
    text: str, sums: Sequence[ir.Value], others: Sequence[ir.Value], constraints: Sequence[str]
) -> ir.Value:
    """Assembly that reads and writes the sums' registers. `constraints` are for the others."""
    element, count = sums[0].type, len(sums)
    tied = [f"={_SUMS[str(element)][1]}"] * count + [str(number) for number in range(count)]
    types = [_struct_type(element, count)]
    op = inline_ptx(text, [*tied, *constraints], [*sums, *others], types, has_side_effects=True)
    return _from_struct(op.result, element, count)


def _descriptor(buffer: ir.Value, index: ir.Value, matrix: MatrixAttr) -> ir.Value:
    """Only the low word varies. The index's constant is added last, so that the instructions of
    one step share the rest."""
    items = _UNIT // element_bytes(buffer.type.element_type)
    varying, constant = split_constant(index, items)
    start = builder.value("arith.andi", [to_word(start_of(buffer)), word(_ADDRESS_MASK)])
    start = builder.value("arith.divui", [start, word(_UNIT)])
    units = builder.value("arith.shrsi", [varying, word(items.bit_length() - 1)])
    fixed = (matrix.leading.value // _UNIT << 16) + constant // items
    low = builder.value("arith.addi", [builder.value("arith.addi", [start, units]), word(fixed)])
    high = _SWIZZLE_MODES[matrix.swizzle.value] << 30 | matrix.stride.value // _UNIT
    i64 = builder.integer_type(64)
    fields = builder.constant(i64, int.from_bytes((high << 32).to_bytes(8), signed=True))
    return builder.value("arith.ori", [builder.cast("arith.extui", low, i64), fields])


def _registers(fragment: ir.Value) -> list[ir.Value]:
    element, i32 = fragment.type.element_type, builder.integer_type(32)
    if isinstance(element, ir.F32Type):
        rounding = _parse(rnd="#nvvm.fp_rnd_mode<rna>")
        convert = "nvvm.convert.float.to.tf32"
        return [builder.value(convert, [x], i32, **rounding) for x in _scalars(fragment)]
    count = vectors.length_of(fragment) // 2
    if isinstance(element, ir.F16Type):
        return [vectors.pick(fragment, [2 * n, 2 * n + 1]) for n in range(count)]
    return _scalars(builder.value("vector.bitcast", [fragment], vectors.vector_type(count, i32)))


def _layout(*, by_rows: bool) -> str:
    return "#nvvm.mma_layout<row>" if by_rows else "#nvvm.mma_layout<col>"


def _parse(**attributes: str) -> dict[str, ir.Attribute]:
    return {name: ir.Attribute.parse(text) for name, text in attributes.items()}


def _scalars(vector: ir.Value) -> list[ir.Value]:
    return [vectors.element_at(vector, n) for n in range(vectors.length_of(vector))]


def _struct_type(element: ir.Type, count: int) -> ir.Type:
    return ir.Type.parse(f"!llvm.struct<({', '.join([str(element)] * count)})>")


def _to_struct(element: ir.Type, count: int, scalars: Sequence[ir.Value]) -> ir.Value:
    struct = builder.value("llvm.mlir.undef", [], _struct_type(element, count))
    for n, scalar in enumerate(scalars):
        position = ir.DenseI64ArrayAttr.get([n])
        struct = builder.value("llvm.insertvalue", [struct, scalar], position=position)
    return struct


def _from_struct(struct: ir.Value, element: ir.Type, count: int) -> ir.Value:
    positions = (ir.DenseI64ArrayAttr.get([n]) for n in range(count))
    fields = [builder.value("llvm.extractvalue", [struct], element, position=p) for p in positions]
    return vectors.from_elements(fields)

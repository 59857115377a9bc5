"""Takes the branches out of a stencil's kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.buffers import element_bytes
from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.module import JAM, code_modules
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import body, constant_number, operations, replace
from torch_mlc.passes.distribution import vectors
from torch_mlc.passes.nvvm.addresses import global_pointer
from torch_mlc.passes.nvvm.inline_ptx import inline_ptx

# These cannot fail, whatever the guard.
_HARMLESS = {
    *(f"arith.{name}" for name in ("addi", "subi", "muli", "index_cast", "index_castui")),
    *("vector.bitcast", "vector.shuffle"),
}
_WORD_BYTES = 4


@dataclass(frozen=True)
class PredicateAccesses(Pass):
    """In a jammed kernel, makes each guarded load or store one predicated instruction.

        scf.if %p { vector.load %x[%i] } else { zeros }   ->   mov %r, 0;  @p ld.global %r, [%a]
        scf.if %p { vector.store %v, %y[%i] }             ->   @p st.global [%a], %r

    LLVM sinks arithmetic past branches, to where it is used. That would undo
    `mlc-interleave-jams`, and keep the whole window in registers.
    """

    name = "mlc-predicate-accesses"

    def run(self, module: ir.Module) -> None:
        for code in (code for code in code_modules(module) if JAM in code.attributes):
            for branch in [*filter(_only_accesses, find_operations(code, ["scf.if"]))]:
                *before, access, _ = operations(body(branch))
                for op in before:
                    op.move_before(branch)
                with ir.InsertionPoint(branch), access.location:
                    build = _load if access.results else _store
                    replace(branch, build(access, branch.operands[0]))


def _only_accesses(branch: ir.Operation) -> bool:
    """Whether it loads or stores one aligned vector in global memory. A load's default is zero."""
    *before, end = operations(body(branch))
    otherwise = [op for block in branch.regions[1] for op in operations(block)]
    if not before or before[-1].name not in ("vector.load", "vector.store") or otherwise[1:]:
        return False
    access = before.pop()
    *data, buffer, _ = access.operands
    size, alignment = _bytes([*data, *access.results][0].type), access.attributes.get("alignment")
    return (
        all(op.name in _HARMLESS for op in before)
        and [*end.operands] == [*access.results]
        and all(_is_zero(value) for op in otherwise for value in op.operands)
        and buffer.type.memory_space is None
        and size in (1, 2, 4, 8, 16)
        and alignment is not None
        and alignment.value >= size
    )


def _is_zero(vector: ir.Value) -> bool:
    number = constant_number(vector)
    return number == 0 and math.copysign(1, number) > 0


def _bytes(vector: ir.Type) -> int:
    return int(vector.shape[0] * element_bytes(vector.element_type))


def _words(vector: ir.Type) -> ir.Type:
    """The same bits as words, or as one narrower integer."""
    size = _bytes(vector)
    element = builder.integer_type(8 * min(size, _WORD_BYTES))
    return vectors.vector_type(max(size // _WORD_BYTES, 1), element)


def _load(load: ir.Operation, condition: ir.Value) -> list[ir.Value]:
    type_, i32 = _words(load.result.type), builder.integer_type(32)
    count = type_.shape[0]
    text = "".join(f"mov.b32 ${n}, 0; " for n in range(count))
    text += f"@${count + 1} ld{_suffix(type_)} {_registers(count)}, [${count}];"
    both = ir.Type.parse(f"!llvm.struct<({', '.join(['i32'] * count)})>") if count > 1 else i32
    operands = [global_pointer(*load.operands), condition]
    words = [result := _assembly(text, [*["=r"] * count, "l", "b"], operands, [both]).result]
    if count > 1:
        places = (ir.DenseI64ArrayAttr.get([n]) for n in range(count))
        words = [builder.value("llvm.extractvalue", [result], i32, position=p) for p in places]
    elif type_.element_type != i32:
        words = [builder.cast("arith.trunci", result, type_.element_type)]
    return [builder.value("vector.bitcast", [vectors.from_elements(words)], load.result.type)]


def _store(store: ir.Operation, condition: ir.Value) -> list[ir.Value]:
    data, *place = store.operands
    type_, i32 = _words(data.type), builder.integer_type(32)
    count, bits = type_.shape[0], builder.value("vector.bitcast", [data], type_)
    bits = bits if type_.element_type == i32 else builder.cast("arith.extui", bits, i32)
    words = [vectors.element_at(bits, n) for n in range(count)]
    text = f"@${count + 1} st{_suffix(type_)} [${count}], {_registers(count)};"
    _assembly(text, [*"r" * count, "l", "b"], [*words, global_pointer(*place), condition], [])
    return []


def _suffix(words: ir.Type) -> str:
    count = words.shape[0]
    return f".global{f'.v{count}' * (count > 1)}.u{words.element_type.width}"


def _registers(count: int) -> str:
    return "{" + ", ".join(f"${n}" for n in range(count)) + "}"


def _assembly(
    text: str, constraints: Sequence[str], operands: Sequence[ir.Value], types: Sequence[ir.Type]
) -> ir.Operation:
    """It keeps its place among other accesses, since a result may be written over an input."""
    return inline_ptx(text, [*constraints, "~{memory}"], operands, types, has_side_effects=True)

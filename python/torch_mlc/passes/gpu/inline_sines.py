"""Sines and cosines whose rare path, for huge angles, is shared by a thread's elements."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.module import code_modules
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import nested_operations, replace
from torch_mlc.passes.distribution import vector_math, vectors
from torch_mlc.passes.distribution.vector_dsl import Numbers

_FORMULAS = {"math.sin": vector_math.sin, "math.cos": vector_math.cos}


@dataclass(frozen=True)
class InlineSines(Pass):
    """Writes out `sin` and `cos` of f32, and leaves only huge angles to libdevice.

        math.sin %x : vector<8xf32>   ->   math.fma ...
                                           scf.if %any_huge { scf.for { math.sin : vector<1xf32> } }

    libdevice branches for each element, so their instructions cannot overlap, and each has its own
    copy of the long reduction of a huge angle.
    """

    name = "mlc-inline-sines"

    def run(self, module: ir.Module) -> None:
        for code in code_modules(module):
            for op in [*filter(_is_sine, nested_operations(code))]:
                with ir.InsertionPoint(op), op.location:
                    x = Numbers(op.operands[0])
                    result = _at_any_angle(op.name, x, _FORMULAS[op.name](x))
                replace(op, [result])


def _is_sine(op: ir.Operation) -> bool:
    if op.name not in _FORMULAS:
        return False
    type_ = op.result.type
    is_vector = isinstance(type_, ir.VectorType) and type_.rank == 1
    return is_vector and isinstance(type_.element_type, ir.F32Type)


def _at_any_angle(name: str, x: Numbers, usual: Numbers) -> ir.Value:
    def if_huge(result_or_angle: ir.Value) -> ir.Value:
        each = Numbers(result_or_angle)
        return each.replaced(vector_math.is_huge_angle(each), each.apply(name)).value

    is_huge = vector_math.is_huge_angle(x)
    return builder.rarely(
        vectors.any_flag(is_huge),
        lambda: vectors.one_by_one(if_huge, usual.replaced(is_huge, x).value),
        usual.value,
    )

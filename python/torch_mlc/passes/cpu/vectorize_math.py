"""Functions that LLVM would compute one element at a time, by calls to libm."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.module import code_modules
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import nested_operations, replace
from torch_mlc.passes.cpu.sleef import Sleef
from torch_mlc.passes.distribution import vector_math, vectors
from torch_mlc.passes.distribution.vector_dsl import Numbers


@dataclass(frozen=True)
class VectorizeMath(Pass):
    """Writes out the commonest functions in f32, and calls a vector library for the others.

        math.exp %x : vector<32xf32>    ->   math.fma ...
        math.atan %x : vector<32xf32>   ->   call @Sleef_atanf16_u10, twice

    With `scales-floats`, the processor has an instruction for `llvm.ldexp`.
    """

    name = "mlc-vectorize-math"
    vector_bytes: int = 32
    scales_floats: bool = False

    def run(self, module: ir.Module) -> None:
        for code in (code for code in code_modules(module) if code.name == "builtin.module"):
            sleef = Sleef(code, self.vector_bytes)
            for op in [*filter(_is_function, nested_operations(code))]:
                with ir.InsertionPoint(op), op.location:
                    result = self._written_out(op, sleef) or sleef.apply(op.name, [*op.operands])
                if result is not None:
                    replace(op, [result])

    def _written_out(self, op: ir.Operation, sleef: Sleef) -> ir.Value | None:
        rules: dict[str, Callable[[Numbers], Numbers]] = {
            "math.exp": partial(vector_math.exp, scales_floats=self.scales_floats),
            "math.log": vector_math.log,
            "math.log1p": vector_math.log1p,
            "math.tanh": vector_math.tanh,
            "math.erf": vector_math.erf,
            "math.sin": lambda x: _at_any_angle(op.name, x, vector_math.sin(x), sleef),
            "math.cos": lambda x: _at_any_angle(op.name, x, vector_math.cos(x), sleef),
        }
        if op.name not in rules or not isinstance(op.result.type.element_type, ir.F32Type):
            return None
        return rules[op.name](Numbers(op.operands[0])).value


def _is_function(op: ir.Operation) -> bool:
    if not op.name.startswith("math.") and op.name != "arith.remf":
        return False
    type_ = op.results[0].type
    is_vector = isinstance(type_, ir.VectorType) and type_.rank == 1
    return is_vector and isinstance(type_.element_type, ir.F32Type | ir.F64Type)


def _at_any_angle(name: str, x: Numbers, usual: Numbers, sleef: Sleef) -> Numbers:
    """Only the lanes that need the library take its result, so none depends on its neighbours."""
    is_huge = vector_math.is_huge_angle(x)

    def exact() -> ir.Value:
        return usual.replaced(is_huge, Numbers(sleef.apply(name, [x.value]))).value

    return Numbers(builder.rarely(vectors.any_of(is_huge), exact, usual.value))

"""Divisions by one number, which share its reciprocal and still round as IEEE 754 asks."""

from dataclasses import dataclass
from functools import partial

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.module import code_modules
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import constant_number, nested_operations, produced_by, replace
from torch_mlc.passes.distribution import vectors
from torch_mlc.passes.distribution.vector_dsl import Numbers

# Between these, no quotient or remainder overflows or is subnormal.
_LEAST, _GREATEST = 2.0**-60, 2.0**60
_MIN_USES = 3
# The dividends behind one branch. With more, its loop makes a large tile spill.
_GROUP = 8


@dataclass(frozen=True)
class ShareReciprocals(Pass):
    """Divides f32 by a divisor that a thread's elements share, with three multiply-adds each.

        arith.divf %x, %repeated   ->   scf.if %any_extreme { scf.for { arith.divf } } else {
                                          %q = %x * %reciprocal
                                          %q + (%x - %q * %repeated) * %reciprocal
                                        }

    The remainder is exact, and the corrected quotient is the nearest float, as Markstein showed.
    ptxas gives each division its own reciprocal and its own branch, so that none overlaps the next.
    """

    name = "mlc-share-reciprocals"

    def run(self, module: ir.Module) -> None:
        for code in code_modules(module):
            divisions = [op for op in nested_operations(code) if op.name == "arith.divf"]
            for op in filter(_is_exact_f32, divisions):
                with ir.InsertionPoint(op), op.location:
                    result = _shared(*op.operands)
                if result is not None:
                    replace(op, [result])


def _is_exact_f32(op: ir.Operation) -> bool:
    type_ = op.result.type
    if not isinstance(type_, ir.VectorType) or type_.rank != 1:
        return False
    return isinstance(type_.element_type, ir.F32Type) and "afn" not in str(
        op.attributes["fastmath"]
    )


def _shared(dividends: ir.Value, divisors: ir.Value) -> ir.Value | None:
    count = vectors.length_of(dividends)
    shuffle = produced_by(divisors, "vector.shuffle")
    if constant_number(divisors) is not None:
        sources = [0] * count
    else:
        sources = list(shuffle.attributes["mask"] if shuffle else range(count))
    distinct = [*dict.fromkeys(sources)]
    if _MIN_USES * len(distinct) > count:
        return None
    own = Numbers(vectors.pick(divisors, [sources.index(source) for source in distinct]))
    reciprocals = (Numbers(builder.constant(own.value.type, 1)) / own).value
    is_extreme = builder.value("arith.ori", [abs(own).test("<", _LEAST), _is_huge(own)])
    groups = []
    for start in range(0, count, _GROUP):
        span = range(start, min(start + _GROUP, count))
        places = [distinct.index(sources[n]) for n in span]
        x, y = (Numbers(vectors.pick(side, span)) for side in (dividends, divisors))
        flags = vectors.pick(is_extreme, [*dict.fromkeys(places)])
        groups.append(_quotients(x, y, Numbers(vectors.pick(reciprocals, places)), flags))
    return vectors.concatenate(groups)


def _quotients(x: Numbers, y: Numbers, reciprocal: Numbers, is_extreme: ir.Value) -> ir.Value:
    least = Numbers(builder.constant(x.value.type, _LEAST))
    is_tiny = builder.compare("ult", *(((side.bits << 1) - 1).value for side in (x, least)))
    flags = vectors.concatenate([is_tiny, _is_huge(x), is_extreme])
    # Computed before the branch, the quotients would take registers beside the dividends.
    arms = (
        partial(vectors.one_by_one, _divide, x.value, y.value),
        partial(_corrected, x, y, reciprocal),
    )
    return builder.rarely_else(vectors.any_flag(flags), x.value.type, *arms)


def _corrected(x: Numbers, y: Numbers, reciprocal: Numbers) -> ir.Value:
    first = x * reciprocal
    corrected = first.apply("arith.negf").fma(y, x).fma(reciprocal, first)
    # A zero is common, and needs no branch. But adding the remainder would lose its sign.
    return corrected.apply("math.copysign", first).value


def _divide(x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.value("arith.divf", [x, y])


def _is_huge(x: Numbers) -> ir.Value:
    return abs(x).test(">", _GREATEST)

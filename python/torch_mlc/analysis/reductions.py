"""Recognises reductions whose elements may be combined in any order."""

import math
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.analysis.accesses import payload_slice, yielded
from torch_mlc.analysis.shapes import output_operand
from torch_mlc.ir.rewriting import body, producer

_IDENTITIES = {
    **{"arith.addf": -0.0, "arith.mulf": 1.0, "arith.addi": 0, "arith.muli": 1},
    **{"arith.maximumf": -math.inf, "arith.minimumf": math.inf},
    **{"arith.maxnumf": math.nan, "arith.minnumf": math.nan},
    **{"arith.ori": 0, "arith.xori": 0, "arith.andi": -1, "arith.maxui": 0, "arith.minui": -1},
}
_SIGNED_EXTREMES = ("arith.maxsi", "arith.minsi")


class Combiner(NamedTuple):
    """The reduction is `running = name(running, contribution)`."""

    name: str
    contribution: ir.Value


def combiner_of(result: ir.Value) -> Combiner | None:
    """None if the reduction has to run in order, one element at a time."""
    generic, last = result.owner.operation, producer(yielded(result))
    if last is None or last.name not in (*_IDENTITIES, *_SIGNED_EXTREMES):
        return None
    arguments = list(body(generic).arguments)
    own = arguments[output_operand(ir.OpResult(result))]
    others = [operand for operand in last.operands if operand != own]
    if len(others) != 1:
        return None
    if not payload_slice(generic, others)[1].isdisjoint(arguments[-len(generic.results) :]):
        return None
    return Combiner(last.name, others[0])


def identity_of(name: str, element: ir.Type) -> float:
    if name not in _SIGNED_EXTREMES:
        return _IDENTITIES[name]
    half = 1 << (element.width - 1)
    return -half if name == "arith.maxsi" else half - 1

"""The ops on integers."""

from collections.abc import Callable

import numpy as np

from torch_mlc.simulator.numbers import Array, bit_width, poison, signed, unsigned, wrapped
from torch_mlc.simulator.program import Instruction, Rule

_Function = Callable[..., Array]

_PREDICATES = (np.equal, np.not_equal, *(np.less, np.less_equal, np.greater, np.greater_equal) * 2)
_FIRST_UNSIGNED_PREDICATE = 6


def _as(reading: _Function, function: _Function) -> Rule:
    return lambda op, *operands: wrapped(function(*map(reading, operands)), op.dtype)


def _division(reading: _Function, function: _Function) -> Rule:
    divide = _as(reading, function)
    return lambda op, left, right: np.where(right == 0, poison(op.dtype), divide(op, left, right))


def _shift(reading: _Function, function: _Function) -> Rule:
    def rule(op: Instruction, values: Array, distance: Array) -> Array:
        shifted = _as(reading, function)(op, values, distance)
        return np.where(unsigned(distance) < bit_width(op.dtype), shifted, poison(op.dtype))

    return rule


def _compare(op: Instruction, left: Array, right: Array) -> Array:
    predicate = op.attributes["predicate"]
    reading = signed if predicate < _FIRST_UNSIGNED_PREDICATE else unsigned
    return _PREDICATES[predicate](reading(left), reading(right))


def _divide_toward_zero(left: Array, right: Array) -> Array:
    return (left - np.fmod(left, right)) // right


def _divide_up(left: Array, right: Array) -> Array:
    return left // right + (left % right != 0)


def _power(base: Array, exponent: Array) -> Array:
    """A negative exponent leaves nothing of any base but 1 and -1."""
    negative = exponent < 0
    power = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, power)


def _extended_product(reading: _Function) -> Rule:
    def rule(op: Instruction, left: Array, right: Array) -> tuple[Array, Array]:
        bits = bit_width(op.dtype)
        product = reading(left).astype(object) * reading(right).astype(object)
        low, high = ((half % (1 << bits)).astype(np.uint64) for half in (product, product >> bits))
        return wrapped(low, op.dtype), wrapped(high, op.dtype)

    return rule


RULES: dict[str, Rule] = {
    "arith.addi": _as(signed, np.add),
    "arith.subi": _as(signed, np.subtract),
    "arith.muli": _as(signed, np.multiply),
    "arith.andi": lambda op, left, right: left & right,
    "arith.ori": lambda op, left, right: left | right,
    "arith.xori": lambda op, left, right: left ^ right,
    "arith.maxsi": _as(signed, np.maximum),
    "arith.minsi": _as(signed, np.minimum),
    "arith.maxui": _as(unsigned, np.maximum),
    "arith.minui": _as(unsigned, np.minimum),
    "arith.divsi": _division(signed, _divide_toward_zero),
    "arith.divui": _division(unsigned, np.floor_divide),
    "arith.floordivsi": _division(signed, np.floor_divide),
    "arith.ceildivsi": _division(signed, _divide_up),
    "arith.ceildivui": _division(unsigned, _divide_up),
    "arith.remsi": _division(signed, np.fmod),
    "arith.remui": _division(unsigned, np.fmod),
    "arith.shli": _shift(unsigned, np.left_shift),
    "arith.shrsi": _shift(signed, np.right_shift),
    "arith.shrui": _shift(unsigned, np.right_shift),
    "arith.mulsi_extended": _extended_product(signed),
    "arith.mului_extended": _extended_product(unsigned),
    "arith.cmpi": _compare,
    "arith.extsi": _as(signed, np.asarray),
    "arith.extui": _as(unsigned, np.asarray),
    "arith.trunci": _as(signed, np.asarray),
    "arith.index_cast": _as(signed, np.asarray),
    "arith.index_castui": _as(unsigned, np.asarray),
    "math.absi": _as(signed, np.abs),
    "math.ipowi": _as(signed, _power),
    "llvm.intr.expect": lambda op, value, likely: value,
}

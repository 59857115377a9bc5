"""The commonest functions in f32, within 3 ulp everywhere, and with no table and no branch.

Each brings its argument into a small range, where a polynomial is exact enough. The coefficients
come from `tools/fit_polynomials.py`.
"""

import math
import struct

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.passes.distribution.vector_dsl import Numbers

# expm1(r) = r + r² P(r), for |r| < log(2) / 2
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)
# log1p(f) = f + f² P(f), for 1 + f between sqrt(1/2) and sqrt(2)
_LOG1P = (
    *(-0.49999988, 0.33333325, -0.2500161, 0.20002013, -0.1660843),
    *(0.14180596, -0.132475, 0.12914729, -0.0762317),
)
# sin(r) = r + r³ P(r²) and cos(r) = 1 + r² P(r²), for |r| < π / 4
_SINE = (-0.16666654, 0.008332104, -0.00019507446)
_COSINE = (-0.5, 0.041666646, -0.0013887294, 2.4429415e-05)
# log(erfc(x)) = x P(x) - x, for x between 0 and 4
_LOG_ERFC = (
    *(-0.12837917, -0.63661957, -0.102776304, 0.019147823, 0.00016950326),
    *(-0.0016756732, 0.0006373598, -0.000118859614, 9.387673e-06),
)

# Beyond this, `sin` and `cos` would need more digits of π.
_MAX_ANGLE = 2.0**16

_MANTISSA, _BIAS, _SIGN = 23, 127, -(1 << 31)
# Floats of this size are whole numbers. Adding it rounds, and leaves the integer in the low bits.
_ROUNDER = 1.5 * 2**_MANTISSA


def _bits(number: float) -> int:
    return struct.unpack("i", struct.pack("f", number))[0]


def _parts(number: float, count: int) -> list[float]:
    """Floats whose sum is the number, to `count` times their precision."""
    (first,) = struct.unpack("f", struct.pack("f", number))
    return [first, *(_parts(number - first, count - 1) if count > 1 else ())]


_LOG_2 = _parts(math.log(2), 2)
_QUARTER_TURN = _parts(math.pi / 2, 3)
_QUARTER_TURN[-1] += math.cos(math.pi / 2)  # What a double lacks of π / 2.


def _less_multiple(x: Numbers, count: Numbers, parts: list[float]) -> Numbers:
    for part in parts:
        x = count.fma(-part, x)
    return x


def _split_exponential(x: Numbers) -> tuple[Numbers, Numbers]:
    """The `n` and `r` for which exp(x) = 2^n exp(r). `n` is in the low bits of the first."""
    rounded = x.fma(math.log2(math.e), _ROUNDER)
    return rounded.bits, _less_multiple(x, rounded - _ROUNDER, _LOG_2)


def _power_of_two(n: Numbers) -> Numbers:
    return ((n << _MANTISSA) + (_BIAS << _MANTISSA)).floats


def exp(x: Numbers, *, scales_floats: bool) -> Numbers:
    n, r = _split_exponential(x.at_least(-105).at_most(89))
    near_one = r.polynomial((1, 1, *_EXPM1))
    if scales_floats:
        return near_one.scaled(n - _bits(_ROUNDER))
    # Each half of the power is a normal float, even if the result is subnormal or infinite.
    half = n >> 1
    return near_one * _power_of_two(half) * _power_of_two(n - half)


def _expm1(x: Numbers) -> Numbers:
    """For x between -87 and 0."""
    n, r = _split_exponential(x)
    scale = _power_of_two(n)
    return (r * r).fma(r.polynomial(_EXPM1), r).fma(scale, scale - 1)


def tanh(x: Numbers) -> Numbers:
    t = _expm1(abs(x).at_most(10) * -2)
    return (t / (t + 2)).apply("math.copysign", x)


def erf(x: Numbers) -> Numbers:
    size = abs(x).at_most(4)
    log_erfc = size.fma(size.polynomial(_LOG_ERFC), size.apply("arith.negf"))
    return _expm1(log_erfc).apply("math.copysign", x)


def log(x: Numbers) -> Numbers:
    is_subnormal = x.test("<", 2.0 ** (1 - _BIAS))
    bits = x.replaced(is_subnormal, x * 2.0**_MANTISSA).bits
    n = (bits - _bits(math.sqrt(0.5))) >> _MANTISSA
    f = (bits - (n << _MANTISSA)).floats - 1
    exponent = n.replaced(is_subnormal, n - _MANTISSA).converted()
    near_zero = (f * f).fma(f.polynomial(_LOG1P), f)
    result = exponent.fma(_LOG_2[0], exponent.fma(_LOG_2[1], near_zero))
    result = x.replaced(x.test("<", math.inf), result)  # Infinity and NaN give themselves.
    return result.replaced(x.test("<", 0), math.nan).replaced(x.test("==", 0), -math.inf)


def log1p(x: Numbers) -> Numbers:
    """The logarithm of the rounded sum, corrected by its slope for what the rounding lost."""
    total = x + 1
    result = log(total)
    corrected = result + (x - (total - 1)) / total
    return result.replaced(abs(result).test("<", math.inf), corrected.apply("math.copysign", x))


def is_huge_angle(x: Numbers) -> ir.Value:
    return abs(x).test(">", _MAX_ANGLE)


def _sine(size: Numbers, quarter_turns: int) -> Numbers:
    """sin(size + quarter_turns π/2). The sine and the cosine of one angle share all but the end."""
    rounded = size.fma(2 / math.pi, _ROUNDER)
    r = _less_multiple(size, rounded - _ROUNDER, _QUARTER_TURN)
    square, turns = r * r, rounded.bits + quarter_turns
    sine, cosine = (r * square).fma(square.polynomial(_SINE), r), square.polynomial((1, *_COSINE))
    odd = (turns << 31).value
    chosen = sine.replaced(builder.compare("slt", odd, builder.constant(odd.type, 0)), cosine)
    return (chosen.bits ^ ((turns << 30) & _SIGN)).floats


def sin(x: Numbers) -> Numbers:
    return (_sine(abs(x), 0).bits ^ (x.bits & _SIGN)).floats


def cos(x: Numbers) -> Numbers:
    return _sine(abs(x), 1)

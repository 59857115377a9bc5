"""Powers, logarithms and trigonometry. Each `math` op becomes libdevice's code, or a CPU's own."""

import math
from functools import partial

import torch

from torch_mlc.frontend.decompositions.predicates import signbit
from torch_mlc.frontend.decompositions.registry import Declined, decomposes, operand, pointwise
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.tensors.tensor import (
    Operand,
    Tensor,
    aten,
    maximum,
    minimum,
    scalar_op,
    where,
    with_bits,
)

for _name in (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "rsqrt", "erf", "atan2"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "asinh", "acosh", "atanh"),
):
    pointwise(_name)(partial(aten, _name))

pointwise("tanh", fast_math=True)(Tensor.tanh)
pointwise("exp2")(partial(scalar_op, "math.exp2"))
pointwise("erfc")(partial(scalar_op, "math.erfc"))


@decomposes("pow")
def power(out: Layout, base: Operand, exponent: Operand) -> Tensor:
    if out.dtype == torch.bool:
        return operand(base, out.dtype) | ~operand(exponent, out.dtype)
    x = operand(base, out.dtype)
    if not isinstance(exponent, Tensor):
        if exponent in (0, 1, 2, 3) or (not x.is_float and exponent >= 0):
            return _multiplied(x, int(exponent))
        if x.is_float and exponent in (0.5, -0.5):
            return x.sqrt() if exponent > 0 else x.rsqrt()
        if x.is_float and exponent in (-1, -2):
            return 1 / _multiplied(x, int(-exponent))
    if not x.is_float:
        return _integer_power(x, operand(exponent, out.dtype))
    return scalar_op("math.powf", x, operand(exponent, out.dtype, exact=True))


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    """By squaring, once for each bit. A negative power is a fraction, so zero, unless `x` is ±1."""
    result, square = x.like(1), x
    for bit in range(8 * x.dtype.itemsize - x.dtype.is_signed):
        result = where((exponent & (1 << bit)).ne(0), result * square, result)
        square = square * square
    return where((exponent < 0) & abs(x).ne(1), 0, result)


def _multiplied(x: Tensor, count: int) -> Tensor:
    if count <= 1:
        return x if count else x.like(1)
    half = _multiplied(x, count // 2)
    return half * half * x if count % 2 else half * half


@decomposes("ldexp.Tensor", is_pointwise=True)
def ldexp(out: Layout, base: Tensor, exponent: Tensor) -> Tensor:
    """As three powers of two, since one may be beyond a float's range. The first two stop well
    above the subnormals, so that only the last rounds a result."""
    if not base.is_float or exponent.is_float or exponent.dtype == torch.bool:
        raise Declined("it is generated for a float and an integer")
    x, rest = operand(base, out.dtype), exponent.to(torch.int32)
    limits = torch.finfo(x.dtype)
    fraction, least = (int(math.log2(each)) for each in (1 / limits.eps, limits.tiny))
    most, integers = 1 - least, torch.int64 if x.dtype == torch.float64 else torch.int32

    def two_to(power: Tensor) -> Tensor:
        return with_bits((power + most).to(integers) * (1 << fraction), x.dtype)

    for _ in range(2):
        part = where(rest > most, most, where(rest < least, least + fraction + 1, rest.like(0)))
        x, rest = x * two_to(part), rest - part
    return x * two_to(minimum(maximum(rest, least), most))


@pointwise("hypot")
def hypot(x: Tensor, y: Tensor) -> Tensor:
    """Scaled by the longer side, so that the squares neither overflow nor vanish."""
    x, y = abs(x), abs(y)
    longer = maximum(x, y)
    ratio = minimum(x, y) / longer
    length = where(longer.eq(0), 0, longer * (1 + ratio * ratio).sqrt())
    return where(x.eq(math.inf) | y.eq(math.inf), math.inf, length)


@pointwise("logaddexp")
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    gap = where(x.eq(y), 0, abs(x - y))  # Equal infinities have no difference.
    return maximum(x, y) + aten("log1p", (-gap).exp())


@pointwise("logaddexp2")
def logaddexp2(x: Tensor, y: Tensor) -> Tensor:
    gap = where(x.eq(y), 0, abs(x - y))
    return maximum(x, y) + aten("log1p", scalar_op("math.exp2", -gap)) * (1 / math.log(2))


@pointwise("xlogy")
def xlogy(x: Tensor, y: Tensor) -> Tensor:
    return where(x.eq(0) & ~y.isnan(), 0, x * y.log())


@pointwise("special_xlog1py")
def xlog1py(x: Tensor, y: Tensor) -> Tensor:
    return where(x.eq(0) & ~y.isnan(), 0, x * aten("log1p", y))


@pointwise("special_entr")
def entropy(x: Tensor) -> Tensor:
    return where(x < 0, -math.inf, where(x.eq(0), 0, -x * x.log()))


@pointwise("sinc")
def sinc(x: Tensor) -> Tensor:
    angle = x * math.pi
    return where(x.eq(0), 1, aten("sin", angle) / angle)


@pointwise("logit")
def logit(x: Tensor, eps: Tensor | None) -> Tensor:
    if eps is not None:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return (x / (1 - x)).log()


@pointwise("angle", exact=True)
def angle(x: Tensor) -> Tensor:
    # Releases of torch differ on whether a negative zero counts as negative.
    goes_by_sign = torch.tensor(-0.0, device="cpu").angle().item() > 0
    is_negative = (signbit(x) if goes_by_sign else x < 0).to(x.dtype)
    return where(x.isnan(), x, is_negative * math.pi)

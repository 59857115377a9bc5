"""Rewrites LLVM 24's floating-point literals into forms that LLVM 22 parses, bit for bit.

LLVM 24 prints a decimal that is meant to be rounded to the type, or a name. LLVM 22 accepts only
decimals that are exact, so every literal becomes hexadecimal:

    fmul float %x, 3.000000e-01   ->   fmul float %x, 0x3FD3333340000000
    splat (half -inf)             ->   splat (half 0xHFC00)
    bfloat f0x3E9A                ->   bfloat 0xR3E9A
"""

import re
import struct
from dataclasses import dataclass
from fractions import Fraction

from torch_mlc.errors import CompileError


@dataclass(frozen=True)
class _Format:
    exponent_bits: int
    fraction_bits: int

    @property
    def sign(self) -> int:
        return 1 << (self.exponent_bits + self.fraction_bits)

    @property
    def infinity(self) -> int:
        return self.sign - (1 << self.fraction_bits)

    @property
    def quiet(self) -> int:
        return 1 << (self.fraction_bits - 1)

    def round(self, value: Fraction) -> int:
        """The bits nearest to `value`, which is not negative.

        Going through a Python float would round twice, which is wrong for 7.038531e-26.
        """
        if value == 0:
            return 0
        exponent = value.numerator.bit_length() - value.denominator.bit_length()
        if value < Fraction(2) ** exponent:
            exponent -= 1
        lowest = 2 - (1 << (self.exponent_bits - 1))
        exponent = max(exponent, lowest)
        significand = round(value / Fraction(2) ** (exponent - self.fraction_bits))
        # A normal number's leading one carries into the exponent field.
        return min(((exponent - lowest) << self.fraction_bits) + significand, self.infinity)


_FORMATS = {
    "half": _Format(5, 10),
    "bfloat": _Format(8, 7),
    "float": _Format(8, 23),
    "double": _Format(11, 52),
}

_TOKEN = re.compile(
    r"""
      "[^"]*" | ;.*                             # strings and comments are left alone
    | (?<![-+\w$.%@!\#])                        # as are parts of names
      (?: (?P<type> half | bfloat | float | double | fp128 | x86_fp80 | ppc_fp128 )
        | (?P<literal> f0x[0-9A-Fa-f]+
                     | [-+]?\d+\.\d*(?:[eE][-+]?\d+)?
                     | [-+](?:inf | qnan | s?nan\(0x[0-9A-Fa-f]+\)) )
      ) (?![-\w$.:])
    """,
    re.VERBOSE,
)
# Few lines have a literal, and this simpler pattern rules out the rest.
_HINT = re.compile(r"\.(?<=\d\.)|f0x|inf|nan")


def rewrite_float_literals(llvm_ir: str) -> str:
    """Return `llvm_ir` with each floating-point literal in LLVM 22's exact hexadecimal form."""
    # A literal's type need not be next to it (`phi float [ 1.0, %a ], [ 2.0, %b ]`), but it is
    # always the floating-point type that its line named last.
    type_name = ""

    def rewrite(token: re.Match[str]) -> str:
        nonlocal type_name
        type_name = token["type"] or type_name
        if not token["literal"]:
            return token[0]
        if type_name not in _FORMATS:
            raise CompileError(f"constants of type '{type_name}' are not supported: {token[0]}")
        return _spell(_bits(token[0], _FORMATS[type_name]), type_name)

    lines = llvm_ir.split("\n")
    return "\n".join(_TOKEN.sub(rewrite, line) if _HINT.search(line) else line for line in lines)


def _bits(literal: str, form: _Format) -> int:
    if literal.startswith("f0x"):
        return int(literal[1:], 16)
    sign = form.sign if literal.startswith("-") else 0
    name, _, payload = literal.lstrip("+-").rstrip(")").partition("(")
    if name in ("inf", "qnan", "nan", "snan"):
        quiet = form.quiet if name in ("qnan", "nan") else 0
        return sign | form.infinity | quiet | int(payload or "0", 16)
    return sign | form.round(Fraction(name))


def _spell(bits: int, type_name: str) -> str:
    if type_name == "half":
        return f"0xH{bits:04X}"
    if type_name == "bfloat":
        return f"0xR{bits:04X}"
    return f"0x{_widen(bits) if type_name == 'float' else bits:016X}"


def _widen(bits: int) -> int:
    """LLVM 22 spells a float as the bits of the equal double."""
    if bits & 0x7F800000 == 0x7F800000:  # The processor's conversion would quiet a NaN.
        return (bits >> 31) << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29
    (value,) = struct.unpack("<f", bits.to_bytes(4, "little"))
    return int.from_bytes(struct.pack("<d", value), "little")

"""One representation for every layout: of a tile among threads, of a matrix instruction's
fragments, and of an operand in shared memory.

A layout only moves digits. Each input, such as a lane or a register, is cut into digits, and those
are put together again as outputs, such as a row and a column. The idea is that of Triton's linear
layouts, with any radix in place of two, since a tile may be 192 wide. A swizzle is a second layout,
whose output is XORed with an offset.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from torch_mlc.indexing.expressions import Expr

Number = TypeVar("Number", int, Expr)

REST = 0
"""As a radix: all that is left of the input."""


class Digit(NamedTuple):
    source: str
    radix: int
    target: str


@dataclass(frozen=True)
class LinearLayout:
    """Each digit is the next most significant one of both its source and its target. So this gives
    each of four lanes two neighbours out of every eight columns:

        ("register", 2, "column"), ("lane", 4, "column"), ("register", REST, "column")
    """

    digits: tuple[Digit, ...]

    @staticmethod
    def of(*digits: tuple[str, int, str]) -> "LinearLayout":
        return LinearLayout(tuple(Digit(*digit) for digit in digits))

    @cached_property
    def inverse(self) -> "LinearLayout":
        return LinearLayout.of(*(digit[::-1] for digit in self.digits))

    def __call__(self, **inputs: Number) -> dict[str, Number]:
        """An input that is not given is zero."""
        zero = next(iter(inputs.values())) * 0
        outputs = {digit.target: zero for digit in self.digits}
        steps, weights = defaultdict[str, int](lambda: 1), defaultdict[str, int](lambda: 1)
        for source, radix, target in self.digits:
            if source in inputs:
                value = inputs[source] // steps[source]
                outputs[target] += (value if radix == REST else value % radix) * weights[target]
            steps[source] *= radix
            weights[target] *= radix
        return outputs

"""Prints the coefficients in `torch_mlc/passes/distribution/vector_math.py`, lowest power first.

Each polynomial is a minimax fit, weighted by its effect on the function's relative error. The
coefficients are rounded to f32 one by one, and the later ones are fitted again to make up for it.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]


def _minimax(basis: Points, wanted: Points) -> Points:
    """Lawson's method: least squares, with ever more weight where the error is large."""
    weights = np.ones(len(wanted))
    for _ in range(300):
        root = np.sqrt(weights / weights.sum())
        found = np.linalg.lstsq(basis * root[:, None], wanted * root, rcond=1e-15)[0]
        weights = root**2 * (abs(basis @ found - wanted) + 1e-30)
    return np.asarray(found, np.float64)


def _fit(name: str, x: Points, wanted: Points, weight: Points, count: int) -> None:
    basis, rest = np.vander(x, count, increasing=True) * weight[:, None], wanted * weight
    coefficients = []
    for power in range(count):
        coefficients.append(np.float32(_minimax(basis[:, power:], rest)[0]))
        rest = rest - basis[:, power] * float(coefficients[-1])
    print(f"{name} = ({', '.join(map(str, coefficients))})  # {abs(rest).max() * 2**24:.2f} ulp")


def _between(low: float, high: float) -> Points:
    return low + (high - low) * (1 + np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)) / 2


def _each(function: Callable[[float], float], x: Points) -> Points:
    return np.array([*map(function, x)])


def main() -> None:
    r = _between(-0.3467, 0.3467)
    _fit("_EXPM1", r, (np.expm1(r) - r) / r**2, abs(r**2 / np.expm1(r)), 5)
    f = _between(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    _fit("_LOG1P", f, (np.log1p(f) - f) / f**2, abs(f**2 / np.log1p(f)), 9)
    r = _between(0.01, math.pi / 4 + 0.01)
    _fit("_SINE", r**2, (np.sin(r) - r) / r**3, r**3 / np.sin(r), 3)
    _fit("_COSINE", r**2, (np.cos(r) - 1) / r**2, r**2 / np.cos(r), 4)
    x = _between(0.001, 4)
    tail = _each(math.erfc, x)
    _fit("_LOG_ERFC", x, np.log(tail) / x + 1, x * tail / _each(math.erf, x), 9)


if __name__ == "__main__":
    main()

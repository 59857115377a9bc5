"""Chooses other sizes at which a program is called again."""

import math
import random
from contextlib import suppress
from dataclasses import replace

from .program import SIZE, Program, Resizing
from .reference import Reference, Unusable

_ATTEMPTS, _LATER_CALLS = 12, 2
# Far from the first call's, so that code which was fitted to that shows.
_OTHER_SIZES = (1, 2, 3, 8, 13, 16, 33, 64, 129, 256, 1021, 2056, 9000, 40009)
_GROWTH, _FEW_ELEMENTS = 4, 90_000


def with_resizings(program: Program, rng: random.Random) -> Program:
    """The lines were written for the first sizes, so many others are invalid, and are dropped."""
    Reference(program)
    sizes = sorted({int(n) for line in program.inputs for n in SIZE.findall(line.expression)})
    found: list[Resizing] = []
    for _ in range(_ATTEMPTS if sizes else 0):
        resizing = _draw(sizes, rng)
        if resizing not in found and _is_small(program, resizing):
            with suppress(Unusable):
                Reference(program.resized(resizing))
                found.append(resizing)
        if len(found) == _LATER_CALLS:
            break
    if not found:
        raise Unusable("it works at no other sizes")
    return replace(program, resizings=tuple(found))


def _draw(sizes: list[int], rng: random.Random) -> Resizing:
    if rng.random() < 0.1:  # This keeps sums and multiples in step.
        return tuple((size, 2 * size) for size in sizes)
    chosen = sorted(rng.sample(sizes, rng.randint(1, min(len(sizes), 3))))
    return tuple((size, _other(size, rng)) for size in chosen)


def _other(size: int, rng: random.Random) -> int:
    near = (size + 1, size - 1, size + 2, size + 8, size * 2, size * 3)
    return rng.choice([n for n in rng.choice((near, near, _OTHER_SIZES)) if n != size])


def _is_small(program: Program, resizing: Resizing) -> bool:
    for line in program.inputs:
        sizes = [*map(int, SIZE.findall(line.expression))]
        elements = math.prod(dict(resizing).get(size, size) for size in sizes)
        if elements > max(_GROWTH * math.prod(sizes), _FEW_ELEMENTS):
            return False
    return True

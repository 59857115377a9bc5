"""How one load or store moves through memory as a kernel's row and its column advance."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch_mlc.indexing import Expr, as_expr, bind, variable
from torch_mlc.plan import FULL_ALIGNMENT


class Pattern(NamedTuple):
    """It `streams` if it touches about as many elements as the domain has. An index that is data
    is replaced by a scattered function of what it follows."""

    offset: Expr
    itemsize: int
    alignment: int
    streams: bool
    is_load: bool
    buffer: int = 0
    elements: int = 0
    """Of the buffer."""
    shifts: tuple[int, ...] = (0,)
    """A stencil's loads are one pattern, with their distances from `offset`."""
    passes: int = 1
    """How many of the passes over a row need it."""
    is_atomic: bool = False
    share: float = 1
    """Of the points, those at which it lies inside its buffer: few, for a concatenation's piece."""

    def step(self, axis: Expr, distance: Expr | int = 1) -> Expr:
        """How far the offset moves between the start of an axis and `distance`."""
        return _step(self.offset, axis, as_expr(distance))

    def start_of_run(self, axis: Expr, extent: Expr, width: int) -> Expr | None:
        """Where `width` neighbours along an axis start, if they are neighbours in memory too."""
        start = _in_lanes(self.offset, axis, extent, width) - (lane := variable("lane", width))
        fits = self.itemsize * width <= min(self.alignment, FULL_ALIGNMENT)
        return start if fits and not start.depends_on(lane) else None

    def is_vector(self, axis: Expr, extent: Expr, width: int) -> bool:
        """Whether `width` neighbours are one aligned instruction."""
        start = self.start_of_run(axis, extent, width)
        is_aligned = start is not None and start.is_multiple_of(width)
        return is_aligned and not any(shift % width for shift in self.shifts)

    def is_uniform(self, axis: Expr, extent: Expr, width: int) -> bool:
        """Whether `width` neighbours are all one element."""
        return not _in_lanes(self.offset, axis, extent, width).depends_on(variable("lane", width))


@lru_cache(maxsize=4096)
def _step(offset: Expr, axis: Expr, distance: Expr) -> Expr:
    start, moved = (offset.substitute(bind([axis], [n])) for n in (as_expr(0), distance))
    return moved - start


@lru_cache(maxsize=4096)
def _in_lanes(offset: Expr, axis: Expr, extent: Expr, width: int) -> Expr:
    place = variable("chunk", extent.ceil_div(width)) * width + variable("lane", width)
    return offset.substitute(bind([axis], [place]))


def aligned_width(patterns: Sequence[Pattern], axis: Expr, extent: Expr) -> int:
    """The widest vector along an axis that makes some access one aligned instruction."""
    widths = (n for n in (8, 4, 2) if any(p.is_vector(axis, extent, n) for p in patterns))
    return next(widths, 1)

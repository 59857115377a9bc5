"""What the choice of a schedule looks at, and the form of its answers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_mlc.analysis.kernel.access_patterns import Pattern, aligned_width
from torch_mlc.analysis.kernel.summary import Summary
from torch_mlc.ir.schedule import Schedule, Sizes
from torch_mlc.targets.description import Target

BLOCK_THREADS = 128


class TileFactors(NamedTuple):
    """A schedule by its factors, each as `(rows, columns)`. The tile is their product."""

    threads: Sizes
    vector: Sizes
    repeats: Sizes = (1, 1)

    def schedule(self) -> Schedule:
        return Schedule(tuple(map(math.prod, zip(*self, strict=True))), self.threads, self.vector)


class RowProblem:
    def __init__(self, kernel: Summary, target: Target) -> None:
        self.kernel, self.target, self.patterns = kernel, target, kernel.patterns
        self.streams = [pattern for pattern in self.patterns if pattern.streams] or self.patterns
        self.rows, self.columns = kernel.rows.hint, kernel.columns.hint
        # With less work than this, latency counts for more than the bytes in flight.
        self.fills_gpu = self.rows * self.columns >= 16_384 * target.processors
        self.reduces, self.scans = bool(kernel.totals), kernel.scans
        self.takes_one_column = self.columns <= 1 or kernel.runs_in_order

    def is_column_major(self) -> bool:
        """Whether memory is contiguous from row to row, rather than along a row."""
        axes = (self.kernel.row, self.kernel.column)
        down, along = (sum(p.itemsize for p in self.streams if p.step(a) == 1) for a in axes)
        return down > along

    @property
    def store_width(self) -> int:
        """A longer vector takes two stores, each of which writes halves of sectors."""
        sizes = (pattern.itemsize for pattern in self.streams if not pattern.is_load)
        return self.target.vector_bytes // max(sizes, default=1)

    def width(self, axis: int, patterns: Sequence[Pattern]) -> int:
        kernel = self.kernel
        index, extent = ((kernel.row, kernel.rows), (kernel.column, kernel.columns))[axis]
        return min(aligned_width(patterns, index, extent), power_of_two(extent.hint))


def power_of_two(size: int) -> int:
    """The least that is no smaller."""
    return 1 << (max(size, 1) - 1).bit_length()

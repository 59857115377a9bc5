"""`#mlc.schedule` and `#mlc.layout`, as checked Python values."""

import math
from dataclasses import dataclass
from functools import cache

from torch_mlir import ir

from mlc_dialects import LayoutAttr, ScheduleAttr, WarpColumnLayoutAttr, WarpLayoutAttr
from torch_mlc.errors import CompileError
from torch_mlc.indexing import Expr
from torch_mlc.indexing.linear_layouts import REST, LinearLayout
from torch_mlc.ir.builder import integer_attr, integers_attr
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import SCHEDULE
from torch_mlc.ir.rewriting import integers

Sizes = tuple[int, ...]

WARP = 32
# A matrix instruction gives each warp this many rows.
WARP_ROWS = 16
# The threads that fit on an SM when each has the 64 registers that a wide row needs.
RESIDENT_THREADS = 1024
# And when each has the 128 that let a stencil's loads run ahead of its sums.
JAMMED_THREADS = 512
# The shared memory through which a block's tiles may change their layout.
CROSSING_BYTES = 64 * 1024
_MIN_CROSSED = 16
_MAX_THREADS = 1024
_MAX_BLOCKS = 8  # In a cluster.
# Beyond this a thread's elements cannot stay in registers, and compiling takes minutes.
_MAX_ELEMENTS = 256


@dataclass(frozen=True)
class ThreadLayout:
    """Which thread holds which element of a tile. With `vector` 2 and `threads` 4 along an axis
    of 16, the threads hold

        0 0 1 1 2 2 3 3 0 0 1 1 2 2 3 3

    so each makes two accesses of two elements, and together they leave no gaps. If `by_warps`,
    a warp takes 16 rows before the next warp has its turn.
    """

    vector: Sizes
    threads: Sizes
    strides: Sizes
    by_warps: bool = False

    @staticmethod
    def of_warps(warps: int, lanes: int = 4, vector: int = 2) -> "ThreadLayout":
        """By default, that of the tensor cores' accumulators."""
        return ThreadLayout((1, vector), (warps * WARP // lanes, lanes), (lanes, 1), by_warps=True)

    @staticmethod
    def down_warps(warps: int, vector: int) -> "ThreadLayout":
        down = WARP_ROWS // vector
        return ThreadLayout((vector, 1), (warps * down, WARP // down), (1, down), by_warps=True)

    @property
    def is_down_warps(self) -> bool:
        return self.by_warps and self.vector[0] > 1

    @property
    def keeps_rows_in_warps(self) -> bool:
        return self.threads[1] == 1 or self.threads[1] * self.strides[1] <= WARP

    def held(self, shape: Sizes) -> Sizes:
        """The shape of the part of a tile that one thread holds."""
        return tuple(max(size // n, 1) for size, n in zip(shape, self.threads, strict=False))

    @cache  # noqa: B019 - There are few layouts.
    def along(self, axis: int) -> LinearLayout:
        """From a `thread`'s position and the number of its `element` to the `place` on an axis."""
        if self.by_warps and axis == 0 and not self.is_down_warps:
            down = WARP // self.threads[1]
            return LinearLayout.of(
                ("thread", down, "place"),
                ("element", WARP_ROWS // down, "place"),
                ("thread", self.threads[0] // down, "place"),
                ("element", REST, "place"),
            )
        return LinearLayout.of(
            ("element", self.vector[axis], "place"),
            ("thread", self.threads[axis], "place"),
            ("element", REST, "place"),
        )

    def coordinate(self, axis: int, thread: Expr, local: int) -> Expr:
        """Where along an axis a thread's `local`th element lies."""
        return self.along(axis)(thread=thread)["place"] + self.along(axis)(element=local)["place"]

    def holder(self, axis: int, place: int) -> tuple[int, int]:
        """The inverse of `coordinate`."""
        found = self.along(axis).inverse(place=place)
        return found["thread"], found["element"]

    def transposed(self) -> "ThreadLayout":
        return ThreadLayout(self.vector[::-1], self.threads[::-1], self.strides[::-1])

    def attribute(self) -> LayoutAttr | WarpLayoutAttr | WarpColumnLayoutAttr:
        warps = math.prod(self.threads) // WARP
        if self.is_down_warps:
            return WarpColumnLayoutAttr.get(*map(integer_attr, (warps, self.vector[0])))
        if self.by_warps:
            fields = (warps, self.threads[1], self.vector[1])
            return WarpLayoutAttr.get(*map(integer_attr, fields))
        return LayoutAttr.get(*map(integers_attr, (self.vector, self.threads, self.strides)))

    @staticmethod
    def of(tile: ir.Type) -> "ThreadLayout | None":
        found = tile.encoding
        if isinstance(found, WarpLayoutAttr) and found.lanes.value in (2, 4, 8, 16, 32):
            return ThreadLayout.of_warps(found.warps.value, found.lanes.value, found.vector.value)
        if isinstance(found, WarpColumnLayoutAttr) and found.vector.value in (2, 4, 8):
            return ThreadLayout.down_warps(found.warps.value, found.vector.value)
        if isinstance(found, LayoutAttr):
            return ThreadLayout(
                integers(found.vector), integers(found.threads), integers(found.strides)
            )
        return None


@dataclass(frozen=True)
class Schedule:
    tile: Sizes
    threads: Sizes
    vector: Sizes

    def __post_init__(self) -> None:
        if not len(self.tile) == len(self.threads) == len(self.vector) == 2:
            raise CompileError("a schedule needs two entries in each list: [rows, columns]")
        if any(n < 1 or n & (n - 1) for n in (*self.threads, *self.vector)):
            raise CompileError("a schedule's threads and vector must be powers of two")
        for size, threads, vector in zip(self.tile, self.threads, self.vector, strict=True):
            if size < 1 or size % (threads * vector):
                raise CompileError(f"a tile of {size} is no multiple of {threads} x {vector}")
        is_one_row = self.threads[0] == 1 and self.thread_count <= _MAX_THREADS * _MAX_BLOCKS
        if self.thread_count > _MAX_THREADS and not is_one_row:
            raise CompileError(
                f"a block has at most {_MAX_THREADS} threads, and a cluster of up to "
                f"{_MAX_BLOCKS} blocks needs them all along one row"
            )
        if math.prod(self.tile) > _MAX_ELEMENTS * self.thread_count:
            raise CompileError(f"a thread holds at most {_MAX_ELEMENTS} elements of a tile")

    @property
    def thread_count(self) -> int:
        return math.prod(self.threads)

    @property
    def cluster(self) -> int:
        """The blocks that share a tile. Two blocks to an SM hide each other's barriers."""
        count = self.thread_count
        return 1 if count <= _MAX_THREADS else min(2 * count // _MAX_THREADS, _MAX_BLOCKS)

    def layout(self) -> ThreadLayout:
        """Neighbouring threads lie along the axis of the wider vector, so accesses coalesce."""
        rows_first = self.vector[0] > self.vector[1]
        strides = (1, self.threads[0]) if rows_first else (self.threads[1], 1)
        return ThreadLayout(self.vector, self.threads, strides)

    def crossed(self, reduces: bool) -> ThreadLayout | None:
        """The layout for an access that runs down a tile whose threads lie across it. There is none
        where vectors go down too, as each thread then transposes in its registers."""
        (rows, columns), layout = self.tile, self.layout()
        if self.vector[0] > 1 or min(self.threads) == 1:
            return None
        if reduces and rows % _MIN_CROSSED == 0 and self.thread_count >= WARP:
            down = math.gcd(rows, WARP)
            other = ThreadLayout((1, 1), (down, self.thread_count // down), (1, down))
        elif self.vector[1] == 1:
            other = layout.transposed()
        else:
            return None
        return None if rows % other.threads[0] or columns % other.threads[1] else other

    def attribute(self) -> ScheduleAttr:
        return ScheduleAttr.get(*map(integers_attr, (self.tile, self.threads, self.vector)))


def schedule_of(function: ir.Operation) -> Schedule:
    found = function.attributes.get(SCHEDULE)
    if not isinstance(found, ScheduleAttr):
        raise error_at(function, "the kernel has no #mlc.schedule: run mlc-choose-schedule first")
    try:
        return Schedule(*map(integers, (found.tile, found.threads, found.vector)))
    except CompileError as error:
        raise error_at(function, error.message) from None
    except ValueError:
        raise error_at(function, "a schedule's lists must hold integers") from None

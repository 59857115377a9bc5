"""Schedules for reductions along rows that are contiguous in memory.

A row is held in registers if it fits, else in shared memory, and is otherwise read in each pass.
"""

from collections.abc import Iterator

from torch_mlc.analysis.kernel.access_patterns import Pattern
from torch_mlc.indexing import ceil_div
from torch_mlc.ir.schedule import RESIDENT_THREADS
from torch_mlc.passes.scheduling.tile_factors import (
    BLOCK_THREADS,
    RowProblem,
    TileFactors,
    power_of_two,
)
from torch_mlc.plan import FULL_ALIGNMENT
from torch_mlc.targets.description import Target

# What a thread holds of a row in registers. More would halve the threads of an SM.
ROW_ELEMENTS = 32
# What it holds in shared memory, in tiles.
_MAX_KEPT_TILES = 16
# What it may hold in registers besides those.
_SPARE_ELEMENTS = 16
# An H100 starts about one block a nanosecond, so smaller blocks cannot keep its memory busy.
_BLOCK_BYTES = 4096
_WIDE_BLOCK = 512
_MIN_LOOPING = 16
# By vector, the longest row whose weights are read faster by single elements than by sliding.
_MAX_UNSLID = {8: 16_384, 4: 1024}


def row_factors(problem: RowProblem) -> Iterator[TileFactors]:
    for vector in _vectors(problem):
        yield from _Row(problem, vector).factors()


def stashed_tiles(
    count: int, threads: int, itemsizes: list[int], target: Target, *, has_weights: bool
) -> int:
    """How many of a row's tiles a block of `threads` keeps in shared memory: none if the row is
    too long. The others stay in registers. `itemsizes` has the size of each element that a thread
    holds of a tile.

    Shared memory is carved out of the L1 cache. Weights pass through that, so they get some of it.
    """
    room, spare = target.row_bytes_per_block, 0
    if threads >= RESIDENT_THREADS:  # The block has its SM to itself.
        room = target.shared_memory_bytes * 3 // 4
    elif has_weights:
        room, spare = room * 7 // 8, _SPARE_ELEMENTS // len(itemsizes)
    stashed = min(count, room // (threads * sum(itemsizes)))
    return stashed if count <= min(stashed + spare, _MAX_KEPT_TILES) else 0


def _weights(problem: RowProblem) -> list[Pattern]:
    column = problem.kernel.column
    return [p for p in problem.patterns if p.offset.depends_on(column) and not p.streams]


def _vectors(problem: RowProblem) -> list[int]:
    kernel, aligned = problem.kernel, problem.width(1, problem.streams)
    shifted = next((n for n in (8, 4) if n > aligned and kernel.row_shift(n) != 0), None)
    if shifted is None:
        return [*dict.fromkeys((min(aligned, problem.store_width), aligned, 1))]
    # No shift aligns weights. They are read as two aligned vectors and slid into place, which
    # pays in a long row that is held between passes.
    weights = _weights(problem)
    slide = all(
        (p.offset - kernel.column).constant is not None and p.alignment >= FULL_ALIGNMENT
        for p in weights
    )
    is_long = problem.fills_gpu and problem.columns > _MAX_UNSLID[shifted]
    pays = slide and is_long and shifted > 2 * aligned and kernel.rereads_rows
    # A short row would spend most of its vectors on its two ragged ends.
    if problem.columns < 64 * shifted or (weights and not pays):
        return [aligned, shifted]
    return [shifted, shifted // 2, aligned]


class _Row:
    def __init__(self, problem: RowProblem, vector: int) -> None:
        self.problem, self.target, self.vector = problem, problem.target, vector
        spare = vector - 1 if problem.kernel.row_shift(vector) != 0 else 0
        longest = problem.kernel.columns.high
        # A row is held only if it fits at its longest, and otherwise takes a loop of tiles.
        self.is_bounded = longest <= 2 * problem.columns
        self.chunks = ceil_div(longest + spare if self.is_bounded else problem.columns, vector)
        self.is_shifted, self.has_weights = spare > 0, bool(_weights(problem))
        self.is_reread = problem.kernel.rereads_rows
        self.itemsizes = [p.itemsize for p in problem.patterns if p.streams and p.is_load]

    def factors(self) -> Iterator[TileFactors]:
        if not self.is_bounded:
            for repeats in (max(8 // self.vector, 2), 1):
                threads = power_of_two(ceil_div(self.chunks, repeats))
                yield self._block_of(min(max(threads, _MIN_LOOPING), _WIDE_BLOCK), repeats)
            return
        if not self.problem.fills_gpu:
            yield from map(self._held, (max(self.vector, 4), 2 * self.vector, ROW_ELEMENTS))
            return
        # Elements of four bytes are as dense in registers as in shared memory.
        is_long = max(self.itemsizes, default=4) <= 2 and self.problem.columns > ROW_ELEMENTS * 1024
        # A held row loads all its weights at once, and sliding doubles the registers they take.
        slides = self.is_shifted and self.has_weights
        if is_long or (slides and self.problem.columns > ROW_ELEMENTS * 256):
            yield from self._kept()
        yield from map(self._held, (ROW_ELEMENTS, 16, 8))
        # Fewer threads leave fewer lanes beyond a short row, and repeat its own work less often.
        if self.chunks < self.target.warp_size // 2 and not self.is_shifted:
            few = (n for n in (4, 2) if n < self.chunks <= 4 * n and n * self.vector >= 16)
            yield from (self._block_of(n, ceil_div(self.chunks, n)) for n in few)
        yield from self._kept()
        yield from (self._looped(n) for n in (256, _WIDE_BLOCK) if self.chunks > n)

    def _held(self, elements: int) -> TileFactors:
        """In registers, about `elements` to a thread."""
        target, chunks, size = self.target, self.chunks, self.chunks * self.vector
        # Up to a warp, a thread makes at most 8 accesses, and neighbours cover whole sectors.
        floor = 8 if any(p.streams and not p.is_load for p in self.problem.patterns) else 4
        fewest = min(max(power_of_two(ceil_div(chunks, 8)), floor), target.warp_size)
        fewest = min(fewest, power_of_two(chunks))
        threads = max(power_of_two(ceil_div(size, elements)), fewest)
        if threads > target.max_threads_per_block:
            threads = max(power_of_two(ceil_div(size, ROW_ELEMENTS)), target.max_threads_per_block)
        is_streamed = not self.is_reread and self.problem.rows >= target.processors
        if threads > (_WIDE_BLOCK if is_streamed else target.max_threads_per_cluster):
            return self._looped(256 if is_streamed else _WIDE_BLOCK)
        return self._block_of(threads, ceil_div(chunks, threads))

    def _kept(self) -> Iterator[TileFactors]:
        """Short loops, which `mlc-keep-rows` unrolls."""
        if not self.itemsizes or not self.is_reread:
            return
        elements = max(self.target.vector_bytes // min(self.itemsizes), 8)
        repeats, itemsizes = elements // self.vector, self.itemsizes * elements
        # A cluster's barriers are slow, so one block is tried first, at both sizes.
        for blocks, threads in ((1, _WIDE_BLOCK), (1, 1024), (4, _WIDE_BLOCK), (8, _WIDE_BLOCK)):
            steps = ceil_div(self.chunks, blocks * threads * repeats)
            fits = stashed_tiles(
                steps, threads, itemsizes, self.target, has_weights=self.has_weights
            )
            if fits and steps > 1 and blocks <= self.target.blocks_per_cluster:
                yield TileFactors((1, blocks * threads), (1, self.vector), (1, repeats))

    def _looped(self, threads: int) -> TileFactors:
        return self._block_of(threads, min(16 // self.vector, self.chunks // threads))

    def _block_of(self, threads: int, repeats: int) -> TileFactors:
        problem = self.problem
        down = min(max(BLOCK_THREADS // threads, 1), power_of_two(problem.rows))
        rows, row_bytes = 1, problem.columns * sum(pattern.itemsize for pattern in problem.streams)
        while problem.fills_gpu and down * rows * row_bytes < _BLOCK_BYTES and rows < 8:
            rows *= 2
        return TileFactors((down, threads), (1, self.vector), (rows, repeats))

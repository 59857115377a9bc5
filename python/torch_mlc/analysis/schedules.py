"""The schedule that each kind of kernel gets, and the others that are worth timing.

The numbers come from timing those others on an H100.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product as combinations

from torch_mlc.analysis.access_patterns import Pattern, aligned_width, patterns_of, row_shift
from torch_mlc.analysis.kernel import FusedKernel
from torch_mlc.analysis.reductions import combiner_of
from torch_mlc.errors import CompileError
from torch_mlc.ir.schedule import Schedule, Sizes
from torch_mlc.targets.description import Target

_BLOCK_THREADS = 128
# What a thread holds of a row that stays in registers. More would halve the threads of an SM.
ROW_ELEMENTS = 32
# An H100 starts about one block a nanosecond, so smaller blocks cannot keep its memory busy.
_BLOCK_BYTES = 4096
MOST_KEPT_TILES = 16
_CPU_LANES = 16


def default_schedule(kernel: FusedKernel, target: Target) -> Schedule:
    return next(_Schedules(kernel, target).all())


def candidate_schedules(kernel: FusedKernel, target: Target) -> list[Schedule]:
    """The default comes first."""
    return list(dict.fromkeys(_Schedules(kernel, target).all()))


def _round_up(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


class _Schedules:
    def __init__(self, kernel: FusedKernel, target: Target) -> None:
        self.kernel, self.target, self.patterns = kernel, target, patterns_of(kernel)
        self.streams = [pattern for pattern in self.patterns if pattern.streams] or self.patterns
        self.rows, self.columns = kernel.rows.high, kernel.columns.high
        # With less work than this, latency counts for more than the bytes in flight.
        self.fills_gpu = self.rows * self.columns >= 16_384 * target.processors

    def all(self) -> Iterator[Schedule]:
        anchors = self.kernel.anchors.values()
        reductions = [anchor for anchor in anchors if anchor.reduces]
        if self.columns <= 1 or any(combiner_of(anchor.value) is None for anchor in reductions):
            shapes = self._pointwise()
        elif any(anchor.scans for anchor in anchors):
            shapes = self._scan()
        elif not reductions:
            shapes = self._transpose()
        else:
            shapes = self._column_reduction() if self._lies_down() else self._row_reduction()
        for threads, vector, repeats in shapes:
            tile = tuple(t * v * r for t, v, r in zip(threads, vector, repeats, strict=True))
            with suppress(CompileError):  # Some combinations are beyond the hardware.
                yield Schedule(tile, threads, vector)

    def _lies_down(self) -> bool:
        """Whether memory is contiguous from row to row, rather than along a row."""
        axes = (self.kernel.row, self.kernel.column)
        down, along = (sum(p.item for p in self.streams if p.step(a) == 1) for a in axes)
        return down > along

    def _width(self, axis: int, patterns: list[Pattern]) -> int:
        kernel = self.kernel
        index, extent = ((kernel.row, kernel.rows), (kernel.column, kernel.columns))[axis]
        width = aligned_width(patterns, index, extent)
        # Where an access is strided, wide vectors would spread a warp over many cache lines.
        strides = [p.step(index).constant or 0 for p in patterns if p.streams]
        return min(width if max(strides, default=0) <= 2 else 1, _round_up(extent.high))

    def _pointwise(self) -> Iterator[tuple[Sizes, Sizes, Sizes]]:
        rows = _round_up(self.rows)
        if not self.target.is_gpu:
            for lanes in (_CPU_LANES, _CPU_LANES // 2, _CPU_LANES * 2):
                yield (1, 1), (min(lanes, rows), 1), (1, 1)
            return
        widest = self._width(0, self.patterns)
        usual = (_BLOCK_THREADS, widest, max(8 // widest, 2) if self.fills_gpu else 1)
        others = combinations((128, 256), {widest, max(widest // 2, 1), 1}, (1, 2, 4))
        for threads, vector, repeats in (usual, *others):
            if repeats == 1 or threads * vector * repeats <= rows:
                yield (min(threads, rows // vector), 1), (vector, 1), (repeats, 1)

    def _transpose(self) -> Iterator[tuple[Sizes, Sizes, Sizes]]:
        """With aligned vectors both ways, each thread transposes a square in its registers.
        Otherwise the tile goes through shared memory."""
        if not self.target.is_gpu or self.rows == 1:
            yield (1, 1), (1, min(_CPU_LANES, _round_up(self.columns))), (1, 1)
            return
        axes = zip(
            (self.kernel.row, self.kernel.column),
            (self.kernel.rows, self.kernel.columns),
            strict=True,
        )
        vector = tuple(aligned_width(self.streams, *axis) for axis in axes)
        if min(vector) >= 4:
            usual = (32, 8) if self.fills_gpu else (4, 8)
            for down, across in (usual, (8, 8), (8, 16), (16, 8), (16, 16)):
                most = _round_up(self.rows) // vector[0], _round_up(self.columns) // vector[1]
                yield (max(min(down, most[0]), 1), max(min(across, most[1]), 1)), vector, (1, 1)
        for threads, repeats in ((8, (8, 2)), (4, (8, 1)), (8, (4, 1)), (4, (16, 2))):
            yield (threads, 32), (1, 1), repeats

    def _row_reduction(self) -> Iterator[tuple[Sizes, Sizes, Sizes]]:
        if not self.target.is_gpu:
            for lanes in (_CPU_LANES, 2 * _CPU_LANES):
                yield (1, 1), (1, min(lanes, _round_up(self.columns))), (1, 1)
            return
        aligned = self._width(1, self.streams)
        shifted = next((n for n in (8, 4) if n > aligned and row_shift(self.kernel, n) != 0), 0)
        # A short row would spend most of its vectors on its two ragged ends. And weights, which
        # no shift aligns, are read faster one element to a thread.
        has_weights = any(
            p.offset.depends_on(self.kernel.column) and not p.streams for p in self.patterns
        )
        is_worth_shifting = shifted and self.columns >= 64 * shifted and not has_weights
        vectors = [shifted, shifted // 2, aligned] if is_worth_shifting else [aligned, shifted]
        for vector in filter(None, vectors):
            shape = partial(self._row_shape, vector)
            if self.fills_gpu:
                kept = list(self._kept_shapes(vector))
                # Elements of four bytes are as dense in registers as in shared memory.
                is_narrow = all(pattern.item <= 2 for pattern in self._read_streams())
                yield from kept if is_narrow and self.columns > ROW_ELEMENTS * 512 else ()
                yield from (shape(n) for n in (ROW_ELEMENTS, 16, 8))
                yield from kept
                yield from (shape(ROW_ELEMENTS, loop) for loop in (256, 512))
            else:
                yield from (shape(n) for n in (max(vector, 4), 2 * vector, ROW_ELEMENTS))

    def _read_streams(self) -> list[Pattern]:
        return [
            p for p in self.patterns[len(self.patterns) - len(self.kernel.loads()) :] if p.streams
        ]

    def _kept_shapes(self, vector: int) -> Iterator[tuple[Sizes, Sizes, Sizes]]:
        """Short loops over a row that `mlc-keep-rows` can hold in shared memory."""
        items = [pattern.item for pattern in self._read_streams()]
        if not items or self.kernel.columns.constant is None or not self.kernel.rereads_rows():
            return
        repeats = max(16 // min(items) // vector, 1)
        for threads, blocks in ((512, 1), (2048, 4), (4096, 8)):
            width = threads * vector * repeats
            steps = -(
                -(
                    self.columns + vector - 1
                    if row_shift(self.kernel, vector) != 0
                    else self.columns
                )
                // width
            )
            fits = steps * width * sum(items) <= blocks * self.target.row_bytes_per_block
            if 1 < steps <= MOST_KEPT_TILES and fits and blocks <= self.target.blocks_per_cluster:
                yield (1, threads), (1, vector), (1, repeats)

    def _row_shape(self, vector: int, elements: int, loop: int = 0) -> tuple[Sizes, Sizes, Sizes]:
        """Keeps the row in registers, about `elements` to a thread, or else loops over it."""
        kernel, target = self.kernel, self.target
        if kernel.columns.constant is None:
            return (1, 256), (1, vector), (1, 1)
        spare = vector - 1 if row_shift(kernel, vector) != 0 else 0
        chunks = -(-(self.columns + spare) // vector)
        # Up to a warp, a thread makes at most 8 accesses, and neighbours cover whole sectors.
        fewest = min(max(_round_up(-(-chunks // 8)), 4), _round_up(chunks), target.warp_size)
        threads = max(_round_up(-(-chunks * vector // elements)), fewest)
        if threads > target.max_threads_per_block:
            needed = _round_up(-(-chunks * vector // max(elements, ROW_ELEMENTS)))
            threads = max(needed, target.max_threads_per_block)
        is_read_once = not kernel.rereads_rows() and self.rows >= target.processors
        if threads > target.max_threads_per_cluster or (is_read_once and threads > 512):
            loop = loop or 512
        repeats = -(-chunks // threads)
        if loop and chunks > loop:
            threads, repeats = loop, min(max(16 // vector, 4), chunks // loop)
        down = min(max(_BLOCK_THREADS // threads, 1), _round_up(self.rows))
        rows, row_bytes = 1, self.columns * sum(pattern.item for pattern in self.streams)
        while self.fills_gpu and down * rows * row_bytes < _BLOCK_BYTES and rows < 8:
            rows *= 2
        return (down, threads), (1, vector), (rows, repeats)

    def _column_reduction(self) -> Iterator[tuple[Sizes, Sizes, Sizes]]:
        """The threads of a warp take different rows."""
        rows, target = _round_up(self.rows), self.target
        if not target.is_gpu:
            yield from (((1, 1), (min(_CPU_LANES, rows), 1), (1, n)) for n in (4, 2, 8))
            return
        vector = min(max(self._width(0, self.streams), 2), rows)
        fewest = max(32 // vector, 4)
        blocks = self.rows // (vector * target.warp_size)
        is_wide = blocks >= 0.9 * target.processors
        usual = (
            (target.warp_size, 256 if blocks >= 1.8 * target.processors else 512)
            if is_wide
            else (fewest, 512)
        )
        for across, block in (usual, *combinations((fewest, 16, 32), (256, 512))):
            across = min(across, rows // vector)
            down = min(_round_up(-(-self.columns // 4)), block // across)
            yield (across, down), (vector, 1), (1, min(-(-self.columns // down), 4))

    def _scan(self) -> Iterator[tuple[Sizes, Sizes, Sizes]]:
        """A row stays within a warp, so that its totals pass through shuffles alone."""
        rows, columns, is_gpu = _round_up(self.rows), _round_up(self.columns), self.target.is_gpu
        if self._lies_down():
            vector = min(max(self._width(0, self.streams), 2) if is_gpu else _CPU_LANES, rows)
            across = min(rows // vector, _BLOCK_THREADS) if is_gpu else 1
            yield (across, 1), (vector, 1), (1, min(columns, 8))
            return
        vector = self._width(1, self.streams) if is_gpu else min(columns, _CPU_LANES)
        threads = min(columns // vector, self.target.warp_size)
        down = min(rows, _BLOCK_THREADS // threads) if is_gpu else 1
        for repeats in (4, 2, 1) if is_gpu else (8,):
            yield (down, threads), (1, vector), (1, min(repeats, columns // vector // threads))

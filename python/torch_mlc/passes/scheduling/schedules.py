"""The schedules that are worth weighing for a kernel with no matmul.

The first is the one that timing has favoured for contiguous accesses.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from torch_mlc.analysis.kernel.access_patterns import aligned_width
from torch_mlc.analysis.kernel.summary import Summary
from torch_mlc.errors import CompileError
from torch_mlc.indexing import ceil_div
from torch_mlc.ir.schedule import WARP, Schedule
from torch_mlc.passes.scheduling.cpu_schedules import cpu_factors
from torch_mlc.passes.scheduling.gemv_schedules import gemv_factors
from torch_mlc.passes.scheduling.row_schedules import row_factors
from torch_mlc.passes.scheduling.tile_factors import (
    BLOCK_THREADS,
    RowProblem,
    TileFactors,
    power_of_two,
)
from torch_mlc.targets.description import Target

_MANY_ACCESSES, _HALF_WARP = 32, WARP // 2
# With so many rows for each SM, a thread to a row keeps it busy.
_MANY_ROWS = 1024
# These bound a thread's code, and so the time to compile it.
_MAX_ACCESSES, _MAX_ELEMENTS = 256, 32
MAX_UNROLLED = 3600


def schedules_for(kernel: Summary, target: Target) -> Iterator[Schedule]:
    problem, seen = RowProblem(kernel, target), set()
    for factors in _gpu_factors(problem) if target.is_gpu else cpu_factors(problem):
        with suppress(CompileError):  # Some combinations are beyond the hardware.
            if (schedule := factors.schedule()) not in seen:
                seen.add(schedule)
                yield schedule


def _gpu_factors(problem: RowProblem) -> Iterator[TileFactors]:
    kernel = problem.kernel
    if kernel.jam:
        return _patches(problem)
    if problem.takes_one_column:
        return _pointwise(problem)
    if problem.scans:
        return _scan(problem)
    if not problem.reduces:
        is_across = all(pattern.step(kernel.column) == 1 for pattern in problem.streams)
        return chain(row_factors(problem) if is_across else _transpose(problem), _planes(problem))
    along = chain(gemv_factors(problem) if kernel.is_gemv else (), row_factors(problem))
    down = _column_reduction(problem) if problem.rows > 1 else iter(())
    usual = chain(down, along) if problem.is_column_major() else chain(along, down)
    return chain(usual, _crossed_reduction(problem))


def _pointwise(problem: RowProblem) -> Iterator[TileFactors]:
    rows = power_of_two(problem.rows)
    widest = problem.width(0, problem.patterns)
    usual_width = min(widest, problem.store_width)
    # With many accesses, repeats would only make a long kernel longer.
    accesses = sum(len(pattern.shifts) for pattern in problem.patterns)
    is_repeated = problem.fills_gpu and accesses <= _MANY_ACCESSES
    usual = (BLOCK_THREADS, usual_width, max(8 // usual_width, 2) if is_repeated else 1)
    others = itertools.product((128, 256), _narrower(widest), (1, 2, 4, 8))
    for threads, vector, repeats in (usual, *others):
        is_short = vector * repeats <= _MAX_ELEMENTS and repeats * accesses <= _MAX_ACCESSES
        if repeats == 1 or (threads * vector * repeats <= rows and is_short):
            yield TileFactors((min(threads, rows // vector), 1), (vector, 1), (repeats, 1))


def _narrower(widest: int) -> list[int]:
    return [width for width in (8, 4, 2, 1) if width <= widest]


def _patches(problem: RowProblem) -> Iterator[TileFactors]:
    rows = power_of_two(problem.rows)
    for vector in _narrower(problem.width(0, problem.streams)):
        if vector == 1 or vector * problem.kernel.instructions <= MAX_UNROLLED:
            yield TileFactors((min(BLOCK_THREADS, rows // vector), 1), (vector, 1))


def _planes(problem: RowProblem) -> Iterator[TileFactors]:
    """What depends on the row alone, or on the column alone, is computed once for a thread."""
    rows, columns = power_of_two(problem.rows), power_of_two(problem.columns)
    widest = min(problem.width(1, problem.streams), problem.store_width)
    for vector, wanted in itertools.product({widest: 0, 1: 0}, (32, 8, BLOCK_THREADS)):
        across = min(wanted, columns // vector)
        down = min(BLOCK_THREADS // across, rows)
        for tall, wide in ((2, 1), (4, 1), (8, 1), (1, 4), (1, 8)):
            fits = down * tall <= rows and across * vector * wide <= columns
            if fits and vector * tall * wide <= _MAX_ELEMENTS:
                yield TileFactors((down, across), (1, vector), (tall, wide))


def _transpose(problem: RowProblem) -> Iterator[TileFactors]:
    """With aligned vectors both ways, each thread can transpose a square in its registers.
    Otherwise the tile goes through shared memory."""
    kernel, rows, columns = problem.kernel, *map(power_of_two, (problem.rows, problem.columns))
    if rows == 1:
        yield TileFactors((1, 1), (1, min(16, columns)))
        return
    tall = aligned_width(problem.streams, kernel.row, kernel.rows)
    wide = aligned_width(problem.streams, kernel.column, kernel.columns)
    # Words gain by shared memory, after which each instruction moves a whole line.
    has_words = min(pattern.itemsize for pattern in problem.streams) >= 4
    if has_words and problem.fills_gpu and min(problem.rows, problem.columns) >= WARP:
        # A tile of 32 rows would split short runs, such as a pixel's channels, between blocks.
        runs = [p.step(kernel.column).constant for p in problem.streams if p.step(kernel.row) == 1]
        if height := next((n for n in runs if n and n % WARP == _HALF_WARP and n < 3 * WARP), 0):
            yield TileFactors((_HALF_WARP, _HALF_WARP), (1, 1), (height // _HALF_WARP, 2))
        # More loads in flight gain, except where rows end within sectors that others also write.
        down = 4 if min(tall, wide) >= 4 else 8
        yield TileFactors((down, WARP), (1, 1), (WARP // down, 1))
    if min(tall, wide) >= 4:
        if problem.fills_gpu and wide == 8 and min(problem.rows, problem.columns) >= 2 * WARP:
            yield TileFactors((WARP, 8), (2, wide))
        usual = (32, 8) if problem.fills_gpu else (4, 8)
        for down, across in (usual, (8, 8), (8, 16), (16, 8), (16, 16), (4, 32), (8, 32), (32, 4)):
            threads = min(down, ceil_div(rows, tall)), min(across, ceil_div(columns, wide))
            yield TileFactors(threads, (tall, wide))
    # The least vector for the loads leaves the threads along the lines that are stored.
    for across in (2, 8) if min(tall, wide // 2) >= 2 and rows >= BLOCK_THREADS else ():
        yield TileFactors(
            (BLOCK_THREADS // across, min(across, columns // wide)), (2, wide), (2, 1)
        )
    # Where one side moves much less, as after a pool, vectors along the other suffice.
    for vector, down in itertools.product(_narrower(tall)[:2], (2, 4, 8, 16, 32)):
        if vector > 1 and vector * down <= rows:
            yield TileFactors((down, min(BLOCK_THREADS // down, columns)), (vector, 1))
    for down, repeats in ((8, (8, 2)), (4, (8, 1)), (8, (4, 1)), (4, (16, 2))):
        yield TileFactors((down, problem.target.warp_size), (1, 1), repeats)


def _column_reduction(problem: RowProblem) -> Iterator[TileFactors]:
    """The threads of a warp take different rows."""
    rows, target = power_of_two(problem.rows), problem.target
    aligned = problem.width(0, problem.streams)
    widest = min(max(aligned, 2), rows)
    if aligned == 1 and problem.rows >= _MANY_ROWS * target.processors:
        yield from _whole_columns(problem, 1)
    for vector in dict.fromkeys((widest, max(widest // 2, 2))):
        fewest = max(32 // vector, 4)
        # Whole warps across read best, if the rows are enough to give every SM such a block.
        waves = problem.rows / (vector * target.warp_size * target.processors)
        usual = (target.warp_size, 512 if waves < 1.8 else 256)
        if waves < 0.9:  # Failing that, whole lines.
            usual = (8, 256) if fewest < 8 and waves > 0.45 else (fewest, 512)
        # At worst, every thread's partial results pass through shared memory.
        room = target.row_bytes_per_block // (vector * sum(problem.kernel.totals))
        for wanted, block in (usual, *itertools.product((fewest, 8, 32), (128, 256, 512, 1024))):
            across, threads = min(wanted, rows // vector), min(block, power_of_two(room + 1) // 2)
            down = min(power_of_two(ceil_div(problem.columns, 4)), max(threads // across, 1))
            steps = ceil_div(problem.columns, down)
            # A column that is short, or is read again, is better held in one tile.
            held = [steps] * (steps * vector <= _MAX_ELEMENTS * (1 + problem.kernel.rereads_rows))
            # Each repeat has its own partial sums, and loads all of a window.
            is_heavy = vector * len(problem.kernel.totals) > _MAX_ELEMENTS // 2
            for repeats in (1 if is_heavy else min(steps, 4), *held):
                yield TileFactors((across, down), (vector, 1), (1, repeats))
    for vector in _narrower(aligned):
        yield from _whole_columns(problem, vector)


def _whole_columns(problem: RowProblem, vector: int) -> Iterator[TileFactors]:
    """A thread takes all of its columns, and so meets no other."""
    threads = min(BLOCK_THREADS, power_of_two(problem.rows) // vector)
    is_held = problem.columns * vector <= 3 * _MAX_ELEMENTS
    for repeats in [problem.columns] * is_held + [min(8, problem.columns)]:
        yield TileFactors((threads, 1), (vector, 1), (1, repeats))


def _crossed_reduction(problem: RowProblem) -> Iterator[TileFactors]:
    """One operand lies along the rows and another across them. Vectors go both ways, or else a tile
    holds whole rows, and what lies across them passes through shared memory."""
    kernel, rows, columns = problem.kernel, *map(power_of_two, (problem.rows, problem.columns))
    tall = min(aligned_width(problem.streams, kernel.row, kernel.rows), 4)
    wide = min(aligned_width(problem.streams, kernel.column, kernel.columns), 4)
    for down, across in ((4, 32), (8, 16), (8, 32), (4, 128)) if min(tall, wide) > 1 else ():
        if down * tall <= rows and across * wide <= columns:
            yield TileFactors((down, across), (tall, wide))
    axes = kernel.row, kernel.column
    if kernel.columns.constant and all(any(p.step(a) == 1 for p in problem.streams) for a in axes):
        widths = dict.fromkeys((problem.width(1, problem.streams), 1))
        for wide, height, block, across in itertools.product(
            widths, (32, 16), (256, 512), (4, 8, 16, 32)
        ):
            down, steps = min(block // across, height), ceil_div(problem.columns, across * wide)
            if height <= rows and steps * wide * height // down <= 2 * _MAX_ELEMENTS:
                yield TileFactors((down, across), (1, wide), (height // down, steps))


def _scan(problem: RowProblem) -> Iterator[TileFactors]:
    """A row stays within a warp, so that its totals pass through shuffles alone."""
    rows, columns = power_of_two(problem.rows), power_of_two(problem.columns)
    if problem.is_column_major():
        # The steps of a column follow one another, so many small blocks load far ahead.
        vector = min(problem.width(0, problem.streams), 2)
        for repeats in (16, 8):
            threads = min(rows // vector, BLOCK_THREADS // 2)
            yield TileFactors((threads, 1), (vector, 1), (1, min(columns, repeats)))
        return
    vector = problem.width(1, problem.streams)
    threads = min(columns // vector, problem.target.warp_size)
    down = min(rows, BLOCK_THREADS // threads)
    for repeats in (4, 2, 1):
        yield TileFactors(
            (down, threads), (1, vector), (1, min(repeats, columns // vector // threads))
        )

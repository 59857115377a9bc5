"""Schedules for products of a vector and matrices whose rows are contiguous.

A block spans the vector, and takes a few rows. Each thread then prepares its part of the vector
once for all of them, and has all its loads of the matrices in flight together.
"""

from collections.abc import Iterator

from torch_mlc.analysis.cuts import BLOCK_THREADS, Cut, Problem, power_of_two
from torch_mlc.indexing import ceil_div

# The loads that a thread has in flight, and the most that are worth unrolling for one row.
_LOADS, _MOST_REPEATS = 12, 8
_THREADS = 128


def vector_product_cuts(problem: Problem) -> Iterator[Cut]:
    """None if the rows are not aligned, or too long to hold."""
    kernel, matrices = problem.kernel, [p for p in problem.streams if p.is_load]
    vector = problem.target.vector_bytes // min((p.item for p in matrices), default=1)
    starts = [p.start_of_run(kernel.column, kernel.columns, vector) for p in matrices]
    is_aligned = all(start is not None and start.is_multiple_of(vector) for start in starts)
    if not matrices or not is_aligned or problem.columns % vector:
        return
    chunks = problem.columns // vector
    usual = _threads(chunks, len(matrices))
    for threads in (usual, usual // 2, usual * 2):
        repeats, down = ceil_div(chunks, max(threads, 1)), max(BLOCK_THREADS // max(threads, 1), 1)
        if not 0 < threads <= min(power_of_two(chunks), 512) or repeats > _MOST_REPEATS:
            continue
        for loads in (_LOADS, _LOADS // 2, _LOADS * 2):
            rows = min(
                loads // (repeats * len(matrices)),
                problem.rows // (down * 2 * problem.target.processors),
            )
            tall = max(power_of_two(rows + 1) // 2, 1)
            yield Cut(
                (min(down, power_of_two(problem.rows)), threads), (1, vector), (tall, repeats)
            )


def _threads(chunks: int, matrices: int) -> int:
    """As many along a row as leave few idle, and more if each would have too many loads."""
    if chunks * matrices > 2 * _LOADS * _THREADS or chunks > _MOST_REPEATS * _THREADS:
        return min(2 * _THREADS, power_of_two(chunks), 512)
    threads = min(_THREADS, power_of_two(chunks))
    while threads > 32 and -chunks % threads * 8 > chunks:
        threads //= 2
    return threads

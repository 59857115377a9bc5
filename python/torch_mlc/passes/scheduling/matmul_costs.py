"""Estimates the clock cycles that a matmul takes under a schedule.

The GPU works in waves of tiles, and each step of a tile takes the longest of its arithmetic, its
reads of shared memory and its copies. The rates are the target's `Costs`.
"""

import math

from torch_mlc.indexing import ceil_div
from torch_mlc.ir.dot_schedule import DotSchedule
from torch_mlc.passes.scheduling.kernel_usage import SECTOR
from torch_mlc.passes.scheduling.matmul_problem import MatmulProblem, slice_shape

# What a byte costs, against one that is copied.
_COMPUTED_COST, _BEYOND_COST = 8, 1.2
# Multicast takes load off the L2 cache, but not off the way from there to each SM.
_MULTICAST_SHARE = 0.96
# The epilogue's instructions for each result and cycle in one warp, and how more warps add to it.
_EPILOGUE_RATE, _WARP_GAIN = 13.8, 0.87
_SLICE_INSTRUCTIONS = 47
_PAUSE_CYCLES = 200
_SOFTNESS = 4.8


def cycles(problem: MatmulProblem, schedule: DotSchedule) -> float:
    tiles, processors = problem.tiles(schedule), problem.target.processors
    waves, steps = ceil_div(tiles, processors), ceil_div(problem.k, schedule.tile[2])
    loop = steps * _step_cycles(problem, schedule, min(tiles / processors, 1), waves)
    epilogue, costs = _epilogue_cycles(problem, schedule, waves), problem.target.costs
    busy = waves * (loop + epilogue)
    if schedule.teams == 2:
        busy = waves * max(loop, (loop + epilogue) / 2) + epilogue
    # A small right operand lies in few slices of the L2 cache, at which all the SMs queue.
    is_aligned = problem.k * problem.itemsize % SECTOR == 0
    queue = ceil_div(problem.m, schedule.tile[0] * schedule.cluster) * (
        costs.refetch_cycles if is_aligned else costs.unaligned_refetch_cycles
    )
    start = costs.start_cycles + costs.cluster_cycles * (schedule.cluster - 1)
    return float(start + (busy**3 + queue**3) ** (1 / 3))


def _epilogue_cycles(problem: MatmulProblem, schedule: DotSchedule, waves: int) -> float:
    """What depends on the column alone is shared by a warp's rows. But in a single wave, nothing
    hides the waits for its loads."""
    (rows, columns, _), shared = schedule.tile, problem.column_instructions * (waves > 1)
    each = problem.instructions - shared + _SLICE_INSTRUCTIONS / slice_shape(schedule)[1]
    work = columns * (rows * each + schedule.warps * shared)
    rate = _EPILOGUE_RATE * schedule.warps**_WARP_GAIN
    return float(work / rate + problem.target.costs.tile_cycles * (waves > 1))


def _step_cycles(problem: MatmulProblem, schedule: DotSchedule, busy: float, waves: int) -> float:
    """`busy` is the share of the SMs that compete for the L2 cache."""
    (rows, columns, k), unit = schedule.tile, schedule.unit
    columns, line = columns * problem.matmuls, k * problem.itemsize
    # Small blocks share an SM, and so use more of its four schedulers.
    warps = min(schedule.warps * min(waves, 2), 4)
    costs = problem.target.costs
    arithmetic = problem.products * rows * columns * k / (problem.units[unit].macs * warps)
    if not unit.has_tensor_cores:  # A thread's loads, of which those of its columns cost the most.
        arithmetic *= 1 + 24 * schedule.warps / rows + 4 / columns
    # The right operand is read again for every 64 rows, or without wgmma for every warp.
    readers = rows // 64 if unit.is_asynchronous else schedule.warps
    moved = problem.parts * (rows + columns) + problem.products * (rows + readers * columns)
    shared = moved * line / costs.shared_bytes
    lines = _lines(rows, problem.m, waves), _lines(schedule.tile[1], problem.n, waves)
    shares = (1, problem.matmuls * _MULTICAST_SHARE ** (schedule.cluster - 1))
    fetched = sum(
        lines[side] * shares[side] * _fetch_cost(problem, schedule, side) for side in (0, 1)
    )
    copies = problem.parts * fetched * line / (costs.l2_bytes - costs.l2_contention * busy)
    # A soft maximum, since these never overlap perfectly.
    longest = sum(part**_SOFTNESS for part in (arithmetic, shared, copies)) ** (1 / _SOFTNESS)
    # Promoted sums leave the tensor cores at every step. A second warpgroup fills that pause.
    pauses = problem.promotes and schedule.warps < 8
    return float(longest + costs.step_cycles + pauses * _PAUSE_CYCLES)


def _lines(tile: int, extent: int, waves: int) -> float:
    """Those beyond the end are filled with zeros, which TMA is slow at."""
    beyond = -extent % tile
    return tile + beyond * _BEYOND_COST / min(waves, ceil_div(extent, tile))


def _fetch_cost(problem: MatmulProblem, schedule: DotSchedule, side: int) -> float:
    """Against a box with lines of 128 bytes."""
    line = (
        math.gcd(schedule.tile[side] * problem.itemsize, 128) if problem.transposed[side] else 128
    )
    return (1 if problem.copies[side] else _COMPUTED_COST) * 128 / line

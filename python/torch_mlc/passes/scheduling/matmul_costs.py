"""Estimates the clock cycles that a matmul takes under a schedule.

The GPU works in waves of tiles, and each step of a tile takes the longest of its arithmetic, its
reads of shared memory and its copies. The rates are the target's `Costs`.
"""

import math

from torch_mlc.indexing import ceil_div
from torch_mlc.ir.dot_schedule import DotSchedule
from torch_mlc.ir.instructions import MMA, Unit
from torch_mlc.passes.scheduling.kernel_usage import SECTOR
from torch_mlc.passes.scheduling.matmul_problem import MatmulProblem, slice_widths

_LINE = 128
# What a line costs, against one that TMA loads: if threads copy it, if they compute it, and how
# much more if it lies beyond the tensor's end.
_COPIED_COST, _COMPUTED_COST, _BEYOND_COST = 2.4, 8, 0.8
# The blocks of a cluster wait for each other at every step, and for longer if threads copy.
_CLUSTER_STEP, _COPIED_CLUSTER_STEP = 0.15, 1.2
# The epilogue's instructions for each result and cycle in one warp, and how more warps add to it.
_EPILOGUE_RATE, _WARP_GAIN = 27.5, 0.75
# What a store costs in instructions: for each row of a slice, and each result that goes down one.
_SLICE_INSTRUCTIONS, _DOWN_INSTRUCTIONS = 550.0, 13.0
# What two blocks on one SM hide of each other's epilogues.
_HIDDEN_SHARE = 0.38
_PAUSE_CYCLES = 260.0
# For each 128 bytes of K, a warp that loads its own operands waits so long for them.
_CHAIN_CYCLES = 62.0
# What an SM reads in a cycle for `mma.sync`, when all its schedulers do.
_LDMATRIX_BYTES = 150
# Of the soft maxima of a step's times, of two teams' times, and of the kernel's.
_STEP_SOFTNESS, _TEAM_SOFTNESS, _SOFTNESS = 3.8, 4.9, 2.4


def cycles(problem: MatmulProblem, schedule: DotSchedule) -> float:
    memory, problem = _memory_cycles(problem), problem.oriented(schedule.swapped)
    tiles, target, costs = problem.tiles(schedule), problem.target, problem.target.costs
    waves, steps = ceil_div(tiles, target.processors), ceil_div(problem.terms, schedule.tile[2])
    is_small = 2 * problem.shared_bytes(schedule) <= target.shared_memory_bytes
    blocks = min(waves, 2) if is_small else 1
    loop = steps * _step_cycles(problem, schedule, waves, blocks)
    epilogue = _epilogue_cycles(problem, schedule, waves)
    busy = waves * (loop + epilogue * (1 - _HIDDEN_SHARE * (blocks - 1)))
    if schedule.teams == 2:
        busy = waves * _soft_maximum((loop, (loop + epilogue) / 2), _TEAM_SOFTNESS) + epilogue / 2
    # A small right operand lies in few slices of the L2 cache, at which all the SMs queue.
    is_aligned = problem.k * problem.itemsize % SECTOR == 0
    queue = ceil_div(problem.m, schedule.tile[0] * schedule.cluster) * (
        costs.refetch_cycles if is_aligned else costs.unaligned_refetch_cycles
    )
    start = costs.start_cycles + costs.cluster_cycles * (schedule.cluster - 1)
    return start + _soft_maximum((busy, queue, memory), _SOFTNESS)


def rough_cycles(problem: MatmulProblem, unit: Unit, warps: int, rows: int, columns: int) -> float:
    """For each 128 bytes of K. It is quick, and only tells which tiles deserve a closer look."""
    tiles = problem.batch * problem.tile_rows(rows) * ceil_div(problem.n, columns)
    waves, columns = ceil_div(tiles, problem.target.processors), columns * problem.matmuls
    rate = problem.units[unit].macs * min(warps * min(waves, 2), 4) * problem.itemsize
    lines = [
        count * (1 if is_box else _COPIED_COST if is_copied else _COMPUTED_COST)
        for count, is_box, is_copied in zip(
            (rows, columns), problem.boxes, problem.copies, strict=True
        )
    ]
    requests = problem.parts * sum(lines) * problem.target.costs.line_centicycles / 100
    return waves * (problem.products * rows * columns * _LINE / rate + requests / 2)


def _soft_maximum(times: tuple[float, ...], softness: float) -> float:
    """They never overlap perfectly."""
    return float(sum(time**softness for time in times) ** (1 / softness))


def _memory_cycles(problem: MatmulProblem) -> float:
    """The right operand is taken to be a weight. The left one and the result stay in the L2 cache
    if they fit, and one that is no box may be a convolution's image, read many times over."""
    costs, line = problem.target.costs, problem.parts * problem.terms * problem.itemsize
    others = problem.batch * problem.m * (line * problem.boxes[0] + 2 * problem.n)
    batch = min(problem.groups, problem.m) if problem.height else problem.batch
    weights = batch * problem.n * problem.matmuls * line
    return (weights + others * (others > costs.cache_capacity)) / costs.matmul_memory_bytes


def _epilogue_cycles(problem: MatmulProblem, schedule: DotSchedule, waves: int) -> float:
    """What depends on the column alone is shared by a warp's rows. But in a single wave, nothing
    hides the waits for its loads."""
    (rows, columns, _), shared = schedule.tile, problem.column_instructions * (waves > 1)
    each = problem.instructions - shared + _DOWN_INSTRUCTIONS * problem.stores_down
    work = columns * (rows * each + schedule.warps * shared * (not schedule.swapped))
    run = problem.run or columns
    work += rows * _SLICE_INSTRUCTIONS * len(slice_widths(run)) * (columns // run)
    rate = _EPILOGUE_RATE * schedule.warps**_WARP_GAIN
    return float(work / rate + problem.target.costs.tile_cycles * (waves > 1))


def _step_cycles(problem: MatmulProblem, schedule: DotSchedule, waves: int, blocks: int) -> float:
    """So many `blocks` share an SM."""
    (rows, columns, k), unit, costs = schedule.tile, schedule.unit, problem.target.costs
    columns, line = columns * problem.matmuls, k * problem.itemsize
    # Small blocks share an SM, and so use more of its four schedulers.
    warps = min(schedule.warps * min(waves, 2), 4)
    arithmetic = problem.products * rows * columns * k / (problem.units[unit].macs * warps)
    if not unit.has_tensor_cores:  # A thread's loads, of which those of its columns cost the most.
        arithmetic *= 1 + 24 * schedule.warps / rows + 4 / columns
    # The right operand is read again for every 64 rows, or without wgmma for every warp.
    readers = rows // 64 if unit.is_asynchronous else schedule.warps
    moved = problem.parts * (rows + columns) + problem.products * (rows + readers * columns)
    lines = [rows * _line_cost(problem, schedule, 0, waves)]
    lines += [columns * _line_cost(problem, schedule, 1, waves)]
    lines[not problem.pairs_across(schedule)] /= schedule.cluster
    each = problem.parts * line / _LINE * costs.line_centicycles / 100
    # TMA works beside the threads that copy.
    requests = each * (max(lines) if problem.boxes[0] != problem.boxes[1] else sum(lines))
    # A stage that is given back must be full again before the others are used up. One whose sums
    # are still in flight is given back late.
    trip = costs.fetch_cycles * schedule.cluster + problem.stage_bytes(schedule) / costs.stage_bytes
    ahead = blocks * max(schedule.stages - (1 if problem.promotes else 1.5), 0.5)
    waiting = trip / ahead if problem.k > k * schedule.stages else 0
    is_crowded = unit == MMA and schedule.warps >= 4
    reading = moved * line / (_LDMATRIX_BYTES if is_crowded else costs.shared_bytes)
    times = arithmetic, reading, requests, waiting
    coupling = _CLUSTER_STEP if all(problem.boxes) else _COPIED_CLUSTER_STEP
    overhead = costs.step_cycles * (1 + coupling * (schedule.cluster - 1))
    # Promoted sums leave the tensor cores at every step. A second warpgroup fills that pause.
    pauses = problem.promotes and schedule.warps < 8
    overhead += 0 if unit.is_asynchronous else _CHAIN_CYCLES * line / _LINE
    return _soft_maximum(times, _STEP_SOFTNESS) + overhead + pauses * _PAUSE_CYCLES


def _line_cost(problem: MatmulProblem, schedule: DotSchedule, side: int, waves: int) -> float:
    """For each 128 bytes of that side's tile."""
    tile, extent = schedule.tile[side], (problem.m, problem.n)[side]
    along = tile if problem.transposed[side] else schedule.tile[2]
    count = _LINE / math.gcd(along * problem.itemsize, _LINE)
    if not problem.boxes[side]:
        return count * (_COPIED_COST if problem.copies[side] else _COMPUTED_COST)
    beyond = 0 if problem.moves_back(side, schedule) else -extent % tile
    return count * (1 + _BEYOND_COST * beyond / tile / min(waves, ceil_div(extent, tile)))

"""The schedules of attention, best first."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torch_mlc.errors import CompileError
from torch_mlc.indexing import ceil_div, round_up
from torch_mlc.ir.dot_schedule import DotSchedule
from torch_mlc.ir.float_parts import product_count
from torch_mlc.ir.instructions import MMA
from torch_mlc.ir.schedule import WARP_ROWS
from torch_mlc.passes.scheduling.attention_problem import ROOM_WITH_WGMMA, AttentionProblem

# What a tile costs before its first step and after its last, in keys.
TILE_OVERHEAD = 96
_SHARED_WITH_WEIGHTS = 48
# A chain that waits for its matmuls, with no other warpgroup or step to overlap, takes this longer.
_ALONE, _UNDEFERRED = 1.3, 1.15
# And one whose loads wait for the step before.
_UNPIPELINED = 1.5


def ranked_attention_schedules(problem: AttentionProblem) -> list[DotSchedule]:
    found = dict.fromkeys(_schedules(problem))
    if not found:
        raise CompileError(f"no schedule of this attention fits {problem.target.name}")
    return sorted(found, key=lambda schedule: attention_cycles(problem, schedule))


def _schedules(problem: AttentionProblem) -> Iterator[DotSchedule]:
    units = [*problem.units]
    small, large = units[-1].name, units[0].name
    if units[0].has_tensor_cores:
        shapes, steps, widest = [(small, 1), (small, 2), (large, 4), (large, 8)], [32, 64, 128], 256
        widest //= 1 + (problem.parts > 1)
    else:  # A longer step, unrolled, would miss the instruction cache.
        shapes, steps, widest = [(small, n) for n in (1, 2, 4)], [16], 128
    splits = {ceil_div(problem.columns, width) for width in (widest, widest // 2)}
    widths = [round_up(ceil_div(problem.columns, count), 32) for count in sorted(splits)]
    for (name, warps), columns, keys in itertools.product(shapes, widths, steps):
        with suppress(CompileError):
            schedule = DotSchedule(name, (WARP_ROWS * warps, columns, keys), warps, stages=2)
            if _is_sensible(problem, schedule):
                schedule = _with_stages(problem, schedule)
                problem.check(schedule)
                yield schedule


def _is_sensible(problem: AttentionProblem, schedule: DotSchedule) -> bool:
    rows, _, keys = schedule.tile
    is_asynchronous = schedule.unit.is_asynchronous
    # The warps that load take more registers if they have addresses to compute.
    room = ROOM_WITH_WGMMA if is_asynchronous and (problem.boxes or schedule.warps == 4) else 144
    room = 112 if not is_asynchronous and schedule.warps == 8 else room
    if not problem.has_softmax:  # Scores give up their registers as they become weights.
        room += _SHARED_WITH_WEIGHTS
    return (
        rows < 2 * max(problem.rows, WARP_ROWS)
        and keys < 2 * max(problem.keys, 32)
        and problem.held(schedule) + problem.loaded(schedule) <= room + 96 * (keys <= 32)
    )


def _with_stages(problem: AttentionProblem, schedule: DotSchedule) -> DotSchedule:
    """A small block leaves half of the SM to another, if it can."""
    target, stage = problem.target, problem.stage_bytes(schedule)
    fixed = problem.shared_bytes(schedule) - schedule.stages * stage
    shares = schedule.warps <= 4 and 2 * stage + fixed <= target.row_bytes_per_block
    room = (target.row_bytes_per_block if shares else target.shared_memory_bytes) - fixed
    wanted = ceil_div(problem.keys, schedule.tile[2]) if shares else 4
    least = 2 if schedule.unit.is_asynchronous else 1
    return replace(schedule, stages=max(min(room // stage, wanted, 4), least))


def attention_cycles(problem: AttentionProblem, schedule: DotSchedule) -> float:
    """Roughly the cycles of the busiest SM."""
    target, (rows, columns, keys) = problem.target, schedule.tile
    waves = ceil_div(problem.tiles(schedule), target.processors)
    resident = min(target.shared_memory_bytes // problem.shared_bytes(schedule), waves, 2)
    if schedule.unit == MMA and schedule.warps >= 4 and not problem.boxes:
        resident = 1  # Its producers take as many registers as its consumers.
    width = problem.padded_heads(schedule) + problem.outputs * columns
    # Each quarter of an SM works for one warp at a time, and a second hides its pauses.
    warps = schedule.warps * resident
    # Without tensor cores, half of the instructions are loads.
    macs = problem.units[schedule.unit].macs // (1 if schedule.unit.has_tensor_cores else 2)
    per_score = width * product_count(problem.parts) / macs + 0.15
    arithmetic = WARP_ROWS * per_score * (1 + 16 / keys) * max(warps / 4, 1.4) / resident
    if not problem.has_softmax and schedule.warps < 8:
        arithmetic *= _ALONE
    elif not problem.defers(schedule) and problem.outputs == 1:
        arithmetic *= _UNDEFERRED
    if schedule.stages == 1 and problem.keys > keys:
        arithmetic *= _UNPIPELINED
    memory = problem.stage_bytes(schedule) / keys / 64
    visited = round_up(problem.keys, keys)
    visited = (visited + max(rows, keys)) // 2 if problem.skips else visited
    return waves * max(arithmetic, memory) * (visited + TILE_OVERHEAD) + memory * waves

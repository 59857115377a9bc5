"""The schedule that a matmul gets, and the others that are worth timing."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from mlc_dialects.dialect import SCALE_BLOCK
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.errors import CompileError
from torch_mlc.indexing import ceil_div, round_up
from torch_mlc.ir.dot_schedule import MAX_ACCUMULATORS, DotSchedule
from torch_mlc.ir.instructions import MMA, UNITS, WGMMA
from torch_mlc.ir.schedule import WARP, WARP_ROWS
from torch_mlc.passes.scheduling.attention_problem import AttentionProblem, attention_problem_of
from torch_mlc.passes.scheduling.attention_schedules import ranked_attention_schedules
from torch_mlc.passes.scheduling.matmul_costs import cycles, rough_cycles
from torch_mlc.passes.scheduling.matmul_problem import MatmulProblem, problem_of
from torch_mlc.passes.scheduling.packed_schedules import ranked_packed_schedules
from torch_mlc.targets.description import Target

# The epilogue is unrolled. A longer one would miss the instruction cache, and be slow to compile.
_MAX_EPILOGUE_INSTRUCTIONS = 8192
# Twice as many of one byte, of which a step takes twice as many.
_MAX_COMPUTED_ELEMENTS = 8192
# Of a consumer's 232. With more for sums and loads, it spills.
_MAX_TILE_REGISTERS = 224
MIN_K = 8
"""With a smaller K, a matmul is no more work than storing it."""
_MAX_CANDIDATES, _SPREAD, _NARROW_SPREAD = 10, 1.5, 1.05
_MIN_SPLIT_MACS, _MIN_SPLIT_DEPTH, _MIN_SPLIT_USES = 1 << 26, 64, 128
# The parts of a larger operand, such as a vocabulary's weight, would add too much to the peak.
_MAX_SPLIT_ELEMENTS = 1 << 25


def default_dot_schedule(kernel: FusedKernel, target: Target) -> DotSchedule:
    return candidate_dot_schedules(kernel, target)[0]


def candidate_dot_schedules(kernel: FusedKernel, target: Target) -> list[DotSchedule]:
    """The default comes first."""
    return ranked_schedules(problem_for(kernel, target))[:_MAX_CANDIDATES]


def problem_for(kernel: FusedKernel, target: Target) -> MatmulProblem | AttentionProblem:
    return (attention_problem_of if kernel.matmuls[0].is_attention else problem_of)(kernel, target)


def ranked_schedules(
    problem: MatmulProblem | AttentionProblem, spread: float = _SPREAD
) -> list[DotSchedule]:
    """Best first. A matmul's are those whose rough time is within `spread` of the least."""
    if isinstance(problem, AttentionProblem):
        return ranked_attention_schedules(problem)
    if problem.packed_bits:
        return ranked_packed_schedules(problem)
    tilings, found, limit = [*_tilings(problem)], list[DotSchedule](), math.inf
    if problem.can_swap and all(problem.boxes) and WGMMA in problem.units:
        tilings += _tilings(problem.oriented(swapped=True))
    for tiling in sorted(tilings, key=lambda tiling: tiling.rough_cycles):
        if tiling.rough_cycles > limit:
            break
        own = [*_schedules(tiling)]
        found += own
        # A transposed operand is slow to load unless its lines are whole.
        if own and not (tiling.problem.transposed[1] and tiling.columns % 64):
            limit = min(limit, spread * tiling.rough_cycles)
    if not found:
        raise CompileError(f"no schedule of this matmul fits {problem.target.name}")
    return sorted(found, key=lambda schedule: cycles(problem, schedule))


@lru_cache(maxsize=1024)
def least_cycles(problem: MatmulProblem) -> float:
    """For choices that come before the schedule's. To save time, only the likeliest tiles count."""
    return cycles(problem, ranked_schedules(problem, _NARROW_SPREAD)[0])


def is_worth_splitting(batch: int, rows: int, columns: int, k: int, target: Target) -> bool:
    """Whether a matmul of exact f32 is faster as six of bf16. Splitting takes each element of an
    operand through memory once more, which enough uses of it must pay for."""
    is_large = batch * rows * columns * k >= _MIN_SPLIT_MACS and k >= _MIN_SPLIT_DEPTH
    is_reused = rows * columns >= _MIN_SPLIT_USES * (rows + columns)
    fits = batch * max(rows, columns) * k <= _MAX_SPLIT_ELEMENTS
    return target.has_wgmma and is_large and is_reused and fits


class _Tiling(NamedTuple):
    rough_cycles: float
    problem: MatmulProblem
    shape: tuple[str, int, int, int]
    columns: int


def _tilings(problem: MatmulProblem) -> Iterator[_Tiling]:
    step = min(instruction.columns for instruction in problem.units.values())
    widths = range(16, min(round_up(problem.n, 64), 256 // problem.matmuls) + 1, step)
    if problem.run:
        widths = range(problem.run, max(widths.stop, problem.run + 1), problem.run)
    if problem.has_prologue:  # Whole rows are computed at once.
        shapes = [(problem.smallest_unit.name, 16, 1, 1)]
    else:
        fewest = WARP_ROWS * (WGMMA if problem.run else problem.smallest_unit).warps
        shapes = [s for s in _shapes(problem) if s[1] < 2 * max(problem.m, fewest)]
    if problem.height:
        shapes = [shape for shape in _shapes(problem) if shape[1] == problem.height]
    for shape, columns in itertools.product(shapes, widths):
        name, rows, warps, _ = shape
        if rows * columns * problem.matmuls <= MAX_ACCUMULATORS * warps * WARP:
            estimate = rough_cycles(problem, UNITS[name], warps, rows, columns)
            yield _Tiling(estimate, problem, shape, columns)


def _schedules(tiling: _Tiling) -> Iterator[DotSchedule]:
    _, problem, (name, rows, warps, teams), columns = tiling
    step = 128 // problem.itemsize
    depths = [step, 2 * step] if problem.k >= 4 * step else [step]
    if problem.has_prologue:
        depths = [round_up(problem.k, step)]
    elif problem.promotes:  # A longer step would lose accuracy.
        depths = [step // 2, step] if problem.parts > 1 else [step]
    can_share = problem.target.has_tma and any(problem.boxes) and not problem.groups
    clusters = (1, 2) if can_share else (1,)
    for k, cluster in itertools.product(depths, clusters):
        with suppress(CompileError):
            tile = rows, columns, k
            schedule = DotSchedule(name, tile, warps, teams, 2, cluster, problem.is_swapped)
            if _is_sensible(problem, schedule):
                schedule = _with_stages(problem, schedule)
                problem.check(schedule)
                # A block that takes tile after tile stalls with so little loaded ahead.
                is_ahead = schedule.stages * problem.parts > 3 or not schedule.unit.is_asynchronous
                is_ahead |= _is_last_resort(problem, schedule)
                if is_ahead or not _is_persistent(problem, schedule):
                    yield schedule


def _shapes(problem: MatmulProblem) -> list[tuple[str, int, int, int]]:
    """The instruction, rows, warps and teams."""
    name, wide = problem.smallest_unit.name, WGMMA.name
    small = [(name, 16, 1, 1), (name, 32, 2, 1)] if problem.m <= 256 and name != wide else []
    if WGMMA not in problem.units:
        return [*small, (name, 64, 4, 1), (name, 128, 4, 1), (name, 128, 8, 1), (name, 256, 8, 1)]
    alone = [(wide, 64, 4, 1), (wide, 128, 8, 1), (wide, 256, 8, 1)]
    return [*small, *alone, *((wide, rows, 4, 2) for rows in (64, 128, 192, 256))]


def _with_stages(problem: MatmulProblem, schedule: DotSchedule) -> DotSchedule:
    """As many as fit. A small tile leaves half of the SM to another block, or the next kernel."""
    whole, stage = problem.target.shared_memory_bytes, problem.stage_bytes(schedule)
    fixed = problem.shared_bytes(schedule) - schedule.stages * stage
    is_small = schedule.teams == 1 and schedule.warps <= 4 and 4 * stage + fixed < whole // 2
    room = (problem.target.row_bytes_per_block if is_small else whole) - fixed
    steps = ceil_div(problem.k, schedule.tile[2])
    wanted = 12 if _is_persistent(problem, schedule) and not is_small else steps
    least = min(3, steps) if not schedule.unit.is_asynchronous else max(min(3, steps), 2)
    return replace(schedule, stages=max(min(room // stage, wanted, 12), least))


def _is_persistent(problem: MatmulProblem, schedule: DotSchedule) -> bool:
    return problem.tiles(schedule) > problem.target.processors


def _is_last_resort(problem: MatmulProblem, schedule: DotSchedule) -> bool:
    """Whether it has the smallest tile that holds a run."""
    (rows, columns, k), is_alone = schedule.tile, schedule.teams == schedule.cluster == 1
    return is_alone and (rows, columns) == (64, problem.run) and k * problem.itemsize <= 128


def _is_sensible(problem: MatmulProblem, schedule: DotSchedule) -> bool:
    rows, columns, k = schedule.tile
    if _is_last_resort(problem, schedule):
        return True
    held, is_persistent = problem.sums(schedule), _is_persistent(problem, schedule)
    room, warps = schedule.unit.max_sums, schedule.warps * schedule.teams
    # With fewer warps, none trade their registers. Beside a slow path, more sums would spill.
    if schedule.unit == WGMMA and (warps < 8 or problem.parts > 1):
        room = 128
    elif schedule.unit == MMA and warps > 4:
        room = 64 if problem.slice_registers else 96
    results = schedule.accumulators(problem.matmuls)
    lines = zip((rows, columns * problem.matmuls), problem.copies, strict=True)
    computed = sum(count * k for count, is_copied in lines if not is_copied)
    computed //= 2 if problem.itemsize == 1 else 1
    is_shared = problem.pairs_across(schedule) or (problem.boxes[1] and problem.m > rows)
    return (
        held <= (room if all(problem.boxes) else min(room, 128))
        and (results <= 64 or results + problem.slice_registers <= _MAX_TILE_REGISTERS)
        and (
            results <= 64
            or results // problem.matmuls * problem.instructions <= _MAX_EPILOGUE_INSTRUCTIONS
        )
        # A tile within one block of the right operand has one scale for all its columns.
        and not (problem.has_scales and SCALE_BLOCK % columns)
        and (computed <= _MAX_COMPUTED_ELEMENTS or problem.has_prologue)
        and (not is_persistent or k * problem.itemsize <= 128 or problem.has_prologue)
        and (is_persistent or schedule.teams == 1)
        and (schedule.cluster == 1 or is_shared)
    )

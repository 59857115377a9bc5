"""The schedule that a matmul gets, and the others that are worth timing."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from mlc_dialects.dialect import SCALE_BLOCK
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.errors import CompileError
from torch_mlc.indexing import ceil_div, round_up
from torch_mlc.ir.dot_schedule import DotSchedule
from torch_mlc.ir.instructions import MMA, WGMMA
from torch_mlc.ir.schedule import WARP_ROWS
from torch_mlc.passes.scheduling.attention_problem import AttentionProblem, attention_problem_of
from torch_mlc.passes.scheduling.attention_schedules import ranked_attention_schedules
from torch_mlc.passes.scheduling.matmul_costs import cycles
from torch_mlc.passes.scheduling.matmul_problem import MatmulProblem, problem_of
from torch_mlc.targets.description import Target

# The epilogue is unrolled. A longer one would miss the instruction cache, and be slow to compile.
_MAX_EPILOGUE_INSTRUCTIONS = 8192
# Twice as many of one byte, of which a step takes twice as many.
_MAX_COMPUTED_ELEMENTS = 8192
# Of a consumer's 232. With more for sums and loads, it spills.
_MAX_TILE_REGISTERS = 224
_MAX_CANDIDATES = 10
_MIN_SPLIT_MACS, _MIN_SPLIT_DEPTH, _MIN_SPLIT_USES = 1 << 26, 64, 128
# The parts of a larger operand, such as a vocabulary's weight, would add too much to the peak.
_MAX_SPLIT_ELEMENTS = 1 << 25
# Beyond a few parts, each must be longer, since the sum of the parts is a reduction of its own.
FEW_SPLITS, _MIN_SPLIT_K, _LONG_SPLIT_K = 8, 512, 1024


def default_dot_schedule(kernel: FusedKernel, target: Target) -> DotSchedule:
    return candidate_dot_schedules(kernel, target)[0]


def candidate_dot_schedules(kernel: FusedKernel, target: Target) -> list[DotSchedule]:
    """The default comes first."""
    return ranked_schedules(problem_for(kernel, target))[:_MAX_CANDIDATES]


def problem_for(kernel: FusedKernel, target: Target) -> MatmulProblem | AttentionProblem:
    return (attention_problem_of if kernel.matmuls[0].is_attention else problem_of)(kernel, target)


def ranked_schedules(problem: MatmulProblem | AttentionProblem) -> list[DotSchedule]:
    if isinstance(problem, AttentionProblem):
        return ranked_attention_schedules(problem)
    found = dict.fromkeys(_schedules(problem))
    if not found:
        raise CompileError(f"no schedule of this matmul fits {problem.target.name}")
    return sorted(found, key=lambda schedule: cycles(problem, schedule))


def is_worth_splitting(batch: int, rows: int, columns: int, k: int, target: Target) -> bool:
    """Whether a matmul of exact f32 is faster as six of bf16. Splitting takes each element of an
    operand through memory once more, which enough uses of it must pay for."""
    is_large = batch * rows * columns * k >= _MIN_SPLIT_MACS and k >= _MIN_SPLIT_DEPTH
    is_reused = rows * columns >= _MIN_SPLIT_USES * (rows + columns)
    fits = batch * max(rows, columns) * k <= _MAX_SPLIT_ELEMENTS
    return target.has_wgmma and is_large and is_reused and fits


def split_k(
    batch: int, rows: int, columns: int, k: int, itemsize: int, target: Target
) -> tuple[int, int]:
    """Into how many parts to split K, when the output has too few tiles to fill the GPU, and the
    length of one. A long K may need padding for that."""
    tiles, step = batch * ceil_div(rows, 64) * ceil_div(columns, 64), 128 // itemsize
    most = min(target.processors // tiles, k // _MIN_SPLIT_K, max(FEW_SPLITS, k // _LONG_SPLIT_K))
    # Parts of whole steps stay aligned, and need no mask.
    splits = next((n for n in range(most, 2, -1) if k % (n * step) == 0), 1)
    if k <= FEW_SPLITS * _LONG_SPLIT_K or 2 * splits > most:
        return splits, k // splits
    length = round_up(ceil_div(k, most), step)
    return ceil_div(k, length), length


def _schedules(problem: MatmulProblem) -> Iterator[DotSchedule]:
    target, step = problem.target, 128 // problem.itemsize
    widths = range(16, min(round_up(problem.n, 64), 256 // problem.matmuls) + 1, 16)
    if problem.has_prologue:  # Whole rows are computed at once.
        shapes, depths = [(problem.smallest_unit.name, 16, 1, 1)], [round_up(problem.k, step)]
    else:
        fewest = WARP_ROWS * problem.smallest_unit.warps
        shapes = [s for s in _shapes(problem) if s[1] < 2 * max(problem.m, fewest)]
        depths = [step, 2 * step] if problem.k >= 4 * step else [step]
        if problem.promotes:  # A longer step would lose accuracy.
            depths = [step // 2, step] if problem.parts > 1 else [step]
    clusters = (1, 2) if target.has_tma and any(problem.boxes) else (1,)
    for (name, rows, warps, teams), columns, k, cluster in itertools.product(
        shapes, widths, depths, clusters
    ):
        with suppress(CompileError):
            schedule = DotSchedule(name, (rows, columns, k), warps, teams, 2, cluster)
            if _is_sensible(problem, schedule):
                schedule = _with_stages(problem, schedule)
                problem.check(schedule)
                # A block that takes tile after tile stalls with so little loaded ahead.
                is_ahead = schedule.stages * problem.parts > 3 or not schedule.unit.is_asynchronous
                if is_ahead or not _is_persistent(problem, schedule):
                    yield schedule


def _shapes(problem: MatmulProblem) -> list[tuple[str, int, int, int]]:
    """The instruction, rows, warps and teams."""
    name, wide = problem.smallest_unit.name, WGMMA.name
    small = [(name, 16, 1, 1), (name, 32, 2, 1)] if problem.m <= 256 and name != wide else []
    if WGMMA not in problem.units:
        return [*small, (name, 64, 4, 1), (name, 128, 4, 1), (name, 128, 8, 1), (name, 256, 8, 1)]
    alone = [(wide, 64, 4, 1), (wide, 128, 8, 1), (wide, 256, 8, 1)]
    return [*small, *alone, *((wide, rows, 4, 2) for rows in (64, 128, 256))]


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


def _is_sensible(problem: MatmulProblem, schedule: DotSchedule) -> bool:
    rows, columns, k = schedule.tile
    held, is_persistent = problem.sums(schedule), _is_persistent(problem, schedule)
    room, warps = schedule.unit.max_sums, schedule.warps * schedule.teams
    # With fewer warps, none trade their registers. Beside a slow path, more sums would spill.
    if schedule.unit == WGMMA and (warps < 8 or problem.parts > 1):
        room = 128
    elif schedule.unit == MMA and warps > 4:
        room = 64
    results = schedule.accumulators(problem.matmuls)
    lines = zip((rows, columns * problem.matmuls), problem.copies, strict=True)
    computed = sum(count * k for count, is_copied in lines if not is_copied)
    computed //= 2 if problem.itemsize == 1 else 1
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
        and (is_persistent or schedule.teams == schedule.cluster == 1)
        and (schedule.cluster == 1 or (problem.boxes[1] and problem.m > rows))
    )

"""The workers' part of autotuning: one kernel under each schedule that is worth timing."""

from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.analysis.accesses import span_of
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.driver.jobs import Candidates, Schedules
from torch_mlc.driver.splitting import part_of
from torch_mlc.ir.dot_schedule import DotSchedule, dot_schedule_of
from torch_mlc.ir.module import (
    DOT_SCHEDULE,
    SCHEDULE,
    fused_kernels,
    size_arguments,
    symbol_name,
    tied_operands,
    tile_programs,
)
from torch_mlc.ir.rewriting import erase, nested_operations
from torch_mlc.ir.schedule import Schedule, schedule_of
from torch_mlc.ir.symbols import entered, listed_symbols
from torch_mlc.passes.scheduling.matmul_schedules import candidate_dot_schedules
from torch_mlc.passes.scheduling.search import candidate_schedules
from torch_mlc.targets.description import Target


def list_candidates(module: ir.Module, target: Target) -> Candidates:
    """For the module of one kernel."""
    with entered(listed_symbols(module)):
        return _candidates(module, target)


def _candidates(module: ir.Module, target: Target) -> Candidates:
    (function,) = fused_kernels(module)
    kernel = FusedKernel(function)
    default = dot_schedule_of(function) if kernel.matmuls else schedule_of(function)
    schedules = [default]
    # Made-up indices collide, which makes a scatter's time and its result meaningless.
    scatters = tied_operands(function) or any(anchor.scatters for anchor in kernel.anchors.values())
    # So do made-up spans to attention.
    has_span = any(each.is_attention and span_of(each.op) for each in kernel.matmuls)
    has_size_hints = len(size_arguments(function)) == len(listed_symbols(module))
    can_time = not (scatters or has_span) and has_size_hints and kernel.rows != 0
    if can_time and not has_alternatives(kernel):
        others: Sequence[Schedule | DotSchedule] = (
            candidate_dot_schedules(kernel, target)
            if kernel.matmuls
            else candidate_schedules(kernel.summary, target)
        )
        schedules = list(dict.fromkeys([default, *others]))
    parts = []
    for schedule in schedules:
        set_schedule(function, schedule)
        parts.append(part_of(module))
    stored = tuple(store.buffer for store in kernel.stores)
    name = symbol_name(function)
    return Candidates(name, tuple(kernel.buffers), stored, tuple(schedules), tuple(parts))


def has_alternatives(kernel: FusedKernel) -> bool:
    """Such a kernel has no one schedule that is best for all sizes, so it is not timed."""
    return any(size.leaves for matmul in kernel.matmuls for size in matmul.space)


def set_schedules(module: ir.Module, schedules: Schedules) -> None:
    for function in fused_kernels(module):
        if symbol_name(function) in schedules:
            set_schedule(function, schedules[symbol_name(function)])


def set_schedule(function: ir.Operation, schedule: Schedule | DotSchedule) -> None:
    name = DOT_SCHEDULE if isinstance(schedule, DotSchedule) else SCHEDULE
    function.attributes[name] = schedule.attribute()


def remove_checks(module: ir.Module) -> bool:
    """On made-up inputs any index may be out of range, and a failed assertion would end the use of
    the GPU for the whole process. Such an index reads element zero, so the kernel stays safe.
    Tells whether there were any."""
    ops = (op for program in tile_programs(module) for op in nested_operations(program))
    checks = [op for op in ops if op.name == "mlc.check"]
    for op in checks:
        erase(op)
    return bool(checks)

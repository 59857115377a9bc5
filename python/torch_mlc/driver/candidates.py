"""The workers' part of autotuning: one kernel under each schedule that is worth timing."""

from torch_mlir import ir

from torch_mlc.analysis.kernel import FusedKernel
from torch_mlc.analysis.schedules import candidate_schedules
from torch_mlc.driver.jobs import Candidates, Schedules
from torch_mlc.driver.splitting import part_of
from torch_mlc.ir.module import (
    SCHEDULE,
    fused_kernels,
    size_arguments,
    symbol_name,
    tied_operands,
    tile_programs,
)
from torch_mlc.ir.rewriting import erase, nested_operations
from torch_mlc.ir.schedule import schedule_of
from torch_mlc.targets.description import Target


def list_candidates(module: ir.Module, target: Target) -> Candidates:
    """For the module of one kernel."""
    (function,) = fused_kernels(module)
    kernel, schedules = FusedKernel(function), [schedule_of(function)]
    # Made-up indices collide, which makes a scatter's time and its result meaningless.
    scatters = tied_operands(function) or any(anchor.scatters for anchor in kernel.anchors.values())
    if not scatters and not size_arguments(function) and kernel.rows != 0:
        schedules = list(dict.fromkeys([*schedules, *candidate_schedules(kernel, target)]))
    parts = []
    for schedule in schedules:
        function.attributes[SCHEDULE] = schedule.attribute()
        parts.append(part_of(module))
    stored = tuple(store.buffer for store in kernel.stores)
    name = symbol_name(function)
    return Candidates(name, tuple(kernel.buffers), stored, tuple(schedules), tuple(parts))


def set_schedules(module: ir.Module, schedules: Schedules) -> None:
    for function in fused_kernels(module):
        if symbol_name(function) in schedules:
            function.attributes[SCHEDULE] = schedules[symbol_name(function)].attribute()


def remove_checks(module: ir.Module) -> None:
    """On made-up inputs any index may be out of range, and a failed assertion would end the use of
    the GPU for the whole process. Such an index reads element zero, so the kernel stays safe."""
    for program in tile_programs(module):
        for op in [op for op in nested_operations(program) if op.name == "mlc.check"]:
            erase(op)

"""Compiles a graph or a kernel once more in a worker, keeping every level and timing every pass."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from torch_mlir import ir

from torch_mlc import compiler, pipeline
from torch_mlc.analysis.kernel.anchors import find_anchors
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.driver import jobs
from torch_mlc.driver.candidates import set_schedules
from torch_mlc.driver.splitting import split_module
from torch_mlc.ir.context import print_module
from torch_mlc.ir.dot_schedule import dot_schedule_of
from torch_mlc.ir.module import ORDER, code_modules, fused_kernels, symbol_name
from torch_mlc.ir.schedule import schedule_of
from torch_mlc.ir.symbols import entered, listed_symbols
from torch_mlc.passes.scheduling.roofline import work_of
from torch_mlc.targets import cubin, host, nvptx


class _Clock:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start

    def lower(self, module: ir.Module, job: jobs.Job, level: str) -> None:
        pipeline.lower(module, job.target, level, instrument=lambda p, _: self.timing(p.label))


def inspect_graph(module: ir.Module, job: jobs.InspectGraph) -> jobs.GraphDetails:
    clock, levels = _Clock(), {"torch": compiler.print_level(module, job.target, "torch")}
    clock.lower(module, job, "linalg")
    levels["linalg"] = compiler.print_level(module, job.target, "linalg")
    clock.lower(module, job, "fused")
    set_schedules(module, job.schedules)
    parts = split_module(module)
    levels["fused"] = print_module(module)
    return jobs.GraphDetails(levels, dict(clock.seconds), parts.kernels)


def inspect_kernel(module: ir.Module, job: jobs.InspectKernel) -> jobs.KernelDetails:
    clock, target, (function,) = _Clock(), job.target, fused_kernels(module)
    with entered(listed_symbols(module)):
        kernel = FusedKernel(function)
        anchors = find_anchors(function, kernel.shapes, lambda op: ORDER in op.attributes)
        moved, operations = work_of(kernel, anchors, job.sizes)
    schedule = dot_schedule_of(function) if kernel.matmuls else schedule_of(function)
    name, levels = symbol_name(function), {"fused": function.get_asm(use_local_scope=True)}
    stages = [*pipeline.stages(target)]
    for level in stages[stages.index("tiled") : stages.index(compiler.last_level(target)) + 1]:
        clock.lower(module, job, level)
        levels[level] = "".join(code.get_asm(use_local_scope=True) for code in code_modules(module))
    resources = None
    if not target.simulated:
        with clock.timing("translation to LLVM IR"):
            levels["llvm"] = compiler.emit_text(module, target, "llvm")
        with clock.timing("LLVM"):
            if target.is_gpu:
                levels["ptx"] = nvptx.to_ptx(levels["llvm"], target)
            else:
                host.to_object(levels["llvm"], target)
    if "ptx" in levels and nvptx.ptxas_for(target):
        with clock.timing("ptxas"):
            binary = nvptx.assemble(levels["ptx"], target)
        resources = cubin.resources_of(binary)
    seconds = dict(clock.seconds)
    return jobs.KernelDetails(name, schedule, levels, seconds, moved, operations, resources)
